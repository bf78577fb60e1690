"""Refuses, at start-up, an engine whose wakes could go wrong."""

import inspect
from importlib.metadata import version
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from packaging.version import Version

from fastreload.errors import WakeError, sentence

_TESTED = ("0.32", "0.35")
LOADER = "vllm.model_executor.model_loader"
LM_HEAD = "vllm.model_executor.layers.quantization.online.lm_head"

#: What each object that we use of vLLM is, by the name that our code gives it. One that starts
#: with a dot belongs to the worker. What we import or patch by name needs no entry here.
OWNERS = {
    "worker": ".",
    "runner": ".model_runner",
    "parallel": ".parallel_config",
    "layerwise": f"{LOADER}.reload.layerwise",
    "lifecycle": f"{LOADER}.reload.lifecycle",
    "lm_head": LM_HEAD,
    "parallel_state": "vllm.distributed.parallel_state",
    "loader": f"{LOADER}.default_loader:DefaultModelLoader",
    "core": "vllm.v1.engine.core:DPEngineCoreProc",
    "executor": "vllm.v1.executor.abstract:Executor",
    "scheduler": "vllm.v1.core.sched.scheduler:Scheduler",
    "client": "vllm.v1.engine.core_client:DPLBAsyncMPClient",
    "info": f"{LOADER}.reload.types:LayerReloadingInfo",
    "cache": "vllm.v1.worker.extensible_kv_cache:ExtensibleKVCache",
    "vllm": "vllm",
}
#: Their attributes, by the release that brought them. In a later one, a lack is no longer a
#: sign of age that may be worked around. A test compares this table with the code.
NEEDS = {
    "0.32": {
        "worker": "device rank vllm_config load_config model_config parallel_config model_runner "
        "get_model get_draft_model synchronize_device sleep wake_up sleep_mode_backend "
        "cache_config local_rank "
        "_weight_update_active _weight_update_is_draft weight_transfer_engine "
        "model_config.sleep_preserve_parameter_names",
        "runner": "reset_encoder_cache reset_mm_cache",
        "parallel": "data_parallel_index data_parallel_size_local local_world_size "
        "tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size "
        "enable_expert_parallel enable_eplb enable_elastic_ep data_parallel_size "
        "distributed_executor_backend data_parallel_backend data_parallel_external_lb "
        "data_parallel_hybrid_lb nnodes world_size assigned_physical_gpu_ids "
        "_api_process_rank _api_process_count",
        "layerwise": "_get_original_loader get_layerwise_info initialize_layerwise_reload "
        "finalize_layerwise_reload",
        "parallel_state": "get_tp_group get_pp_group get_pcp_group get_dp_group",
        "loader": "_prepare_weights load_config local_expert_ids Source",
        "core": "model_executor scheduler is_scheduler_paused ignore_start_dp_wave",
        "executor": "vllm_config sleeping_tags is_sleeping collective_rpc",
        "scheduler": "running requests pause_state set_pause_state",
        "client": "call_utility_all_async",
        "info": "loaded_weights load_numel restore_metadata",
    },
    "0.33": {
        "lm_head": "share_source_lm_heads restore_quantized_lm_heads refresh_quantized_lm_heads",
    },
    "0.34": {
        "worker": "_discardable_parameters _end_weight_update _kv_cache_reclaimable",
        "lifecycle": "start_reload finish_reload",
        "cache": "num_committed_blocks",
        "vllm": "v1.worker.gpu_worker.kv_cache_lent_for_weight_update "
        "model_executor.model_loader.weight_utils.finalize_model_weights",
    },
    "0.35": {
        "runner": "draft_context on_target_weights_replaced",
        "vllm": "model_executor.model_loader.reload.types.WeightReloadValidator",
    },
}


def find(name: str) -> Any:
    """Return the module or the thing in one, or `None` if this release lacks it."""
    try:
        return resolve_name(name)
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
    for since, needs in NEEDS.items():
        for owner, names in needs.items() if Version(since) <= installed else ():
            for name in names.split():
                if not _has(worker, OWNERS[owner], name):
                    what = f"{OWNERS[owner].rstrip('.')}.{name}"
                    raise unsupported_release(f"it lacks {'Worker' * what.startswith('.')}{what}")


def _has(worker: Any, owner: str, name: str) -> bool:
    if owner.startswith("."):
        *path, last = f"{owner}.{name}".strip(".").split(".")
        return last in dir(attrgetter(*path)(worker) if path else worker)
    if find(f"{owner}.{name}") is not None:
        return True
    # No instance of such a class is at hand, so look for what its constructors assign.
    classes = getattr(find(owner), "__mro__", (object,))[:-1]
    return any(name in inspect.unwrap(each.__init__).__code__.co_names for each in classes)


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
