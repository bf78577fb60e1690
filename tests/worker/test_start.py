"""`start_from`."""

import fcntl
import gc
import os
import shutil
from pathlib import Path

import fastreload
import pytest
from fastreload import Error
from fastreload.cli import main
from fastreload.options import Restore
from fastreload.restore import cache
from worker.core import Engine
from worker.model import NAMES, TARGET, TARGET_NAMES, tensors, write
from worker.test_dummies import dummy

TRAINED = [name for name in TARGET_NAMES if name != "norm.weight"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "images"


@pytest.fixture
def start(tmp_path, folder):
    """Starts an engine, and ends all earlier ones but those that are to stay `alive`."""
    started = []

    def start(ranks=2, home=tmp_path, alive=(), **options):
        while started and started[0] not in alive:
            started.pop(0).end()
        gc.collect()
        home.mkdir(exist_ok=True)
        started.append(engine := Engine(home, ranks, cache_dir=folder, **options))
        return engine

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
        engine = start(start_from="latest" if len(versions) > 1 else None, **shape)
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
    with pytest.raises(Error, match="other values in buffer 'doubled'"):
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
    engine = start(drafter="apart", start_from="latest")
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
    assert engine.serves(1, TARGET["qk"])


def test_latest_fails_among_several_runs_and_a_name_chooses_one(start):
    for version, name in ((1, "a"), (2, "b"), (3, None)):
        train(start(run_name=name), version)
    with pytest.raises(Error, match=r"Several runs fit: '\w{16}', 'b', 'a'"):
        start(start_from="latest")
    assert start(start_from="latest", run_name="a").serves(1, TRAINED)
    with pytest.raises(Error, match=r"no whole set .* in run 'c'"):
        start(start_from="latest", run_name="c")


@pytest.mark.parametrize("name", [None, "a"])
def test_latest_never_takes_a_living_engines_save_nor_an_older_one_in_its_place(start, name):
    train(start(run_name=name), 1)
    train(living := start(start_from="latest", run_name=name), 2)
    with pytest.raises(Error, match="still alive"):
        start(start_from="latest", run_name=name, alive=[living])
    assert start(start_from="latest", run_name=name).serves(2, TRAINED)


def test_latest_does_not_guess_between_an_ended_run_and_a_living_one(start):
    train(start(run_name="ours"), 1)
    train(neighbour := start(), 2)
    with pytest.raises(Error, match="Several runs fit"):
        start(start_from="latest", alive=[neighbour])
    assert start(start_from="latest", run_name="ours", alive=[neighbour]).serves(1, TRAINED)


def test_latest_does_not_step_back_when_its_run_went_on_from_another_checkpoint(start, tmp_path):
    def load_other(rank):
        rank.modules[0].overwrite(list(TARGET), 5)
        rank.modules[1].overwrite(["fc"], 5)

    train(start(1, run_name="a"), 1)
    (home := tmp_path / "other").mkdir()
    train(start(1, home, run_name="a", checkpoint=tensors(5), prepare=load_other), 6)
    with pytest.raises(Error, match="another model"):
        start(1, start_from="latest", run_name="a")


def test_a_plain_prune_leaves_the_record_of_a_sleep_that_needed_no_image(start, folder, tmp_path):
    train(start(1, run_name="old"), 1)
    engine = start(1, run_name="new")
    engine.reload(path=write(tmp_path / "next", tensors(3)))
    engine.sleep(2)
    engine.end()
    assert main(["cache", "prune", "--cache-dir", str(folder)]) == 0
    with pytest.raises(Error, match="Several runs fit"):
        start(1, start_from="latest")


@pytest.mark.parametrize("lost", [1, 2])
def test_latest_does_not_step_back_from_a_save_that_has_lost_images(start, folder, lost):
    train(start(), 1)
    older = images(folder)
    train(start(start_from="latest"), 2)
    for image in sorted(set(images(folder)) - set(older))[:lost]:
        image.unlink()
    with pytest.raises(Error, match=r"\.record' records, has no image"):
        start(start_from="latest")


def test_latest_does_not_step_back_from_a_sleep_that_saved_no_change(start):
    train(start(), 1)
    train(start(start_from="latest", restore=Restore.UNCHANGED), 2)
    with pytest.raises(Error, match="`restore` was not"):
        start(start_from="latest")


def test_a_damaged_record_is_named(start, folder):
    train(start(1), 1)
    [record] = folder.glob("*.record")
    record.write_bytes(record.read_bytes()[:-9])
    with pytest.raises(Error, match=f"{record.name}' is damaged"):
        start(1, start_from="latest")


def test_a_sleep_records_a_return_to_the_checkpoint(start):
    train(start(), 1)
    engine = start(start_from="latest")
    engine.reload()
    engine.sleep(2)
    assert start(start_from="latest").serves()


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_sleep_records_a_reloaded_checkpoint_as_an_image_if_its_files_are_gone(
    start, tmp_path, is_removed
):
    train(engine := start(), 1)
    engine.wake_up()
    engine.reload(path=write(tmp_path / "handed", tensors(2)))
    if is_removed:
        shutil.rmtree(tmp_path / "handed")
    engine.sleep(2)
    if is_removed:
        # The fake's derived buffer follows its weights, so nothing is left that an image lacks.
        assert start(start_from="latest").serves(2)
    else:
        with pytest.raises(Error, match=r"handed'.* start from that one"):
            start(start_from="latest")


def test_a_forked_child_keeps_no_image(start, folder):
    train(engine := start(1), 1)
    [first], (reading, writing) = images(folder), os.pipe()
    if not (child := os.fork()):
        os.close(writing)
        os.read(reading, 1)
        links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
        os._exit(any(first.name in str(link.readlink()) for link in links))
    train(engine, 2)
    os.close(writing)
    assert not first.exists() and os.waitpid(child, 0)[1] == 0


def test_prune_removes_one_runs_saves_or_only_says_so(start, folder, capsys):
    for version, name in ((1, "a"), (2, "b")):
        train(start(run_name=name), version)
    start()
    prune, before = ["cache", "prune", "--cache-dir", str(folder)], sorted(folder.iterdir())
    assert main([*prune, "--run", "a", "--dry-run"]) == 0 and sorted(folder.iterdir()) == before
    assert capsys.readouterr().out.count("(would be removed)  save 1 of run a,") == 2
    assert (main([*prune, "--run", "c"]), main([*prune, "--run", "a"])) == (1, 0)
    assert start(start_from="latest").serves(2, TRAINED)
    assert len(images(folder)) == len(list(folder.glob("*.record"))) == 2


def test_an_unnamed_run_whose_changes_were_never_saved_is_no_reason_to_take_an_older_one(start):
    train(start(), 1)
    train(start(restore=Restore.UNCHANGED), 2)
    with pytest.raises(Error, match="run_name"):
        start(start_from="latest")


def test_a_rank_that_looks_at_a_record_does_not_make_its_run_seem_alive(start, folder):
    train(start(), 1)
    start().end()
    with next(folder.glob(f"*{cache.RECORD}")).open() as record:
        fcntl.flock(record, fcntl.LOCK_SH)
        assert start(start_from="latest").serves(1, TRAINED)
