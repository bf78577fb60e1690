"""Segments: the runs of pages that storages are packed into, and that sleep as one."""

import mmap
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from fastreload.cpu import pages

_ALIGNMENT = 512
_LARGE_SEGMENT = 64 << 20
#: A small model is split too, so that its wake can run out of memory part of the way through.
_FEW_SEGMENTS = 4


@dataclass
class _Block:
    address: int
    size: int
    storage: weakref.ref[torch.UntypedStorage]

    @property
    def is_active(self) -> bool:
        storage = self.storage()
        return storage is not None and storage.data_ptr() == self.address


class Segment:
    """Takes over the memory of some storages. Their tensors and views follow."""

    def __init__(self, storages: Sequence[torch.UntypedStorage]) -> None:
        self.size = size_for(storages)
        self.is_mapped = True
        self._memory = pages.allocate(self.size)
        self._address = pages.address_of(self._memory)
        self._blocks: list[_Block] = []
        #: Ranges of offsets to set when it is next mapped: to a backup, or to one byte.
        self._contents: list[tuple[slice, torch.Tensor | int]] = []
        start = 0
        for storage in storages:
            place = pages.as_tensor(self._memory[start : start + storage.nbytes()])
            storage._swap_data_ptr_(place.untyped_storage().copy_(storage))  # type: ignore[attr-defined]
            self._blocks.append(_Block(self._address + start, _slot(storage), weakref.ref(storage)))
            start += _slot(storage)

    def unmap(self, *, keep: Collection[int] = (), fill: int | None = None) -> None:
        """Backs up the blocks at the addresses in `keep`. The rest will wake full of `fill`."""
        contents: list[tuple[slice, torch.Tensor | int]] = []
        for is_kept, neighbours in groupby(self._blocks, lambda block: block.address in keep):
            run = list(neighbours)
            start = run[0].address - self._address
            span = slice(start, start + sum(block.size for block in run))
            if is_kept:
                backup = pages.as_tensor(pages.allocate(span.stop - span.start))
                contents.append((span, backup.copy_(pages.as_tensor(self._memory[span]))))
            elif fill is not None:
                contents.append((span, fill))
        pages.unmap(self._memory)
        self._contents, self.is_mapped = contents, False

    def make_resident(self) -> None:
        """Spares the next wake the kernel's zeroing of new pages, which no GPU pays."""
        if not self.is_mapped:
            pages.make_resident(self._memory)

    def remap(self) -> None:
        pages.remap(self._memory)
        for span, content in self._contents:
            place = pages.as_tensor(self._memory[span])
            if isinstance(content, int):
                place.fill_(content)
            else:
                place.copy_(content)
        self._contents, self.is_mapped = [], True

    def active_addresses(self) -> set[int]:
        return {block.address for block in self._blocks if block.is_active}

    def snapshot(self) -> dict[str, Any]:
        """The segment as `torch.cuda.MemPool.snapshot` describes one."""
        blocks = [
            {
                "address": block.address,
                "size": block.size,
                "state": "active_allocated" if block.is_active else "inactive",
            }
            for block in self._blocks
        ]
        return {"address": self._address, "total_size": self.size, "blocks": blocks}


def size_for(storages: Iterable[torch.UntypedStorage]) -> int:
    """The size of a segment that holds these storages."""
    nbytes = sum(map(_slot, storages))
    return nbytes + -nbytes % mmap.PAGESIZE


def split(storages: Sequence[torch.UntypedStorage]) -> list[list[torch.UntypedStorage]]:
    """Groups the storages, in order, into the contents of segments."""
    enough = min(_LARGE_SEGMENT, size_for(storages) // _FEW_SEGMENTS)
    groups: list[list[torch.UntypedStorage]] = []
    filled = enough
    for storage in storages:
        if filled >= enough:
            groups.append([])
            filled = 0
        groups[-1].append(storage)
        filled += _slot(storage)
    return groups


def _slot(storage: torch.UntypedStorage) -> int:
    return storage.nbytes() + -storage.nbytes() % _ALIGNMENT
