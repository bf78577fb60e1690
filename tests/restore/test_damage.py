"""Files that change during a sleep give the old bytes or a named problem, never a wrong weight."""

import gc
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fastreload import _core
from fastreload.checkpoint.catalog import Catalog
from fastreload.restore.snapshot import restore
from restore.reference import CHUNK, held
from restore.samples import HARMLESS, destroy, noise, opened, overwrite, raw, write
from restore.sleeping import again, snapshot, whole


def flipped_bit(data, size):
    return data[:size] + bytes([data[size] ^ 0x10]) + data[size + 1 :]


def zeroed_piece(data, size):
    return data[:size] + bytes(size) + data[2 * size :]


def swapped_pieces(data, size):
    return data[size : 2 * size] + data[:size] + data[2 * size :]


def stale_piece(data, size):
    return data[:size] + raw(noise(size, 99)) + data[2 * size :]


class Asleep:
    """A model with one tensor kept in its checkpoint and one in its image."""

    def __init__(self, folder, device):
        self.device = device
        self.tensors = {"checkpoint": noise(2 * CHUNK + 3, 1), "image": noise(2 * CHUNK + 3, 2)}
        self.before = held(self.tensors)
        loaded = {"checkpoint": self.tensors["checkpoint"]}
        path = write(folder / "model.safetensors", loaded)
        self.taken = snapshot(self.tensors, device, folder / "images", opened(path), whole(loaded))
        self.paths = {"checkpoint": path, "image": self.taken.image.path}
        destroy(self.tensors)

    def damage(self, where, how, size):
        data, path = self.before[where][1], self.paths[where]
        overwrite(path, path.stat().st_size - len(data), how(data, size))

    def wakes(self):
        problems = restore([self.taken], self.device).problems
        return problems == [None] and held(self.tensors) == self.before


@pytest.fixture
def asleep(tmp_path, device):
    return Asleep(tmp_path, device)


@pytest.fixture(params=["checkpoint", "image"])
def where(request):
    return request.param


@pytest.mark.parametrize("size", [8, 4096, CHUNK])
@pytest.mark.parametrize("how", [flipped_bit, zeroed_piece, swapped_pieces, stale_piece])
def test_damage_is_caught_and_named(asleep, where, how, size):
    asleep.damage(where, how, size)
    [problem] = restore([asleep.taken], asleep.device).problems
    assert problem.startswith(f"{str(asleep.paths[where])!r} no longer holds")
    assert f"that {where!r} had" in problem


@pytest.mark.parametrize("is_cut", [False, True], ids=["zeroed", "cut short"])
def test_damage_to_one_model_does_not_fail_the_other(tmp_path, asleep, where, is_cut):
    tensors = {"other": noise(CHUNK + 1, 5)}
    other, before = snapshot(tensors, asleep.device, tmp_path), held(tensors)
    destroy(tensors)
    asleep.damage(where, zeroed_piece, 4096)
    if is_cut:
        os.truncate(asleep.paths[where], 5000)
    problems = restore([asleep.taken, other], asleep.device).problems
    assert [bool(problem) for problem in problems] == [True, False]
    assert held(tensors) == before


def test_a_file_cut_short_is_an_error_that_names_it(asleep, where):
    os.truncate(asleep.paths[where], 5000)
    [problem] = restore([asleep.taken], asleep.device).problems
    assert asleep.paths[where].name in problem


def test_a_file_deleted_or_replaced_still_gives_the_old_bytes(asleep, where):
    asleep.paths[where].unlink()
    write(asleep.paths[where], {where: noise(2 * CHUNK + 3, 9)})
    assert asleep.wakes()


def test_putting_a_damaged_file_back_mends_the_wake_though_the_other_is_deleted(asleep, where):
    good = asleep.paths[where].read_bytes()
    asleep.damage(where, zeroed_piece, 4096)
    for path in asleep.paths.values():
        path.unlink()
    assert not asleep.wakes()
    asleep.paths[where].write_bytes(good)
    assert asleep.wakes()


def test_a_checkpoint_saved_anew_in_another_layout_is_found_by_name(asleep):
    data = noise(2 * CHUNK + 3, 1)
    write(asleep.paths["checkpoint"], {"added": noise(77), "checkpoint": data})
    assert asleep.wakes()


def test_a_tensor_that_is_gone_is_caught_even_if_its_digest_is_zero(tmp_path, device):
    tensors = {"a": noise(8)}
    path = write(tmp_path / "model.safetensors", tensors)
    taken = snapshot(tensors, device, tmp_path, opened(path), whole(tensors))
    taken = replace(taken, digests=torch.zeros_like(taken.digests))
    destroy(tensors)
    write(path, {"other": noise(80)})
    [problem] = restore([taken], device).problems
    assert "that 'a' had" in problem
    assert path.name in problem


@pytest.mark.parametrize("change", [*HARMLESS, os.utime])
def test_a_file_whose_bytes_stay_wakes_in_one_pass(asleep, where, change):
    change(asleep.paths[where])
    done = restore([asleep.taken], asleep.device)
    assert (done.problems, done.bytes_read) == ([None], 4 * CHUNK + 6)
    assert held(asleep.tensors) == asleep.before


@pytest.mark.parametrize("change", [*HARMLESS, os.utime])
def test_a_checkpoint_whose_bytes_stay_needs_no_image(tmp_path, host, change, monkeypatch):
    tensors = {"a": noise(1000)}
    path = write(tmp_path / "model.safetensors", tensors)
    os.utime(path, (0, 0))
    first = snapshot(tensors, host, tmp_path / "images", opened(path), whole(tensors))
    change(path)
    assert again(first, host, tmp_path / "images") is first
    # It has been read through once, and is not read at each sleep from then on.
    monkeypatch.delattr(_core.Plan, "digests")
    assert again(first, host, tmp_path / "images") is first


def test_a_rewrite_that_keeps_the_files_time_is_caught(asleep, where):
    before = asleep.paths[where].stat()
    asleep.damage(where, stale_piece, CHUNK)
    os.utime(asleep.paths[where], ns=(before.st_atime_ns, before.st_mtime_ns))
    [problem] = restore([asleep.taken], asleep.device).problems
    assert f"that {where!r} had" in problem


def test_a_plan_holds_only_the_files_that_it_reads(tmp_path, host):
    tensors = {"a": noise(1000, 1), "b": noise(1000, 2)}
    paths = [write(tmp_path / f"{n}.safetensors", {n: t}) for n, t in tensors.items()]
    plan = snapshot(tensors, host, tmp_path, opened(tmp_path), whole(tensors)).without([0]).plan
    gc.collect()
    assert {link.resolve() for link in Path("/proc/self/fd").iterdir()} & set(paths) == {paths[1]}
    assert plan.source(1) == str(paths[1])


def test_an_image_that_was_found_damaged_is_replaced_whatever_its_stamps(asleep, monkeypatch):
    assert asleep.wakes()
    asleep.damage("image", flipped_bit, 8)
    # As when a disk loses a bit by itself.
    monkeypatch.setattr(Catalog, "reopened", lambda catalog: catalog)
    monkeypatch.setattr(Catalog, "is_same", lambda *_: True)
    assert not asleep.taken.image.is_sound()
    asleep.taken = again(asleep.taken, asleep.device, asleep.paths["image"].parent)
    destroy(asleep.tensors)
    assert asleep.wakes()
