"""The least KV cache that an engine can start with, by its configuration alone."""

from typing import Any

#: vLLM holds one block back, and rounds a request up to whole blocks.
_SPARE_TOKENS = 256


def bytes_for_one_request(vllm_config: Any) -> int:
    """Return what one request of the greatest length takes, or more."""
    model_config, speculative_config = vllm_config.model_config, vllm_config.speculative_config
    per_token = _bytes_per_token(model_config, vllm_config.parallel_config)
    if speculative_config and speculative_config.draft_model_config not in (None, model_config):
        per_token += _bytes_per_token(
            speculative_config.draft_model_config, speculative_config.draft_parallel_config
        )
    return int(model_config.max_model_len + _SPARE_TOKENS) * per_token


def _bytes_per_token(model_config: Any, parallel_config: Any) -> int:
    """As if every layer kept a key and a value for each token."""
    heads = model_config.get_total_num_hidden_layers() * model_config.get_num_kv_heads(
        parallel_config
    )
    return int(2 * heads * model_config.get_head_size() * model_config.dtype.itemsize)
