"""The one list of what fastreload uses of vLLM, and the only module that imports any of it.

vLLM moves and renames its private parts in every release. The rest of `engine/` and `cpu/` import
them from here, by the names in `IMPORTS`, and each is checked against `ATTRIBUTES` as it is
imported. `check` does the same for the objects that vLLM hands over at start-up. Whatever is
missing is one `UnsupportedRelease`. `tests/test_internals.py` compares the list with the code.
"""

import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from fastreload.errors import WakeError, sentence

#: The releases that `scripts/test-releases` runs, and that the `vllm` extra allows.
RELEASES = ("0.35", "0.36")

_LAYERS = "vllm.model_executor.layers"
_LOADER = "vllm.model_executor.model_loader"

#: The names that are imported from each module.
IMPORTS = {
    "vllm": "envs plugins",
    "vllm.config": "ModelConfig get_current_vllm_config_or_none set_current_vllm_config",
    "vllm.distributed": "parallel_state",
    "vllm.engine.arg_utils": "EngineArgs",
    "vllm.entrypoints.launchers.grpc_server": "serve_grpc",
    "vllm.entrypoints.serve.dev.sleep.api_router": "attach_router",
    "vllm.entrypoints.serve.middleware.authenticate": "AuthenticationMiddleware get_route_path",
    f"{_LAYERS}.quantization.base_config": "QuantizeMethodBase",
    f"{_LAYERS}.quantization.kv_cache": "KVCacheScaleParameter",
    f"{_LAYERS}.quantization.online": "lm_head",
    _LOADER: "BaseModelLoader register_model_loader",
    f"{_LOADER}.default_loader": "DefaultModelLoader",
    f"{_LOADER}.ep_weight_filter": "should_skip_weight",
    f"{_LOADER}.reload": "layerwise lifecycle",
    f"{_LOADER}.reload.sanitize": "restore_layer_refs",
    f"{_LOADER}.reload.types": "WeightReloadValidator",
    f"{_LOADER}.utils": "get_draft_load_config",
    f"{_LOADER}.weight_utils": "finalize_model_weights",
    "vllm.platforms": "current_platform interface",
    "vllm.tokenizers": "get_tokenizer",
    "vllm.tokenizers.hf": "ThreadSafeHFTokenizerMixin",
    "vllm.config.model": "_get_and_verify_dtype",
    "vllm.transformers_utils.config": "get_config",
    "vllm.transformers_utils.repo_utils": "file_or_path_exists",
    "vllm.utils.import_utils": "import_pynvml",
    "vllm.utils.torch_utils": "set_default_torch_dtype set_random_seed",
    "vllm.v1.engine.core": "DPEngineCoreProc EngineCore EngineCoreProc",
    "vllm.v1.engine.core_client": "DPLBAsyncMPClient",
    "vllm.v1.executor.abstract": "Executor",
    "vllm.v1.worker": "gpu_worker",
    "vllm.v1.worker.gpu_worker": "Worker",
    "vllm.v1.worker.worker_base": "CompilationTimes WorkerWrapperBase",
    # Only the CPU platform imports these.
    "vllm.config.compilation": "CompilationMode CUDAGraphMode",
    "vllm.device_allocator.sleep_mode_backend": "SleepModeBackend SleepModeBackendFactory",
    "vllm.distributed.device_communicators.cpu_communicator": "CpuCommunicator",
    "vllm.exceptions": "VLLMValidationError",
    "vllm.model_executor.kernels": "linear",
    "vllm.model_executor.kernels.linear.fp8.block_base": "Fp8BlockLinearKernel",
    _LAYERS: "utils",
    f"{_LAYERS}.fused_moe": "unquantized_fused_moe_method",
    f"{_LAYERS}.fused_moe.oracle.unquantized": "UnquantizedMoeBackend",
    f"{_LAYERS}.fused_moe.unquantized_fused_moe_method": "UnquantizedFusedMoEMethod",
    "vllm.model_executor.models": "registry",
    "vllm.platforms.cpu": "CpuPlatform",
    "vllm.platforms.interface": "PlatformEnum",
    "vllm.v1.attention.backend": "AttentionBackend AttentionImpl AttentionMetadataBuilder",
    "vllm.v1.attention.backends.mla.cpu_mla": "CPUMLABackend",
    "vllm.v1.kv_cache_interface": "KVCacheLayout",
    "vllm.v1.simple_kv_offload": "cuda_mem_ops disk_backend",
    "vllm.v1.worker.cpu": "shm",
}
#: The module and the name that an older release has in place of one above.
_FORMERLY = {
    "Fp8BlockLinearKernel": (  # 0.35
        "vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel",
        "Fp8BlockScaledMMLinearKernel",
    ),
}
#: A fork server imports these only to spare each engine the time, so any of them may be missing.
SLOW_IMPORTS = (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.tool_parsers",
)
#: vLLM's warning that a level-2 sleep loses the drafter starts so.
DRAFTER_WARNING = "Level 2 sleep discards draft model weights"
#: Set on a model while vLLM's direct mode is loading it.
DIRECT_RELOAD_FLAG = "_direct_reload_begun"
#: The worker's own methods that read or write the weights, and those that use the KV cache too.
NEED_WEIGHTS = "compute_weight_checksums reset_weights save_sharded_state save_tensorized_model"
NEED_ALL_MEMORY = (
    "compile_or_warm_up_model determine_available_memory execute_dummy_batch extend_kv_cache "
    "probe_forward"
)

