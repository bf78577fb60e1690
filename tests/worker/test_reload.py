"""`fastreload_reload`, `reload_weights` and vLLM's weight transfer."""

import gc
import mmap
from pathlib import Path

import fastreload
import pytest
from fastreload import WakeError
from fastreload.client import steps
from fastreload.options import Restore
from fastreload.worker.origin import Origin
from safetensors.torch import save
from worker import model
from worker.model import DRAFT, TARGET, TARGET_NAMES

MTP = DRAFT["fc"]


def transfer(engine, parameters, version, start="start_weight_update"):
    engine.rpc(start)
    engine.rpc("update_weights", {"parameters": list(parameters), "version": version})
    engine.rpc("finish_weight_update")


def test_a_reload_always_reads_and_says_whether_anything_changed(fake):
    for route, taken in (("auto", "replay"), ("stream", "stream")):
        report = fake.reload(route=route)
        assert (report["route"], report["verified"], report["changed"]) == (taken, True, False)
        assert report["bytes_read"]
    fake.overwrite(["down"], 1)
    assert fake.reload()["changed"] and fake.serves()


def test_a_change_that_no_time_stamp_shows_is_a_new_version(fake):
    shard, new = fake.folder / "model.safetensors", save(model.tensors(2))
    with shard.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        # Only the first write to a page of a map moves the file's time.
        mapped[:] = mapped[:]
        fake.reload()
        stamp = shard.stat().st_ctime_ns
        mapped[:] = new
        report = fake.reload()
    assert shard.stat().st_ctime_ns == stamp
    assert (report["changed"], report["verified"]) == (True, False) and fake.serves(2)


def test_a_checkpoint_that_was_loaded_once_replays_from_then_on(fake, other):
    first = fake.status()["models"]["target"]
    assert fake.reload(path=other)["route"] == "stream"
    for version, path in ((0, str(fake.folder)), (1, other), (0, str(fake.folder))):
        fake.ranks[0].calls.clear()
        report = fake.reload(path=path)
        assert (report["route"], report["verified"], report["changed"]) == ("replay", True, True)
        assert fake.serves(version) and report["models"]["target"]["checkpoint"] == path
        streamed = TARGET["experts"] + TARGET["packed"] + TARGET["woven"]
        assert fake.ranks[0].calls.count("write") == len(streamed)
    assert report["models"]["target"]["digest"] == first["digest"]


def test_a_roll_out_to_a_sleeper_does_not_first_replay_the_old_weights(start, other):
    engine = start(2, drafter=None)
    engine.sleep(2)
    for rank in engine.ranks:
        rank.set_checkpoint(other)
    assert engine.ask("_fastreload_check_roll_out")["place"] == other
    assert not engine.status()["mapped"]
    assert engine.ask("_fastreload_roll_out", place=other)["changed"]
    engine.wake_up()
    assert engine.serves(1) and "replay" not in engine.ranks[0].calls


def test_all_ranks_load_the_one_place_that_a_link_led_to(start, other, tmp_path):
    engine, link = start(2), tmp_path / "current"
    link.symlink_to(other)
    second, stock = engine.ranks[1].modules[0].origin, Origin.find
    second.find = lambda _, **kwargs: stock(second, (str(engine.folder), None), **kwargs)
    engine.reload(path=str(link))
    assert engine.serves(1)


@pytest.mark.parametrize("route", ["fastreload_reload", "reload_weights", "update", "check"])
@pytest.mark.parametrize("flaw", ["settings", "head"])
def test_every_route_refuses_a_checkpoint_of_another_model_before_any_write(
    fake, tmp_path, route, flaw
):
    head = {"lm_head.weight": model.tensor("embed.weight", 1 + (flaw == "head"))}
    path = model.write(tmp_path / "unlike", model.tensors(1) | head)
    if flaw == "settings":
        fake.ranks[-1].fail("check_fit")
    with pytest.raises(WakeError, match="check_fit broke" if flaw == "settings" else "is tied"):
        if route == "update":
            fastreload.update(fake, path)
        elif route == "reload_weights":
            fake.rpc(route, None, path)
        else:
            for rank in fake.ranks:
                rank.set_checkpoint(path)
            steps.run(steps.call(fake, "_fastreload_check_roll_out" if route == "check" else route))
    assert fake.serves() and "write" not in fake.ranks[0].calls


