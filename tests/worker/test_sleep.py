"""Sleeps and wakes: in unusual orders, with writes in between, and with faults."""

import shutil
from unittest import mock

import fastreload
import pytest
from fastreload import WakeError
from fastreload.options import Restore
from fastreload.restore import cache
from worker import model
from worker.model import TARGET, TARGET_NAMES

ORDERS = {
    "level 1, then level 2": [1, 2, None],
    "level 2, then level 1": [2, 1, None],
    "sleep twice": [2, 2, None],
    "wake twice": [2, None, None],
    "weights twice": [2, ["weights"], ["weights"], ["kv_cache"]],
    "cache first": [2, ["kv_cache"], ["weights"]],
    "cache twice": [2, ["kv_cache"], ["kv_cache", "kv_cache"], ["weights"]],
    "both tags at once": [2, ["kv_cache", "weights"]],
    "a sleep between the tags": [2, ["weights"], 2, None],
    "a wrong tag": [2, ['["weights"]'], None],
    "level 0": [0, None],
}


def images(engine):
    return [image for folder in engine.caches for image in folder.glob("*.safetensors")]


def flip_last_bit(path):
    saved = path.read_bytes()
    path.write_bytes(saved[:-1] + bytes([saved[-1] ^ 1]))
    return saved


@pytest.mark.parametrize("order", ORDERS)
def test_any_order_of_calls_ends_with_the_same_weights(fake, order):
    fake.overwrite(["qk"], 1)
    for step in ORDERS[order]:
        assert fake.serves(1, TARGET["qk"]) or fake.is_sleeping()
        (fake.sleep if isinstance(step, int) else fake.wake_up)(step)
    assert fake.serves(1, TARGET["qk"])


def test_a_sleep_frees_a_cache_that_was_woken_alone(fake):
    fake.sleep(2)
    fake.wake_up(["kv_cache"])
    fake.sleep(2)
    assert all(rank.asleep == {"weights", "kv_cache"} for rank in fake.ranks)
    assert fake.status()["totals"]["sleep"]["done"]["2"]["count"] == 1


def test_memory_that_is_awake_is_not_woken_again(fake):
    fake.sleep(2)
    for tags in (["kv_cache"], ["kv_cache"], ["weights"]):
        fake.wake_up(tags)
    assert fake.ranks[0].calls.count("wake_up") == 2


def test_a_cache_that_vllm_frees_alone_shows_as_asleep(fake):
    fake.sleep(0)
    fake.release_kv_cache_memory()
    assert (fake.status()["asleep"], fake.status()["mapped"]) == (True, True)
    fake.wake_up()
    assert fake.serves()


def test_a_wake_reports_what_it_read(fake):
    fake.sleep(2)
    report = fastreload.wake(fake)
    sizes = sum(each["bytes"] for rank in report["ranks"] for each in rank["models"].values())
    assert (report["route"], report["verified"], report["bytes_read"]) == ("replay", True, sizes)
    done = fake.status()["totals"]["wake"]["done"]["replay"]
    first = report["ranks"][0]
    assert done == {"count": 1, "seconds": first["seconds"], "bytes": first["bytes_read"]}
    fake.sleep(1)
    idle = fastreload.wake(fake)
    assert (idle["route"], idle["verified"], idle["bytes_read"]) == (None, False, 0)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("call", ["sleep", "half asleep", "slept"])
def test_a_sleep_that_raises_is_taken_to_have_freed_the_memory(start, level, rank, call):
    engine = start(2)
    engine.overwrite(["down"], 1)
    engine.ranks[rank].fail(call)
    with pytest.raises(WakeError, match=f"On rank {rank}: OSError: {call} broke"):
        engine.sleep(level)
    status = engine.status()
    assert (status["mapped"], status["totals"]["sleep"]["failures"]) == (False, 1)
    engine.sleep(level)
    assert all(len(each.asleep) == 2 for each in engine.ranks)
    engine.wake_up()
    assert engine.serves(1, TARGET["down"])


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("call", "after"), [("wake_up", 0), ("woke", 0), ("wake_up", 1)])
@pytest.mark.parametrize("retry", [None, ["weights", "kv_cache"], "after a sleep"])
def test_a_wake_that_runs_out_of_memory_can_be_repeated(start, level, rank, call, after, retry):
    engine = start(2)
    engine.sleep(level)
    engine.ranks[rank].fail(call, after)
    with pytest.raises(WakeError, match=f"{call} broke"):
        engine.wake_up()
    assert engine.is_sleeping() and engine.status()["totals"]["wake"]["failures"] == 1
    if retry == "after a sleep":
        engine.sleep(level)
        assert all(len(each.asleep) == 2 for each in engine.ranks)
    engine.wake_up(retry if isinstance(retry, list) else None)
    assert engine.serves()


