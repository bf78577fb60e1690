"""Turns whatever a trainer gives `update` into tensors with a checkpoint's names."""

import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import torch

from fastreload.checkpoint.catalog import Entry
from fastreload.checkpoint.files import locate
from fastreload.checkpoint.names import is_in_a_layer, unwrapped
from fastreload.client import modules
from fastreload.client.modules import Deferred, Pair, gathered, is_sharded
from fastreload.device import memory
from fastreload.errors import WakeError

Weights = torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[Pair] | str | os.PathLike[str]
Described = tuple[Entry, torch.Tensor]

_DTYPE_NAMES = {dtype: name for name, dtype in memory.DTYPES.items()}


class Opened(NamedTuple):
    role: str
    path: str | None
    #: Those of all the tensors, unless they come from a generator.
    entries: list[Entry] | None
    pairs: Iterator[Described]
    #: Whether the trainer holds every tensor anyway, so that none is made when it is drawn.
    is_held: bool = False


class Source:
    def __init__(self, role: str, weights: Weights) -> None:
        self._role, self._weights = role, weights

    def open(self, prefixes: Collection[str]) -> Opened:
        """`prefixes` are those that can only be a wrapper's."""
        weights = self._weights
        if isinstance(weights, str | os.PathLike):
            return Opened(self._role, _path(weights), None, iter(()))
        if not isinstance(weights, Iterable | torch.nn.Module) or isinstance(weights, torch.Tensor):
            raise WakeError(
                "update takes a mapping, a module, (name, tensor) pairs or a path, "
                f"not {type(weights).__name__}."
            )
        plan = self._plan
        pairs = described(plan.pairs, prefixes)
        if plan.outline is None:
            return Opened(self._role, None, None, pairs)
        outline = described(
            plan.outline, prefixes, needs_values=not isinstance(weights, torch.nn.Module)
        )
        return Opened(self._role, None, [entry for entry, _ in outline], pairs, plan.is_held)

    def may_gather(self) -> bool:
        return isinstance(self._weights, Iterator) or self._is_sharded()

    def finish_gathering(self) -> None:
        """Take part in the gathers that are left. Those of a generator are known only to it."""
        if self._is_sharded() or (self.may_gather() and _has_other_ranks()):
            deque(self._plan.pairs, maxlen=0)

    def _is_sharded(self) -> bool:
        weights = self._weights
        if isinstance(weights, torch.nn.Module):
            return any(map(is_sharded, weights.state_dict().values()))
        if isinstance(weights, list | tuple):
            return any(is_sharded(pair[-1]) for pair in weights if _is_pair(pair))
        return isinstance(weights, Mapping) and any(map(is_sharded, weights.values()))

    @cached_property
    def _plan(self) -> Deferred:
        weights = self._weights
        if isinstance(weights, torch.nn.Module):
            return modules.tensors_of(weights)
        assert not isinstance(weights, str | os.PathLike)
        given = weights.items() if isinstance(weights, Mapping) else weights
        if isinstance(weights, Mapping | list | tuple) and self._is_sharded():
            # As for a module, the embedding and the head come first.
            given = sorted(given, key=lambda pair: _is_pair(pair) and is_in_a_layer(pair[0]))
        pairs = ((pair[0], gathered(pair[1])) if _is_pair(pair) else pair for pair in given)
        outline = list(given) if isinstance(weights, Mapping | list | tuple) else None
        return Deferred(outline, pairs, outline is not None and not self._is_sharded())


def _has_other_ranks() -> bool:
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1


def _path(weights: str | os.PathLike[str]) -> str:
    if "://" in (name := os.fspath(weights)):
        raise WakeError(
            f"update reads no URL such as {name!r}; download the checkpoint and give its folder, "
            "or give a Hub id or the tensors."
        )
    return str(locate(weights).path) if os.path.lexists(weights) else name


def _is_pair(pair: object) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)


def described(
    pairs: Iterable[Pair], prefixes: Collection[str] = (), *, needs_values: bool = True
) -> Iterator[Described]:
    seen: set[str] = set()
    for pair in pairs:
        if not _is_pair(pair):
            raise WakeError(f"update needs (name, tensor) pairs, not {type(pair).__name__}.")
        name, tensor = unwrapped(pair[0], prefixes), pair[1]
        problem = "is given twice; give it once" if name in seen else None
        if problem := problem or _problem(name, tensor, needs_values):
            raise WakeError(f"Tensor {name!r} {problem}.")
        seen.add(name)
        dtype, shape = _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        # safetensors counts both halves of a byte.
        shape = (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape
        yield Entry(name, dtype, shape, 0, 0, tensor.numel() * tensor.itemsize), tensor.detach()
    if not seen:
        raise WakeError("The update names no tensor; perhaps its generator was already used.")


def _problem(name: str, tensor: object, needs_values: bool) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return f"is a {type(tensor).__name__}; give a torch tensor"
    if any(word in name for word in (".lora_A.", ".lora_B.", ".base_layer.")):
        return "is part of a PEFT layer; give update the PEFT model itself, which it merges"
    if (tensor.is_meta and needs_values) or tensor.layout != torch.strided:
        return "is a meta or sparse tensor; give its dense values"
    return None if tensor.dtype in _DTYPE_NAMES else f"is {tensor.dtype}; give a model's dtype"
