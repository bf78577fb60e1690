"""The default size of the KV cache, which a GPU's engine finds by filling the device."""

import mmap
import os
from typing import Any

_LEAST_BYTES = 64 << 20
#: vLLM holds one block back, and rounds a request up to whole blocks.
_SPARE_TOKENS = 256


def default_bytes(vllm_config: Any) -> int:
    """Room for one request of the greatest length, in at most a quarter of the host's memory.

    Where that is too little, vLLM refuses to start, and says which length would fit.
    """
    model_config, speculative_config = vllm_config.model_config, vllm_config.speculative_config
    if model_config is None:
        return _LEAST_BYTES
    per_token = _bytes_per_token(model_config, vllm_config.parallel_config)
    if speculative_config is not None and speculative_config.draft_model_config not in (
        None,
        model_config,
    ):
        per_token += _bytes_per_token(
            speculative_config.draft_model_config, speculative_config.draft_parallel_config
        )
    most = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 4
    return max(_LEAST_BYTES, min(most, int(model_config.max_model_len + _SPARE_TOKENS) * per_token))


def _bytes_per_token(model_config: Any, parallel_config: Any) -> int:
    """As if every layer kept a key and a value for each token."""
    heads = model_config.get_total_num_hidden_layers() * model_config.get_num_kv_heads(
        parallel_config
    )
    return int(2 * heads * model_config.get_head_size() * model_config.dtype.itemsize)
