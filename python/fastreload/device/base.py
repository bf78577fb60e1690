"""What every device offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch

from fastreload import _core, machine
from fastreload.checkpoint.catalog import Catalog

STAGING_BYTES = 256 << 20
_MIN_STAGING_BYTES = 4096
#: More than this many copying threads only contend for memory.
_MAX_THREADS = 16


class Use(Enum):
    """What a consumer does with a tensor."""

    #: It holds the tensor for as long as it likes, on the device.
    KEEP = auto()
    #: It copies all of the tensor to the device soon, and checks the files afterwards.
    COPY = auto()
    #: The same, but it may copy only a part, or hold the tensor for a while first.
    SLICE = auto()


class Limits:
    """What one process may use."""

    def __init__(
        self, staging_bytes: int = STAGING_BYTES, local_ranks: int = 1, threads: int | None = None
    ) -> None:
        self.staging_bytes = staging_bytes
        #: Processes on this host that read at the same time.
        self.local_ranks = local_ranks
        #: How many copy at once. Unless it is given, it is this process's share of the cores.
        self.threads = threads or min(machine.cores_for_one_of(local_ranks), _MAX_THREADS)

    @property
    def direct(self) -> bool:
        """Whether reads may bypass the page cache, through which ranks share each page."""
        return self.local_ranks == 1


@dataclass
class Delivery:
    reader: _core.Reader
    tensors: Generator[torch.Tensor, None, None]
    #: Bytes that were read past the page cache. Known once the delivery is closed.
    uncached_bytes: int = 0


class Replayed(NamedTuple):
    #: Those of the chunks that the plan covers, among others that mean nothing.
    digests: torch.Tensor
    #: Bytes that were read past the page cache.
    uncached_bytes: int


Plans = Sequence[tuple[_core.Plan, Sequence[torch.Tensor]]]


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
    def replay(self, plans: Sequence[tuple[_core.Plan, Sequence[torch.Tensor]]]) -> list[Replayed]:
        """Write each plan to its storages."""

    def replay_checked(
        self, plans: Plans, is_right: Callable[[list[Replayed]], bool], unwritten: Set[int]
    ) -> list[Replayed]:
        """The same, but a device with a second way to write tries it unless `is_right`.

        `unwritten` has the `id` of each storage that no plan reaches, whose digests need no work.
        """
        return self.replay(plans)

    @abstractmethod
    def digests(self, storages: Sequence[torch.Tensor]) -> torch.Tensor:
        """One for each chunk of each storage, once earlier writes have finished."""

    def _reader(self, catalog: Catalog) -> _core.Reader:
        return _core.Reader(catalog.core, self.limits.threads, self.limits.direct)

    def _staging(self, share: float, wanted: int) -> _core.Staging:
        # Four times what is wanted still holds it in one batch.
        size = min(int(self.limits.staging_bytes * share), 4 * wanted)
        return _core.Staging(max(size, _MIN_STAGING_BYTES))
