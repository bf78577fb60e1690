"""Loads a tensor a few rows at a time, by repeating the copies that its loader would make."""

from collections.abc import Mapping
from math import prod

import torch

from fastreload.restore.trace import Effect, View


def can_split(effect: Effect, shape: tuple[int, ...], live: Mapping[str, torch.Tensor]) -> bool:
    """`live` has the parameters that take the checkpoint's bytes as they are."""
    row = prod(shape[1:])
    return not effect.is_computed and all(
        write.parameter in live
        and write.dtype == live[write.parameter].dtype
        and write.source is not None
        and (not isinstance(write.source, View) or _stays_in_row(write.source, row))
        for write in effect.writes
    )


def write(effect: Effect, rows: torch.Tensor, first: int, live: Mapping[str, torch.Tensor]) -> None:
    """`rows` is contiguous, and starts at row `first` of the tensor."""
    row = prod(rows.shape[1:])
    for each in effect.writes:
        target, source = each.target.within(live[each.parameter].data), each.source
        if not isinstance(source, View):
            if not first and source is not None:
                target.fill_(source)
            continue
        across, start = _across_rows(source, row), source.offset // row
        count = 1 if across is None else source.shape[across]
        low, high = max(start, first), min(start + count, first + len(rows))
        if low >= high:
            continue
        if across is not None:
            target = target.narrow(across, low - start, high - low)
        offset = (low - first) * row + source.offset % row
        target.copy_(View(target.shape, source.stride, offset).within(rows))


def _across_rows(view: View, row: int) -> int | None:
    """The view's dimension that steps from row to row."""
    steps = enumerate(zip(view.shape, view.stride, strict=True))
    return next((dim for dim, (size, stride) in steps if size > 1 and stride == row), None)


def _stays_in_row(view: View, row: int) -> bool:
    """Whether its other dimensions do."""
    across, steps = _across_rows(view, row), enumerate(zip(view.shape, view.stride, strict=True))
    reach = sum((size - 1) * stride for dim, (size, stride) in steps if dim != across)
    return view.offset % row + reach < row
