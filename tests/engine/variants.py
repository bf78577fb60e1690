"""Ways in which another checkpoint may differ from the one that an engine started on.

Each function edits a copy of a checkpoint in place.
"""

import json
from functools import partial

import torch
from safetensors.torch import load, save_file

SHARD = "model.safetensors"


def _edit(name, folder, **changes):
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def _config(**changes):
    return partial(_edit, "config.json", **changes)


def _resharded(folder):
    tensors = load((folder / SHARD).read_bytes())
    (folder / SHARD).unlink()
    files = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    # Savers leave a tied head out of the shards, and some still list it.
    weight_map = {"lm_head.weight": "part-0.safetensors"} | files
    _edit(f"{SHARD}.index.json", folder, weight_map=weight_map)


def _resaved(folder, dtype="auto"):
    """What `from_pretrained` and `save_pretrained` leave. They cannot load FP8 on a CPU."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        config.save_pretrained(folder)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        (folder / SHARD).unlink()
        model.save_pretrained(folder)
    # A trainer's last batch leaves this behind.
    tokenizer.backend_tokenizer.enable_truncation(9)
    tokenizer.save_pretrained(folder)


def _without_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


def _with_another_word(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"]["<tool>"] = model["vocab"].pop("511")
    _edit("tokenizer.json", folder, model=model)


def _with_other_tying(folder):
    """A tied model gets a trained head of its own, and any other loses its head."""
    tensors = load((folder / SHARD).read_bytes())
    if tensors.pop("lm_head.weight", None) is None:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)
    save_file(tensors, folder / SHARD)
    _edit("config.json", folder, tie_word_embeddings=True)


#: These leave the same model, and must never be refused.
SAME = {
    "as it is": lambda _: None,
    "resharded": _resharded,
    "resaved": _resaved,
    "resaved in float32": partial(_resaved, dtype=torch.float32),
    "a trainer's keys": _config(use_cache=False, attention_dropout=0.1, unsloth_version="1"),
    "no tokenizer": _without_tokenizer,
}
#: Those of `OTHER` that a server applies by itself.
SERVED = ("chat_template", "eos_token_id", "presence_penalty")
#: A fresh start on any of these would answer otherwise. Each has what its refusal must name.
OTHER = {
    "rope_theta": _config(rope_theta=5e5),
    "rope_": _config(rope_scaling={"rope_type": "linear", "factor": 4.0}),
    "rms_norm_eps": _config(rms_norm_eps=0.5),
    "hidden_act": _config(hidden_act="gelu"),
    "type of weights": _config(dtype="float16"),
    "vocabulary": _with_another_word,
    "chat_template": partial(_edit, "tokenizer_config.json", chat_template="{{ messages }}"),
    "eos_token_id": partial(_edit, "generation_config.json", eos_token_id=[14]),
    "presence_penalty": partial(_edit, "generation_config.json", presence_penalty=1.5),
    "tie": _with_other_tying,
}
