"""What a level-2 sleep does with a model's tensors, without an engine."""

from fastreload.restore.hints import Hint
from fastreload.restore.image import Labels
from fastreload.restore.snapshot import take
from fastreload.restore.storages import Storages
from fastreload.restore.store import Store
from fastreload.restore.verbatim import Verbatim

CACHE = Labels("model", "target", 0, updates=False)
UPDATES = Labels("model", "target", 0, updates=True)


def whole(tensors):
    """Hints that each tensor is loaded from the one of the same name."""
    return [Hint(name, 0, name, 0, tensor.nbytes) for name, tensor in tensors.items()]


def snapshot(tensors, device, folder, catalog=None, hints=(), labels=CACHE, skipped=()):
    storages = Storages(tensors.items())
    verbatim = catalog and Verbatim(catalog, hints, tensors, storages, device)
    digests = device.digests(storages.data)
    return take(storages, digests, verbatim, Store(folder, 2), labels, skipped=skipped)


def again(earlier, device, folder, labels=CACHE):
    storages = earlier.storages
    digests = device.digests(storages.data)
    return take(storages, digests, earlier.verbatim, Store(folder, 2), labels, earlier)
