"""Level 2 as vLLM has it up to 0.33: the whole pool is discarded, except for buffers."""

from functools import cache, partial, wraps
from unittest import mock


def discard_whole(worker, on):
    if not hasattr(type(worker), "_discardable_parameters"):
        return
    _patch_sleep()
    if on:
        worker._discardable_parameters = None
    else:
        vars(worker).pop("_discardable_parameters", None)


@cache
def _patch_sleep():
    """On vLLM's own class, which the CPU worker looks up at each call, under every wrapper."""
    from vllm.v1.worker.gpu_worker import Worker

    stock = Worker.sleep

    @wraps(stock)
    def sleep(worker, level=1):
        if worker._discardable_parameters is not None:
            return stock(worker, level)
        with mock.patch.object(worker, "_discardable_parameters", partial(_discardable, worker)):
            return stock(worker, level)

    Worker.sleep = sleep


def _discardable(worker, model):
    def addresses(tensors):
        return {tensor.untyped_storage().data_ptr() for tensor in tensors}

    models = [model for model in (model, worker.get_draft_model()) if model is not None]
    buffers = addresses(buffer for model in models for buffer in model.buffers())
    parameters = addresses(parameter for model in models for parameter in model.parameters())
    preserved = parameters - type(worker)._discardable_parameters(worker, model)
    pool = worker.sleep_mode_backend.allocator.segments(["weights"])
    return {at for segment in pool for at in segment.active_addresses()} - buffers - preserved
