"""Gives every rank the values of all, in one collective where they are small."""

import pickle
from math import prod
from typing import Any, TypeVar

import torch

from fastreload.engine.internals import parallel_state

T = TypeVar("T")

#: The room for each rank's value. Any vote of a wake that succeeds fits.
_SLOT_BYTES = 1024


def groups() -> list[Any]:
    """Return the process groups that make up one engine."""
    tensor, pipeline = parallel_state.get_tp_group(), parallel_state.get_pp_group()
    return [tensor, parallel_state.get_pcp_group(), pipeline]


def gather(value: T, across_engines: bool) -> list[T]:
    """Return the values in the order of the ranks."""
    # Only an MoE model's data-parallel engines have a group of more than one.
    wanted = groups() + [parallel_state.get_dp_group()] * across_engines
    world = parallel_state.get_world_group()
    if world.world_size == prod(group.world_size for group in wanted):
        wanted = [world]
    values = [value]
    for group in wanted:
        if group.world_size > 1:
            values = [each for theirs in _within(group, values) for each in theirs]
    return values


def _within(group: Any, value: T) -> list[T]:
    """torch's `all_gather_object` takes two collectives, of which the first is for the sizes."""
    packed = pickle.dumps(value)
    # A pickle never starts with a zero, and `loads` stops at its end.
    own = bytearray((packed if len(packed) <= _SLOT_BYTES else b"").ljust(_SLOT_BYTES, b"\0"))
    slots = torch.empty(group.world_size, _SLOT_BYTES, dtype=torch.uint8, device="cpu")
    slot = torch.frombuffer(own, dtype=torch.uint8)
    torch.distributed.all_gather(list(slots), slot, group=group.cpu_group)
    if slots[:, 0].all():
        return [pickle.loads(theirs.tobytes()) for theirs in slots.numpy()]
    values = [value] * group.world_size
    torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values
