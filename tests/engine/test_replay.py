"""`--load-format fastreload`: vLLM's own calls after a level-2 sleep."""

import pytest
from engine import damage
from engine.setups import FORMAT, on
from fastreload.bench.child import ChildError


@on(*FORMAT, "whole-image")
def test_a_bare_wake_brings_back_both_models(engine):
    assert engine.decoded[0] == [13, 14, 15, 16, 17]
    engine.sleep(2)
    engine.wake_up()
    engine.assert_as_started()
    last = engine.status()["last"]
    assert (last["route"], last["verified"]) == ("replay", True)
    assert last["bytes_read"] == sum(model["bytes"] for model in last["models"].values())
    assert "does not fill" not in engine.log.read_text()


@on(*FORMAT)
def test_a_bare_wake_keeps_a_trainers_updates(engine):
    engine.rpc("overwrite", "layers.1.", 1)
    updated = engine.tensors()
    engine.sleep(2)
    engine.wake_up()
    assert not engine.changed(updated)
    assert engine.status()["models"]["target"]["updated"]


@on("fmt-eagle3", "fmt-tp2")
def test_a_reload_of_unchanged_files_reads_them_and_says_that_nothing_changed(engine):
    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.rpc("reload_weights")
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()
    last = engine.status()["last"]
    assert last["bytes_read"] and last["verified"] and not last["changed"]


@on(*FORMAT)
def test_a_reload_gives_the_checkpoint_now_on_disk(engine):
    engine.install(engine.other)
    engine.reload()
    engine.rpc("overwrite", "layers.0.", 1)
    engine.sleep(2)
    engine.install(engine.clean)
    engine.wake_up(["weights"])
    engine.rpc("reload_weights")
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()


@on("fmt-moe", "fmt-tp2")
def test_writes_between_the_two_tags_stay_and_the_rest_is_as_before(engine):
    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.rpc("overwrite", "layers.1.mlp", 1)
    written = engine.tensors()
    engine.wake_up(["kv_cache"])
    assert not engine.changed(written)
    assert engine.changed() == engine.named("layers.1.mlp")


@on("fmt-eagle3", "fmt-tp2")
@pytest.mark.parametrize("spoil", [damage.cut_off, damage.missing])
def test_a_wake_that_cannot_restore_stays_paused_until_the_cause_is_mended(engine, spoil):
    engine.sleep(2)
    culprit = spoil(engine.shard)
    engine.wake_up(["weights"])
    for resume in (lambda: engine.wake_up(["kv_cache"]), engine.wake_up, engine.resume_scheduler):
        with pytest.raises(ChildError, match=culprit):
            resume()
    assert engine.is_sleeping()
    engine.install(engine.clean)
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()


@on("fmt-mtp-fp8", "fmt-eagle3", "fmt-moe")
def test_one_flipped_bit_in_the_checkpoint_is_caught(engine):
    engine.sleep(2)
    damage.with_a_flipped_bit(engine.shard)
    with pytest.raises(ChildError, match=rf"model\.safetensors.*{damage.TENSOR}"):
        engine.wake_up()
    engine.install(engine.clean)
    engine.wake_up()
    engine.assert_as_started()


@on("fmt-eagle3", "fmt-tp2")
def test_a_checkpoint_that_was_replaced_or_deleted_changes_nothing(engine):
    for replacement in (engine.other / "target" / engine.shard.name, None):
        engine.sleep(2)
        engine.shard.unlink()
        if replacement:
            engine.shard.write_bytes(replacement.read_bytes())
        engine.wake_up()
        engine.assert_as_started()


@on("fmt-moe", "fmt-tp2")
def test_a_sleep_that_cannot_save_discards_nothing(engine, rank=0):
    engine.rpc("overwrite_apart", rank)
    updated = engine.tensors()
    full = pytest.raises(ChildError, match=r"cannot be saved in .* File too large")
    with engine.full_disk(rank), full:
        engine.sleep(2)
    assert not engine.changed(updated)
    engine.wake_up()
    assert not engine.is_sleeping()
    assert not any(path.suffix == ".partial" for path in engine.images())
    engine.sleep(2)
    engine.wake_up()
    assert not engine.changed(updated)


@on("fmt-repacked", "fmt-tp2")
def test_a_damaged_image_falls_back_to_the_checkpoint(engine):
    engine.sleep(2)
    image = engine.cache / engine.status()["models"]["target"]["image"]
    image.write_bytes(image.read_bytes()[:-1] + b"\xa5")
    engine.wake_up()
    engine.assert_as_started()
    assert engine.status()["last"]["verified"]


@on("fmt-moe", "fmt-tp2")
def test_a_damaged_image_of_updates_never_falls_back(engine):
    engine.rpc("overwrite", "layers.1.", 1)
    updated = engine.tensors()
    engine.sleep(2)
    image = engine.cache / engine.status()["models"]["target"]["image"]
    saved = image.read_bytes()
    image.write_bytes(saved[:-1] + bytes([saved[-1] ^ 1]))
    with pytest.raises(ChildError, match=image.name):
        engine.wake_up()
    image.write_bytes(saved)
    engine.wake_up()
    assert not engine.changed(updated)


@on("fmt-moe")
def test_an_image_that_was_deleted_during_the_sleep_still_gives_its_bytes(engine):
    engine.rpc("overwrite", "layers.1.", 1)
    updated = engine.tensors()
    for _ in range(2):
        engine.sleep(2)
        [image] = engine.cache.glob("*.safetensors")
        image.unlink()
        engine.wake_up()
        assert not engine.changed(updated)


@on("whole-image")
def test_a_whole_image_needs_no_checkpoint(engine):
    engine.sleep(2)
    for shard in engine.folder.glob("*/*.safetensors"):
        shard.write_bytes(b"")
    engine.wake_up()
    engine.assert_as_started()


@on("fmt-moe", "fmt-eagle3")
def test_the_image_holds_only_what_the_checkpoint_lacks(engine):
    engine.sleep(2)
    models = engine.status()["models"].values()
    assert sum(m["image_bytes"] for m in models) < 0.05 * sum(m["bytes"] for m in models)


@on("fmt-mtp-fp8")
def test_fifty_cycles_leave_nothing_behind(engine):
    def cycle(number):
        if number % 2:
            engine.rpc("overwrite", "layers.1.", number)
        engine.sleep(2)
        engine.wake_up()
        if number % 5 == 0:
            engine.reload(route="stream")

    for number in range(10):
        cycle(number)
    before, images = engine.rpc("usage"), engine.images()
    for number in range(10, 60):
        cycle(number)
    assert len(engine.images()) == len(images)
    for was, now in zip(before, engine.rpc("usage"), strict=True):
        assert (now["files"], now["maps"]) == (was["files"], 0)
        # Far less than one copy of the weights for each cycle, and above the allocator's noise.
        assert now["memory"] - was["memory"] < 16 << 20
    engine.reload()
    engine.assert_as_started()


@on("fmt-repacked", "whole-image")
def test_the_image_is_ready_before_the_first_sleep(engine):
    assert engine.images_at_start
    engine.sleep(2)
    assert set(engine.images_at_start) <= set(engine.images())
