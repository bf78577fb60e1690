"""Rust, the Triton kernel and the plain-Python reference compute one digest."""

import os
import subprocess
import sys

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
    return [*odd, *(torch.full((1001,), byte, dtype=torch.uint8) for byte in (0, 0xFF))]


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
        pieces.append((0, entry.offset, number, 0, cut))
        pieces.append((0, entry.offset + cut, number, cut, entry.nbytes - cut))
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


def test_the_kernel_compiles_for_hopper(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"STEPS": CHUNK // 8 // kernel._WORDS_PER_STEP, "WORDS": kernel._WORDS_PER_STEP}
    signature = dict.fromkeys(["addresses", "sizes", "out"], "*i64")
    signature |= dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel._digest_chunks, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8})
    assert ".target sm_90" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
