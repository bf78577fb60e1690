"""The ways to get weights through a sleep."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Device, Limits, Use, choose
from fastreload.device.cuda import Cuda
from fastreload.device.runtime import Runtime
from fastreload.restore.image import Labels
from fastreload.restore.snapshot import Snapshot, replay, take
from fastreload.restore.storages import Storages
from fastreload.restore.store import Store
from fastreload.restore.stream import Feed, stream
from fastreload.restore.trace import Trace, trace
from fastreload.restore.verbatim import Verbatim

from gpu.model import Model
from gpu.peers import PEERS, Read
from gpu.pool import Pool

LEVEL_1, REPLAY = "level 1 (pinned backup)", "replay, verified"
BY_TORCH, FEW_CPUS = "replay, copies by torch", "replay, at most 4 CPUs"


@dataclass
class Setup:
    pool: Pool
    device: Device
    #: The target and the drafter.
    models: list[Model]
    catalog: Catalog
    shards: list[Path]
    images: Path


class Method(ABC):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def save(self) -> None:  # noqa: B027 (most keep nothing)
        """What it does before the memory is given back."""

    @abstractmethod
    def restore(self) -> None:
        """What it does once the memory is there again."""

    def image_bytes(self) -> int:
        return 0


class Backup(Method):
    """Pins at its first sleep and keeps the memory, as torch does for vLLM."""

    def __init__(self, setup: Setup, stack: ExitStack) -> None:
        super().__init__(setup)
        self._stack = stack
        self._weights = [p.view(torch.uint8) for m in setup.models for p in m.parameters.values()]
        self._copies: list[torch.Tensor] = []

    def save(self) -> None:
        if not self._copies:
            pinned = [self.setup.pool.pinned(weight.nbytes) for weight in self._weights]
            self._copies = list(map(self._stack.enter_context, pinned))
        for copy, weight in zip(self._copies, self._weights, strict=True):
            copy.copy_(weight, non_blocking=True)

    def restore(self) -> None:
        for copy, weight in zip(self._copies, self._weights, strict=True):
            weight.copy_(copy, non_blocking=True)


class Unavailable(Exception):
    """A method that cannot run here."""


class Peer(Method):
    """One pass over the files serves both models."""

    def __init__(self, setup: Setup, read: Read) -> None:
        super().__init__(setup)
        self._read = read

    def restore(self) -> None:
        try:
            self._load()
        except ModuleNotFoundError as error:
            raise Unavailable(f"absent: {error}") from error
        except Exception as error:
            raise Unavailable(f"failed: {error}") from error

    def _load(self) -> None:
        for name, tensor in self._read(list(map(str, self.setup.shards)), self.setup.pool.device):
            for model in self.setup.models:
                model.load(name, tensor)
            if tensor.is_cuda:
                # A copy on the device does not block, and the peer may now reuse its buffer.
                torch.cuda.current_stream().synchronize()


class Stream(Method):
    def __init__(self, setup: Setup, use: Use) -> None:
        super().__init__(setup)
        self._use = use
        self._reads = [_trace(model, setup.catalog).reads for model in setup.models]
        self._storages = [Storages(model.parameters.items()) for model in setup.models]

    def restore(self) -> None:
        feeds = [Feed(self.setup.catalog, reads, self._use) for reads in self._reads]
        with stream(feeds, self.setup.device) as streams:
            for model, pairs in zip(self.setup.models, streams, strict=True):
                model.load_weights(pairs)
        # An engine records these after every load.
        for storages in self._storages:
            self.setup.device.digests(storages.data)


class Replay(Method):
    def __init__(self, setup: Setup, device: Device, *, by_ring: bool) -> None:
        super().__init__(setup)
        self._device, self._by_ring = device, by_ring
        self._snapshots: dict[Model, Snapshot] = {}

    def save(self) -> None:
        device, catalog = self.setup.device, self.setup.catalog
        store = Store(self.setup.images, device.limits.threads)
        for model in self.setup.models:
            if earlier := self._snapshots.get(model):
                storages, verbatim = earlier.storages, earlier.verbatim
            else:
                storages, hints = (
                    Storages(model.parameters.items()),
                    _trace(model, catalog).hints,
                )
                verbatim = Verbatim(catalog, hints, model.parameters, storages, device)
            digests = device.digests(storages.data)
            labels = Labels("bench", "target", 0, updates=False)
            self._snapshots[model] = take(storages, digests, verbatim, store, labels, earlier)

    def restore(self) -> None:
        problems = replay(list(self._snapshots.values()), self._device).problems
        if any(problems):
            raise RuntimeError(problems)
        if self._by_ring and isinstance(self._device, Cuda) and not self._device.ring_bytes:
            raise Unavailable("the ring is not in use; see the warning")

    def image_bytes(self) -> int:
        return sum(s.image.path.stat().st_size for s in self._snapshots.values() if s.image)


class Confined(Replay):
    """Its threads inherit an affinity mask, which stands for a pod's CPU quota."""

    def __init__(self, setup: Setup) -> None:
        self._cpus = sorted(os.sched_getaffinity(0))[:4]
        device = choose(setup.pool.device, Limits(threads=len(self._cpus)))
        super().__init__(setup, device, by_ring=True)

    def restore(self) -> None:
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self._cpus)
        try:
            super().restore()
        finally:
            os.sched_setaffinity(0, before)


def methods(setup: Setup, stack: ExitStack) -> Iterator[tuple[str, Method]]:
    yield LEVEL_1, Backup(setup, stack)
    for name, read in PEERS.items():
        yield name, Peer(setup, read)
    yield "stream, pinned host tensors", Stream(setup, Use.SLICE)
    yield "stream, tensors on the device", Stream(setup, Use.COPY)
    yield REPLAY, Replay(setup, setup.device, by_ring=True)
    if setup.pool.device.type == "cuda":
        by_torch = Cuda(Limits(), Runtime(setup.pool.device), use_ring=False)
        yield BY_TORCH, Replay(setup, by_torch, by_ring=False)
    yield FEW_CPUS, Confined(setup)


def _trace(model: Model, catalog: Catalog) -> Trace:
    parts = list(model.parts.values())
    stand_in = Model(parts, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device="meta"))
    return trace(stand_in.load_weights, catalog, stand_in.parameters, ())
