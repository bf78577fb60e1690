"""Refuses, at start-up, an engine whose wakes could go wrong."""

from importlib.metadata import version
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from packaging.version import Version

from fastreload.errors import WakeError, sentence

_TESTED = ("0.32", "0.35")
_LOADER = "vllm.model_executor.model_loader"
_LM_HEAD = "vllm.model_executor.layers.quantization.online.lm_head"

#: What we use of vLLM, by the release that brought it. In a later one, a lack is no longer a
#: sign of age that `releases.py` may work around. A leading dot means the worker's attribute.
_NEEDS = {
    "0.32": (
        "._weight_update_active",
        "._weight_update_is_draft",
        ".get_draft_model",
        ".synchronize_device",
        ".model_config.sleep_preserve_parameter_names",
        ".model_runner.reset_encoder_cache",
        ".model_runner.reset_mm_cache",
        f"{_LOADER}.reload.layerwise:_get_original_loader",
        f"{_LOADER}.reload.layerwise:get_layerwise_info",
    ),
    "0.33": (f"{_LM_HEAD}:share_source_lm_heads", f"{_LM_HEAD}:restore_quantized_lm_heads"),
    "0.34": (
        "._discardable_parameters",
        "._end_weight_update",
        "._kv_cache_reclaimable",
        "vllm.v1.worker.gpu_worker:kv_cache_lent_for_weight_update",
        f"{_LOADER}.reload.lifecycle:start_reload",
        f"{_LOADER}.reload.lifecycle:finish_reload",
        f"{_LOADER}.weight_utils:finalize_model_weights",
    ),
    "0.35": (
        ".model_runner.draft_context",
        ".model_runner.on_target_weights_replaced",
        f"{_LOADER}.reload.types:WeightReloadValidator",
    ),
}


def find(name: str, worker: Any = None) -> Any:
    """`None` if this release lacks it."""
    try:
        return attrgetter(name[1:])(worker) if name.startswith(".") else resolve_name(name)
    except (ImportError, AttributeError):
        return None


def unsupported_release(cause: Exception | str) -> WakeError:
    cause = cause if isinstance(cause, str) else sentence(cause)
    return WakeError(
        f"fastreload cannot work with vLLM {version('vllm')} ({cause}); install a vLLM "
        f"from {' to '.join(_TESTED)}, or a newer fastreload."
    )


def check_release(worker: Any) -> None:
    installed = max(Version(version("vllm")), Version(_TESTED[0]))
    for since, names in _NEEDS.items():
        for name in names if Version(since) <= installed else ():
            if find(name, worker) is None:
                what = f"Worker{name}" if name.startswith(".") else name
                raise unsupported_release(f"it lacks {what}")


def check_config(config: Any) -> None:
    parallel, offload = config.parallel_config, config.offload_config
    moves_experts = "moves experts away from where the checkpoint puts them"
    is_off_device = "keeps weights outside the memory that a wake restores"
    for flag, is_set, why in (
        ("--enable-eplb", parallel.enable_eplb, moves_experts),
        ("--enable-elastic-ep", parallel.enable_elastic_ep, moves_experts),
        ("--cpu-offload-gb", offload.uva.cpu_offload_gb, is_off_device),
        ("--offload-group-size", offload.prefetch.offload_group_size, is_off_device),
    ):
        if is_set:
            raise WakeError(
                f"fastreload does not support {flag}, which {why}; start the engine without it, "
                "or without fastreload."
            )
