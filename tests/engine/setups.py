"""The engines that the tests share. Each runs the official vLLM wheel on the CPU platform."""

from dataclasses import dataclass, field

import pytest

#: Smaller than the embedding, and than a row of fused experts.
STAGING_BYTES = 100_000
SMALL = {"staging_bytes": STAGING_BYTES}
TRANSFER = {"weight_transfer_config": {"backend": "files"}}
EXPERTS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
FIRST_REPORT = {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8", "block_size": 16}
RERANKER = {
    "runner": "pooling",
    "hf_overrides": {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["7", "9"],
        "is_original_qwen3_reranker": True,
    },
}


@dataclass
class Setup:
    kind: str
    #: "extension", "format", "both", "stock", or "switch" for the environment alone.
    flags: str
    kwargs: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    #: Whether the engine's core has a process of its own, as it does by default.
    apart: bool = False
    #: Whether the CPU platform has the kernels to run it.
    decodes: bool = True
    #: The switches of `harsh.py`.
    harsh: str = ""


SETUPS = {
    "stock": Setup("eagle", "stock"),
    "ext-mtp": Setup("mtp", "extension"),
    "ext-eagle": Setup("eagle", "extension"),
    "ext-tp2": Setup("mtp-fp8", "extension", FIRST_REPORT, apart=True),
    "fmt-mtp-fp8": Setup("mtp-fp8", "format"),
    "fmt-eagle3": Setup("eagle3", "both", TRANSFER),
    "fmt-moe": Setup("moe", "format", {"block_size": 16}, SMALL),
    "fmt-tp2": Setup("mtp-fp8", "format", FIRST_REPORT, SMALL, apart=True),
    "fmt-repacked": Setup("dense", "format", {"quantization": "repacking"}, SMALL, apart=True),
    "llama": Setup("llama", "switch", {"block_size": 16}),
    "draft-only": Setup("mtp", "format", TRANSFER, {"restore": "draft"}),
    "whole-image": Setup("draft", "format", options={"whole_image": True}),
    "harsh": Setup("tied", "format", harsh="emptied,foreign,host,extensible"),
    "reranker": Setup("dense", "format", RERANKER, SMALL, decodes=False),
    "pipeline": Setup("mtp", "format", {"pipeline_parallel_size": 2}),
    "experts": Setup("moe", "format", EXPERTS, harsh="interleave"),
    "ray": Setup("moe", "switch", EXPERTS | {"distributed_executor_backend": "ray"}),
    "dp-dense": Setup("dense", "switch", {"data_parallel_size": 2}),
    "dp-moe": Setup("moe", "format", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    "lora": Setup("dense", "format", {"enable_lora": True}),
    "always-level-2": Setup("dense", "switch", {"enable_lora": True}, {"always_level2": True}),
    "sparse-disk": Setup("dense", "switch", {"weight_transfer_config": {"backend": "sparse_disk"}}),
    "mla": Setup("mla", "format", decodes=False),
    "hybrid": Setup("hybrid", "format", decodes=False),
    "multimodal": Setup("multimodal", "format", {"dtype": "float32"}),
}
DATA_PARALLEL = ["dp-dense", "dp-moe"]
MANY_RANKS = ["pipeline", "experts", "ray", *DATA_PARALLEL]
EXTENSION = [name for name in SETUPS if name.startswith("ext-")]
FORMAT = [name for name in SETUPS if name.startswith("fmt-")]


def on(*names):
    """Runs a test on each of these engines, which it gets awake and as they started."""
    return pytest.mark.parametrize("engine", names, indirect=True)
