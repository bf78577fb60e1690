"""Memory passes between the core, tensors and processes with its length and its owner."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from fastreload import WakeError, _core
from fastreload.device import fingerprint, memory
from fastreload.restore import shared
from restore.samples import assorted, described, noise, opened, raw, write


def test_a_block_is_as_long_as_its_bytes_and_outlives_its_reader(tmp_path):
    path = write(tmp_path / "model.safetensors", {"a": noise(5000)})
    buffer = _core.Reader(opened(path).core, 1, False).lend(0).buffer()
    with pytest.raises(ValueError, match="buffer length"):
        memory.raw(buffer, 1, path.stat().st_size)
    data = memory.raw(buffer, 0, len(buffer))
    del buffer
    gc.collect()
    assert raw(data) == path.read_bytes()


def test_lazy_tensors_need_only_a_catalog(tmp_path):
    catalog = opened(write(tmp_path / "model.safetensors", assorted()))
    lazy = memory.Lazy.of(catalog)
    assert described({e.name: lazy.tensor(e) for e in catalog.entries}) == described(assorted())


@pytest.mark.parametrize("storage", [noise(16)[::2], noise(8).view(2, 4), torch.ones(2)])
def test_the_core_takes_only_flat_bytes(host, storage):
    with pytest.raises(ValueError, match="flat bytes"):
        host.digests([storage])


@pytest.mark.parametrize("sizes", [[99], [101], [], [100, 100]])
def test_a_replay_into_storages_of_other_sizes_is_refused(tmp_path, host, sizes):
    catalog = opened(write(tmp_path / "model.safetensors", {"a": noise(100)}))
    plan = _core.Plan(catalog.core, [100], [(0, catalog.entries[0].offset, 0, 0, 100, 1, 0, 0)])
    storages = [torch.zeros(size, dtype=torch.uint8) for size in sizes]
    with pytest.raises(ValueError, match="plan's sizes"):
        host.replay([(plan, storages)])
    assert not any(storage.any() for storage in storages)


def test_a_fingerprint_depends_on_the_bytes_alone():
    grid = noise(4 * 600).view(torch.float32).view(20, 30)
    padded = torch.cat([grid, grid], 1)
    alike = [grid.t().contiguous().t(), padded[:, 30:], grid.view(torch.uint8), grid.flatten()]
    assert {fingerprint(tensor) for tensor in alike} == {fingerprint(torch.nn.Parameter(grid))}
    assert fingerprint(grid[3, 0]) == fingerprint(grid[3:4, 0]) == fingerprint(grid[3, :1])
    assert fingerprint(torch.ones(1).expand(5)) == fingerprint(torch.ones(5))
    assert fingerprint(torch.eye(3).to_sparse()) == fingerprint(torch.eye(3))


def test_fingerprints_tell_small_changes_apart_and_fit_a_signed_word():
    large = torch.zeros(33 << 20, dtype=torch.uint8)
    found = [fingerprint(large[:size]) for size in range(50)]
    for place in (0, 32 << 20, -1):
        large[place] = 1
        found.append(fingerprint(large))
    assert len(set(found)) == len(found)
    assert all(type(number) is int and 0 <= number < 2**63 for number in found)


def test_shared_memory_exists_until_it_is_closed_though_its_descriptor_is_reused():
    first = shared.Shared(10)
    first.memory[:2] = b"hi"
    attached = shared.attach(*first.address)
    assert shared.exists(*first.address)
    first.close()
    first.close()
    second = shared.Shared(10)
    assert [shared.exists(*each.address) for each in (first, second)] == [False, True]
    assert attached[:2] == b"hi"
    with pytest.raises(WakeError, match="cannot reach"):
        shared.attach(*first.address)


def test_shared_memory_that_nobody_holds_is_closed():
    address = shared.Shared(10).address
    assert not shared.exists(*address)


def test_shared_memory_ends_with_its_process_even_before_that_is_reaped():
    code = "from fastreload.restore.shared import Shared; print(*(s := Shared(1)).address); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as child:
        address = child.stdout.readline().split()
        assert shared.exists(*address)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not shared.exists(*address)


def test_a_key_tells_lists_apart():
    lists = [[], [""], ["ab"], ["a", "b"], ["b", "a"], ["a,b"], ["\udce9"]]
    assert len({shared.key(names) for names in lists * 2}) == len(lists)
