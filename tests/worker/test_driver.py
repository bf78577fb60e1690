"""Every route through the one driver, with a failure at each call that it makes of a rank."""

from contextlib import suppress
from itertools import count
from pathlib import Path

import fastreload
import pytest
from fastreload import WakeError
from fastreload.client import steps, update
from fastreload.engine import caches
from fastreload.options import Restore
from worker import model
from worker.core import Engine
from worker.model import TARGET, TARGET_NAMES


def whole(folder, given):
    path = model.write(folder, given)
    (folder / "config.json").write_text("{}")
    return path


def asleep(engine, _):
    engine.sleep(2)


def seen_before(engine, other):
    engine.reload(path=other)
    engine.reload(path=str(engine.folder))


def asleep_with_no_image(engine, _):
    engine.sleep(2)
    for image in (image for cache in engine.caches for image in cache.glob("*.safetensors")):
        image.write_bytes(image.read_bytes()[:-1] + b"\xa5")


def wake_up(engine, _):
    engine.wake_up()


def reload(engine, other):
    steps.run(steps.call(engine, "fastreload_reload", path=other))


def roll_out(engine, other):
    for rank in engine.ranks:
        rank.set_checkpoint(other)
    place = steps.run(steps.call(engine, "_fastreload_check_roll_out"))["place"]
    steps.run(steps.call(engine, "_fastreload_roll_out", place=place))


#: Each route has what comes first, the call, and the version that it must leave.
ROUTES = {
    "a wake": (asleep, wake_up, 0),
    "a wake whose image is damaged": (asleep_with_no_image, wake_up, 0),
    "a first reload": (None, reload, 1),
    "a reload of known files": (seen_before, reload, 1),
    "a roll-out to a sleeper": (asleep, roll_out, 1),
    "an update by path": (None, fastreload.update, 1),
    "an update by path to a sleeper": (asleep, fastreload.update, 1),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("ranks", "failing"), [(1, 0), (2, 1)])
def test_a_failure_at_any_call_serves_no_mixture_and_a_retry_mends_it(
    tmp_path, route, ranks, failing
):
    before, take, version = ROUTES[route]
    other = whole(tmp_path / "other", model.tensors(1))
    for after in count():
        (folder := tmp_path / str(after)).mkdir()
        engine = Engine(folder, ranks)
        if before:
            before(engine, other)
            engine.settle()
        engine.ranks[failing].fail(after=after)
        with suppress(WakeError):
            take(engine, other)
        if not engine.ranks[failing].heal():
            break
        with suppress(WakeError):
            engine.wake_up()
        assert not engine.cores[0].step() or engine.serves(0) or engine.serves(version), after
        take(engine, other)
        engine.wake_up()
        assert engine.serves(version) and not any(rank.has_room for rank in engine.ranks), after
    engine.wake_up()
    assert after > 3 and engine.serves(version)


def test_an_update_from_a_whole_checkpoint_counts_as_a_trainers(fake, tmp_path):
    path = whole(tmp_path / "whole", model.tensors(1))
    assert fastreload.update(fake, path)["changed"] and fake.serves(1)
    assert fake.status()["models"]["target"]["updated"]
    (Path(path) / "model.safetensors").write_bytes(b"")
    fake.sleep(2)
    fake.wake_up()
    assert fake.serves(1)


def test_a_folder_with_a_configuration_must_fill_the_model(fake, tmp_path):
    with pytest.raises(WakeError, match=r"lacks tensor 'layers\.0\.k\.weight'"):
        names = [name for name in TARGET_NAMES if name != "layers.0.k.weight"]
        fastreload.update(fake, whole(tmp_path / "part", model.tensors(1, names)))
    assert fake.serves() and "write" not in fake.ranks[0].calls


def test_a_trainers_own_writes_in_a_sleep_change_a_connectors_salt(start):
    engine = start(2, prepare=lambda rank: setattr(rank, "has_connector", True))
    [core] = engine.cores
    vars(core)[caches._SALT] = first = caches._ask(core)[0]
    for version, is_same in ((0, True), (1, False)):
        engine.sleep(2)
        engine.wake_up(["weights"])
        engine.overwrite(TARGET, version)
        engine.wake_up()
        assert (vars(core)[caches._SALT] == first) == is_same


@pytest.mark.parametrize("restore", [Restore.ALL, Restore.UNCHANGED])
@pytest.mark.parametrize("route", ["reload", "pairs", "update"])
def test_going_back_after_a_frameworks_own_writes_is_a_change(start, tmp_path, restore, route):
    engine = start(2, restore=restore)
    first = engine.status()["models"]["target"]["digest"]
    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.overwrite(TARGET, 3)
    engine.wake_up(["kv_cache"])
    target = engine.status()["models"]["target"]
    assert target["updated"] and target["digest"] != first and engine.cores[0].step()
    if route == "pairs":
        engine.rpc("reload_weights", list(model.tensors(0).items()))
    elif route == "update":
        assert fastreload.update(engine, model.tensors(0))["changed"]
    else:
        assert engine.reload(path=model.write(tmp_path / "copy", model.tensors(0)))["changed"]
    assert not engine.cores[0].cached and engine.serves()
    assert engine.status()["models"]["target"]["digest"] == first


def test_an_update_to_what_a_framework_has_already_written_is_no_change(fake):
    fake.overwrite(TARGET, 3)
    assert not fastreload.update(fake, model.tensors(3, TARGET_NAMES))["changed"]


def test_every_load_empties_the_cache_even_if_it_seems_to_change_nothing(fake):
    [core] = fake.cores
    assert core.step() and not fake.reload()["changed"]
    assert not core.cached and not caches.is_salted(core)


def test_a_checkpoint_from_an_update_replays_even_after_a_hard_link(fake, tmp_path):
    paths = [whole(tmp_path / str(number), model.tensors(number)) for number in (1, 2)]
    assert [fastreload.update(fake, path)["route"] for path in paths] == ["stream"] * 2
    (tmp_path / "backup").hardlink_to(tmp_path / "1" / "model.safetensors")
    report = fastreload.update(fake, paths[0])
    assert (report["route"], report["verified"]) == ("replay", True) and fake.serves(1)


def test_a_file_that_changes_while_requests_drain_costs_no_weights(fake, tmp_path, monkeypatch):
    path, stock = whole(tmp_path / "step", model.tensors(1)), update.reset_caches

    def rewrite(engine):
        model.write(
            tmp_path / "step", model.tensors(2) | {"lm_head.weight": model.empty("norm", 1)}
        )
        return stock(engine)

    monkeypatch.setattr(update, "reset_caches", rewrite)
    with pytest.raises(WakeError, match="changed"):
        fastreload.update(fake, path)
    assert fake.serves()
