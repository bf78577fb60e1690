"""The size of the KV cache, where the stand-in device has no size to fill."""

import mmap
import os
from typing import Any

from fastreload.engine.kv_cache import bytes_for_one_request

_LEAST_BYTES = 64 << 20
#: No KV cache takes more than a quarter of the host's memory unasked.
MOST_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 4


def default_bytes(vllm_config: Any) -> int:
    """Where this is too little, vLLM refuses to start, and says which length would fit."""
    wanted = bytes_for_one_request(vllm_config) if vllm_config.model_config else 0
    return max(_LEAST_BYTES, min(wanted, MOST_BYTES))