def test_engines_in_step_sleep_and_resume_together_or_not_at_all(start):
    engine = start(engines=2)
    engine.ranks[1].fail("digests")
    with pytest.raises(WakeError, match="digests broke"):
        engine.sleep(2)
    assert not any(rank.asleep for rank in engine.ranks)
    engine.overwrite(["qk"], 1)
    engine.sleep(2)
    saved = flip_last_bit(image := images(engine)[-1])
    with pytest.raises(WakeError, match="no longer holds"):
        engine.wake_up()
    image.write_bytes(saved)
    assert all(core.is_scheduler_paused() for core in engine.cores)
    engine.wake_up()
    assert engine.serves(1, TARGET["qk"])


def test_writes_between_the_tags_stay_and_the_rest_is_as_before(fake):
    fake.sleep(2)
    fake.wake_up(["weights"])
    fake.overwrite(["qk"], 1)
    fake.wake_up(["kv_cache"])
    assert fake.serves(1, TARGET["qk"])


def test_writes_after_a_failed_restore_outlast_the_retry(fake):
    fake.sleep(2)
    saved = flip_last_bit(shard := fake.folder / "model.safetensors")
    fake.wake_up(["weights"])
    fake.overwrite(["qk"], 1)
    shard.write_bytes(saved)
    fake.wake_up(["kv_cache"])
    assert fake.serves(1, TARGET["qk"])


def test_a_second_sleep_does_not_undo_half_a_trainers_writes(start):
    engine = start()
    engine.sleep(2)
    saved = flip_last_bit(shard := engine.folder / "model.safetensors")
    engine.wake_up(["weights"])
    engine.overwrite(["qk"], 1)
    engine.sleep(2)
    shard.write_bytes(saved)
    with pytest.raises(WakeError, match="half written"):
        engine.wake_up()


@pytest.mark.parametrize("restore", [Restore.ALL, None])
def test_a_delta_that_is_added_to_weights_which_nobody_restored_never_serves(start, restore):
    engine = start(restore=restore, drafter=None)
    engine.sleep(2)
    saved = flip_last_bit(shard := engine.folder / "model.safetensors")
    engine.wake_up(["weights"])
    for live in engine.ranks[0].modules[0].live.values():
        live += 1
    shard.write_bytes(saved)
    for wake in (engine.wake_up, lambda: fastreload.wake(engine)):
        with pytest.raises(WakeError, match="Nothing has written"):
            wake()


def test_a_padded_storage_is_not_written_when_one_expert_is(start):
    engine = start(restore=Restore.DRAFT)
    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.overwrite(TARGET.keys() - {"experts"}, 1)
    experts = engine.ranks[0].modules[0].live["experts"]
    for number, name in enumerate(TARGET["experts"]):
        with pytest.raises(WakeError, match="Nothing has written target tensor 'experts'"):
            engine.wake_up()
        experts[number, :-1] = model.tensor(name, 1)
    engine.wake_up()
    assert engine.serves(1, TARGET_NAMES)


@pytest.mark.parametrize("restore", [Restore.ALL, None])
def test_a_parameter_that_no_sleep_touches_is_neither_rewritten_nor_marked(start, restore):
    engine = start(restore=restore, prepare=lambda rank: rank.modules[0].kept.add("down"))
    engine.sleep(2)
    engine.wake_up(["weights"])
    if restore:
        last = engine.status()["last"]
        spared = engine.ranks[0].modules[0].live["down"].nbytes
        assert last["bytes_read"] == sum(each["bytes"] for each in last["models"].values()) - spared
    engine.overwrite({*TARGET, "fc"} - {"down"}, 0)
    engine.wake_up()
    assert engine.serves()


