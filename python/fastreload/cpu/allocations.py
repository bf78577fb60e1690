"""Finds the storages that a piece of code would have allocated on a GPU."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch


@contextmanager
def recorded() -> Iterator[list[torch.UntypedStorage]]:
    """On exit, the list holds each device storage that was made inside and is still alive.

    The garbage collector is asked, so it does not matter what holds the tensor.
    """
    earlier = WeakSet(_device_storages())
    made: list[torch.UntypedStorage] = []
    with _earlier_objects_hidden():
        yield made
        gc.collect()
        made += (storage for storage in _device_storages() if storage not in earlier)


@contextmanager
def _earlier_objects_hidden() -> Iterator[None]:
    """The collector skips the million objects that imports have made, unless it already does."""
    if gc.get_freeze_count() > len(gc.get_objects()):
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _device_storages() -> list[torch.UntypedStorage]:
    """Every live storage, except those that would be host memory beside a GPU too.

    NumPy cannot share a GPU's memory, and neither can a buffer or a mapped file. Torch marks
    such a storage as not resizable, which it also does for one that is already in a segment.
    """
    objects = gc.get_objects()
    # `isinstance` would ask each object for its class, which makes lazy modules load.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, torch.Tensor)}
    with torch._C.DisableTorchFunction():
        tensors = [found for found in objects if type(found) in kinds and _is_plain(found)]
        storages = {id(storage): storage for storage in (t.untyped_storage() for t in tensors)}
    return [storage for storage in storages.values() if storage.nbytes() and storage.resizable()]


def _is_plain(tensor: torch.Tensor) -> bool:
    """A subclass that only wraps other tensors has no memory of its own."""
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return tensor.is_cpu and tensor.layout == torch.strided and not is_wrapper