@pytest.mark.parametrize("route", ["reload", "reload_weights", "pairs", "transfer"])
def test_every_route_drops_what_the_old_weights_computed(fake, other, route):
    [core] = fake.cores
    assert core.step() and core.cached
    {
        "reload": lambda: fake.reload(path=other),
        "reload_weights": lambda: fake.rpc("reload_weights", None, other),
        "pairs": lambda: fake.rpc("reload_weights", list(model.tensors(1).items())),
        "transfer": lambda: transfer(fake, ["qk"], 1),
    }[route]()
    assert not core.cached


def test_going_back_to_the_checkpoint_drops_what_a_trainers_own_writes_computed(fake):
    [core] = fake.cores
    fake.overwrite(list(model.TARGET), 1)
    assert core.step() and core.cached
    assert fake.reload()["changed"] and not core.cached


def test_a_save_with_no_mtp_layer_leaves_the_drafter_as_it_is(fake, tmp_path):
    fake.reload(path=model.write(tmp_path / "saved", model.tensors(1, model.TARGET_NAMES)))
    assert fake.serves(1, model.TARGET_NAMES)


def test_a_connector_that_cannot_tell_weights_apart_admits_only_the_same_ones(start, other):
    def prepare(rank):
        rank.has_connector, rank.unsalted = True, "Blind"

    engine = start(2, prepare=prepare)
    for write in (
        lambda: engine.rpc("reload_weights", None, other),
        lambda: fastreload.update(engine, model.tensors(1)),
        lambda: transfer(engine, ["qk"], 1),
    ):
        with pytest.raises(WakeError, match="Blind is not known"):
            write()
    assert engine.reload()["verified"] and engine.serves()
    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.overwrite(["qk"], 1)
    with pytest.raises(WakeError, match="Blind is not known"):
        engine.wake_up()
    engine.reload()
    engine.wake_up()
    assert engine.serves()


@pytest.mark.parametrize("restore", [Restore.ALL, None])
def test_another_checkpoint_replaces_both_models_and_outlasts_a_sleep(start, other, restore):
    engine = start(2, restore=restore)
    assert not engine.reload(path=other)["verified"]
    assert not engine.status()["models"]["target"]["updated"]
    assert engine.ranks[0].checkpoint() == (other, None) and "refresh" in engine.ranks[0].calls
    engine.sleep(2)
    assert fastreload.wake(engine)["verified"] and engine.serves(1)
    engine.rpc("reload_weights")
    assert engine.serves(1)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ({"models": "target", "path": True}, TARGET_NAMES),
        ({"models": "draft", "path": True}, MTP),
        ({"draft_path": True}, MTP),
    ],
)
def test_each_model_can_move_alone(fake, other, arguments, names):
    fake.reload(**{key: other if value is True else value for key, value in arguments.items()})
    assert fake.serves(1, names)


@pytest.mark.parametrize(
    ("drafter", "arguments", "cause"),
    [
        ("mtp", {"models": "both"}, "models must be"),
        ("mtp", {"route": "replay"}, "route must be"),
        ("mtp", {"path": 3}, "must each be a path"),
        ("mtp", {"path": "/no/such/folder"}, "does not exist"),
        ("mtp", {"models": "target", "draft_path": "/tmp"}, "no drafter"),
        (None, {"draft_path": "/tmp"}, "no drafter"),
        ("apart", {"models": "draft", "path": "/tmp"}, "give the drafter's as draft_path"),
    ],
)
def test_a_wrong_argument_is_a_value_and_changes_nothing(start, drafter, arguments, cause):
    engine = start(drafter=drafter)
    assert cause in engine.ask("fastreload_reload", **arguments)["error"]
    assert engine.serves() and engine.status()["totals"]["reload"]["failures"] == 1


