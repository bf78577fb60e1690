"""Sees the core's memory as tensors, without a copy."""

import ctypes
from collections.abc import Generator, Sequence

import torch

from fastreload import _core
from fastreload.checkpoint.catalog import Entry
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


class Window(ctypes.c_ubyte * (1 << 46)):  # type: ignore[misc]
    """Memory from an address on. Tensors made from it keep `owner` alive.

    One huge type serves every size, because ctypes makes a class for each length.
    """

    owner: object


def window(address: int, owner: object) -> Window:
    view: Window = Window.from_address(address)
    view.owner = owner
    return view


def raw(memory: Window, at: int, nbytes: int) -> torch.Tensor:
    if not nbytes:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(memory, dtype=torch.uint8, count=nbytes, offset=at)


def tensor(memory: Window, at: int, entry: Entry) -> torch.Tensor:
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


def digests(storages: Sequence[torch.Tensor], threads: int) -> torch.Tensor:
    """Of storages in host memory."""
    return words(_core.digest_memory([(s.data_ptr(), s.nbytes) for s in storages], threads))


def tensors(stream: _core.Stream, entries: list[Entry]) -> Generator[torch.Tensor, None, None]:
    """Each block goes back to the pool with the last of its tensors."""
    for block, items in iter(stream.next, None):
        memory = window(block.address, block)
        for number, _, at, _ in items:
            yield tensor(memory, at, entries[number])
        del block, memory


class Lazy:
    """Tensors on the files' own pages. Nothing is read until they are."""

    def __init__(self, reader: _core.Reader) -> None:
        self._reader = reader
        self._files: dict[int, Window] = {}

    def tensor(self, entry: Entry) -> torch.Tensor:
        if entry.file not in self._files:
            block = self._reader.lend(entry.file)
            self._files[entry.file] = window(block.address, block)
        dtype, shape = layout(entry)
        if not entry.nbytes:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # Left unaligned if it is: a copy would read it, and it is rarely read at all.
        memory, count = self._files[entry.file], entry.nbytes // dtype.itemsize
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=entry.offset).view(shape)
