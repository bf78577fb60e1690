"""The few CUDA calls that the transfer needs. Tests put a fake in this class's place."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch

from fastreload import _core

_DRIVER = "libcuda.so.1"


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


@cache
def _driver() -> ctypes.CDLL:
    # Not the runtime API, which would report a refusal again at torch's next kernel launch.
    driver = ctypes.CDLL(_DRIVER)
    driver.cuMemHostRegister_v2.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint)
    driver.cuMemHostUnregister.argtypes = (ctypes.c_void_p,)
    return driver


class Runtime:
    """One GPU, with a stream for our copies beside the caller's *compute* stream."""

    def __init__(self, device: torch.device) -> None:
        self._copies = torch.cuda.Stream(device)
        self._device: torch.device = self._copies.device

    def pin(self, address: int, size: int) -> bool:
        """Registers our own pages, because torch never gives pinned memory back."""
        portable = 1
        with torch.cuda.device(self._device):
            self._copies.query()  # Makes the context current in this thread.
            try:
                return not _driver().cuMemHostRegister_v2(address, size, portable)
            except OSError:  # No NVIDIA driver, as under ROCm.
                return False

    def unpin(self, address: int) -> None:
        with torch.cuda.device(self._device):
            self._copies.query()
            _driver().cuMemHostUnregister(address)

    def ring(self, limit: int, threads: int) -> _core.Ring | None:
        """`None` under ROCm. It raises if the driver cannot be loaded or refuses to pin."""
        if torch.version.hip:
            return None
        return _core.Ring(_DRIVER, self._device.index, limit, threads)

    def address(self, storage: torch.Tensor) -> int | None:
        """Where the driver finds the storage, or `None` unless it is on this GPU."""
        return storage.data_ptr() if storage.device == self._device else None

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    def scratch(self, nbytes: int) -> torch.Tensor:
        """Device memory that a copy fills and the compute stream then reads."""
        with torch.cuda.stream(self._copies):
            data = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        data.record_stream(self._compute())
        return data

    def release_scratch(self) -> None:
        """torch would keep it, where the KV cache that wakes next cannot get at it."""
        torch.cuda.empty_cache()

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Event:
        """Start copying each (device, host) pair. The event follows the last."""
        with torch.cuda.stream(self._copies):
            for destination, source in pairs:
                destination.copy_(source, non_blocking=True)
        event: Event = self._copies.record_event()
        return event

    def computed(self) -> Event:
        """An event that follows everything now on the compute stream."""
        event: Event = self._compute().record_event()
        return event

    def compute_after(self, event: Event) -> None:
        self._compute().wait_event(event)  # type: ignore[arg-type]

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def can_digest(self, storage: torch.Tensor) -> bool:
        """A kernel that read any other would leave the process's CUDA context broken for good."""
        return storage.device == self._device and storage.data_ptr() % 16 == 0

    def digests(self, storages: Sequence[torch.Tensor]) -> torch.Tensor:
        from fastreload.device import kernel

        with torch.cuda.device(self._device):
            return kernel.digests(storages, self._device)

    def _compute(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)