#: The attributes that are used, by their owner: an import, or the variable that holds an object.
#: One that is itself an owner is checked in turn. Only some set-ups have one that ends in "?".
ATTRIBUTES = {
    # Classes and modules.
    "AuthenticationMiddleware": "verify_token",
    "DefaultModelLoader": "Source _prepare_weights get_all_weights load_weights",
    "DPLBAsyncMPClient": "call_utility_all_async collective_rpc_async",
    "EngineArgs": "create_engine_config",
    "EngineCore": "__init__ add_request collective_rpc pause_scheduler resume_scheduler",
    "EngineCoreProc": "pause_scheduler resume_scheduler wake_up",
    "Executor": "sleep wake_up",
    "ModelConfig": "_apply_dict_overrides",
    "WeightReloadValidator": "validate_weight_reload",
    "Worker": "_init_workspace_and_model_runner _maybe_get_memory_pool_context add_lora discard "
    "disable_extensible_kv_cache execute_model finish_weight_update load_model pin_lora "
    "reload_weights sleep "
    "start_draft_weight_update start_weight_update update_weights wake_up "
    f"{NEED_WEIGHTS} {NEED_ALL_MEMORY}",
    "WorkerWrapperBase": "init_device",
    "current_platform": "device_id_to_physical_device_id device_type is_cuda "
    "logical_device_id_to_visible_device_id",
    "envs": "VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_API_KEY VLLM_PLUGINS "
    "VLLM_SKIP_MODEL_NAME_VALIDATION VLLM_USE_MODELSCOPE VLLM_USE_RUST_FRONTEND",
    "gpu_worker": "MemorySnapshot init_worker_distributed_environment "
    "kv_cache_lent_for_weight_update logger request_memory",
    "interface": "_assigned_physical_gpu_ids",
    "layerwise": "_get_original_loader get_layerwise_info",
    "lifecycle": "_weight_update_active finish_reload start_reload",
    "lm_head": "restore_quantized_lm_heads share_source_lm_heads",
    "parallel_state": "get_dp_group get_pcp_group get_pp_group get_tp_group get_world_group "
    "resume_device_comms",
    "plugins": "load_endpoint_plugins",
    # Those of the CPU platform.
    "CompilationMode": "NONE",
    "CUDAGraphMode": "NONE",
    "KVCacheLayout": "LBHNC",
    "PlatformEnum": "CPU",
    "SleepModeBackendFactory": "register_backend",
    "UnquantizedFusedMoEMethod": "forward_native is_monolithic",
    "UnquantizedMoeBackend": "OOT",
    "cuda_mem_ops": "_batch_memcpy",
    "disk_backend": "pin_tensor",
    "linear": "_POSSIBLE_FP8_BLOCK_KERNELS",
    "moe_config": "activation has_bias",
    "registry": "_run_in_subprocess",
    "unquantized_fused_moe_method": "select_unquantized_moe_backend",
    "utils": "check_cpu_sgl_kernel",
    # The configuration.
    "vllm_config": "cache_config compilation_config device_config ec_transfer_config "
    "kv_transfer_config load_config model_config offload_config parallel_config "
    "scheduler_config speculative_config",
    "cache_config": "gpu_memory_utilization kv_cache_memory_bytes resolved_gpu_memory_utilization",
    "compilation_config": "cudagraph_mode custom_ops mode",
    "cudagraph_mode": "name",
    "impl": "vllm_flash_attn_version?",
    "device_config": "device",
    "ec_transfer_config": "ec_connector",
    "kv_transfer_config": "kv_connector kv_connector_extra_config",
    "load_config": "device download_dir load_format model_loader_extra_config",
    "model_config": "dtype enable_nccl_comm_suspend enable_sleep_mode enforce_eager "
    "get_head_size get_hidden_size "
    "get_num_kv_heads get_total_num_hidden_layers get_vocab_size hf_text_config is_attention_free "
    "is_hybrid is_moe max_model_len model model_weights quantization revision seed "
    "served_model_name sleep_mode_backend sleep_preserve_parameter_names use_mla "
    "word_embeddings_untied_by_checkpoint code_revision config_format generation_config "
    "hf_config_path hf_overrides is_multimodal_model runner_type skip_tokenizer_init tokenizer "
    "tokenizer_mode "
    "get_diff_sampling_param trust_remote_code try_get_generation_config",
    "offload_config": "prefetch uva",
    "prefetch": "offload_group_size",
    "uva": "cpu_offload_gb",
    "parallel_config": "_api_process_count _api_process_rank assigned_physical_gpu_ids "
    "data_parallel_backend data_parallel_external_lb data_parallel_hybrid_lb data_parallel_index "
    "data_parallel_rank_local data_parallel_size data_parallel_size_local "
    "disable_custom_all_reduce distributed_executor_backend elastic_ep_max_dp_size "
    "enable_elastic_ep enable_eplb enable_expert_parallel local_world_size nnodes "
    "nnodes_within_dp pipeline_parallel_size prefill_context_parallel_size tensor_parallel_size "
    "worker_cls worker_extension_cls world_size",
    "scheduler_config": "async_scheduling",
    "speculative_config": "draft_load_config draft_model_config draft_parallel_config method "
    "model prefill_context_kv_only",
    # In a worker.
    "worker": "_end_weight_update _kv_cache_reclaimable _weight_update_active cache_config device "
    "cudagraph_memory_estimate? peak_activation_memory? stand_in_name? "
    "get_draft_model get_model load_config local_rank model_config model_runner "
    "parallel_config rank requested_memory? sleep sleep_mode_backend synchronize_device "
    "vllm_config wake_up",
    "model_runner": "draft_context extensible_kv_cache? on_target_weights_replaced "
    "profile_run reset_encoder_cache reset_mm_cache",
    "extensible_kv_cache": "num_committed_blocks physical_bytes reserved_headroom_bytes "
    "torch_reserve_growth_bytes",
    "sleep_backend": "_get_allocator?",
    "memory_allocator": "allocator_and_pools? get_current_usage?",
    "layerwise_info": "load_numel loaded_weights restore_metadata",
    "loader": "_prepare_weights load_config local_expert_ids",
    # In an engine's core. Only a data-parallel core of an MoE model is a `core_in_step`.
    "core": "ignore_start_dp_wave? is_scheduler_paused model_executor reset_encoder_cache "
    "reset_prefix_cache scheduler",
    "core_in_step": "ignore_start_dp_wave",
    "model_executor": "collective_rpc driver_worker? is_sleeping sleeping_tags vllm_config",
    "scheduler": "pause_state requests running set_pause_state",
    "request": "block_hashes cache_salt update_block_hashes",
    "pause_state": "PAUSED_ALL UNPAUSED",
    # In a caller, and in an API server.
    "llm": "llm_engine?",
    "client": "call_utility_all_async",
    "engine_client": "collective_rpc errored input_processor is_sleeping renderer "
    "reset_encoder_cache reset_prefix_cache sleep vllm_config wake_up",
    "input_processor": "generation_config_fields renderer",
    "renderer": "tokenizer",
    "server_args": "api_key fingerprint_mode host model port ssl_keyfile uds",
    "app_state": "_state args engine_client openai_serving_models openai_serving_responses?",
    "openai_serving_models": "base_model_paths is_base_model lora_requests lora_resolvers",
    "openai_serving_responses": "background_tasks",
}

