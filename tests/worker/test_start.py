"""`start_from`."""

import gc
import shutil

import fastreload
import pytest
from fastreload import Error
from fastreload.restore import cache
from worker.core import Engine
from worker.model import NAMES, TARGET, TARGET_NAMES, tensors
from worker.test_dummies import dummy

TRAINED = [name for name in TARGET_NAMES if name != "norm.weight"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "images"


@pytest.fixture
def start(tmp_path, folder):
    def start(ranks=2, home=tmp_path, **options):
        gc.collect()
        home.mkdir(exist_ok=True)
        return Engine(home, ranks, cache_dir=folder, **options)

    return start


def train(engine, version, names=TRAINED):
    fastreload.update(engine, tensors(version, names))
    engine.sleep(2)


def images(folder):
    return tuple(sorted(folder.glob("updates-*.safetensors")))


@pytest.mark.parametrize("names", [NAMES, TRAINED, TARGET["qk"], ["mtp.fc.weight"]], ids=len)
@pytest.mark.parametrize("shape", [{"ranks": 1}, {}, {"engines": 2}, {"drafter": "last"}], ids=str)
def test_a_new_engine_has_the_last_saved_weights_on_every_rank(start, folder, names, shape):
    for versions in ([7], [1, 2]):
        engine = start(**shape)
        for version in versions:
            train(engine, version, names)
    del engine
    engine = start(start_from="latest", **shape)
    assert engine.serves(2, names) and engine.ask("fastreload_verify")["ok"]
    assert any(
        model["updated"] for r in engine.rpc("fastreload_status") for model in r["models"].values()
    )
    saved = images(folder)
    engine.sleep(2)
    train(engine, 3, names)
    engine.wake_up()
    assert engine.serves(3, names) and set(saved) < set(images(folder))


@pytest.mark.parametrize("shape", [{}, {"ranks": 1, "engines": 2}], ids=str)
def test_a_save_that_only_one_rank_finished_is_passed_over(start, folder, shape):
    engine = start(**shape)
    train(engine, 1)
    fastreload.update(engine, tensors(2, TRAINED))
    engine.workers[1]._fastreload.saves.store.save = lambda *_: 1 / 0
    with pytest.raises(Error):
        engine.sleep(2)
    assert [save.is_whole for save in cache.saves(cache.listing(folder))] == [True, False]
    assert start(start_from="latest", **shape).serves(1, TRAINED)


def test_named_images_must_be_all_of_one_save(start, folder, tmp_path):
    engine, steps = start(), []
    for version in (1, 2):
        train(engine, version)
        steps.append(images(shutil.copytree(folder, tmp_path / str(version))))
    assert start(start_from=steps[0]).serves(1, TRAINED)
    for paths, why in (
        ((steps[0][0], steps[1][1]), "are not from one save"),
        (steps[0][:1], "was saved with an image for"),
        ((*steps[0], tmp_path / "gone"), "gone' does not exist"),
        ((tmp_path / "1",), "is a folder"),
        ((engine.folder / "model.safetensors",), "is not an image"),
    ):
        with pytest.raises(Error, match=why):
            start(start_from=paths)


def test_another_model_or_layout_is_refused_by_name(start, folder, tmp_path):
    train(start(), 1, NAMES)
    other = {
        "home": tmp_path / "elsewhere",
        "prepare": lambda r: r.modules[0].live["embed"].add_(1),
    }
    for options, why in (
        ({"ranks": 1, "start_from": "latest"}, "updates-.* is of another layout, {'tensor': 2"),
        ({"start_from": images(folder), **other}, "updates-.* is an image of another model, '/"),
        ({"start_from": "latest", **other}, "no whole set of saved updates for '.*elsewhere"),
        ({"start_from": "latest", "drafter": None}, "is a drafter's"),
    ):
        with pytest.raises(Error, match=why):
            start(**options)


def test_a_checkpoint_that_has_moved_is_the_same_model(start, tmp_path):
    train(start(), 1)
    assert start(home=tmp_path / "moved", start_from="latest").serves(1, TRAINED)


def test_a_checkpoint_with_other_values_under_the_same_name_is_refused(start):
    train(start(), 1, TARGET["qk"])
    with pytest.raises(Error, match="checkpoint with other values in 'embed'"):
        start(start_from="latest", prepare=lambda rank: rank.modules[0].live["embed"].add_(1))


def test_a_damaged_image_fails_the_start(start, folder):
    train(start(), 1)
    image = images(folder)[0]
    image.write_bytes(image.read_bytes()[:-1] + b"\xa5")
    with pytest.raises(Error, match=f"{image.name}' no longer holds the bytes"):
        start(start_from="latest")


def test_latest_does_not_step_back_from_an_image_whose_header_is_damaged(start, folder):
    train(start(), 1)
    older = images(folder)
    train(start(start_from="latest"), 2)
    [image, _] = set(images(folder)) - set(older)
    image.write_bytes(image.read_bytes()[:-9])
    with pytest.raises(Error, match=f"{image.name}' is damaged"):
        start(start_from="latest")


def test_a_buffer_that_no_image_holds_fails_the_start(start):
    engine = start(1)
    engine.ranks[0].modules[0].doubled.add_(1)
    engine.overwrite(["qk"], 1)
    engine.sleep(2)
    with pytest.raises(Error, match="also changed buffer 'doubled'"):
        start(1, start_from="latest")


def test_latest_with_nothing_saved_fails_the_start(start):
    with pytest.raises(Error, match="no whole set"):
        start(start_from="latest")


def test_another_targets_save_of_the_same_drafter_is_passed_over(start, tmp_path):
    train(start(drafter="apart"), 1)
    other = start(
        drafter="apart", home=tmp_path / "b", prepare=lambda r: r.modules[0].live["qk"].add_(1)
    )
    fastreload.update(other, draft=tensors(2, ["mtp.fc.weight"]))
    other.sleep(2)
    assert start(drafter="apart", start_from="latest").serves(1, TRAINED)


@pytest.mark.parametrize("names", [TARGET_NAMES, TARGET["qk"], []], ids=len)
def test_a_save_after_a_reload_is_taken_or_refused_but_not_passed_over(start, other, names):
    train(start(drafter="apart"), 7)
    engine = start(drafter="apart")
    engine.reload(path=other)
    fastreload.update(engine, tensors(2, names) or None, draft=tensors(2, ["mtp.fc.weight"]))
    engine.sleep(2)
    if names == TARGET_NAMES:
        assert start(drafter="apart", start_from="latest").serves(2)
    else:
        with pytest.raises(Error, match="start from that"):
            start(drafter="apart", start_from="latest")


def test_a_dummy_start_takes_the_checkpoint_and_then_the_images(start):
    train(start(), 1, TARGET["qk"])
    engine = start(start_from="latest", prepare=dummy)
    assert engine.serves(1, TARGET["qk"]) and engine.ranks[0].calls.count("refresh") == 3
