"""The digest and a restore in plain Python: slow, and short enough to check by eye."""

import ctypes

CHUNK = 256 << 10
GOLDEN = 0x9E3779B97F4A7C15

#: Around each width at which some implementation changes its step.
ODD_SIZES = [1, 7, 8, 9, 63, 64, 65, 4099, 16383, 16384, 16385, CHUNK - 1, CHUNK, CHUNK + 1]


def digest(chunk):
    total = 0
    for i, start in enumerate(range(0, len(chunk), 8)):
        word = int.from_bytes(chunk[start : start + 8], "little")
        x = word ^ (GOLDEN * (i + 1) % 2**64)
        total += (x % 2**32) * (x >> 32) + x
    return total % 2**64


def digests(*storages):
    return [digest(data[at : at + CHUNK]) for data in storages for at in range(0, len(data), CHUNK)]


def unsigned(words):
    return [word % 2**64 for word in words.tolist()]


def held(tensors):
    """What a restore must give back: the address and every byte of each host tensor's storage."""
    storages = {name: tensor.untyped_storage() for name, tensor in tensors.items()}
    return {
        name: (storage.data_ptr(), ctypes.string_at(storage.data_ptr(), storage.nbytes()))
        for name, storage in storages.items()
    }
