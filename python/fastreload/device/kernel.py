"""The digest, on a GPU. `docs/formats.md` defines it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fastreload._core import CHUNK, digest_keys
from fastreload.device.memory import words

#: Rows of 128 bytes that a program reads at a time, and the steps that make a chunk.
_ROWS = 64
_STEPS = CHUNK // 128 // _ROWS
_WARPS = 8


@triton.jit  # type: ignore[untyped-decorator]
def _nh(word: tl.tensor, key: tl.tensor) -> tl.tensor:
    low = word.to(tl.uint32) + key.to(tl.uint32)
    high = (word >> 32).to(tl.uint32) + (key >> 32).to(tl.uint32)
    return low.to(tl.uint64) * high.to(tl.uint64)


@triton.jit  # type: ignore[untyped-decorator]
def _weighted(sums: tl.tensor, keys: tl.tensor) -> tl.tensor:
    pairs = keys + 2 * tl.arange(0, 16)
    low, high = sums.to(tl.uint32).to(tl.uint64), sums >> 32
    return tl.sum(low * tl.load(pairs) + high * tl.load(pairs + 1))


@triton.jit  # type: ignore[untyped-decorator]
def _fold(first: tl.tensor, second: tl.tensor, size: tl.tensor, keys: tl.tensor) -> tl.tensor:
    total = tl.load(keys) + tl.load(keys + 1) * size.to(tl.uint64)
    return (total + _weighted(first, keys + 2) + _weighted(second, keys + 34)) >> 32


@triton.jit  # type: ignore[untyped-decorator]
def _digest_chunks(
    addresses: tl.tensor,
    sizes: tl.tensor,
    signed_keys: tl.tensor,
    out: tl.tensor,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    chunk, columns = tl.program_id(0), tl.arange(0, 16)
    address, size = tl.load(addresses + chunk), tl.load(sizes + chunk).to(tl.int32)
    keys, whole = signed_keys.to(tl.pointer_type(tl.uint64)), size // 128

    # The alignment, and a mask that is the same along a row, allow loads of 16 bytes.
    data = tl.multiple_of(address.to(tl.pointer_type(tl.uint64)), 16)
    firsts, seconds = tl.zeros((ROWS, 16), tl.uint64), tl.zeros((ROWS, 16), tl.uint64)
    for step in range(STEPS):
        rows = step * ROWS + tl.arange(0, ROWS)[:, None]
        word = tl.load(data + rows * 16 + columns[None, :], mask=rows < whole, other=0)
        # A row past the end has zeros for its words and its keys, and so adds nothing.
        firsts += _nh(word, tl.load(keys + 2 * rows, mask=rows < whole, other=0))
        seconds += _nh(word, tl.load(keys + 2 * rows + 1, mask=rows < whole, other=0))

    # A last, partial row is put together from its bytes, so that nothing past it is read.
    in_word = tl.arange(0, 8)[None, :]
    places = whole * 128 + columns[:, None] * 8 + in_word
    rest = tl.load(address.to(tl.pointer_type(tl.uint8)) + places, mask=places < size, other=0)
    last, is_partial = tl.sum(rest.to(tl.uint64) << (in_word * 8).to(tl.uint64), 1), size % 128 > 0
    first = tl.sum(firsts, 0) + _nh(last, tl.load(keys + 2 * whole, mask=is_partial, other=0))
    second = tl.sum(seconds, 0) + _nh(last, tl.load(keys + 2 * whole + 1, mask=is_partial, other=0))

    folds = keys + 2 * STEPS * ROWS
    digest = _fold(first, second, size, folds) | _fold(first, second, size, folds + 66) << 32
    tl.store(out + chunk, digest.to(tl.int64, bitcast=True))


def digests(storages: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """One launch and one wait, however many storages. Each must start on a multiple of 16."""
    spans = torch.tensor(
        [(s.data_ptr(), s.nbytes) for s in storages], dtype=torch.int64, device="cpu"
    )
    bases, nbytes = spans.view(-1, 2).unbind(1)
    counts = (nbytes + CHUNK - 1) // CHUNK
    owner = torch.repeat_interleave(counts)
    starts = (torch.arange(len(owner), device="cpu") - (counts.cumsum(0) - counts)[owner]) * CHUNK
    addresses, sizes = bases[owner] + starts, (nbytes[owner] - starts).clamp(max=CHUNK)
    out = torch.empty(len(owner), dtype=torch.int64, device=device)
    if len(out):
        # The keys are sent each time: a copy that was kept could lie in memory that a sleep frees.
        tables = [table.to(device) for table in (addresses, sizes, words(digest_keys()))]
        _digest_chunks[(len(out),)](*tables, out, _STEPS, _ROWS, num_warps=_WARPS)
    return out.cpu()
