"""Host memory that stands in for a GPU's: huge pages, which can be given back in place."""

import ctypes
import mmap
from collections.abc import Iterable

import torch

_HUGE_PAGE = 2 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def huge_storage(nbytes: int) -> torch.UntypedStorage:
    """Faulting in small pages would cost a wake several times what its copies do."""
    region = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    base = torch.frombuffer(region, dtype=torch.uint8).data_ptr()
    start = -base % _HUGE_PAGE
    # Only a hint, which a kernel without huge pages refuses.
    _libc.madvise(base + start, nbytes - nbytes % _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8, count=nbytes, offset=start).untyped_storage()


def move_to_huge_pages(tensors: Iterable[torch.Tensor]) -> None:
    """Every view of a storage follows it."""
    for storage in {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}.values():
        if storage.nbytes() >= _HUGE_PAGE:
            storage._swap_data_ptr_(huge_storage(storage.nbytes()).copy_(storage))
    # malloc would otherwise keep much of what was just freed.
    _libc.malloc_trim(0)


def copy_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    if storage.nbytes() < _HUGE_PAGE:
        return storage.clone()  # type: ignore[no-any-return, no-untyped-call]
    return huge_storage(storage.nbytes()).copy_(storage)


def release(address: int, size: int) -> None:
    """Give whole pages back to the kernel, and zero the partial ones."""
    end = address + size
    first, last = address + -address % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if first >= last:
        ctypes.memset(address, 0, size)
        return
    ctypes.memset(address, 0, first - address)
    ctypes.memset(last, 0, end - last)
    if _libc.madvise(first, last - first, mmap.MADV_DONTNEED):
        raise OSError(ctypes.get_errno(), "madvise(MADV_DONTNEED) failed")
