"""The digest and a restore in plain Python: slow, and short enough to check by eye."""

import ctypes
import struct

CHUNK = 256 << 10

#: Around each width at which some implementation changes its step.
ODD_SIZES = [1, 7, 8, 9, 127, 128, 129, 4099, 8191, 8192, 8193, CHUNK - 1, CHUNK, CHUNK + 1]


def splitmix64(number):
    z = 0x9E3779B97F4A7C15 * (number + 1) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


KEYS = [splitmix64(number) for number in range(4096 + 2 * 66)]


def digest(chunk):
    sums = [[0] * 16, [0] * 16]
    padded = chunk + bytes(-len(chunk) % 128)
    for number, (low, high) in enumerate(struct.iter_unpack("<II", padded)):
        row, column = divmod(number, 16)
        for turn in (0, 1):
            key = KEYS[2 * row + turn]
            sums[turn][column] += ((low + key) % 2**32) * ((high + (key >> 32)) % 2**32)
    values = [1, len(chunk)]
    for total in sums[0] + sums[1]:
        values += [total % 2**32, (total >> 32) % 2**32]
    low, high = (
        sum(KEYS[first + place] * value for place, value in enumerate(values)) % 2**64 >> 32
        for first in (4096, 4096 + 66)
    )
    return low | high << 32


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


def gathered(file, size, pieces):
    """What the pieces make of one storage: each chunk's bytes, or `None` unless they tile it."""
    data, writes = bytearray(size), [[] for _ in range(0, size, CHUNK)]
    for _, offset, _, start, nbytes, rows, file_step, step in set(pieces):
        for row in range(rows):
            at = start + row * step
            data[at : at + nbytes] = file[offset + row * file_step :][:nbytes]
            for chunk in range(at // CHUNK, -(-(at + nbytes) // CHUNK)):
                writes[chunk].append(
                    (max(at, chunk * CHUNK), min(at + nbytes, (chunk + 1) * CHUNK))
                )
    chunks = []
    for at, spans in zip(range(0, size, CHUNK), map(sorted, writes), strict=True):
        starts, ends = [start for start, _ in spans], [end for _, end in spans]
        is_tiled = [*starts, min(at + CHUNK, size)] == [at, *ends]
        chunks.append(bytes(data[at : at + CHUNK]) if is_tiled else None)
    return chunks
