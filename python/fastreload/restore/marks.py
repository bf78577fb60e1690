"""Finds out which storages nobody has written, whichever way they would have done it.

Woken memory holds anything at all, so its contents alone cannot tell. Marks are put in it,
and a mark that is still there later was not written over.
"""

from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import gcd

import torch

from fastreload.restore.padding import Padding
from fastreload.restore.parts import Part
from fastreload.restore.storages import Storages

#: Signalling NaNs. Arithmetic on one changes its bits and leaves a NaN, which no weight is. So a
#: delta that is added to memory which nobody restored shows, and does not pass for a weight.
_NANS = {
    torch.bfloat16: (torch.int16, 0x7F89),
    torch.float16: (torch.int16, 0x7C89),
    torch.float32: (torch.int32, 0x7F89_7F89),
    torch.float64: (torch.int64, 0x7FF1_7F89_7F89_7F89),
}
#: For other dtypes, by width. A mark is as wide as it can be, since real bytes may equal it.
_PATTERNS = {
    8: (torch.int64, 0x7FF5_7FDA_7FE3_7FC9),
    4: (torch.int32, 0x7FE3_7FC9),
    2: (torch.int16, 0x7FC9),
    1: (torch.uint8, 0x7F),
}
#: Marks to a storage, so that one missing part of a fused tensor or one expert shows...
_MARKS_PER_STORAGE = 1024
#: ...and the widest gap between two.
_MAX_GAP = 64 << 10


class _Slots:
    """Evenly spaced words of one storage."""

    def __init__(self, data: torch.Tensor, dtype: torch.dtype) -> None:
        # Small storages may be a few scales of four bytes, each loaded on its own.
        widest = 8 if data.nbytes > 64 else min(gcd(4, int(data.storage_offset())), data.nbytes)
        pattern = _PATTERNS[next(width for width in _PATTERNS if width <= widest)]
        self._float = dtype if dtype in _NANS else None
        self._word, self._mark = _NANS.get(dtype, pattern)
        self._words = self._within(data)
        self._marks = self._words.new_full((1,), self._mark)
        self._chosen: torch.Tensor | slice = slice(None)

    def choose(self, loaded: torch.Tensor) -> None:
        """Keep only the slots whose bytes are all set in `loaded`."""
        all_set = 0xFF if self._word is torch.uint8 else -1
        self._chosen = (self._within(loaded) == all_set).nonzero().flatten()

    def fill(self) -> None:
        self._words[self._chosen] = self._mark

    def check(self) -> tuple[bool, bool]:
        """Return whether some slot holds no weight yet, and whether any has changed."""
        words = self._words[self._chosen]
        if len(words) and torch.equal(words, self._marks.expand(len(words))):
            return True, False
        marked = words == self._mark
        void = words.view(self._float).isnan() if self._float else marked
        return bool(void.any()), not marked.all()

    def _within(self, data: torch.Tensor) -> torch.Tensor:
        width = self._word.itemsize
        data = data[-int(data.storage_offset()) % width :]
        words = data[: data.nbytes // width * width].view(self._word)
        # An odd step, so that the marks do not all fall in one column of a matrix.
        return words[:: min(len(words) // _MARKS_PER_STORAGE, _MAX_GAP // width) | 1]


class Marks:
    def __init__(
        self,
        storages: Storages,
        dtypes: Mapping[int, torch.dtype],
        padding: Padding,
        spared: Collection[int],
        written: Collection[int],
        threads: int,
        parts: Iterable[Part] = (),
    ) -> None:
        """Mark all that a load writes, but in the `spared` and the already `written` storages.

        The `parts` of spared storages are marked all the same.
        """
        self._slots = [
            (part.storage, _Slots(part.within(storages), dtypes[part.storage]))
            for part in _joined(parts)
        ]
        for number in set(range(len(storages.sizes))).difference(spared, padding.untouched):
            data = storages.data[number]
            self._slots.append((number, slots := _Slots(data, dtypes[number])))
            if number in padding.padded:
                # Its own bytes are worth nothing, so they can serve as the map of it.
                loaded = torch.zeros_like(data) if number in written else data.zero_()
                for region in padding.loaded(number, loaded):
                    region.fill_(0xFF)
                slots.choose(loaded)
        padding.reset(skip={*spared, *written})
        # In host memory this is the first touch of each page, which costs as much as a wake.
        empty = [(storages.data[n].is_cpu, slots) for n, slots in self._slots if n not in written]
        # The threads share one iterator, since a future for each storage costs more than its marks.
        on_host = iter([slots for is_on_host, slots in empty if is_on_host])
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: list(map(_Slots.fill, on_host)), range(threads)))
        for is_on_host, slots in empty:
            if not is_on_host:
                slots.fill()

    def check(self) -> tuple[frozenset[int], frozenset[int]]:
        """Return the storages that are not fully written, and those that are at least partly."""
        found = [(number, *slots.check()) for number, slots in self._slots]
        return (
            frozenset(number for number, is_void, _ in found if is_void),
            frozenset(number for number, _, is_touched in found if is_touched),
        )


def _joined(parts: Iterable[Part]) -> list[Part]:
    """Join neighbours, since each costs a wait for the device."""
    joined: list[Part] = []
    for part in sorted(parts):
        if joined and (joined[-1].storage, joined[-1].end) == (part.storage, part.start):
            part = joined.pop()._replace(end=part.end)
        joined.append(part)
    return joined
