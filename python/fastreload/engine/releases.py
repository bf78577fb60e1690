"""What differs between vLLM's releases. Each difference is found by its feature."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import Module
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload import layerwise
from vllm.v1.worker.workspace import use_workspace_lane

from fastreload.engine.support import find

_LOADER = "vllm.model_executor.model_loader"
_lifecycle = find(f"{_LOADER}.reload.lifecycle")
_finalize = find(f"{_LOADER}.weight_utils:finalize_model_weights")
_validator = find(f"{_LOADER}.reload.types:WeightReloadValidator")
_lm_head = find("vllm.model_executor.layers.quantization.online.lm_head")
_lent = find("vllm.v1.worker.gpu_worker:kv_cache_lent_for_weight_update")


def sleep_keeps_attributes(worker: Any) -> bool:
    """Whether level 2 keeps the tensors that are neither parameters nor buffers."""
    return hasattr(worker, "_discardable_parameters")


def validate_reload(model: Module) -> None:
    for module in model.modules() if _validator else ():
        if isinstance(module, _validator):
            module.validate_weight_reload()


def start_reload(model: Module) -> None:
    (_lifecycle.start_reload if _lifecycle else layerwise.initialize_layerwise_reload)(model)


def finish_reload(model: Module, config: Any, device: torch.device) -> None:
    if _lifecycle:
        _lifecycle.finish_reload(model, config, device)
    else:
        layerwise.finalize_layerwise_reload(model, config)


def finalize(model: Any, config: Any, device: torch.device) -> None:
    """Runs the hooks that derive state from the weights."""
    if _finalize:
        _finalize(model, device)
        return
    for module in filter(is_deferred_attention_layer, model.modules()):
        module.process_weights_after_loading(config.dtype)
    if hasattr(model, "process_weights_after_loading"):
        model.process_weights_after_loading()


@contextmanager
def draft_context(runner: Any, drafter: Module) -> Iterator[None]:
    with ExitStack() as stack:
        if hasattr(runner, "draft_context"):
            stack.enter_context(runner.draft_context())
        else:
            stack.enter_context(use_workspace_lane(getattr(runner, "_draft_workspace_lane", 0)))
        if _lm_head:
            # A quantized copy of the target's head is derived, not loaded.
            _lm_head.share_source_lm_heads(drafter)
            stack.callback(_lm_head.restore_quantized_lm_heads, drafter, refresh=False)
        yield


def kv_cache_lent(worker: Any) -> AbstractContextManager[object]:
    """Makes room for a load's temporaries."""
    if not _lent:
        return nullcontext()
    cache = getattr(worker.model_runner, "extensible_kv_cache", None)
    loan: AbstractContextManager[object] = _lent(
        cache, worker.get_model(), reclaimable=worker._kv_cache_reclaimable, fail_if_short=True
    )
    return loan


def refresh(worker: Any) -> None:
    """Drops what the worker has derived from the old weights."""
    runner, drafter = worker.model_runner, worker.get_draft_model()
    if hasattr(runner, "on_target_weights_replaced"):
        runner.on_target_weights_replaced()
    elif _lm_head and drafter is not None:
        with set_current_vllm_config(worker.vllm_config):
            _lm_head.refresh_quantized_lm_heads(drafter)
    runner.reset_encoder_cache()
    runner.reset_mm_cache()


def end_transfer(worker: Any) -> None:
    """Ends a weight transfer that will not be finished."""
    if hasattr(worker, "_end_weight_update"):
        worker._end_weight_update(refresh=False)
        return
    worker._weight_update_active = False
    worker.weight_transfer_engine.reset_weight_update_target()
    if _lm_head and worker._weight_update_is_draft:
        _lm_head.restore_quantized_lm_heads(worker.get_draft_model(), refresh=False)
