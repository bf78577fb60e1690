"""Weights in host memory, which the core writes and digests by itself."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog
from fastreload.device import memory
from fastreload.device.base import Delivery, Device, Use


class Host(Device):
    @contextmanager
    def receive(
        self, catalog: Catalog, order: list[int], use: Use, share: float = 1.0
    ) -> Iterator[Delivery]:
        reader, entries = self._reader(catalog), catalog.entries
        staging = self._staging(share, sum(entries[number].nbytes for number in order))
        stream = reader.stream(order, staging, "never" if use == "keep" else "cached", split=False)
        delivery = Delivery(reader, memory.tensors(stream, entries))
        with closing(stream), closing(delivery.tensors):
            yield delivery
            delivery.uncached_bytes = stream.close()

    def replay(
        self, plans: Sequence[tuple[_core.Plan, Sequence[torch.Tensor]]]
    ) -> tuple[list[torch.Tensor], int]:
        placed = [(plan, [data.data_ptr() for data in storages]) for plan, storages in plans]
        digests, uncached_bytes = _core.replay(placed, self.limits.threads)
        return [memory.words(packed) for packed in digests], uncached_bytes

    def digests(self, storages: Sequence[torch.Tensor]) -> torch.Tensor:
        return memory.digests(storages, self.limits.threads)
