"""Finds out which storages nobody has written, whichever way they would have done it.

Woken memory holds anything at all, so its contents alone cannot tell. Marks are put in it,
and a mark that is still there later was not written over.
"""

from collections.abc import Collection, Iterable

import torch

from fastreload.restore.storages import Storages

#: Each is a NaN as any float of 16 bits or more, which no real weight is.
_MARKS = {
    8: (torch.int64, 0x7FF5_7FDA_7FE3_7FC9),
    4: (torch.int32, 0x7FE3_7FC9),
    2: (torch.int16, 0x7FC9),
    1: (torch.uint8, 0x7F),
}
#: Marks to a storage, so that one missing part of a fused tensor or one expert shows...
_MARKS_PER_STORAGE = 256
#: ...and the widest gap between two.
_MAX_GAP = 64 << 10


def _slots(data: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Evenly spaced words of the storage, and the mark for their width."""
    # Small storages may be a few scales of four bytes, each loaded on its own.
    widest = 8 if data.nbytes > 64 else 4
    width = next(width for width in _MARKS if width <= min(widest, data.nbytes))
    dtype, mark = _MARKS[width]
    words = data[: data.nbytes // width * width].view(dtype)
    # An odd step, so that the marks do not all fall in one column of a matrix.
    return words[:: min(len(words) // _MARKS_PER_STORAGE, _MAX_GAP // width) | 1], mark


class Marks:
    def __init__(self, storages: Storages, numbers: Iterable[int], padded: Collection[int]) -> None:
        """Marks the storages in `numbers`. Nobody is expected to write all of a `padded` one."""
        self._slots = {number: _slots(storages.data[number]) for number in numbers}
        self._under = {n: slots.clone() for n, (slots, _) in self._slots.items() if n in padded}
        self.renew()

    def renew(self, skip: Collection[int] = ()) -> None:
        for number, (slots, mark) in self._slots.items():
            if number not in skip:
                slots.fill_(mark)

    def check(self) -> tuple[list[int], list[int]]:
        """The storages that are not fully written, and those that are at least partly."""
        unwritten, touched = [], []
        for number, (slots, mark) in self._slots.items():
            left = int((slots == mark).sum())
            if left == len(slots) or (left and number not in self._under):
                unwritten.append(number)
            if left < len(slots):
                touched.append(number)
        return unwritten, touched

    def lift(self) -> None:
        """Puts back what the marks covered in padding."""
        for number, under in self._under.items():
            slots, mark = self._slots[number]
            slots.copy_(torch.where(slots == mark, under, slots))
