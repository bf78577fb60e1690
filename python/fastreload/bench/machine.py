"""The page cache, a process's memory, and how fast this machine reads at all."""

import ctypes
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fastreload import _core
from fastreload.errors import Error
from fastreload.machine import available_bytes

_REQUEST = 8 << 20
_HUGE_PAGE = 2 << 20
_NOT_FILES = {"RssAnon", "RssShmem"}

_libc = ctypes.CDLL(None)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


def _address(memory: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _map(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)


def cached_share(paths: Sequence[Path]) -> float:
    states = b""
    for path in paths:
        with path.open("rb") as file, _map(file.fileno()) as memory:
            pages = ctypes.create_string_buffer(-(-len(memory) // mmap.PAGESIZE))
            _libc.mincore(_address(memory), len(memory), pages)
            states += pages.raw
    return 1 - states.count(0) / len(states)


def set_cache(paths: Sequence[Path], mode: str) -> None:
    """Make the files "warm" or "cold", and confirm it by page residency."""
    for _ in range(3):
        share = cached_share(paths)
        if share > 0.999 if mode == "warm" else share < 0.001:
            return
        for path in paths:
            with path.open("rb", buffering=0) as file:
                if mode == "cold":
                    os.fsync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while mode == "warm" and file.read(_REQUEST):
                    pass
    causes = {"warm": "they do not fit in memory", "cold": "they are on tmpfs, or not yours"}
    raise Error(
        f"The files cannot be made {mode}: {cached_share(paths):.1%} of their pages are cached. "
        f"Perhaps {causes[mode]}."
    )


def _memory(pid: int) -> dict[str, int]:
    lines = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) << 10 for words in lines if words[-1:] == ["kB"]}


def memory_bytes(pid: int, kind: str = "VmRSS") -> int:
    """All resident memory stands in for a kind that the kernel does not count, as under gVisor."""
    memory = _memory(pid)
    return memory.get(kind, memory["VmRSS"])


@contextmanager
def extra_memory(pids: Sequence[int], report: Callable[[int], None]) -> Iterator[None]:
    """Reports the most memory, files aside, that a process held inside above what it ends with.

    It reports nothing if the kernel does not count files apart.
    """
    if not all(_memory(pid).keys() >= _NOT_FILES for pid in pids):
        yield
        return
    peaks, done = dict.fromkeys(pids, 0), threading.Event()

    def held(pid: int) -> int:
        return sum(nbytes for kind, nbytes in _memory(pid).items() if kind in _NOT_FILES)

    def sample() -> None:
        while not done.wait(0.001):
            for pid in pids:
                peaks[pid] = max(peaks[pid], held(pid))

    with ThreadPoolExecutor() as pool:
        pool.submit(sample)
        try:
            yield
        finally:
            done.set()
    report(max(0, *(peak - held(pid) for pid, peak in peaks.items())))


def _touched(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    # Only a hint, which a kernel without huge pages refuses.
    _libc.madvise(ctypes.c_void_p(_address(memory)), ctypes.c_size_t(nbytes), mmap.MADV_HUGEPAGE)
    ctypes.memset(_address(memory), 1, nbytes)
    return memory


def back_free_pages(nbytes: int) -> None:
    """A virtual machine's host takes free pages away, and is slow to give them back.

    Doing this before each timed call keeps that out of the time, for every method alike.
    """
    _touched(min(nbytes, available_bytes() // 2)).close()


def disk_bytes(pid: int) -> int:
    """What the process has had read from storage."""
    lines = Path(f"/proc/{pid}/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("read_bytes:"))


def _huge_pages(nbytes: int) -> memoryview:
    memory = _touched(nbytes + _HUGE_PAGE)
    return memoryview(memory)[-_address(memory) % _HUGE_PAGE :][:nbytes]


def bare_copy(nbytes: int) -> float:
    """Return the seconds that the cores take to copy so much between resident huge pages."""
    cores = _core.cores()
    share = min(nbytes, available_bytes() // 4) // cores
    pairs = [(_huge_pages(share), _huge_pages(share)) for _ in range(cores)]
    with ThreadPoolExecutor(cores) as pool:
        start = time.perf_counter()
        list(
            pool.map(
                lambda pair: ctypes.memmove(_address(pair[0]), _address(pair[1]), share), pairs
            )
        )
        return (time.perf_counter() - start) * nbytes / (share * cores)


def bare_read(paths: Sequence[Path], depth: int) -> float:
    """Return the seconds that direct reads, so many at a time, take to fill resident huge pages."""
    with ExitStack() as stack:
        requests = []
        for path in paths:
            stack.callback(os.close, file := os.open(path, os.O_RDONLY | os.O_DIRECT))
            requests += [(file, at) for at in range(0, path.stat().st_size, _REQUEST)]
        memory = _huge_pages(len(requests) * _REQUEST)

        def read(slot: int) -> None:
            file, offset = requests[slot]
            os.preadv(file, [memory[slot * _REQUEST :][:_REQUEST]], offset)

        with ThreadPoolExecutor(max(_core.cores(), depth)) as pool:
            start = time.perf_counter()
            list(pool.map(read, range(len(requests))))
            return time.perf_counter() - start
