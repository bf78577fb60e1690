"""Sees the core's memory as tensors, without a copy."""

import ctypes
import hashlib
import mmap
from collections.abc import Generator, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.errors import CheckpointError

_TORCH_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
DTYPES: dict[str, torch.dtype] = {ours: getattr(torch, name) for ours, name in _TORCH_NAMES.items()}

#: Host memory that knows its length. Tensors that are made from it keep it alive.
Buffer: TypeAlias = "ctypes.Array[ctypes.c_ubyte] | mmap.mmap"

#: How much of a tensor is in host memory at a time. It is a whole number of chunks.
_PART_BYTES = 128 * _core.CHUNK


def raw(memory: Buffer, at: int, nbytes: int) -> torch.Tensor:
    if not nbytes:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(memory, dtype=torch.uint8, count=nbytes, offset=at)


def tensor(memory: Buffer, at: int, entry: Entry) -> torch.Tensor:
    """The entry's tensor, with a storage of its own. `memory` starts on a page."""
    dtype, shape = layout(entry)
    if at % dtype.itemsize or not entry.nbytes:
        return typed(raw(memory, at, entry.nbytes).clone(), entry)
    count = entry.nbytes // dtype.itemsize
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=at).view(shape)


def typed(data: torch.Tensor, entry: Entry) -> torch.Tensor:
    """The entry's tensor from its bytes, copied only if they are not aligned."""
    dtype, shape = layout(entry)
    if not entry.nbytes:
        return torch.empty(shape, dtype=dtype, device=data.device)
    aligned = data.clone() if data.storage_offset() % dtype.itemsize else data
    return aligned.view(dtype).view(shape)


def layout(entry: Entry) -> tuple[torch.dtype, tuple[int, ...]]:
    dtype, shape = DTYPES.get(entry.dtype), entry.shape
    if dtype is None or (entry.dtype == "F4" and shape[-1] % 2):
        raise CheckpointError(
            f"Tensor {entry.name!r} is {entry.dtype} in shape {list(shape)}, which torch "
            "cannot hold; exclude it or convert the checkpoint."
        )
    # torch keeps two of these in each element.
    return dtype, (*shape[:-1], shape[-1] // 2) if entry.dtype == "F4" else shape


def words(packed: bytearray) -> torch.Tensor:
    """The core's digests."""
    if not packed:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    return torch.frombuffer(packed, dtype=torch.int64)


def covered(plan: _core.Plan) -> torch.Tensor:
    """Mark the chunks that the plan fills."""
    if not (marks := bytearray(plan.covered())):
        return torch.empty(0, dtype=torch.bool, device="cpu")
    return torch.frombuffer(marks, dtype=torch.bool)


def capsules(storages: Sequence[torch.Tensor]) -> list[Any]:
    """Storages as the core takes them: each capsule has the length, and keeps the memory alive."""
    return list(map(to_dlpack, storages))


def digests(storages: Sequence[torch.Tensor], threads: int) -> torch.Tensor:
    """Of storages in host memory."""
    return words(_core.digest_memory(capsules(storages), threads))


def fingerprint(tensor: torch.Tensor) -> int:
    """A number under 2**63 for the bytes of a tensor's elements, whatever its device or strides."""
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor of one element may have any stride, which `view` would refuse.
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    summary = hashlib.sha256()
    for part in data.split(_PART_BYTES):
        summary.update(_core.digest_memory(capsules([part.cpu()]), 1))
    return int.from_bytes(summary.digest()[:8], "little") >> 1


def tensors(stream: _core.Stream, entries: list[Entry]) -> Generator[torch.Tensor, None, None]:
    """Each block goes back to the pool with the last of its tensors."""
    for block, items in iter(stream.next, None):
        memory = block.buffer()
        for number, _, at, _ in items:
            yield tensor(memory, at, entries[number])
        del block, memory


class Lazy:
    """Tensors on the files' own pages. Nothing is read until they are."""

    def __init__(self, reader: _core.Reader) -> None:
        self._reader = reader
        self._files: dict[int, Buffer] = {}

    @classmethod
    def of(cls, catalog: Catalog) -> "Lazy":
        return cls(_core.Reader(catalog.core, threads=1, direct=False))

    def raw(self, entry: Entry) -> torch.Tensor:
        return raw(self._file(entry.file), entry.offset, entry.nbytes)

    def tensor(self, entry: Entry) -> torch.Tensor:
        dtype, shape = layout(entry)
        if not entry.nbytes:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # Left unaligned if it is: a copy would read it, and it is rarely read at all.
        memory, count = self._file(entry.file), entry.nbytes // dtype.itemsize
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=entry.offset).view(shape)

    def _file(self, number: int) -> Buffer:
        if number not in self._files:
            self._files[number] = self._reader.lend(number).buffer()
        return self._files[number]
