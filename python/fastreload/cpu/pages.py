"""Host memory that stands in for a GPU's: huge pages, which can be unmapped in place."""

import ctypes
import mmap
import os
from collections.abc import Callable

import torch

_HUGE_PAGE = 2 << 20
_NO_ACCESS = 0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = _libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def allocate(nbytes: int) -> memoryview:
    """Zeroed pages that nothing else shares, and huge ones where they fit.

    Faulting in small pages would cost a wake several times what its copies do.
    """
    region = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    base = address_of(memoryview(region))
    start = -base % _HUGE_PAGE
    # Only a hint, which a kernel without huge pages refuses.
    _libc.madvise(base + start, nbytes - nbytes % _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return memoryview(region)[start : start + nbytes]


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def as_tensor(memory: memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def unmap(memory: memoryview) -> None:
    """Gives the pages back to the kernel, and makes any access to them a fault."""
    _call(_libc.madvise, memory, mmap.MADV_DONTNEED)
    _call(_libc.mprotect, memory, _NO_ACCESS)


def remap(memory: memoryview) -> None:
    """Undoes `unmap`. The pages read as zeros."""
    _call(_libc.mprotect, memory, mmap.PROT_READ | mmap.PROT_WRITE)


def make_resident(memory: memoryview) -> None:
    """Gives unmapped memory its zeroed pages, and leaves any access to them a fault."""
    remap(memory)
    as_tensor(memory)[:: mmap.PAGESIZE].zero_()
    _call(_libc.mprotect, memory, _NO_ACCESS)


def trim_heap() -> None:
    """Gives back the freed memory that malloc would otherwise keep."""
    _libc.malloc_trim(0)


def _call(function: Callable[[int, int, int], int], memory: memoryview, flag: int) -> None:
    if function(address_of(memory), len(memory), flag):
        number = ctypes.get_errno()
        raise OSError(number, f"{function.__name__}: {os.strerror(number)}")
