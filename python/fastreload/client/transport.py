"""Brings a trainer's tensors to the workers, a bounded amount at a time."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial

import torch

from fastreload.checkpoint.catalog import Entry
from fastreload.client.sources import Described
from fastreload.client.steps import Steps
from fastreload.device import fingerprint, ipc, memory
from fastreload.errors import sentence
from fastreload.restore.shared import Shared
from fastreload.worker.opening import is_tied

logger = logging.getLogger("vllm.fastreload")

Step = Callable[..., Steps]

#: Large enough to hide the cost of a call, in which vLLM's `load_weights` walks the whole model.
#: No larger, since each page costs a fault when it is first used.
_BATCH_BYTES = 128 << 20
_ALIGNMENT = 64


class Tied:
    """Fingerprints of the embedding and of a head that is tied to it, which must be equal."""

    def __init__(self, shape: list[int] | None) -> None:
        self._shape = shape
        self.fingerprints: dict[str, int] = {}

    def note_all(self, pairs: list[Described]) -> None:
        tied = {entry.name: tensor for entry, tensor in pairs if is_tied(entry, self._shape)}
        is_one = len({(tensor.data_ptr(), tensor.stride()) for tensor in tied.values()}) == 1
        self.fingerprints |= {name: 0 if is_one else fingerprint(t) for name, t in tied.items()}

    def reach(self, entries: list[Entry]) -> int:
        """Count the tensors up to the last tied one."""
        return max((n for n, e in enumerate(entries, 1) if is_tied(e, self._shape)), default=0)

    def watch(self, pairs: Iterator[Described]) -> Iterator[Described]:
        for entry, tensor in pairs:
            if is_tied(entry, self._shape):
                self.fingerprints[entry.name] = fingerprint(tensor)
            yield entry, tensor


def hand_over(step: Step, pairs: Iterator[Described], limit: float, may_change: bool) -> Steps:
    """To a worker in this process. With `may_change`, a tensor lasts until the next is drawn."""
    batch: list[Described] = []

    def send() -> Steps:
        entries, tensors = zip(*batch, strict=True)
        batch.clear()
        return step("load", entries=entries, tensors=tensors)

    size = 0
    for entry, tensor in pairs:
        size += entry.nbytes
        batch.append((entry, tensor.clone() if may_change and size <= limit else tensor))
        if size > limit:
            size = 0
            yield from send()
    return (yield from send()) if batch else {}


def share(step: Step, pairs: Iterator[Described], limit: int, may_change: bool = True) -> Steps:
    """To workers in other processes, through a GPU from the first tensor that is on one."""
    batch: list[Entry] = []

    def send() -> Steps:
        entries = [list(entry) for entry in batch]
        batch.clear()
        return (yield from outbox.post("load", entries=entries)) if entries else {}

    with closing(_Outbox(step, limit)) as outbox:
        yield from outbox.attach()
        for entry, tensor in pairs:
            if outbox.may_use_gpu and not outbox.gpu and ipc.is_on_gpu(tensor):
                yield from send()
                yield from outbox.move_to(tensor.device)
            if not outbox.has_room_for(entry):
                yield from send()
            if entry.nbytes > outbox.part_bytes:
                yield from _share_large(step, entry, tensor, outbox)
            else:
                batch.append(outbox.put(entry, tensor))
            if may_change:
                yield from outbox.deliver()
                outbox.wait_for_copies()
        yield from send()
        # The workers let go of a buffer on a GPU first, or torch could not free it.
        return (yield from outbox.attach() if outbox.gpu else outbox.deliver())


class _Outbox:
    """Where tensors are put for the workers: a buffer on a GPU, or else host memory.

    Host memory has two parts. A thread fills one of them while the workers empty the other.
    """

    def __init__(self, step: Step, nbytes: int) -> None:
        self._step, self._host, self._nbytes = step, Shared(nbytes), nbytes
        self._readers: list[str] = []
        self.gpu: ipc.Buffer | None = None
        self.may_use_gpu = True
        #: The part that is being filled, the bytes put in it, and the copies to it.
        self._part, self._filled, self._copies = 0, 0, list[Future[Entry]]()
        #: The step that reads the other part, with the copies that it must wait for.
        self._posted: tuple[Callable[[], Steps], list[Future[Entry]]] | None = None
        self._copier = ThreadPoolExecutor(1, "fastreload-share")

    @property
    def part_bytes(self) -> int:
        return self._nbytes if self.gpu else self._nbytes // 2 // _ALIGNMENT * _ALIGNMENT

    @property
    def batch_bytes(self) -> int:
        return self.part_bytes if self.gpu else min(self.part_bytes, _BATCH_BYTES)

    def has_room_for(self, entry: Entry) -> bool:
        return self._filled + entry.nbytes <= self.batch_bytes

    def attach(self) -> Steps:
        """Have the workers read host memory."""
        yield from self.deliver()
        report = yield from self._step("attach", address=self._host.address)
        self._readers = [rank["reader"] for rank in report["ranks"]]
        self._free_gpu()
        return report

    def move_to(self, device: torch.device) -> Steps:
        """Have them read a buffer on this GPU if all of them can. If not, it is not tried again."""
        yield from self.deliver()
        self._part = 0
        try:
            self.gpu = ipc.Buffer(self._nbytes, device)
            handles = self.gpu.export(self._readers)
        except RuntimeError as error:
            logger.warning("The update goes through host memory. %s", sentence(error))
            ranks = []
        else:
            report = yield from self._step("attach", address=self._host.address, handles=handles)
            ranks = report["ranks"]
        if self.gpu:
            self.gpu.settle([rank["reader"] for rank in ranks if rank["has_opened"]])
        self.may_use_gpu = bool(ranks) and all(rank["on_gpu"] for rank in ranks)
        return {} if self.may_use_gpu else (yield from self.attach())

    def put(self, entry: Entry, tensor: torch.Tensor) -> Entry:
        """Start to copy a tensor in, and return its place. It must not change until it is in."""
        entry = entry._replace(offset=self._part * self.part_bytes + self._filled)
        self._filled += entry.nbytes + -entry.nbytes % _ALIGNMENT
        if self.gpu:
            data = self.gpu.data[entry.offset : entry.offset + entry.nbytes]
            memory.typed(data, entry).copy_(tensor)
        elif tensor.is_cpu:
            self._copies.append(self._copier.submit(_put, self._host, entry, tensor))
        else:
            # Only this thread has the stream on which the trainer has computed it.
            _put(self._host, entry, tensor)
        return entry

    def post(self, step: str, **arguments: object) -> Steps:
        """End a batch with the step that reads it, and have the workers read the one before."""
        yield from self.deliver()
        take = partial(self._step, step, on_gpu=bool(self.gpu), **arguments)
        self._posted, self._filled, self._copies = (take, self._copies), 0, []
        if self.gpu:
            self.gpu.synchronize()
            return (yield from self.deliver())
        self._part = 1 - self._part
        return {}

    def deliver(self) -> Steps:
        """Have the workers read the batch that was posted. They have finished when it ends."""
        if not self._posted:
            return {}
        (take, copies), self._posted = self._posted, None
        for copy in copies:
            copy.result()
        return (yield from take())

    def wait_for_copies(self) -> None:
        while self._copies:
            self._copies.pop().result()

    def close(self) -> None:
        self._copier.shutdown(cancel_futures=True)
        self._host.close()
        self._free_gpu()

    def _free_gpu(self) -> None:
        gpu, self.gpu = self.gpu, None
        if gpu:
            gpu.close()


def _share_large(step: Step, entry: Entry, tensor: torch.Tensor, outbox: _Outbox) -> Steps:
    row = entry.nbytes // len(tensor) if tensor.dim() else entry.nbytes
    ranks = (yield from step("can_split", entry=list(entry)))["ranks"]
    if row <= outbox.part_bytes and all(rank["can_split"] for rank in ranks):
        count = max(outbox.batch_bytes // row, 1)
        for first in range(0, len(tensor), count):
            rows = tensor[first : first + count]
            part = entry._replace(shape=(len(rows), *entry.shape[1:]), nbytes=rows.nbytes)
            part = outbox.put(part, rows)
            yield from outbox.post("load_rows", entry=list(entry), part=list(part), first=first)
        return {}
    # Its loader needs all of it at once, for which a GPU may have no room.
    yield from outbox.deliver()
    with closing(Shared(entry.nbytes)) as large:
        yield from step("attach", address=large.address)
        yield from step("load", entries=[list(_put(large, entry, tensor))])
    return (yield from outbox.attach())


def _put(shared: Shared, entry: Entry, tensor: torch.Tensor) -> Entry:
    memory.tensor(shared.memory, entry.offset, entry).copy_(tensor)
    return entry
