"""Weights on a GPU: files to pinned staging to the device, with all three at work at once.

A replay goes through the core's ring. Streams, and replays that the ring fails, go through torch.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence, Set
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby, islice

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.device import memory
from fastreload.device.base import Delivery, Device, Limits, Plans, Replayed, Use
from fastreload.device.runtime import Event, Runtime
from fastreload.errors import CheckpointError, Error, sentence

#: Batches that are on their way to the device ahead of the consumer.
_BATCHES_AHEAD = 4

_Items = list[tuple[int, int, int, int]]


class _Gate:
    """Keeps a stream's blocks out of the pool until the device has finished reading them."""

    def __init__(self, stream: _core.Stream) -> None:
        self._stream = stream
        self._busy: deque[tuple[Event, object]] = deque()

    def hold(self, blocks: object, until: Event) -> None:
        self._busy.append((until, blocks))

    def next(self) -> tuple[_core.Block, _Items] | None:
        while self._busy and (self._busy[0][0].query() or self._stream.is_starved()):
            self._busy.popleft()[0].synchronize()
        return self._stream.next()


class _Held:
    """Counts the device scratch behind the tensors that a consumer has not let go."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes: dict[StorageWeakRef, int] = {}

    def is_too_much_with(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        if (reference := StorageWeakRef(storage)) in self._sizes:
            return False
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        self._sizes[reference] = storage.nbytes()
        return sum(self._sizes.values()) > self._limit


class Cuda(Device):
    """Without `use_ring`, replays take the torch path from the start."""

    def __init__(self, limits: Limits, runtime: Runtime, *, use_ring: bool = True) -> None:
        super().__init__(limits)
        self._runtime = runtime
        self._warned = False
        self._may_use_ring = use_ring
        self._ring: _core.Ring | None = None

    @property
    def ring_bytes(self) -> int:
        """The host memory that stays pinned between wakes. It is 0 on the torch path."""
        return self._ring.size if self._ring else 0

    @contextmanager
    def receive(
        self, catalog: Catalog, order: list[int], use: Use, share: float = 1.0
    ) -> Iterator[Delivery]:
        reader, entries = self._reader(catalog), catalog.entries
        sizes = [entries[number].nbytes for number in order]
        staging, largest = self._staging(share, sum(sizes)), max(sizes, default=0)
        # The consumer's last tensor and the one that it asks for. As much again is on its way.
        may_hold = 2 * largest + staging.size
        on_device = use is Use.KEEP or (
            use is Use.COPY and self._runtime.free_bytes() > 2 * may_hold
        )
        stack, streams = ExitStack(), list[_core.Stream]()

        def start(order: list[int], on_device: bool) -> Generator[torch.Tensor, None, None]:
            lend = _core.Lend.NEVER if on_device else _core.Lend.OVERFLOW
            streams.append(reader.stream(order, staging, lend=lend, split=on_device))
            if on_device and use is Use.COPY:
                stack.callback(self._runtime.release_scratch)
            gate = stack.enter_context(self._pinned(staging, streams[-1]))
            hand_over = self._on_device if on_device else self._on_host
            return stack.enter_context(closing(hand_over(gate, entries)))

        def bounded(tensors: Iterator[torch.Tensor]) -> Generator[torch.Tensor, None, None]:
            """A model that keeps its tensors gets the rest on the host, or it would fill a GPU."""
            held = _Held(may_hold)
            for given, tensor in enumerate(tensors):
                if held.is_too_much_with(tensor):
                    del tensor
                    stack.close()
                    # What the model holds now is free only when it has finished.
                    stack.callback(self._runtime.release_scratch)
                    yield from start(order[given:], on_device=False)
                    return
                yield tensor

        with stack:
            tensors = start(order, on_device)
            with closing(bounded(tensors) if on_device and use is Use.COPY else tensors) as given:
                delivery = Delivery(reader, given)
                yield delivery
            delivery.uncached_bytes = streams[-1].close()

    def replay(self, plans: Plans) -> list[Replayed]:
        return self.replay_checked(plans, lambda _: True, set())

    def replay_checked(
        self, plans: Plans, is_right: Callable[[list[Replayed]], bool], unwritten: Set[int]
    ) -> list[Replayed]:
        """The ring is given up for good only where torch succeeds with the same files."""
        fault = None

        def digested(uncached: list[int]) -> list[Replayed]:
            digests = [self.digests(storages, unwritten) for _, storages in plans]
            return list(map(Replayed, digests, uncached))

        try:
            if (uncached := self._replay_by_ring(plans)) is not None:
                if is_right(replayed := digested(uncached)):
                    return replayed
                fault = "they gave wrong bytes, which the digests caught"
        except CheckpointError:
            raise
        except Exception as error:
            fault = sentence(error)
        replayed = digested(self._replay_by_torch(plans))
        if fault and is_right(replayed):
            self._ring, self._may_use_ring = None, False
            warnings.warn(
                f"Copies through the CUDA driver failed ({fault}). Wakes now copy through "
                "torch, which is slower.",
                stacklevel=2,
            )
        return replayed

    def _replay_by_ring(self, plans: Plans) -> list[int] | None:
        """Return each plan's uncached bytes, or `None` if no ring can reach all storages."""
        if not (ring := self._open_ring()):
            return None
        placed = []
        for plan, storages in plans:
            places = []
            for storage in storages:
                if (address := self._runtime.address(storage)) is not None:
                    places.append((address, storage.nbytes))
                elif storage.is_cpu:
                    places += memory.capsules([storage])
                else:
                    return None
            placed.append((plan, places))
        # The storages may have writes queued on other streams.
        self._runtime.synchronize()
        return ring.replay(placed, self.limits.threads, self.limits.direct)

    def _open_ring(self) -> _core.Ring | None:
        if self._may_use_ring and not self._ring:
            try:
                self._ring = self._runtime.ring(self.limits.staging_bytes, self.limits.threads)
            except Error as error:
                self._warn_once(f"Wakes copy to the GPU through torch, which is slower: {error}.")
            self._may_use_ring = self._ring is not None
        return self._ring

    def _warn_once(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(text, stacklevel=3)

    def _replay_by_torch(self, plans: Plans) -> list[int]:
        # The storages may have writes queued on other streams.
        self._runtime.synchronize()
        total = max(sum(plan.nbytes for plan, _ in plans), 1)
        with ExitStack() as stack:
            streams, turns = [], deque[tuple[_Gate, Sequence[torch.Tensor]]]()
            for plan, storages in plans:
                # Half is shared evenly, so that a small drafter still has large batches.
                staging = self._staging((plan.nbytes / total + 1 / len(plans)) / 2, plan.nbytes)
                streams.append(plan.stream(staging, self.limits.threads, self.limits.direct))
                turns.append((stack.enter_context(self._pinned(staging, streams[-1])), storages))
            while turns:
                if self._write_batch(*turns[0]):
                    turns.rotate()
                else:
                    turns.popleft()
            return [stream.close() for stream in streams]

    def digests(
        self, storages: Sequence[torch.Tensor], unwanted: Set[int] = frozenset()
    ) -> torch.Tensor:
        """Those of a table in host memory take long, so they are zeros if it is `unwanted`."""
        self._runtime.synchronize()
        found = [memory.words(bytearray())]
        for on_device, run in groupby(storages, self._runtime.can_digest):
            if on_device:
                found.append(self._runtime.digests(list(run)))
                continue
            # One at a time, since `cpu` may have to copy.
            for data in run:
                if id(data) in unwanted:
                    found.append(found[0].new_zeros(-(-data.nbytes // _core.CHUNK)))
                else:
                    found.append(memory.digests([data.cpu()], self.limits.threads))
        return torch.cat(found)

    @contextmanager
    def _pinned(self, staging: _core.Staging, stream: _core.Stream) -> Iterator[_Gate]:
        """Pins while the first reads are already running."""
        with closing(stream), ExitStack() as stack:
            # Named here, so that its blocks outlive the wait below.
            gate = _Gate(stream)
            if self._runtime.pin(staging.address, staging.size):
                stack.callback(self._runtime.unpin, staging.address)
            else:
                self._warn_once(
                    f"The driver refused to pin {staging.size:,} bytes, so copies to the GPU "
                    "are slower. Raise the limit on locked memory, or lower staging_bytes."
                )
            stack.callback(self._runtime.synchronize)
            yield gate

    def _write_batch(self, gate: _Gate, storages: Sequence[torch.Tensor]) -> bool:
        if (batch := gate.next()) is None:
            return False
        block, items = batch
        host = block.buffer()
        pairs = [
            (storages[storage][start : start + size], memory.raw(host, at, size))
            for storage, start, at, size in items
        ]
        gate.hold(block, self._runtime.copy(pairs))
        return True

    def _on_host(self, gate: _Gate, entries: list[Entry]) -> Generator[torch.Tensor, None, None]:
        """Pinned tensors, or the files' own pages while the consumer keeps all the staging.

        The consumer may let a tensor go while its own copy is still running.
        """
        released: list[_core.Block] = []
        while True:
            if count := len(released):
                gate.hold([released.pop() for _ in range(count)], self._runtime.computed())
            if (batch := gate.next()) is None:
                return
            block, items = batch
            host = block.buffer()
            weakref.finalize(host, released.append, block)
            for number, _, at, _ in items:
                yield memory.tensor(host, at, entries[number])
            del batch, block, host

    def _on_device(self, gate: _Gate, entries: list[Entry]) -> Generator[torch.Tensor, None, None]:
        """Tensors in device scratch, copied a few batches before they are asked for."""
        uploads = self._uploads(gate, entries)
        ahead = deque(islice(uploads, _BATCHES_AHEAD))
        consumed: deque[Event] = deque()
        while ahead:
            arrived, tensors = ahead.popleft()
            self._runtime.compute_after(arrived)
            while tensors:
                yield memory.typed(*tensors.popleft())
            # Scratch is free only once the device has read it, so the host must not run far ahead.
            consumed.append(self._runtime.computed())
            if len(consumed) > _BATCHES_AHEAD:
                consumed.popleft().synchronize()
            ahead.extend(islice(uploads, 1))

    def _uploads(
        self, gate: _Gate, entries: list[Entry]
    ) -> Iterator[tuple[Event, deque[tuple[torch.Tensor, Entry]]]]:
        """For each batch: the end of its copies, and the bytes of the tensors that it completes."""
        partial: dict[int, torch.Tensor] = {}
        for block, items in iter(gate.next, None):
            host = block.buffer()
            pairs, complete = [], deque[tuple[torch.Tensor, Entry]]()
            whole = [(at, size) for n, _, at, size in items if size == entries[n].nbytes]
            # Whole tensors go in one copy, which keeps their alignment.
            low = min((at for at, _ in whole), default=0) // 16 * 16
            span = max((at + size for at, size in whole), default=0) - low
            scratch = self._runtime.scratch(span)
            pairs.append((scratch, memory.raw(host, low, span)))
            for number, start, at, size in items:
                entry = entries[number]
                if size == entry.nbytes:
                    complete.append((scratch[at - low : at - low + size], entry))
                    continue
                if not start:
                    partial[number] = self._runtime.scratch(entry.nbytes)
                pairs.append((partial[number][start : start + size], memory.raw(host, at, size)))
                if start + size == entry.nbytes:
                    complete.append((partial.pop(number), entry))
            arrived = self._runtime.copy(pairs)
            gate.hold(block, arrived)
            del block, host, pairs, scratch
            yield arrived, complete
