"""Tiny models of other architectures, as Transformers makes them. They do not count."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file

_TEXT: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "eos_token_id": None,
}
_VISION: dict[str, Any] = {
    "model_type": "clip_vision_model",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
    "hidden_act": "gelu",
}
#: The class of each, and its configuration.
KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "mla": (
        "DeepseekV3ForCausalLM",
        _TEXT
        | {"first_k_dense_replace": 1, "q_lora_rank": 64, "moe_intermediate_size": 128}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
        | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    ),
    "hybrid": (
        "Qwen3_5ForCausalLM",
        _TEXT
        | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    ),
    "encoder": ("BertModel", _TEXT | {"initializer_range": 0.1}),
    "multimodal": (
        "LlavaForConditionalGeneration",
        {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VISION}
        | {"image_token_index": 511, "image_seq_length": 4},
    ),
}


def write(kind: str, folder: Path, seed: int) -> None:
    """The folder must hold a tokenizer."""
    import transformers

    name, config = KINDS[kind]
    architecture = getattr(transformers, name)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = architecture(architecture.config_class(**config))
        for parameter in model.parameters():
            parameter.data.add_(torch.rand_like(parameter) / 64)
    model.bfloat16().save_pretrained(folder)
    if kind == "multimodal":
        # Published checkpoints have a level that Transformers now leaves out, and vLLM needs.
        shard = folder / "model.safetensors"
        tensors = load(shard.read_bytes()).items()
        tower = re.compile(r"(?<=vision_tower\.)(?!vision_model)")
        save_file({tower.sub("vision_model.", name): tensor for name, tensor in tensors}, shard)
        size = _VISION["image_size"]
        images = transformers.CLIPImageProcessor(size={"shortest_edge": size}, crop_size=size)
        transformers.LlavaProcessor(
            images,
            transformers.AutoTokenizer.from_pretrained(folder),
            patch_size=_VISION["patch_size"],
            vision_feature_select_strategy="default",
            image_token="511",
            num_additional_image_tokens=1,
        ).save_pretrained(folder)