_MODULES = {name: module for module, names in IMPORTS.items() for name in names.split()}


class UnsupportedRelease(WakeError):
    """The installed vLLM lacks something in this list, or has changed it."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"fastreload cannot work with vLLM {version('vllm')} ({cause}); install vLLM "
            f"{' or '.join(RELEASES)}, or a newer fastreload."
        )


def __getattr__(name: str) -> Any:
    """Import one of vLLM's names. Nothing is imported before it is asked for."""
    if name not in _MODULES:
        raise AttributeError(f"{name!r} is not in the list of vLLM's internals.")
    problems = []
    for module, theirs in filter(None, ((_MODULES[name], name), _FORMERLY.get(name))):
        try:
            found = getattr(__import__(module, fromlist=[theirs]), theirs)
        except (ImportError, AttributeError) as error:
            problems.append(error)
        else:
            check(**{name: found})
            return found
    raise UnsupportedRelease(f"{name}: {sentence(problems[0])}") from problems[0]


def is_imported(name: str) -> bool:
    """Whether this process has already imported the module that holds one of vLLM's names."""
    return _MODULES[name] in sys.modules


def check(**owners: object) -> None:
    """Raise unless each object has the attributes that are listed under its keyword."""
    lacking = [name for owner, found in owners.items() for name in _lacking(owner, found)]
    if lacking:
        raise UnsupportedRelease(f"it lacks {', '.join(dict.fromkeys(lacking))}")


def _lacking(owner: str, found: object) -> Iterator[str]:
    # `dir` comes first, since it runs no property. An enum's members are listed on its class.
    present = {*dir(found), *dir(type(found))}
    for listed in ATTRIBUTES.get(owner, "").split():
        name = listed.removesuffix("?")
        if name == listed and name not in present and not hasattr(found, name):
            yield f"{owner}.{name}"
        elif name in ATTRIBUTES and (inner := getattr(found, name, None)) is not None:
            yield from _lacking(name, inner)
