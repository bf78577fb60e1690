"""Files that change during a sleep give the old bytes or a named problem, never a wrong weight."""

import os
from dataclasses import replace

import pytest
import torch
from fastreload import CheckpointError
from fastreload.restore.snapshot import replay
from restore.reference import CHUNK, held
from restore.samples import destroy, noise, opened, overwrite, raw, write
from restore.sleeping import snapshot, whole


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

    def wakes(self, taken):
        return replay([taken], self.device)[0] == [None] and held(self.tensors) == self.before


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
    [problem], _ = replay([asleep.taken], asleep.device)
    assert problem.startswith(f"{str(asleep.paths[where])!r} no longer holds")
    assert f"that {where!r} had" in problem


def test_damage_to_one_model_does_not_fail_the_other(tmp_path, asleep, where):
    tensors = {"other": noise(CHUNK + 1, 5)}
    other, before = snapshot(tensors, asleep.device, tmp_path), held(tensors)
    destroy(tensors)
    asleep.damage(where, flipped_bit, 8)
    problems, _ = replay([asleep.taken, other], asleep.device)
    assert [bool(problem) for problem in problems] == [True, False]
    assert held(tensors) == before


def test_a_file_cut_short_is_an_error_that_names_it(asleep, where):
    os.truncate(asleep.paths[where], 5000)
    assert not asleep.taken.is_intact()
    with pytest.raises(CheckpointError, match=asleep.paths[where].name):
        replay([asleep.taken], asleep.device)


def test_a_file_deleted_or_replaced_still_gives_the_old_bytes(asleep, where):
    asleep.paths[where].unlink()
    write(asleep.paths[where], {where: noise(2 * CHUNK + 3, 9)})
    assert asleep.taken.is_intact()
    assert asleep.wakes(asleep.taken)


def test_putting_a_damaged_file_back_mends_the_wake_though_the_other_is_deleted(asleep, where):
    good = asleep.paths[where].read_bytes()
    asleep.damage(where, zeroed_piece, 4096)
    for path in asleep.paths.values():
        path.unlink()
    asleep.paths[where].write_bytes(good)
    assert not asleep.wakes(asleep.taken)
    assert asleep.wakes(asleep.taken.reopened())


def test_a_checkpoint_saved_anew_in_another_layout_is_found_by_name(asleep):
    data = noise(2 * CHUNK + 3, 1)
    write(asleep.paths["checkpoint"], {"added": noise(77), "checkpoint": data})
    assert asleep.wakes(asleep.taken.reopened())


def test_a_tensor_that_is_gone_is_caught_even_if_its_digest_is_zero(tmp_path, device):
    tensors = {"a": noise(8)}
    path = write(tmp_path / "model.safetensors", tensors)
    taken = snapshot(tensors, device, tmp_path, opened(path), whole(tensors))
    taken = replace(taken, digests=torch.zeros_like(taken.digests))
    destroy(tensors)
    write(path, {"other": noise(80)})
    [problem], _ = replay([taken.reopened()], device)
    assert "that 'a' had" in problem
    assert path.name in problem
