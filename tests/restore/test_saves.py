"""The images of one save can be told from those of any other, whenever the engine is killed."""

from dataclasses import replace

import pytest
from fastreload import WakeError, _core
from fastreload.cli import main
from fastreload.restore import cache
from fastreload.restore.image import Contents, Labels
from restore.samples import noise, opened, write
from restore.sleeping import again, snapshot, whole

MEMBERS = ["0/0/target", "0/1/target"]


def labels(rank, sequence, run="a"):
    return Labels("model", "target", rank, True, 0, {"tensor": 2}, run, sequence, MEMBERS)


def whole_saves(folder):
    saves = cache.saves(cache.listing(folder))
    return {(save.run, save.sequence): save.images for save in saves if save.is_whole}


def paths(snapshots):
    return {member: taken.image.path for member, taken in zip(MEMBERS, snapshots, strict=True)}


@pytest.fixture
def first(tmp_path, host):
    return [snapshot({"a": noise(1000, r)}, host, tmp_path, labels=labels(r, 1)) for r in (0, 1)]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_one_save_is_whole_at_every_step_though_a_rank_never_changes(tmp_path, host, first, order):
    last = first
    for sequence in range(2, 6):
        last[0].storages.data[0] += 1
        new = list(last)
        for rank in order:
            assert whole_saves(tmp_path) == {("a", sequence - 1): paths(last)}
            new[rank] = again(last[rank], host, tmp_path, labels(rank, sequence))
        for rank in order:
            assert whole_saves(tmp_path)["a", sequence] == paths(new)
            last[rank].image.retire()
        last = new
    assert whole_saves(tmp_path) == {("a", 5): paths(last)}
    suffixes = sorted(path.suffix for path in tmp_path.iterdir())
    assert suffixes == [".labels", ".safetensors", ".safetensors"]


def test_new_labels_neither_write_nor_read_the_weights(tmp_path, host, first, monkeypatch):
    monkeypatch.delattr(Contents, "write")
    monkeypatch.delattr(_core.Plan, "digests")
    second = [again(first[rank], host, tmp_path, labels(rank, 2)) for rank in (0, 1)]
    assert whole_saves(tmp_path)["a", 2] == paths(first)
    assert again(second[0], host, tmp_path, labels(0, 2)) is second[0]


def test_a_save_with_fewer_members_is_whole_without_the_others(tmp_path, host, first):
    again(first[0], host, tmp_path, replace(labels(0, 2), members=MEMBERS[:1]))
    first[1].image.retire()
    assert whole_saves(tmp_path) == {("a", 2): {MEMBERS[0]: first[0].image.path}}


def test_engines_that_share_images_each_have_a_whole_save(tmp_path, host, first):
    other = [again(first[rank], host, tmp_path, labels(rank, 1, run="b")) for rank in (0, 1)]
    assert whole_saves(tmp_path) == {("a", 1): paths(first), ("b", 1): paths(first)}
    for taken in first:
        taken.image.retire()
    assert whole_saves(tmp_path)["b", 1] == paths(other)


def test_a_member_whose_bytes_are_all_in_the_checkpoint_still_has_an_image(tmp_path, host, first):
    tensors = {"a": noise(1000, 5)}
    catalog = opened(write(tmp_path / "model.safetensors", tensors))
    first[1].image.retire()
    taken = snapshot(tensors, host, tmp_path, catalog, whole(tensors), labels(1, 1))
    assert taken.image.plan.nbytes == 0
    assert whole_saves(tmp_path) == {("a", 1): paths([first[0], taken])}


def test_labels_that_are_cut_off_count_for_nothing_and_lost_ones_return(tmp_path, host, first):
    second = [again(first[rank], host, tmp_path, labels(rank, 2)) for rank in (0, 1)]
    [beside] = tmp_path.glob(f"{first[0].image.path.stem}-*.labels")
    beside.write_bytes(beside.read_bytes()[:-1])
    assert list(whole_saves(tmp_path)) == [("a", 1)]
    beside.unlink()
    again(second[0], host, tmp_path, labels(0, 2))
    assert ("a", 2) in whole_saves(tmp_path)


def test_labels_that_cannot_be_saved_leave_the_earlier_save(tmp_path, host, first, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(WakeError, match="No space left"):
        again(first[0], host, tmp_path, labels(0, 2))
    assert set(tmp_path.iterdir()) == set(paths(first).values())


def test_labels_are_pruned_with_their_image_and_not_before(tmp_path, host, first):
    for rank in (0, 1):
        again(first[rank], host, tmp_path, labels(rank, 2))
    gone = first[0].image.path
    first.clear()
    main(["cache", "prune", "--cache-dir", str(tmp_path)])
    assert ("a", 2) in whole_saves(tmp_path)
    gone.unlink()
    main(["cache", "prune", "--force", "--cache-dir", str(tmp_path)])
    assert list(tmp_path.iterdir()) == []