def test_with_the_extension_alone_nothing_serves_until_someone_writes_it(start):
    engine = start(2, restore=None)
    engine.sleep(2)
    assert not images(engine)
    for resume in (engine.wake_up, engine.resume_scheduler):
        with pytest.raises(WakeError, match=r"Nothing has written target tensor .* the level-2"):
            resume()
    engine.reload(models="target")
    with pytest.raises(WakeError, match="Nothing has written draft tensor 'fc'"):
        engine.wake_up()
    report = fastreload.wake(engine)
    assert (report["route"], report["verified"]) == ("replay", True) and engine.serves()


@pytest.mark.parametrize("restore", [Restore.DRAFT, None])
def test_every_error_says_when_an_update_was_lost(start, restore):
    engine = start(restore=restore)
    engine.overwrite(["qk"], 1)
    engine.sleep(2)
    with pytest.raises(WakeError, match="discarded an update to the target"):
        fastreload.wake(engine)
    assert not engine.status()["mapped"]
    with pytest.raises(WakeError, match=r"discarded an update to the target.*would undo"):
        engine.wake_up()


def test_a_wake_by_stream_refuses_files_that_changed(start):
    engine = start(restore=None)
    engine.sleep(2)
    model.write(engine.folder, model.tensors(0) | model.tensors(1, TARGET["down"]))
    with pytest.raises(WakeError, match=r"has changed.*'down'"):
        fastreload.wake(engine)
    (engine.folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(WakeError, match="is empty"):
        fastreload.wake(engine)
    assert "is empty" in engine.status()["refusal"]
    model.write(engine.folder, model.tensors(0))
    assert fastreload.wake(engine)["verified"] and engine.serves()


@pytest.mark.parametrize("restore", [Restore.ALL, None])
@pytest.mark.parametrize("how", ["renamed", "linked", "deleted", "replaced"])
def test_what_happens_to_a_checkpoints_name_changes_nothing(start, other, restore, how):
    engine = start(restore=restore)
    shard = engine.folder / "model.safetensors"
    for _ in range(2):
        engine.sleep(2)
        if how == "linked":
            (away := shard.with_name("away")).unlink(missing_ok=True)
            away.hardlink_to(shard)
        elif shard.exists():
            shard.rename(shard.with_name("away")) if how == "renamed" else shard.unlink()
        if how == "replaced":
            shutil.copytree(other, engine.folder, dirs_exist_ok=True)
        assert fastreload.wake(engine)["verified"] and engine.serves()


def test_a_sleep_that_cannot_save_frees_nothing_and_keeps_the_last_images(start):
    engine = start(2)
    engine.overwrite(["qk"], 1)
    engine.sleep(2)
    engine.wake_up()
    first = images(engine)[0]
    engine.overwrite(["qk"], 2)
    shutil.rmtree(engine.caches[1])
    engine.caches[1].touch()
    with pytest.raises(WakeError, match=r"On rank 1: .* cannot be saved"):
        engine.sleep(2)
    assert first.exists() and engine.status()["mapped"]
    engine.wake_up()
    assert engine.serves(2, TARGET["qk"])
    engine.caches[1].unlink()
    engine.sleep(2)
    assert not first.exists()


def test_images_of_one_step_say_that_they_belong_together(start):
    engine, sequences = start(2), []
    for version in (1, 1, 2):
        engine.overwrite(["qk"], version)
        engine.sleep(2)
        engine.wake_up()
        found = [image.labels[-1] for folder in engine.caches for image in cache.listing(folder)]
        [(run, sequence)] = {(labels.run, labels.sequence) for labels in found}
        assert [labels.rank for labels in found] == [0, 1] and run
        assert found[0].members == ("0/0/target", "0/1/target")
        sequences.append(sequence)
    assert sequences[0] == sequences[1] < sequences[2]


def test_a_damaged_image_falls_back_to_the_checkpoint_on_all_ranks(start):
    engine = start(2)
    engine.sleep(2)
    flip_last_bit(images(engine)[-1])
    engine.wake_up()
    assert engine.serves() and engine.status()["last"]["verified"]


def test_a_damaged_image_never_falls_back_if_any_rank_holds_an_update(start):
    engine = start(2)
    engine.ranks[0].modules[0].overwrite(["qk"], 1)
    engine.sleep(2)
    saved = flip_last_bit(image := images(engine)[-1])
    with pytest.raises(WakeError, match=image.name):
        engine.wake_up()
    image.write_bytes(saved)
    engine.wake_up()
    engine.ranks[1].modules[0].overwrite(["qk"], 1)
    assert engine.serves(1, TARGET["qk"])


def test_a_whole_image_needs_no_checkpoint(start):
    engine = start(whole_image=True)
    engine.sleep(2)
    (engine.folder / "model.safetensors").write_bytes(b"")
    engine.wake_up()
    assert engine.serves()


def test_a_parameter_that_was_given_new_memory_is_followed(start):
    engine = start()
    live = engine.ranks[0].modules[0].live
    live["qk"] = live["qk"].clone()
    engine.overwrite(["qk"], 1)
    engine.sleep(2)
    engine.wake_up()
    assert engine.serves(1, TARGET["qk"])


def test_an_adapter_is_refused_while_it_would_be_lost(fake):
    fake.sleep(1)
    with pytest.raises(WakeError, match="weights are asleep"):
        fake.rpc("add_lora", None)
    fake.wake_up(["weights"])
    assert all(fake.rpc("add_lora", None))


def test_a_checkpoint_that_lacks_a_layer_fails_the_start(start):
    with pytest.raises(fastreload.CheckpointError, match="does not fill target tensor 'packed'"):
        start(checkpoint=model.tensors(0, set(model.NAMES) - set(TARGET["packed"])))


def test_status_verify_and_prefetch_change_nothing(start):
    engine = start(restore=None)
    engine.sleep(2)
    assert "weights are asleep" in engine.ask("fastreload_verify")["error"]
    assert engine.ask("fastreload_prefetch")["ok"]
    engine.wake_up(["weights"])
    engine.overwrite({*TARGET, "fc"}, 1)
    state = engine.workers[0]._fastreload.state
    before = dict(state._weights)
    assert engine.status()["valid"] and engine.status()["refusal"] is None
    assert state._weights == before


def test_verify_names_what_differs(fake):
    assert fake.ask("fastreload_verify")["verified"]
    fake.overwrite(["norm", "fc"], 1)
    report = fake.ask("fastreload_verify")
    assert (report["ok"], report["verified"]) == (False, False)
    assert report["mismatched"] == ["norm", "draft.fc"]


def test_a_trainers_write_does_not_hide_why_the_rest_is_not_back(fake):
    fake.sleep(2)
    model.write(fake.folder, model.tensors(1))
    fake.wake_up(["weights"])
    fake.overwrite(["norm"], 2)
    with pytest.raises(WakeError, match="put the file back"):
        fake.wake_up()


def fail_the_restore(engine):
    fastreload.update(engine, model.tensors(1))
    engine.sleep(2)
    devices = [worker._fastreload.device for worker in engine.workers]
    with mock.patch.object(type(devices[0]), "replay", side_effect=OSError("no disk")):
        engine.wake_up(["weights"])


def test_a_failed_restore_is_reported_and_another_sleep_loses_nothing(fake):
    fail_the_restore(fake)
    assert "no disk" in fake.status()["last"]["error"]
    fake.sleep(2)
    fake.wake_up()
    assert fake.serves(1)


def test_no_replay_hides_what_a_transfer_derived_from_void_weights(fake):
    fail_the_restore(fake)
    fake.rpc("start_weight_update")
    fake.rpc("update_weights", {"parameters": ["qk"], "version": 2})
    fake.rpc("finish_weight_update")
    with pytest.raises(WakeError):
        fake.wake_up()


def test_a_whole_transfer_mends_an_update_that_stopped_half_way(fake):
    fake.ranks[0].fail("write", after=1)
    with pytest.raises(WakeError):
        fastreload.update(fake, model.tensors(1, model.TARGET_NAMES))
    fake.rpc("start_weight_update")
    fake.rpc("update_weights", {"parameters": list(model.TARGET), "version": 2})
    fake.rpc("finish_weight_update")
    fake.wake_up()
    assert fake.serves(2, model.TARGET_NAMES)


def test_marks_that_outlast_a_level_1_sleep_are_read_only_once_they_are_mapped(start):
    engine = start(restore=None)
    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.sleep(1)
    fastreload.wake(engine)
    assert engine.serves()
