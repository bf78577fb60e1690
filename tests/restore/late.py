"""A GPU that does everything as late as its events allow, in the place of `Runtime`."""

import ctypes
import mmap
from collections import deque

import torch
from fastreload.device import memory
from restore.samples import raw
from torch.multiprocessing.reductions import StorageWeakRef

_libc = ctypes.CDLL(None)


def _is_mapped(address, size):
    pages = ctypes.create_string_buffer(size // mmap.PAGESIZE + 1)
    return _libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages) == 0


class _Stream:
    def __init__(self):
        self.waiting, self.done = deque(), 0

    def record(self):
        return _Event(self, self.done + len(self.waiting))


class _Event:
    def __init__(self, stream, place):
        self._stream, self._place = stream, place

    def query(self):
        return self._stream.done >= self._place

    def synchronize(self):
        while not self.query():
            self._stream.waiting.popleft()()
            self._stream.done += 1


class LateRuntime:
    """As on a real device, a copy reads pinned memory when it runs and does not keep it alive.

    Pageable memory is read at once. Either way the destination is written late.
    """

    def __init__(self, *, pins=True, free_bytes=1 << 40):
        self._pins, self._free_bytes = pins, free_bytes
        self._copies, self._compute = _Stream(), _Stream()
        self._scratch = []
        #: The size of each range that is pinned now.
        self.pinned = {}
        #: What would have crashed a real device, or corrupted memory.
        self.faults = []
        self.pinned_bytes_copied = self.most_pinned = self.most_scratch = 0
        #: Scratch that torch would still keep in its cache.
        self.holds_scratch = False
        launch = self.launch

        class OnDevice(torch.Tensor):
            def clone(self):
                launch(copy := torch.full_like(self, 1), self)
                return copy

        self.OnDevice = OnDevice

    def pin(self, address, size):
        if self._pins:
            self.pinned[address] = size
            self.most_pinned = max(self.most_pinned, sum(self.pinned.values()))
        return self._pins

    def unpin(self, address):
        if not _is_mapped(address, self.pinned.pop(address)):
            self.faults.append("memory was freed while it was pinned")

    def ring(self, limit, threads):
        """It has none, as under ROCm."""

    def is_pinned(self, address):
        return any(0 <= address - start < size for start, size in self.pinned.items())

    def free_bytes(self):
        return self._free_bytes

    def scratch(self, nbytes):
        data = torch.full((nbytes,), 0xEE, dtype=torch.uint8)
        self._scratch.append((StorageWeakRef(data.untyped_storage()), nbytes))
        self._scratch = [(ref, size) for ref, size in self._scratch if not ref.expired()]
        self.most_scratch = max(self.most_scratch, sum(size for _, size in self._scratch))
        self.holds_scratch = True
        return data.as_subclass(self.OnDevice)

    def release_scratch(self):
        self.holds_scratch = not self.is_idle()

    def copy(self, pairs):
        self._copies.waiting.extend(self._transfer(*pair) for pair in pairs)
        return self._copies.record()

    def launch(self, destination, source):
        """The consumer's own `destination.copy_(source, non_blocking=True)`."""
        self._compute.waiting.append(self._transfer(destination, source))

    def computed(self):
        return self._compute.record()

    def compute_after(self, event):
        self._compute.waiting.append(event.synchronize)

    def synchronize(self):
        # Compute first, so that it sees no copy that it did not wait for.
        self._compute.record().synchronize()
        self._copies.record().synchronize()

    def can_digest(self, storage):
        return storage.data_ptr() % 16 == 0

    def digests(self, storages):
        assert all(map(self.can_digest, storages))
        return memory.digests(storages, 1)

    def is_idle(self):
        return not self._copies.waiting and not self._compute.waiting

    def check_left_clean(self):
        assert (self.faults, self.pinned, self.is_idle()) == ([], {}, True)

    def _transfer(self, destination, source):
        address, nbytes = source.data_ptr(), source.nbytes
        assert destination.nbytes == nbytes
        if isinstance(source, self.OnDevice):
            return lambda: ctypes.memmove(destination.data_ptr(), source.data_ptr(), nbytes)
        if not self.is_pinned(address):
            data = raw(source)
            return lambda: ctypes.memmove(destination.data_ptr(), data, nbytes)

        def from_pinned():
            if self.is_pinned(address):
                ctypes.memmove(destination.data_ptr(), address, nbytes)
                self.pinned_bytes_copied += nbytes
            else:
                self.faults.append("memory was unpinned under a running copy")

        return from_pinned
