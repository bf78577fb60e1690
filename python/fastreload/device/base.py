"""What every device offers."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

import torch

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog

STAGING_BYTES = 256 << 20
_MIN_STAGING_BYTES = 4096
#: More than this many copying threads only contend for memory.
_MAX_THREADS = 16

#: What the consumer does with a tensor:
#: - "keep": holds it for as long as it likes, on the device.
#: - "copy": copies all of it to the device soon, and checks the files afterwards.
#: - "slice": the same, but it may copy only a part, or hold it for a while first.
Use = Literal["keep", "copy", "slice"]


def checked_staging_bytes(value: object) -> int:
    if type(value) is not int or not _MIN_STAGING_BYTES <= value < 1 << 48:
        raise ValueError(
            f"staging_bytes must be a whole number of bytes from {_MIN_STAGING_BYTES} up, "
            f"not {value!r}"
        )
    return value


@dataclass(frozen=True)
class Limits:
    """What one process may use."""

    staging_bytes: int = STAGING_BYTES
    #: Processes on this host that read at the same time.
    local_ranks: int = 1

    @property
    def threads(self) -> int:
        return min(max(_core.cores() // self.local_ranks, 1), _MAX_THREADS)


@dataclass
class Delivery:
    reader: _core.Reader
    tensors: Generator[torch.Tensor, None, None]
    #: Bytes that were read past the page cache. Known once the delivery is closed.
    uncached_bytes: int = 0


class Device(ABC):
    """A storage is given as a flat tensor of bytes, and digests as an int64 tensor on the host."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    @abstractmethod
    def receive(
        self, catalog: Catalog, order: list[int], use: Use, share: float = 1.0
    ) -> AbstractContextManager[Delivery]:
        """Start reading the tensors numbered in `order`, with this share of the staging."""

    @abstractmethod
    def replay(
        self, plans: Sequence[tuple[_core.Plan, Sequence[torch.Tensor]]]
    ) -> tuple[list[torch.Tensor], int]:
        """Write each plan to its storages.

        Returns the digests of the chunks that each plan covers, among others that mean
        nothing, and the bytes that were read past the page cache.
        """

    @abstractmethod
    def digests(self, storages: Sequence[torch.Tensor]) -> torch.Tensor:
        """One for each chunk of each storage, once earlier writes have finished."""

    def _reader(self, catalog: Catalog) -> _core.Reader:
        # Ranks that stream the same bytes share them through the page cache.
        return _core.Reader(catalog.core, self.limits.threads, self.limits.local_ranks == 1)

    def _staging(self, share: float, wanted: int) -> _core.Staging:
        # Four times what is wanted still holds it in one batch.
        size = min(int(self.limits.staging_bytes * share), 4 * wanted)
        return _core.Staging(max(size, _MIN_STAGING_BYTES))
