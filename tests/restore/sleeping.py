"""What a level-2 sleep does with a model's tensors, without an engine."""

from fastreload.restore.snapshot import Verbatim, take
from fastreload.restore.storages import Storages
from fastreload.restore.store import Store
from fastreload.restore.trace import Hint


def whole(tensors):
    """Hints that each tensor is loaded from the one of the same name."""
    return [Hint(name, 0, name, 0, tensor.nbytes) for name, tensor in tensors.items()]


def snapshot(tensors, device, folder, catalog=None, hints=(), labels=None):
    storages = Storages(tensors.items())
    verbatim = catalog and Verbatim(catalog, hints, tensors, storages, device)
    return take(storages, device.digests(storages.data), verbatim, Store(folder, 2), labels or {})


def again(earlier, device, folder, labels=None):
    storages = earlier.storages
    digests = device.digests(storages.data)
    return take(storages, digests, earlier.verbatim, Store(folder, 2), labels or {}, earlier)
