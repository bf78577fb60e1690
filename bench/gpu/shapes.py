"""The tensors of a dense or MoE target with an MTP drafter, and the parameters they load into."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

#: "tp" is the first of two ranks of the dense model. "interleaved" is the MoE model with its gate
#: and up rows taking turns in blocks, as an H100's kernel wants them.
KINDS = ("dense", "moe", "tp", "interleaved")
BLOCK_ROWS = 32

#: The hidden sizes of real models of about 30 GB. Smaller models are narrower.
_WIDEST = {"dense": 4096, "moe": 2048}
_NARROWEST, _FEWEST_LAYERS, _EXPERTS = 32, 8, 128


class Part(NamedTuple):
    """A checkpoint's tensor. Those of one parameter follow each other in it."""

    name: str
    parameter: str
    shape: tuple[int, ...]
    #: In the checkpoint. Every parameter is bfloat16, so any other is cast and needs an image.
    dtype: torch.dtype = torch.bfloat16
    #: The dimension of which the model takes only the first half.
    halved: int | None = None
    #: Whether it takes every other block of rows, from block 0 or 1, of a place that two share.
    turn: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def layout(kind: str, nbytes: int) -> tuple[list[Part], list[Part]]:
    """The target's parts and the drafter's, in a checkpoint of at least `nbytes`."""
    if kind in ("tp", "interleaved"):
        base, change = ("dense", _halved) if kind == "tp" else ("moe", _interleaved)
        target, draft = layout(base, nbytes)
        return list(map(change, target)), list(map(change, draft))
    hidden = _WIDEST[kind]
    while hidden > _NARROWEST and _FEWEST_LAYERS * _size(list(_layer(kind, "", hidden))) > nbytes:
        hidden //= 2
    embedding = Part("model.embed_tokens.weight", "embed_tokens", (16 * hidden, hidden))
    target = [Part("lm_head.weight", "lm_head", embedding.shape), embedding]
    # Both models load the embedding.
    draft = [embedding, *_layer(kind, "mtp.layers.0", hidden)]
    left = nbytes - _size(target + draft[1:])
    for number in range(max(math.ceil(left / _size(draft[1:])), 1)):
        target += _layer(kind, f"model.layers.{number}", hidden)
    return target, draft


def _halved(part: Part) -> Part:
    if len(part.shape) == 1:
        return part
    return part._replace(halved=int(part.parameter.endswith((".o", ".down"))))


def _interleaved(part: Part) -> Part:
    is_fused = part.parameter.endswith(".gate_up")
    return part._replace(turn=int(".up_proj" in part.name)) if is_fused else part


def _size(parts: list[Part]) -> int:
    return sum(part.nbytes for part in parts)


def _layer(kind: str, layer: str, hidden: int) -> Iterator[Part]:
    yield Part(f"{layer}.norm.weight", f"{layer}.norm", (hidden,), torch.float32)
    for name, rows in (("q", hidden), ("k", hidden // 4), ("v", hidden // 4)):
        yield Part(f"{layer}.self_attn.{name}_proj.weight", f"{layer}.qkv", (rows, hidden))
    yield Part(f"{layer}.self_attn.o_proj.weight", f"{layer}.o", (hidden, hidden))
    inner = 3 * hidden if kind == "dense" else 3 * hidden // 8
    for mlp in ["mlp"] if kind == "dense" else [f"mlp.experts.{n}" for n in range(_EXPERTS)]:
        yield Part(f"{layer}.{mlp}.gate_proj.weight", f"{layer}.gate_up", (inner, hidden))
        yield Part(f"{layer}.{mlp}.up_proj.weight", f"{layer}.gate_up", (inner, hidden))
        yield Part(f"{layer}.{mlp}.down_proj.weight", f"{layer}.down", (hidden, inner))
