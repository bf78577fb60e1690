"""Level 2 as vLLM has it up to 0.33: the whole pool is discarded, and buffers are copied back."""

from functools import cache, wraps
from unittest import mock


def discard_whole(worker, on):
    if not hasattr(type(worker), "_discardable_parameters"):
        return
    _patch_worker()
    if on:
        worker._discardable_parameters = None
    else:
        vars(worker).pop("_discardable_parameters", None)


@cache
def _patch_worker():
    """On vLLM's own class, so that it lies under whatever wraps the worker."""
    from vllm.v1.worker.gpu_worker import Worker

    stock_sleep, stock_wake_up = Worker.sleep, Worker.wake_up

    @wraps(stock_sleep)
    def sleep(worker, level=1):
        if level != 2 or worker._discardable_parameters is not None:
            return stock_sleep(worker, level)
        pool = list(worker.sleep_mode_backend.allocator.segments(["weights"]))
        # vLLM 0.33 reads them even when they are asleep, which is a fault. Here a second sleep
        # is as harmless as it is on the release that is running.
        if "_harsh_buffers" not in vars(worker) and all(segment.is_mapped for segment in pool):
            models = filter(None, (worker.get_model(), worker.get_draft_model()))
            worker._harsh_buffers = [(b, b.clone()) for model in models for b in model.buffers()]
        everything = {address for segment in pool for address in segment.active_addresses()}
        with mock.patch.object(worker, "_discardable_parameters", lambda model: everything):
            return stock_sleep(worker, level)

    @wraps(stock_wake_up)
    def wake_up(worker, tags=None):
        stock_wake_up(worker, tags)
        if tags is None or "weights" in tags:
            for buffer, saved in vars(worker).pop("_harsh_buffers", ()):
                buffer.data.copy_(saved)

    Worker.sleep, Worker.wake_up = sleep, wake_up
