"""Writes small checkpoints, and reads them in a form that compares byte for byte."""

import json
import math
import os

import torch
from fastreload import Checkpoint
from safetensors import safe_open
from safetensors.torch import save_file

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"

DTYPES = [
    getattr(torch, name)
    for name in """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32
    float64 complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2""".split()  # noqa: SIM905
]


def noise(shape, dtype=torch.uint8, seed=0):
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    top, nbytes = 2 if dtype == torch.bool else 256, math.prod(shape) * dtype.itemsize
    data = torch.randint(top, [nbytes], dtype=torch.uint8, generator=generator)
    return data.view(dtype).view(shape)


def weights(seed=0):
    """A model in two shards, with a drafter of each kind."""
    return {
        FIRST: {
            "model.embed.weight": noise([40, 64], torch.bfloat16, seed),
            "model.layers.0.weight": noise([64, 64], torch.float32, seed + 1),
        },
        SECOND: {
            "model.layers.1.weight": noise([8, 64], torch.float32, seed + 2),
            "mtp.fc.weight": noise([16, 64], torch.bfloat16, seed + 3),
        },
    }


def save(folder, shards, index=True):
    for file, tensors in shards.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / file, {"format": "pt"})
    if index:
        save_index(folder, {name: file for file, tensors in shards.items() for name in tensors})
    return folder


def save_index(folder, weight_map, name=INDEX, **metadata):
    content = {"metadata": metadata, "weight_map": weight_map}
    (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")


def weight_map(folder):
    return json.loads((folder / INDEX).read_bytes())["weight_map"]


def entry(start, end, dtype="U8", shape=None):
    shape = [end - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def packed(header, data=b""):
    """A safetensors file from its parts, which need not agree."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def unpacked(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return content[8:end], content[end:]


def evict(*paths):
    """Drops files from the page cache, so that they are read from the disk."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def exactly(pairs):
    """`torch.equal` would miss a cast, and fail on a NaN."""
    found = {}
    for name, tensor in pairs:
        assert name not in found
        data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        found[name] = (tensor.dtype, tuple(tensor.shape), data)
    return found


def reference(*paths):
    """What the `safetensors` package reads."""
    found = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            found |= exactly((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
    return found


def read(path, **options):
    return exactly(Checkpoint(path).stream(**options))
