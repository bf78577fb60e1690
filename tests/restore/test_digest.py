"""Rust, the Triton kernel and the plain-Python reference compute one digest."""

import os
import random
import subprocess
import sys
from itertools import combinations, product

import pytest
import torch
import triton
from fastreload import _core
from fastreload.device import kernel
from fastreload.device.memory import words
from restore import reference
from restore.reference import CHUNK, ODD_SIZES, unsigned
from restore.samples import evict, noise, opened, raw, write
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

SIZES = [*ODD_SIZES, 0, 2 * CHUNK + 12]

INTERPRET = """
import sys, torch
from fastreload.device.kernel import digests
cpu, path = torch.device("cpu"), sys.argv[1]
torch.save([digests(torch.load(path), cpu), digests([], cpu)], path)
"""


@pytest.fixture(scope="module")
def storages():
    # Noise follows each, so that a read past its end shows.
    odd = [noise(size + 64, size)[:size] for size in SIZES]
    constant = [torch.full((1001,), byte, dtype=torch.uint8) for byte in (0, 0xFF)]
    sparse = torch.zeros(CHUNK + 300, dtype=torch.uint8)
    sparse[[0, 5000, CHUNK - 1, CHUNK + 299]] = 0x80
    return [*odd, *constant, sparse, torch.ones(1024, dtype=torch.bfloat16).view(torch.uint8)]


@pytest.fixture(scope="module")
def expected(storages):
    return reference.digests(*map(raw, storages))


def test_each_device_agrees_with_the_reference(device, storages, expected):
    assert _core.CHUNK == CHUNK
    assert unsigned(device.digests(storages)) == expected


def test_storages_may_start_at_any_address(device):
    storages = [noise(5000, start)[start:] for start in (0, 1, 3, 8, 16, 4)]
    assert unsigned(device.digests(storages)) == reference.digests(*map(raw, storages))


def test_no_storages_have_no_digests(device):
    assert device.digests([]).tolist() == []


@pytest.mark.parametrize("cached", [True, False])
def test_a_plans_digests_agree_with_the_reference(tmp_path, storages, expected, cached):
    path = write(tmp_path / "a.safetensors", {f"{n:02}": s for n, s in enumerate(storages)})
    catalog, pieces = opened(path), []
    for number, entry in enumerate(catalog.entries):
        cut = entry.nbytes // 3
        pieces.append((0, entry.offset, number, 0, cut, 1, 0, 0))
        pieces.append((0, entry.offset + cut, number, cut, entry.nbytes - cut, 1, 0, 0))
    plan = _core.Plan(catalog.core, [data.nbytes for data in storages], pieces)
    if not cached:
        evict(path)
    assert unsigned(words(plan.digests(2))) == expected


def test_the_kernel_agrees_with_the_reference(tmp_path, storages, expected):
    torch.save(storages, path := tmp_path / "storages.pt")
    # A process of its own, since Triton chooses its interpreter when it is imported.
    command, env = [sys.executable, "-c", INTERPRET, path], os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(command, env=env, check=True)
    assert list(map(unsigned, torch.load(path))) == [expected, []]


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_kernel_compiles_with_vector_loads(tmp_path, monkeypatch, capability):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"STEPS": kernel._STEPS, "ROWS": kernel._ROWS}
    signature = dict.fromkeys(["addresses", "sizes", "signed_keys", "out"], "*i64")
    signature |= dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel._digest_chunks, signature, constants)
    target = GPUTarget("cuda", capability, 32)
    compiled = triton.compile(source, target, {"num_warps": kernel._WARPS})
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert "ld.global.v2.b64" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


def test_four_weights_raised_by_one_ulp_change_the_digest(host):
    before, after = (torch.ones(1024, dtype=torch.bfloat16) for _ in range(2))
    after.view(torch.int16)[[10, 18, 734, 742]] += 1
    first, second = host.digests([before.view(torch.uint8), after.view(torch.uint8)])
    assert first != second


def test_zeros_of_each_length_have_a_digest_of_their_own(host):
    zeros = torch.zeros(CHUNK, dtype=torch.uint8)
    sizes = [*range(1, 1000), *range(CHUNK - 200, CHUNK + 1)]
    assert len(host.digests([zeros[:size] for size in sizes]).unique()) == len(sizes)


def ulps(data, places):
    """Any two of these that collide make a blind edit of up to four elements."""
    for pair, steps in product(combinations(places, 2), product((1, -1), repeat=2)):
        yield {place: data[place] + step for place, step in zip(pair, steps, strict=True)}


def signs(data, places):
    for pair in combinations(places, 2):
        yield {place: data[place] ^ -0x8000 for place in pair}


def swaps(data, places):
    for one, other in combinations(places, 2):
        if data[one] != data[other]:
            yield {one: data[other], other: data[one]}


BACKGROUNDS = {
    "zeros": lambda rng: 0,
    "ones": lambda rng: 0x3F80,
    "sparse": lambda rng: 0x3F80 * (rng.random() < 0.1),
    "noise": lambda rng: rng.randrange(-0x7000, 0x7000),
}


@pytest.mark.parametrize("background", BACKGROUNDS)
@pytest.mark.parametrize(
    "places",
    [range(2, 1024, 12), range(3, 1024, 16), range(72)],
    ids=["one place in a word", "the top of a word in a few columns", "neighbours"],
)
def test_no_two_small_edits_have_the_same_digest(host, background, places):
    rng = random.Random(0)
    data = [BACKGROUNDS[background](rng) for _ in range(1024)]
    edits = [{}, *ulps(data, places), *signs(data, places), *swaps(data, places)]
    edits = {tuple(edit.items()) for edit in edits}
    rows = torch.tensor(data, dtype=torch.int16).repeat(len(edits), 1)
    cells = torch.tensor([(row, *cell) for row, edit in enumerate(edits) for cell in edit])
    rows[cells[:, 0], cells[:, 1]] = cells[:, 2].to(torch.int16)
    assert len(host.digests(rows.view(torch.uint8).unbind()).unique()) == len(edits)


def test_rows_and_columns_that_change_places_change_the_digest(host):
    grid, copies = noise(CHUNK).view(torch.int64).view(2048, 16), []
    for axis, pairs in enumerate([[(0, 1), (0, 1024), (63, 64)], combinations(range(16), 2)]):
        for one, other in pairs:
            order = torch.arange(grid.shape[axis])
            order[[one, other]] = torch.tensor([other, one])
            copies.append(grid.index_select(axis, order))
    flat = [data.view(-1).view(torch.uint8) for data in (grid, *copies)]
    assert len(host.digests(flat).unique()) == len(flat)
