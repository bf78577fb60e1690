"""Stands between one vLLM worker and its `Controller`, in both directions."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state

from fastreload import device as devices
from fastreload.engine import sharing
from fastreload.engine.loader import limits_of
from fastreload.engine.pool import Pool
from fastreload.engine.support import LM_HEAD, LOADER, find
from fastreload.options import Options
from fastreload.restore.trace import Pair
from fastreload.worker import reload, start, transfer
from fastreload.worker.controller import Controller
from fastreload.worker.engine import WEIGHTS, Module, Role

T = TypeVar("T")
Stock = Callable[..., Any]


# What vLLM calls on a worker. `patches.py` says why each is wrapped.


def load_model(stock: Stock, worker: Any, **arguments: Any) -> None:
    # Imported late, since it imports much of vLLM.
    from fastreload.engine.module import find_modules

    # File times come from a clock that may lag by a tick.
    since_ns, pool = time.time_ns() - 20_000_000, Pool(worker)
    stock(**arguments)
    pool.note_loaded()
    options: Options = worker._fastreload_options
    device = devices.choose(worker.device, limits_of(options, worker.vllm_config))
    adapter = Adapter(worker, find_modules(worker, pool, since_ns), pool, device.limits.threads)
    worker._fastreload = Controller(adapter, options, device)
    if options.take_turns:
        sharing.keep_room(worker, options)


def compile_or_warm_up_model(stock: Stock, worker: Any) -> Any:
    start.from_images(worker._fastreload)
    times = stock()
    worker._fastreload.saves.prepare()
    return times


def sleep(_: Stock, worker: Any, level: int = 1) -> None:
    worker._fastreload.sleep(level)


def wake_up(_: Stock, worker: Any, tags: list[str] | None = None) -> None:
    worker._fastreload.wake_up(tags)


def discard(stock: Stock, worker: Any, tags: tuple[str, ...]) -> None:
    worker._fastreload.discard(tags, lambda: stock(tags))


def reload_weights(
    stock: Stock,
    worker: Any,
    weights_iterator: Iterable[Pair] | None = None,
    weights_path: str | None = None,
    is_checkpoint_format: bool = True,
) -> None:
    controller: Controller = worker._fastreload
    if weights_iterator is None and is_checkpoint_format and controller.models[0].origin.catalog:
        reload.reload_weights(controller, weights_path)
    else:
        reload.reload_by_vllm(
            controller,
            weights_path if weights_iterator is None else None,
            lambda: stock(weights_iterator, weights_path, is_checkpoint_format),
        )


def start_weight_update(stock: Stock, worker: Any) -> None:
    transfer.start(worker._fastreload, Role.TARGET, stock)


def start_draft_weight_update(stock: Stock, worker: Any) -> None:
    transfer.start(worker._fastreload, Role.DRAFT, stock)


def update_weights(stock: Stock, worker: Any, update_info: Any) -> None:
    transfer.go_on(worker._fastreload, lambda: stock(update_info), is_last=False)


def finish_weight_update(stock: Stock, worker: Any) -> None:
    transfer.go_on(worker._fastreload, stock, is_last=True)


def write_adapter(stock: Stock, worker: Any, *args: Any, **kwargs: Any) -> Any:
    worker._fastreload.ranks.together(worker._fastreload.state.check_mapped)
    return stock(*args, **kwargs)


def execute_model(stock: Stock, worker: Any, scheduler_output: Any) -> Any:
    if scheduler_output.total_num_scheduled_tokens:
        worker._fastreload.state.check_valid()
    return stock(scheduler_output)


def groups() -> list[Any]:
    """Return the process groups that make up one engine."""
    tensor, pipeline = parallel_state.get_tp_group(), parallel_state.get_pp_group()
    return [tensor, parallel_state.get_pcp_group(), pipeline]


class Adapter:
    """The `Engine` of `worker/engine.py`. It tells vLLM's releases apart by their features."""

    def __init__(self, worker: Any, modules: list[Module], pool: Pool, threads: int) -> None:
        self._worker, self.modules, self._pool, self._threads = worker, modules, pool, threads
        self._stock_sleep, self._stock_wake_up = (
            worker.sleep.__wrapped__,
            worker.wake_up.__wrapped__,
        )
        parallel, config = worker.parallel_config, worker.model_config
        self.number: int = parallel.data_parallel_index
        self.rank: int = worker.rank
        self.can_sleep: bool = config.enable_sleep_mode
        self.layout: Mapping[str, int] = {
            "tensor": parallel.tensor_parallel_size,
            "pipeline": parallel.pipeline_parallel_size,
            "context": parallel.prefill_context_parallel_size,
            "data": parallel_state.get_dp_group().world_size,
            "expert": int(parallel.enable_expert_parallel),
        }
        speculative = worker.vllm_config.speculative_config
        self.is_mtp = speculative is not None and (
            (speculative.method, speculative.model) == ("mtp", config.model)
        )
        self.tied_shape: tuple[int, ...] | None = None
        if any(self.gather(_has_tied_head(worker), across_engines=False)):
            self.tied_shape = config.get_vocab_size(), config.get_hidden_size()

    def gather(self, value: T, across_engines: bool) -> list[T]:
        values = [value]
        # Only an MoE model's data-parallel engines have a group of more than one.
        for group in groups() + [parallel_state.get_dp_group()] * across_engines:
            if group.world_size > 1:
                lists: list[list[T]] = [[] for _ in range(group.world_size)]
                torch.distributed.all_gather_object(lists, values, group=group.cpu_group)
                values = [value for theirs in lists for value in theirs]
        return values

    def sleep(self, level: int) -> None:
        if level == 2:
            self._pool.back_up()
        self._stock_sleep(level)

    def sleep_again(self, level: int) -> None:
        # An older vLLM would read the buffers, which may be unmapped.
        if self._pool.keeps_other_tensors:
            self._stock_sleep(level)

    def wake_up(self, tags: list[str]) -> None:
        worker = self._worker
        cache = getattr(worker.model_runner, "extensible_kv_cache", None)
        blocks = cache and cache.num_committed_blocks
        try:
            self._stock_wake_up(tags)
        except BaseException:
            if cache:
                # vLLM has forgotten the cache's size, and a retry would wake none of it.
                cache.num_committed_blocks = blocks
            raise
        if WEIGHTS in tags:
            self._pool.put_back()

    def room(self, is_cache_empty: bool) -> AbstractContextManager[object]:
        worker, lend = (
            self._worker,
            find("vllm.v1.worker.gpu_worker:kv_cache_lent_for_weight_update"),
        )
        if not lend:
            return nullcontext()
        cache = getattr(worker.model_runner, "extensible_kv_cache", None)
        is_free = is_cache_empty or worker._kv_cache_reclaimable
        loan: AbstractContextManager[object] = lend(
            cache, worker.get_model(), reclaimable=is_free, fail_if_short=True
        )
        return loan

    @contextmanager
    def writing(self) -> Iterator[None]:
        worker, threads = self._worker, torch.get_num_threads()
        # vLLM leaves torch one thread, and on a CPU the copies are torch's.
        torch.set_num_threads(max(threads, self._threads if worker.device.type == "cpu" else 1))
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            worker.synchronize_device()

    def check_reload(self) -> None:
        validator = find(f"{LOADER}.reload.types:WeightReloadValidator")
        for layer in self._worker.get_model().modules() if validator else ():
            if isinstance(layer, validator):
                layer.validate_weight_reload()

    def refresh(self) -> None:
        worker = self._worker
        runner, drafter = worker.model_runner, worker.get_draft_model()
        if hasattr(runner, "on_target_weights_replaced"):
            runner.on_target_weights_replaced()
        elif drafter is not None and (lm_head := find(LM_HEAD)):
            with set_current_vllm_config(worker.vllm_config):
                lm_head.refresh_quantized_lm_heads(drafter)
        runner.reset_encoder_cache()
        runner.reset_mm_cache()

    def end_transfer(self) -> None:
        worker = self._worker
        if not worker._weight_update_active:
            return
        if hasattr(worker, "_end_weight_update"):
            worker._end_weight_update(refresh=False)
            return
        worker._weight_update_active = False
        worker.weight_transfer_engine.reset_weight_update_target()
        if worker._weight_update_is_draft and (lm_head := find(LM_HEAD)):
            lm_head.restore_quantized_lm_heads(worker.get_draft_model(), refresh=False)

    def checkpoint(self) -> tuple[str, str | None]:
        return self._worker.model_config.model, self._worker.model_config.revision

    def set_checkpoint(self, path: str) -> None:
        config = self._worker.model_config
        config.model, config.model_weights, config.revision = path, "", None


def _has_tied_head(worker: Any) -> bool:
    """vLLM unties a head that the checkpoint holds, and ties it again if the two are equal."""
    config, model = worker.model_config, worker.get_model()
    if getattr(config, "word_embeddings_untied_by_checkpoint", False):
        named = list(model.named_parameters(remove_duplicate=False))
        heads = {id(parameter) for name, parameter in named if "lm_head" in name}
        return any(id(parameter) in heads for name, parameter in named if "lm_head" not in name)
    return bool(getattr(config.hf_text_config, "tie_word_embeddings", False))
