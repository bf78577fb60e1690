"""The digest, on a GPU. `docs/architecture.md` defines it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fastreload._core import CHUNK

_WORDS_PER_STEP = 2048


@triton.jit  # type: ignore[untyped-decorator]
def _digest_chunks(
    addresses: tl.tensor, sizes: tl.tensor, out: tl.tensor, STEPS: tl.constexpr, WORDS: tl.constexpr
) -> None:
    chunk = tl.program_id(0)
    address, size = tl.load(addresses + chunk), tl.load(sizes + chunk)
    words, whole = address.to(tl.pointer_type(tl.uint64)), size // 8

    # A last, partial word is put together from its bytes, so that nothing past it is read.
    places = tl.arange(0, 8)
    rest = address.to(tl.pointer_type(tl.uint8)) + whole * 8 + places
    rest_bytes = tl.load(rest, mask=places < size % 8, other=0).to(tl.uint64)
    last = tl.sum(rest_bytes << (places * 8).to(tl.uint64))

    golden = tl.full((), 0x9E3779B9, tl.uint64) << 32 | tl.full((), 0x7F4A7C15, tl.uint64)
    total = tl.zeros((WORDS,), tl.uint64)
    for step in range(STEPS):
        index = step * WORDS + tl.arange(0, WORDS)
        word = tl.where(index < whole, tl.load(words + index, mask=index < whole, other=0), last)
        x = word ^ ((index + 1).to(tl.uint64) * golden)
        term = x.to(tl.uint32).to(tl.uint64) * (x >> 32) + x
        total += tl.where(index * 8 < size, term, tl.zeros_like(term))
    tl.store(out + chunk, tl.sum(total).to(tl.int64, bitcast=True))


def digests(storages: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """One launch and one wait, however many storages. Each must start on a multiple of 8."""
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
        steps = CHUNK // 8 // _WORDS_PER_STEP
        launch = _digest_chunks[(len(out),)]
        launch(addresses.to(device), sizes.to(device), out, steps, _WORDS_PER_STEP, num_warps=8)
    return out.cpu()
