"""Describes a copy from a checkpoint's tensor to a parameter as rows of bytes at even steps."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch


class Rows(NamedTuple):
    """Runs of `nbytes`. A step is the distance from one run's start to the next one's."""

    tensor_start: int
    parameter_start: int
    nbytes: int
    rows: int = 1
    tensor_step: int = 0
    parameter_step: int = 0


class Hint(NamedTuple):
    """Bytes that a load copies verbatim from a checkpoint's tensor to a parameter, as in `Rows`."""

    tensor: str
    tensor_start: int
    parameter: str
    parameter_start: int
    nbytes: int
    rows: int = 1
    tensor_step: int = 0
    parameter_step: int = 0

    @property
    def tensor_end(self) -> int:
        return self.tensor_start + (self.rows - 1) * self.tensor_step + self.nbytes

    @property
    def parameter_end(self) -> int:
        return self.parameter_start + (self.rows - 1) * self.parameter_step + self.nbytes


def rows_of(source: torch.Tensor, target: torch.Tensor) -> Iterator[Rows]:
    """Describe a copy between views of one shape and dtype, counting from their storages' starts.

    A copy that transposes or repeats its source gives nothing.
    """
    size = source.itemsize
    starts = int(source.storage_offset()) * size, int(target.storage_offset()) * size
    if source.is_contiguous() and target.is_contiguous():
        yield Rows(*starts, target.nbytes)
        return
    (nbytes, *_), *outer = _axes(source, target)
    if not target.numel() or nbytes == size or any(min(steps) < nbytes for _, *steps in outer):
        return
    # The longest axis gives the rows. Any others, such as that of the experts, are spelled out.
    longest, *others = sorted(outer, reverse=True) or [(1, 0, 0)]
    for places in product(*(range(count) for count, _, _ in others)):
        steps = [(n * axis[1], n * axis[2]) for n, axis in zip(places, others, strict=True)]
        tensor_start, parameter_start = map(sum, zip(starts, *steps, strict=True))
        yield Rows(tensor_start, parameter_start, nbytes, *longest)


def _axes(source: torch.Tensor, target: torch.Tensor) -> list[tuple[int, int, int]]:
    """Return the count and both steps of each axis, from the bytes outwards, joined if they can."""
    size = source.itemsize
    axes = [(size, 1, 1)]
    for to, of, count in sorted(zip(target.stride(), source.stride(), target.shape, strict=True)):
        inner, inner_of, inner_to = axes[-1]
        if (of * size, to * size) == (inner * inner_of, inner * inner_to):
            axes[-1] = inner * count, inner_of, inner_to
        elif count > 1:
            axes.append((count, of * size, to * size))
    return axes
