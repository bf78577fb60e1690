"""Weights on a GPU: files to pinned staging to the device, with all three at work at once."""

import warnings
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby, islice

import torch

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.device import memory
from fastreload.device.base import Delivery, Device, Limits, Replayed, Use
from fastreload.device.runtime import Event, Runtime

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


class Cuda(Device):
    def __init__(self, limits: Limits, runtime: Runtime) -> None:
        super().__init__(limits)
        self._runtime = runtime
        self._warned = False

    @contextmanager
    def receive(
        self, catalog: Catalog, order: list[int], use: Use, share: float = 1.0
    ) -> Iterator[Delivery]:
        reader, entries = self._reader(catalog), catalog.entries
        sizes = [entries[number].nbytes for number in order]
        staging = self._staging(share, sum(sizes))
        # The consumer's last tensor, the one it asks for, and the one on its way.
        room = 3 * max(sizes, default=0) + staging.size
        on_device = use is Use.KEEP or (use is Use.COPY and self._runtime.free_bytes() > room)
        lend = _core.Lend.NEVER if on_device else _core.Lend.OVERFLOW
        stream = reader.stream(order, staging, lend=lend, split=on_device)
        with ExitStack() as stack:
            if on_device and use is Use.COPY:
                stack.callback(self._runtime.release_scratch)
            gate = stack.enter_context(self._pinned(staging, stream))
            hand_over = self._on_device if on_device else self._on_host
            delivery = Delivery(reader, stack.enter_context(closing(hand_over(gate, entries))))
            yield delivery
            delivery.uncached_bytes = stream.close()

    def replay(self, plans: Sequence[tuple[_core.Plan, Sequence[torch.Tensor]]]) -> list[Replayed]:
        # The storages may have writes queued on other streams.
        self._runtime.synchronize()
        total = max(sum(plan.nbytes for plan, _ in plans), 1)
        with ExitStack() as stack:
            streams, turns = [], deque[tuple[_Gate, Sequence[torch.Tensor]]]()
            for plan, storages in plans:
                # Half is shared evenly, so that a small drafter still has large batches.
                staging = self._staging((plan.nbytes / total + 1 / len(plans)) / 2, plan.nbytes)
                streams.append(plan.stream(staging, self.limits.threads))
                turns.append((stack.enter_context(self._pinned(staging, streams[-1])), storages))
            while turns:
                if self._write_batch(*turns[0]):
                    turns.rotate()
                else:
                    turns.popleft()
            uncached = [stream.close() for stream in streams]
        digests = [self.digests(storages) for _, storages in plans]
        return list(map(Replayed, digests, uncached))

    def digests(self, storages: Sequence[torch.Tensor]) -> torch.Tensor:
        self._runtime.synchronize()
        found = [memory.words(bytearray())]
        for on_device, run in groupby(storages, self._runtime.can_digest):
            if on_device:
                found.append(self._runtime.digests(list(run)))
            else:
                # Such as offloaded weights. One at a time, since `cpu` may have to copy.
                found += [memory.digests([data.cpu()], self.limits.threads) for data in run]
        return torch.cat(found)

    @contextmanager
    def _pinned(self, staging: _core.Staging, stream: _core.Stream) -> Iterator[_Gate]:
        """Pins while the first reads are already running."""
        with closing(stream), ExitStack() as stack:
            # Named here, so that its blocks outlive the wait below.
            gate = _Gate(stream)
            if self._runtime.pin(staging.address, staging.size):
                stack.callback(self._runtime.unpin, staging.address)
            elif not self._warned:
                self._warned = True
                warnings.warn(
                    f"The driver refused to pin {staging.size:,} bytes, so copies to the GPU "
                    "are slower. Raise the limit on locked memory, or lower staging_bytes.",
                    stacklevel=2,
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