@pytest.mark.parametrize(
    ("spoiled", "cause"),
    [
        (None, "lacks tensor 'layers.0.k.weight'"),
        (model.tensor("layers.0.k.weight", 1).repeat(2, 1), "has shape [16, 4]"),
        (model.tensor("layers.0.k.weight", 1).int(), "is I32, but the model needs F32"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named_before_any_write(fake, tmp_path, spoiled, cause):
    given = model.tensors(1) | {"layers.0.k.weight": spoiled}
    path = model.write(tmp_path / "bad", {n: t for n, t in given.items() if t is not None})
    assert cause in fake.ask("fastreload_reload", path=path)["error"]
    assert fake.serves()


@pytest.mark.parametrize("call", ["check_reload", "room"])
@pytest.mark.parametrize("pairs", [None, list(model.tensors(1).items())], ids=["files", "pairs"])
def test_a_refusal_on_one_rank_leaves_a_healthy_engine_serving(start, other, call, pairs):
    engine = start(2)
    engine.ranks[0].fail(call)
    with pytest.raises(WakeError, match=f"{call} broke"):
        engine.rpc("reload_weights", pairs, None if pairs else other)
    assert engine.serves() and not any(rank.has_room for rank in engine.ranks)


def test_unmapped_weights_are_never_written(fake):
    fake.sleep(2)
    assert "weights are asleep" in fake.ask("fastreload_reload")["error"]
    for call in (("reload_weights",), ("reload_weights", []), ("start_weight_update",)):
        with pytest.raises(WakeError, match="weights are asleep"):
            fake.rpc(*call)


@pytest.mark.parametrize("call", ["write", "process", "refresh", "give back"])
def test_a_load_that_stops_half_way_pauses_until_a_retry(fake, other, call):
    fake.ranks[0].fail(call)
    assert f"{call} broke" in fake.ask("fastreload_reload", path=other)["error"]
    assert fake.status()["models"]["target"]["state"] == "failed" and fake.is_sleeping()
    with pytest.raises(WakeError, match=f"{call} broke"):
        fake.resume_scheduler()
    fake.reload()
    assert fake.serves()


def test_a_trainer_can_mend_a_failed_load_with_its_own_writes(fake, other):
    fake.ranks[0].fail("write", 2)
    fake.ask("fastreload_reload", models="target", path=other)
    fake.sleep(2)
    fake.wake_up(["weights"])
    fake.overwrite(["qk"], 2)
    with pytest.raises(WakeError, match="since a load failed"):
        fake.wake_up()
    fake.overwrite(TARGET, 2)
    fake.wake_up()
    assert fake.serves(2, TARGET_NAMES)


def test_a_layer_that_is_not_safe_in_place_is_loaded_again_layerwise(start):
    class Accumulating(model.Module):
        def load_weights(self, pairs, into, *args):
            was = into["norm"].clone()
            super().load_weights(pairs, into, *args)
            into["norm"] += was * (into["norm"] is self.live["norm"] or self.is_hopeless)

    Accumulating.is_hopeless = False
    engine = start(module=Accumulating)
    assert engine.reload(route="stream")["verified"] and engine.serves()
    Accumulating.is_hopeless = True
    error = engine.ask("fastreload_reload", route="stream")["error"]
    assert "again gave other bytes in target tensor 'norm'" in error and engine.is_sleeping()


def test_reload_weights_follows_a_path_that_the_configuration_was_given(fake, other):
    for rank in fake.ranks:
        rank.set_checkpoint(other)
    fake.rpc("reload_weights")
    assert fake.serves(1)


@pytest.mark.parametrize("drafter", ["apart", "mtp"])
@pytest.mark.parametrize("level", [0, 2])
def test_a_new_target_leaves_a_trained_drafter_alone(start, tmp_path, caplog, drafter, level):
    engine = start(2, drafter=drafter)
    engine.overwrite(["fc"], 2)
    engine.sleep(level)
    engine.wake_up(["weights"])
    path = model.write(tmp_path / "trained", model.tensors(1, TARGET_NAMES))
    engine.rpc("reload_weights", weights_path=path)
    engine.wake_up()
    assert engine.serves(1, TARGET_NAMES, rest=2)
    assert ("has no MTP layer" in caplog.text) == (drafter == "mtp")


@pytest.mark.parametrize("drafter", ["apart", "mtp"])
@pytest.mark.parametrize("pairs", [None, list(model.tensors(1, TARGET_NAMES).items())])
def test_a_new_target_brings_back_a_discarded_drafter(start, tmp_path, drafter, pairs):
    engine = start(2, drafter=drafter, restore=None)
    engine.sleep(2)
    engine.wake_up(["weights"])
    path = model.write(tmp_path / "trained", model.tensors(1, TARGET_NAMES))
    engine.rpc("reload_weights", pairs, None if pairs else path)
    engine.wake_up()
    assert engine.serves(1, TARGET_NAMES)
    assert engine.status()["models"]["target"]["updated"] == bool(pairs)


def test_an_mtp_drafter_joins_its_target_again_once_the_files_hold_it(start, tmp_path):
    engine = start(2, drafter="last")
    path = model.write(tmp_path / "trained", model.tensors(1, TARGET_NAMES))
    engine.rpc("reload_weights", weights_path=path)
    model.write(tmp_path / "trained", model.tensors(2))
    engine.rpc("reload_weights")
    assert engine.serves(2)


def test_a_checkpoint_that_no_longer_serves_is_closed(start, other):
    engine = start()
    engine.sleep(2)
    engine.wake_up()
    engine.reload(path=other)
    gc.collect()
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    assert engine.folder not in [link.resolve().parent for link in links]
    assert str(engine.folder) not in Path("/proc/self/maps").read_text()


def test_a_transfer_is_recorded_and_outlasts_a_sleep(fake):
    transfer(fake, ["qk"], 1)
    transfer(fake, ["fc"], 1, "start_draft_weight_update")
    assert fake.ask("fastreload_verify")["ok"] and fake.status()["models"]["draft"]["updated"]
    fake.sleep(2)
    fake.wake_up()
    assert fake.serves(1, TARGET["qk"] + MTP)


def test_nothing_else_happens_during_a_transfer(fake):
    fake.rpc("start_weight_update")
    assert fake.is_sleeping()
    for call in (fake.resume_scheduler, lambda: fake.sleep(2), lambda: transfer(fake, [], 1)):
        with pytest.raises(WakeError, match="update is being written"):
            call()
    for method in ("fastreload_reload", "fastreload_verify"):
        assert "update is being written" in fake.ask(method)["error"]
    fake.rpc("finish_weight_update")
    fake.wake_up()
    assert fake.serves()
    with pytest.raises(WakeError, match="must be called first"):
        fake.rpc("finish_weight_update")


def test_a_transfer_that_fails_on_one_rank_ends_on_all_and_needs_a_whole_one(fake):
    fake.ranks[0].fail("receive", 1)
    with pytest.raises(WakeError, match="receive broke"):
        transfer(fake, TARGET, 1)
    assert not any(rank.is_transferring for rank in fake.ranks)
    transfer(fake, ["qk"], 2)
    assert fake.is_sleeping()
    transfer(fake, TARGET, 2)
    assert fake.serves(2, TARGET_NAMES)


def test_a_partial_transfer_into_discarded_weights_never_serves(start):
    engine = start(restore=Restore.DRAFT)
    engine.sleep(2)
    engine.wake_up(["weights"])
    transfer(engine, ["qk"], 1)
    with pytest.raises(WakeError, match="Nothing has written"):
        fastreload.wake(engine)
    transfer(engine, TARGET, 1)
    engine.wake_up()
    assert engine.serves(1, TARGET_NAMES)
