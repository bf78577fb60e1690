"""Seeded tensors, and files that hold them. Needs only torch, since the GPU tests use it too."""

import ctypes
import json
import os
import random

import torch
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location

_DTYPES = {torch.uint8: "U8", torch.bfloat16: "BF16", torch.float32: "F32", torch.int64: "I64"}


def noise(nbytes, seed=0):
    data = torch.empty(nbytes, dtype=torch.uint8)
    ctypes.memmove(data.data_ptr(), random.Random(seed).randbytes(nbytes), nbytes)
    return data


def raw(tensor):
    host = tensor.cpu().contiguous()
    return ctypes.string_at(host.data_ptr(), host.nbytes)


def described(tensors):
    """Comparable with ==, which tensors that hold NaNs are not."""
    return {name: (t.dtype, tuple(t.shape), raw(t)) for name, t in tensors.items()}


def assorted(seed=0):
    """Empty, scalar, unaligned and many small tensors, and a few larger than a tiny staging."""
    sizes = [0, 1, 3, 150_001, 7, *range(700, 3000, 53), 40_000, 0, 11, 70_001]
    dtypes = list(_DTYPES)
    tensors = {"scalar": noise(4, seed).view(torch.float32)[0]}
    for number, count in enumerate(sizes):
        dtype = dtypes[number % len(dtypes)] if count < 10_000 else torch.bfloat16
        data = noise(count * dtype.itemsize, seed + number)
        tensors[f"t{number:02}"] = data.view(dtype) if count else torch.empty(0, 3, dtype=dtype)
    return tensors


def write(path, tensors, padding=0):
    """A safetensors file with the tensors in the order given, aligned or not as they fall."""
    header, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode() + b" " * padding
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(map(raw, tensors.values())))
    return path


def opened(path):
    return Catalog([Location(path)])


def evict(*paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def overwrite(path, offset, data):
    """In place, as a failing disk or a careless job would."""
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def destroy(tensors):
    for tensor in tensors.values():
        tensor.untyped_storage().fill_(0xFF)


def renamed_and_succeeded(path):
    path.rename(path.with_suffix(".bak"))
    path.write_bytes(b"the next version")


def linked_and_deleted(path):
    path.with_suffix(".bak").hardlink_to(path)
    path.unlink()


def made_read_only(path):
    path.chmod(0o400)


#: What may happen to a file without a change to its bytes or its modification time.
HARMLESS = [renamed_and_succeeded, linked_and_deleted, made_read_only, os.unlink]
