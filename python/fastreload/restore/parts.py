"""Finds which tensors of a checkpoint a trainer has changed, even inside a fused parameter."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch

from fastreload._core import CHUNK
from fastreload.device import Device
from fastreload.restore.storages import Storages, address
from fastreload.restore.trace import Regions, View


class Part(NamedTuple):
    """The bytes that one region of a parameter has in a storage, or else all of the storage."""

    storage: int
    start: int
    end: int
    region: tuple[str, View] | None = None

    def within(self, storages: Storages) -> torch.Tensor:
        return storages.data[self.storage][self.start : self.end]


def cut(storages: Storages, parameters: Mapping[str, torch.Tensor], regions: Regions) -> list[Part]:
    """A storage stays whole unless it has several regions, each without gaps and none shared."""
    found: dict[int, list[Part]] = defaultdict(list)
    whole = set()
    for name, views in regions.items():
        parameter = parameters[name]
        if (number := storages.numbers.get(address(parameter))) is None:
            continue
        for view, nbytes in views.items():
            if count := prod(view.shape):
                steps = zip(view.shape, view.stride, strict=True)
                if 1 + sum((size - 1) * step for size, step in steps) != count:
                    whole.add(number)
                start = int(parameter.storage_offset()) * parameter.itemsize
                start += view.offset * (nbytes // count)
                found[number].append(Part(number, start, start + nbytes, (name, view)))
    parts = []
    for number, size in enumerate(storages.sizes):
        own = sorted(found[number])
        is_cut = len(own) > 1 and all(a.end <= b.start for a, b in pairwise(own))
        parts += own if is_cut and number not in whole else [Part(number, 0, size)]
    return parts


def chunks_of(parts: Iterable[Part], storages: Storages) -> torch.Tensor:
    """Mark the chunks that have any byte of these parts."""
    chunks = storages.chunks_of(())
    for part in parts:
        first = storages.first_chunks[part.storage]
        chunks[first + part.start // CHUNK : first - (-part.end // CHUNK)] = True
    return chunks


class Changes(NamedTuple):
    """What a sleep has not saved: whole storages, and parts of others."""

    storages: frozenset[int]
    parts: frozenset[Part]

    def outside(self, storages: Collection[int]) -> "Changes":
        parts = frozenset(part for part in self.parts if part.storage not in storages)
        return Changes(self.storages.difference(storages), parts)

    def with_whole(self, storages: Collection[int]) -> "Changes":
        return Changes(self.storages.union(storages), self.outside(storages).parts)

    def unwanted(self, storages: Storages) -> torch.Tensor:
        """Mark the chunks that hold nothing else."""
        chunks = storages.chunks_of(self.storages)
        for part in self.parts:
            first = storages.first_chunks[part.storage]
            chunks[first - (-part.start // CHUNK) : first + part.end // CHUNK] = True
        return chunks


class Baseline:
    """The digests that each part had after a load."""

    def __init__(self, parts: list[Part], storages: Storages, device: Device) -> None:
        self.parts, self._device = parts, device
        self._layout = storages.names, storages.sizes
        self._digests: dict[Part, torch.Tensor] = {}
        self.record(storages, range(len(storages.sizes)))

    def fits(self, storages: Storages) -> bool:
        return self._layout == (storages.names, storages.sizes)

    def record(self, storages: Storages, numbers: Collection[int]) -> None:
        """Note what these storages hold now."""
        parts = [part for part in self.parts if part.storage in numbers]
        self._digests.update(zip(parts, self._live(parts, storages), strict=True))

    def changed(self, storages: Storages) -> set[Part]:
        """Training shows in a part's first chunk as a rule, and then the rest is not read."""
        heads = [part._replace(end=min(part.end, part.start + CHUNK)) for part in self.parts]
        firsts = self._device.digests([head.within(storages) for head in heads]).tolist()
        pairs = zip(self.parts, firsts, strict=True)
        changed = {part for part, first in pairs if first != int(self._digests[part][0])}
        rest = [p for p in self.parts if p not in changed and p.end - p.start > CHUNK]
        for part, digests in zip(rest, self._live(rest, storages), strict=True):
            if not torch.equal(digests, self._digests[part]):
                changed.add(part)
        return changed

    def _live(self, parts: list[Part], storages: Storages) -> list[torch.Tensor]:
        digests = self._device.digests([part.within(storages) for part in parts])
        counts = [-((part.start - part.end) // CHUNK) for part in parts]
        return list(digests.split(counts)) if parts else []
