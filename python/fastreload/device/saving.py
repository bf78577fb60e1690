"""Writes bytes from any device to a file, with several threads."""

import ctypes
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import torch

_PART_BYTES = 8 << 20
#: Enough to overlap copies with writes. Each holds one part of pinned memory.
_MAX_THREADS = 4


class _Download:
    """One thread's way from a GPU to the host, beside whatever the GPU is computing."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.Stream] = {}
        self._buffer: torch.Tensor | None = None

    def __call__(self, part: torch.Tensor) -> torch.Tensor:
        """Return the bytes in host memory, where they stay until the next call."""
        if part.is_cpu:
            return part
        if part.device not in self._streams:
            self._streams[part.device] = torch.Stream(part.device)
        # This also makes the part's device the thread's own, before memory is pinned for it.
        with self._streams[part.device]:
            if self._buffer is None:
                self._buffer = _buffer()
            # A blocking copy waits for its own stream alone.
            return self._buffer[: len(part)].copy_(part)


def _buffer() -> torch.Tensor:
    try:
        return torch.empty(_PART_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:
        return torch.empty(_PART_BYTES, dtype=torch.uint8, device="cpu")


def write(
    descriptor: int,
    placed: Iterable[tuple[int, torch.Tensor]],
    threads: int,
    poll: Callable[[], None],
) -> None:
    """Write each tensor of flat bytes at its offset. Earlier writes to them must have finished.

    An error, which `poll` may raise too, ends every thread before it is passed on.
    """
    parts = [(at, data, n) for at, data in placed for n in range(0, len(data), _PART_BYTES)]
    waiting, has_ended = iter(parts), Event()

    def work() -> None:
        download = _Download()
        try:
            for offset, data, start in waiting:
                poll()
                if has_ended.is_set():
                    return
                _write_all(descriptor, download(data[start : start + _PART_BYTES]), offset + start)
        except BaseException:
            has_ended.set()
            raise

    count = max(min(threads, _MAX_THREADS, len(parts)), 1)
    with ThreadPoolExecutor(count, "fastreload") as pool:
        try:
            for worker in [pool.submit(work) for _ in range(count)]:
                worker.result()
        finally:
            has_ended.set()


def _write_all(descriptor: int, host: torch.Tensor, offset: int) -> None:
    # A tensor offers no buffer, and NumPy may be absent.
    data, done = memoryview((ctypes.c_ubyte * len(host)).from_address(host.data_ptr())), 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
