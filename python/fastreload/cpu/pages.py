"""Host memory that stands in for a GPU's: huge pages, which can be given back in place."""

import ctypes
import mmap
from collections.abc import Iterable

import torch

_HUGE_PAGE = 2 << 20
_SEGMENT = 64 << 20
_ALIGNMENT = 512

#: The room that each storage in a segment has, by address.
SLOTS: dict[int, int] = {}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _huge(nbytes: int) -> memoryview:
    """Faulting in small pages would cost a wake several times what its copies do."""
    region = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(region))
    start = -base % _HUGE_PAGE
    # Only a hint, which a kernel without huge pages refuses.
    _libc.madvise(base + start, nbytes - nbytes % _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return memoryview(region)[start : start + nbytes]


def move_to_segments(tensors: Iterable[torch.Tensor]) -> None:
    """Packs storages into segments of huge pages, as a GPU's allocator does. Views follow."""
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors if t.numel()}
    group: list[torch.UntypedStorage] = []
    for storage in storages.values():
        group.append(storage)
        if sum(_slot(member) for member in group) >= _SEGMENT:
            _pack(group)
            group = []
    _pack(group)
    # malloc would otherwise keep much of what was just freed.
    _libc.malloc_trim(0)


def _slot(storage: torch.UntypedStorage) -> int:
    return storage.nbytes() + -storage.nbytes() % _ALIGNMENT


def _pack(storages: list[torch.UntypedStorage]) -> None:
    if not storages:
        return
    segment, start = _huge(sum(_slot(storage) for storage in storages)), 0
    for storage in storages:
        place = torch.frombuffer(segment[start:], dtype=torch.uint8, count=storage.nbytes())
        storage._swap_data_ptr_(place.untyped_storage().copy_(storage))  # type: ignore[attr-defined]
        start += _slot(storage)
        SLOTS[storage.data_ptr()] = _slot(storage)


def copy_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    if storage.nbytes() < _HUGE_PAGE:
        return storage.clone()  # type: ignore[no-any-return]
    return (
        torch.frombuffer(_huge(storage.nbytes()), dtype=torch.uint8)
        .untyped_storage()
        .copy_(storage)
    )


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
