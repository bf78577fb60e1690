"""The stand-in for vLLM's `CuMemAllocator`: tagged pools of segments on a device of some size."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fastreload.cpu import pages, segments
from fastreload.cpu.ledger import Ledger
from fastreload.cpu.segments import Segment

_VAST_BYTES = 1 << 50


@dataclass
class Pool:
    segments: list[Segment] = field(default_factory=list)

    def snapshot(self) -> list[dict[str, Any]]:
        return [segment.snapshot() for segment in self.segments]


class Allocator:
    """Without a ledger, the device has no limit."""

    def __init__(self, ledger: Ledger | None = None) -> None:
        #: The pools of each tag, in the shape that `CuMemAllocator` gives them.
        self.allocator_and_pools: dict[str, list[tuple[Pool, None]]] = {}
        self._ledger = ledger
        self._total = self._unmapped = 0

    def adopt(self, tag: str, storages: Sequence[torch.UntypedStorage]) -> None:
        """Moves the storages into a new pool, or none of them if they do not fit."""
        groups = segments.split(storages)
        nbytes = sum(map(segments.size_for, groups))
        if self._ledger:
            self._ledger.take(nbytes)
        self._total += nbytes
        pool = Pool([Segment(group) for group in groups])
        self.allocator_and_pools.setdefault(tag, []).append((pool, None))
        pages.trim_heap()

    def segments(self, tags: Collection[str] | None = None) -> Iterator[Segment]:
        """The segments of these tags, or of all."""
        for tag, pools in self.allocator_and_pools.items():
            if tags is None or tag in tags:
                for pool, _ in pools:
                    yield from pool.segments

    def unmap(
        self, segment: Segment, *, keep: Collection[int] = (), fill: int | None = None
    ) -> None:
        """A segment that is already asleep keeps the backup that it has, or lacks."""
        if segment.is_mapped:
            segment.unmap(keep=keep, fill=fill)
            self._unmapped += segment.size
            if self._ledger:
                self._ledger.give(segment.size)

    def remap(self, segment: Segment) -> None:
        """Raises `torch.OutOfMemoryError`, and leaves the segment asleep, if it does not fit."""
        if not segment.is_mapped:
            if self._ledger:
                self._ledger.take(segment.size)
            segment.remap()
            self._unmapped -= segment.size

    def memory_info(self, device: object = None) -> tuple[int, int]:
        """Free and total bytes. A device with no limit is vast, and is this worker's alone."""
        if self._ledger:
            return self._ledger.free(), self._ledger.size
        return _VAST_BYTES - self._total + self._unmapped, _VAST_BYTES

    def get_current_usage(self) -> int:
        """The size of all pools, asleep or not."""
        return self._total

    def close(self) -> None:
        """Gives up this worker's share of the device."""
        self.allocator_and_pools.clear()
        if self._ledger:
            self._ledger.close()
            self._ledger = None
