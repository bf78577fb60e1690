"""Stands between one vLLM worker and its `Controller`, in both directions."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from fastreload import device as devices
from fastreload.engine import caches, caller, gathering, internals
from fastreload.engine.internals import parallel_state
from fastreload.engine.loader import limits_of
from fastreload.engine.sizing import Sizing
from fastreload.errors import WakeError
from fastreload.options import Options
from fastreload.reports import Footprint
from fastreload.restore.trace import Pair
from fastreload.worker import reload, start, transfer
from fastreload.worker.controller import Controller
from fastreload.worker.engine import Module, Role

T = TypeVar("T")
Stock = Callable[..., Any]


# What vLLM calls on a worker. `patches.py` says why each is wrapped.


def load_model(stock: Stock, worker: Any, **arguments: Any) -> None:
    # Imported late, since it imports much of vLLM.
    from fastreload.engine.module import find_modules

    # File times come from a clock that may lag by a tick.
    since_ns = time.time_ns() - 20_000_000
    stock(**arguments)
    options: Options = worker._fastreload_options
    device = devices.choose(worker.device, limits_of(options, worker.vllm_config))
    adapter = Adapter(worker, find_modules(worker, since_ns), device.limits.threads)
    worker._fastreload = Controller(adapter, options, device)


def determine_available_memory(stock: Stock, worker: Any) -> Any:
    sizing: Sizing | None = worker._fastreload_sizing
    return sizing.leave_room(stock()) if sizing else stock()


def disable_extensible_kv_cache(stock: Stock, worker: Any) -> None:
    sizing: Sizing | None = worker._fastreload_sizing
    with sizing.among_sleepers() if sizing else nullcontext():
        stock()


def compile_or_warm_up_model(stock: Stock, worker: Any) -> Any:
    # By now the runner has its KV cache, which the check in `init_device` could not see.
    internals.check(model_runner=worker.model_runner)
    worker._fastreload.dummies.fill()
    start.from_images(worker._fastreload)
    times = stock()
    worker._fastreload.engine.note_graphs()
    worker._fastreload.finish_starting()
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


class Adapter:
    """The `Engine` of `worker/engine.py`, over one of vLLM's workers."""

    def __init__(self, worker: Any, modules: list[Module], threads: int) -> None:
        self._worker, self.modules, self._threads = worker, modules, threads
        #: The scales that CUDA graphs hold.
        self._captured: list[object] | None = None
        self._sizing: Sizing | None = worker._fastreload_sizing
        self._stock_sleep, self._stock_wake_up = (
            worker.sleep.__wrapped__,
            worker.wake_up.__wrapped__,
        )
        parallel_config, model_config = worker.parallel_config, worker.model_config
        self.number: int = parallel_config.data_parallel_index
        self.rank: int = worker.rank
        self.has_own_caller = parallel_config.distributed_executor_backend == "external_launcher"
        self.can_sleep: bool = model_config.enable_sleep_mode
        self.layout: Mapping[str, int] = {
            "tensor": parallel_config.tensor_parallel_size,
            "pipeline": parallel_config.pipeline_parallel_size,
            "context": parallel_config.prefill_context_parallel_size,
            "data": parallel_state.get_dp_group().world_size,
            "expert": int(parallel_config.enable_expert_parallel),
        }
        self.is_mtp = caller.is_mtp(worker.vllm_config)
        connectors = caches.connectors(worker.vllm_config)
        self.has_connector = bool(connectors)
        self.unsalted = next(
            (name for name, is_salted in connectors.items() if not is_salted), None
        )
        self.tied_shape: tuple[int, ...] | None = None
        if any(self.gather(_has_tied_head(worker), across_engines=False)):
            self.tied_shape = model_config.get_vocab_size(), model_config.get_hidden_size()

    def gather(self, value: T, across_engines: bool) -> list[T]:
        return gathering.gather(value, across_engines)

    def sleep(self, level: int) -> None:
        with self._sizing.sleeping() if self._sizing else nullcontext():
            self._stock_sleep(level)

    def wake_up(self, tags: list[str]) -> None:
        extensible_kv_cache = self._extensible_kv_cache()
        blocks = extensible_kv_cache and extensible_kv_cache.num_committed_blocks
        if self._sizing:
            self._sizing.check_wake()
        model_config = self._worker.model_config
        # vLLM would end with a collective, in which the others wait for a rank that has failed.
        suspends, model_config.enable_nccl_comm_suspend = (
            model_config.enable_nccl_comm_suspend,
            False,
        )
        try:
            self._stock_wake_up(tags)
        except BaseException:
            if extensible_kv_cache:
                # vLLM has forgotten the cache's size, and a retry would wake none of it.
                extensible_kv_cache.num_committed_blocks = blocks
            raise
        finally:
            model_config.enable_nccl_comm_suspend = suspends

    def reconnect(self) -> None:
        if self._worker.model_config.enable_nccl_comm_suspend:
            parallel_state.resume_device_comms()

    def footprints(self) -> dict[str, Footprint]:
        return self._sizing.footprints() if self._sizing else {}

    def room(self, is_cache_empty: bool) -> AbstractContextManager[object]:
        loan: AbstractContextManager[object] = internals.gpu_worker.kv_cache_lent_for_weight_update(
            self._extensible_kv_cache(),
            self._worker.get_model(),
            reclaimable=is_cache_empty or self._worker._kv_cache_reclaimable,
            fail_if_short=True,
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
        validator = internals.WeightReloadValidator
        for layer in self._worker.get_model().modules():
            if isinstance(layer, validator):
                layer.validate_weight_reload()

    def note_graphs(self) -> None:
        if self._worker.vllm_config.compilation_config.cudagraph_mode.name != "NONE":
            self._captured = _float_scales(self._worker)

    def refresh(self) -> None:
        model_runner = self._worker.model_runner
        if self._captured and self._captured != _float_scales(self._worker):
            raise WakeError(
                "The new weights have other scales for the KV cache, and CUDA graphs hold the old "
                "ones; load the old weights again, and start an engine on the new."
            )
        model_runner.on_target_weights_replaced()
        model_runner.reset_encoder_cache()
        model_runner.reset_mm_cache()

    def end_transfer(self) -> None:
        if self._worker._weight_update_active:
            self._worker._end_weight_update(refresh=False)

    def checkpoint(self) -> tuple[str, str | None]:
        return self._worker.model_config.model, self._worker.model_config.revision

    def set_checkpoint(self, path: str) -> None:
        model_config = self._worker.model_config
        model_config.model, model_config.model_weights, model_config.revision = path, "", None

    def _extensible_kv_cache(self) -> Any:
        return getattr(self._worker.model_runner, "extensible_kv_cache", None)


def _float_scales(worker: Any) -> list[object]:
    """Return the scales that attention kernels take as Python floats, and not from tensors."""
    found: list[object] = []
    for layer in map(vars, worker.get_model().modules()):
        impl = layer.get("impl")
        takes_tensors = "Triton" in type(impl).__name__
        takes_tensors |= getattr(impl, "vllm_flash_attn_version", None) in (2, 3)
        found += [] if takes_tensors else [layer.get(f"_{name}_scale_float") for name in "qkv"]
    return found


def _has_tied_head(worker: Any) -> bool:
    """vLLM unties a head that the checkpoint holds, and ties it again if the two are equal."""
    model_config, model = worker.model_config, worker.get_model()
    if model_config.word_embeddings_untied_by_checkpoint:
        named = list(model.named_parameters(remove_duplicate=False))
        heads = {id(parameter) for name, parameter in named if "lm_head" in name}
        return any(id(parameter) in heads for name, parameter in named if "lm_head" not in name)
    return bool(getattr(model_config.hf_text_config, "tie_word_embeddings", False))
