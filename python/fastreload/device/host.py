"""Weights in host memory, which the core writes and digests by itself."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog
from fastreload.device import memory
from fastreload.device.base import Delivery, Device, Replayed, Use


class Host(Device):
    @contextmanager
    def receive(
        self, catalog: Catalog, order: list[int], use: Use, share: float = 1.0
    ) -> Iterator[Delivery]:
        reader, entries = self._reader(catalog), catalog.entries
        staging = self._staging(share, sum(entries[number].nbytes for number in order))
        lend = _core.Lend.NEVER if use is Use.KEEP else _core.Lend.CACHED
        stream = reader.stream(order, staging, lend=lend, split=False)
        delivery = Delivery(reader, memory.tensors(stream, entries))
        with closing(stream), closing(delivery.tensors):
            yield delivery
            delivery.uncached_bytes = stream.close()

    def replay(self, plans: Sequence[tuple[_core.Plan, Sequence[torch.Tensor]]]) -> list[Replayed]:
        placed = [(plan, memory.capsules(storages)) for plan, storages in plans]
        done = _core.replay(placed, self.limits.threads, self.limits.direct)
        return [Replayed(memory.words(packed), uncached_bytes) for packed, uncached_bytes in done]

    def digests(self, storages: Sequence[torch.Tensor]) -> torch.Tensor:
        return memory.digests(storages, self.limits.threads)
