"""Writes the seeded weights as safetensors shards, one tensor at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch

from gpu.model import contents
from gpu.shapes import Part

_SHARD_BYTES = 4_000_000_000
_FEWEST_SHARDS = 3
_DTYPES = {torch.bfloat16: "BF16", torch.float32: "F32"}


def write(folder: Path, parts: Iterable[Part], device: torch.device) -> list[Path]:
    unique = list(dict.fromkeys(parts))
    limit = min(_SHARD_BYTES, sum(part.nbytes for part in unique) // _FEWEST_SHARDS)
    shards, filled = list[list[Part]](), limit
    for part in unique:
        if filled >= limit:
            shards.append([])
            filled = 0
        shards[-1].append(part)
        filled += part.nbytes
    folder.mkdir()
    paths = [
        folder / f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        for number in range(len(shards))
    ]
    for path, shard in zip(paths, shards, strict=True):
        _write_shard(path, shard, device)
    return paths


def _write_shard(path: Path, parts: list[Part], device: torch.device) -> None:
    # The order and the padding that the safetensors package gives a file.
    parts = sorted(parts, key=lambda part: (-part.dtype.itemsize, part.name))
    header, offset = {}, 0
    for part in parts:
        span = [offset, offset := offset + part.nbytes]
        header[part.name] = {
            "dtype": _DTYPES[part.dtype],
            "shape": part.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    buffer = bytearray(max(part.nbytes for part in parts))
    host = torch.frombuffer(buffer, dtype=torch.uint8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for part in parts:
            host[: part.nbytes].copy_(contents(part, device).view(-1).view(torch.uint8))
            file.write(memoryview(buffer)[: part.nbytes])
