"""The one place that wraps a worker's methods, and only for an engine that opted in."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch
from vllm.v1.worker.worker_base import WorkerWrapperBase

from fastreload.engine import support
from fastreload.engine.extension import WorkerExtension
from fastreload.engine.options import LOAD_FORMAT, Options
from fastreload.errors import WakeError


def install() -> None:
    stock = WorkerWrapperBase.init_device

    @wraps(stock)
    def init_device(wrapper: Any) -> None:
        worker = wrapper.worker
        is_format = worker.load_config.load_format == LOAD_FORMAT
        if not (is_format or isinstance(worker, WorkerExtension)):
            stock(wrapper)
            return
        if is_format:
            Options.parse(worker.load_config.model_loader_extra_config)
        support.check_config(worker.vllm_config)
        stock(wrapper)
        support.check_release(worker)
        try:
            _attach(worker)
        except (ImportError, AttributeError) as error:
            raise support.unsupported_release(error) from error

    WorkerWrapperBase.init_device = init_device


def _attach(worker: Any) -> None:
    # Imported late, since they import much of vLLM, but before a wake could find one lacking.
    from fastreload.engine import foreign, reload, update  # noqa: F401
    from fastreload.engine.ranks import Agreed
    from fastreload.engine.state import Weights

    def wrap(ours: Callable[..., Any]) -> None:
        stock = getattr(worker, ours.__name__)

        @wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return ours(stock, *args, **kwargs)
            except Agreed as error:
                if worker._fastreload.ranks.may_raise:
                    raise WakeError(str(error)) from None
                return None

        setattr(worker, ours.__name__, method)

    def load_model(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # File times come from a clock that may lag by a tick.
        since_ns = time.time_ns() - 20_000_000
        stock(*args, **kwargs)
        worker._fastreload = Weights(worker, since_ns)

    def sleep(stock: Callable[..., None], level: int = 1) -> None:
        worker._fastreload.sleep(level, stock)

    def wake_up(stock: Callable[..., None], tags: list[str] | None = None) -> None:
        worker._fastreload.wake_up(tags, stock)

    def reload_weights(
        stock: Callable[..., None],
        weights_iterator: Iterable[tuple[str, torch.Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        reload.as_vllm_does(
            worker._fastreload, weights_iterator, weights_path, is_checkpoint_format, stock
        )

    def start_weight_update(stock: Callable[[], None]) -> None:
        foreign.start_transfer(worker._fastreload, "target", stock)

    def start_draft_weight_update(stock: Callable[[], None]) -> None:
        foreign.start_transfer(worker._fastreload, "draft", stock)

    def update_weights(stock: Callable[[Any], None], update_info: Any) -> None:
        foreign.go_on(worker._fastreload, lambda: stock(update_info))

    def finish_weight_update(stock: Callable[[], None]) -> None:
        foreign.go_on(worker._fastreload, stock)

    def execute_model(stock: Callable[..., Any], scheduler_output: Any) -> Any:
        # The last guard, for a scheduler that was resumed behind the back of every other.
        if scheduler_output.total_num_scheduled_tokens and (why := worker._fastreload.refusal()):
            raise WakeError(why)
        return stock(scheduler_output)

    transfer = (
        start_weight_update,
        start_draft_weight_update,
        update_weights,
        finish_weight_update,
    )
    for ours in (load_model, sleep, wake_up, reload_weights, *transfer, execute_model):
        wrap(ours)
    # With the load format alone, the worker has not inherited these.
    for name, method in vars(WorkerExtension).items():
        if "fastreload" in name and not hasattr(worker, name):
            setattr(worker, name, method.__get__(worker))
    logging.getLogger("vllm.v1.worker.gpu_worker").addFilter(_is_still_true)


def _is_still_true(record: logging.LogRecord) -> bool:
    """Drops vLLM's warning that a reload will forget the drafter."""
    return "restores only the target" not in str(record.msg)
