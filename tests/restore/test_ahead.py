"""A snapshot can be sized beforehand, called off, and taken with no file written."""

import os
import time
from threading import Event

import pytest
from fastreload import _core
from fastreload.bench import machine
from fastreload.device import saving
from fastreload.restore.snapshot import estimate, restore, take
from fastreload.restore.stop import Stopped
from fastreload.restore.storages import Storages
from fastreload.restore.store import Image, Store
from fastreload.restore.verbatim import Verbatim
from restore.reference import CHUNK, held
from restore.samples import destroy, noise, opened, overwrite, raw, write
from restore.sleeping import CACHE, UPDATES, whole


class Model:
    """The checkpoint has all of `same`, all but a byte of `edited`, and nothing of `new`."""

    def __init__(self, folder, device):
        self.tensors = {"same": noise(CHUNK + 1, 1), "edited": noise(2 * CHUNK, 2)}
        self.path = write(folder / "model.safetensors", self.tensors)
        self.catalog, self.hints = opened(self.path), whole(self.tensors)
        self.tensors["edited"][0] ^= 1
        self.tensors["new"] = noise(CHUNK + 7, 3)
        self.storages = Storages(self.tensors.items())
        self.verbatim = Verbatim(self.catalog, self.hints, self.tensors, self.storages, device)
        self.digests = device.digests(self.storages.data)

    def take(self, store, labels=CACHE, earlier=None, **options):
        return take(self.storages, self.digests, self.verbatim, store, labels, earlier, **options)


@pytest.fixture
def model(tmp_path, host):
    return Model(tmp_path, host)


@pytest.mark.parametrize("mode", ["warm", "cold"])
def test_compacting_reads_nothing_and_changes_no_byte(tmp_path, host, mode):
    tensors = {"a": noise(20 * CHUNK + 1, 1), "b": noise(19 * CHUNK, 2)}
    path, storages = write(tmp_path / "model.safetensors", tensors), Storages(tensors.items())
    verbatim = Verbatim(opened(path), whole(tensors), tensors, storages, host)
    taken = take(storages, host.digests(storages.data), verbatim, None, CACHE)
    machine.set_cache([path], "cold")
    machine.set_cache([path], mode)
    compaction = taken.plan.compact()
    while not compaction.is_done():
        time.sleep(0.001)
    assert machine.cached_share([path]) == (mode == "warm")
    destroy(tensors)
    assert restore([taken], host).problems == [None]


@pytest.mark.parametrize("labels", [CACHE, UPDATES], ids=["cache", "updates"])
def test_with_no_store_only_whole_storages_are_put_back(model, device, labels):
    taken, before = model.take(None, labels), held(model.tensors)
    assert (taken.lacking, taken.image) == ({1, 2}, None)
    assert model.take(None, labels, taken) is taken
    destroy(model.tensors)
    assert restore([taken.without([2])], device)[:2] == ([None], CHUNK + 1)
    assert held(model.tensors)["same"] == before["same"]
    assert model.tensors["edited"].unique().tolist() == [0xFF]


def test_a_skipped_storage_is_not_lacking(model):
    assert model.take(None, earlier=model.take(None), skipped=[2]).lacking == {1}


def test_snapshots_with_and_without_a_store_do_not_stand_in_for_each_other(model, tmp_path):
    saved = model.take(Store(tmp_path / "images", 2), earlier=model.take(None))
    assert (saved.lacking, saved.image.plan.nbytes) == (frozenset(), 2 * CHUNK + 7)
    assert model.take(None, earlier=saved).lacking == {1, 2}


def test_a_checkpoint_that_cannot_be_read_gives_nothing(model):
    os.truncate(model.path, 5000)
    assert model.take(None).lacking == {0, 1, 2}


def test_the_files_are_first_read_by_the_snapshot(model):
    overwrite(model.path, model.catalog.entries[0].offset, raw(model.tensors["edited"][:1]))
    assert model.take(None).lacking == {2}


def test_the_estimate_counts_what_no_hint_covers(model):
    assert estimate(model.verbatim, model.storages) == CHUNK + 7
    assert estimate(model.verbatim, model.storages, skipped=[2]) == 0
    assert estimate(None, model.storages) == 4 * CHUNK + 8


class Countdown(Event):
    """Is set once it has been asked this many times."""

    def __init__(self, count):
        super().__init__()
        self._answers = iter(range(count))

    def is_set(self):
        return next(self._answers, None) is None


def test_a_stop_at_any_moment_leaves_no_file_and_the_work_can_start_again(tmp_path, host):
    folder, outcomes = tmp_path / "images", []
    while "done" not in outcomes:
        model = Model(tmp_path, host)
        try:
            model.take(Store(folder, 2), stop=Countdown(len(outcomes)))
        except Stopped:
            outcomes.append("while writing" if folder.exists() else "before")
            assert not list(folder.glob("*"))
            assert model.take(None).lacking == {1, 2}
        else:
            outcomes.append("done")
    assert set(outcomes) == {"before", "while writing", "done"}


def test_a_stop_while_the_image_is_read_back_leaves_no_file(model, tmp_path, monkeypatch):
    stop = Event()
    monkeypatch.setattr(Image, "is_sound", lambda _, poll: stop.set() or poll())
    with pytest.raises(Stopped):
        model.take(Store(tmp_path / "images", 2), stop=stop)
    assert not list((tmp_path / "images").iterdir())


def test_making_a_verbatim_can_be_stopped(model, host):
    with pytest.raises(Stopped):
        Verbatim(model.catalog, model.hints, model.tensors, model.storages, host, stop=Countdown(0))


def test_the_core_stops_reading_when_it_is_told_to(model):
    def poll():
        raise Stopped

    count = 1 << 17
    pieces = [(0, 0, number, 0, CHUNK, 1, 0, 0) for number in range(count)]
    with pytest.raises(Stopped):
        _core.Plan(model.catalog.core, [CHUNK] * count, pieces).digests(1, poll)


def test_several_threads_write_each_part_in_its_place(tmp_path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(saving, "_PART_BYTES", 1000)
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:300], at))
    first, second = noise(20_500, 1), noise(999, 2)
    with (tmp_path / "a").open("wb") as file:
        saving.write(file.fileno(), [(1002, first), (3, second)], 4, lambda: None)
    assert (tmp_path / "a").read_bytes() == bytes(3) + raw(second) + raw(first)


def test_a_store_says_beforehand_why_it_cannot_take_an_image(tmp_path):
    assert Store(tmp_path / "not" / "yet", 1).check(1000) is None
    assert "bytes are free" in Store(tmp_path / "not" / "yet", 1).check(1 << 60)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    assert "set cache_dir" in Store(tmp_path / "file" / "images", 1).check(1000)
