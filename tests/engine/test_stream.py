"""`fastreload_reload`, and the promises of the extension alone."""

import pytest
from engine import damage, sources
from engine.setups import EXTENSION, FORMAT, on
from fastreload.bench.child import ChildError
from safetensors.torch import save_file


@on(*EXTENSION, "fmt-repacked", "fmt-eagle3", "fmt-moe", "whole-image")
@pytest.mark.parametrize("left_as", ["zero", "ones"])
def test_a_reload_puts_every_byte_back_at_its_address(engine, left_as):
    tokens, accepted, drafted = engine.decoded
    assert tokens == [13, 14, 15, 16, 17]
    assert accepted == drafted and bool(drafted) == engine.has_drafter
    engine.rpc("discard_as", left_as)
    engine.sleep(2)
    engine.wake_up(["weights"])
    if engine.setup.flags == "extension":
        assert engine.changed() >= engine.named("proj.weight") | engine.named(
            "proj.weight", "draft"
        )
    report = engine.reload(route="stream")
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()
    assert (report["route"], report["verified"]) == ("stream", True)
    assert list(report["models"]) == ["target", "draft"][: 1 + engine.has_drafter]


@on(*EXTENSION)
def test_vllms_own_reload_covers_the_drafter(engine):
    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.rpc("reload_weights")
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()
    assert engine.status()["last"]["route"] == "replay" and not engine.images()


@on(*EXTENSION)
def test_wake_does_the_whole_staged_wake(engine):
    engine.rpc("discard_as", "release")
    engine.sleep(2)
    report = engine.call("wake")
    assert (report["ok"], report["route"], report["verified"]) == (True, "replay", True)
    engine.assert_as_started()


@on("ext-mtp", "ext-tp2")
def test_nothing_serves_until_someone_writes_the_weights(engine):
    engine.sleep(2)
    with pytest.raises(ChildError, match=r"Nothing has written target tensor .* fastreload_reload"):
        engine.wake_up()
    with pytest.raises(ChildError, match="Nothing has written"):
        engine.resume_scheduler()
    engine.reload(models="target")
    with pytest.raises(ChildError, match="Nothing has written draft tensor"):
        engine.wake_up()
    engine.reload(models="draft")
    engine.wake_up()
    engine.assert_as_started()


@on("ext-mtp", "ext-eagle")
def test_loading_the_drafter_leaves_what_it_shares_with_the_target(engine):
    engine.rpc("overwrite", "embed_tokens", 1)
    engine.rpc("overwrite", "lm_head", 1)
    written = engine.tensors()
    assert engine.changed() & engine.named(role="draft")
    engine.reload(models="draft")
    assert not engine.changed(written)


@on("ext-mtp")
def test_wake_refuses_to_undo_an_update(engine):
    engine.rpc("overwrite", "layers.0.mlp", 1)
    engine.sleep(2)
    with pytest.raises(ChildError, match="discarded an update to the target"):
        engine.call("wake")
    assert engine.status()["asleep"]


@on(*EXTENSION, "fmt-eagle3", "fmt-moe", "fmt-repacked")
def test_another_checkpoint_replaces_both_models_and_outlasts_a_sleep(engine):
    drafter = engine.other / "drafter"
    draft_path = str(drafter) if drafter.exists() else None
    report = engine.reload(path=str(engine.other / "target"), draft_path=draft_path)
    assert report["changed"]
    assert engine.changed() >= engine.named("proj.weight") | engine.named("proj.weight", "draft")
    switched = engine.tensors()
    engine.sleep(2)
    engine.call("wake")
    assert not engine.changed(switched)
    assert engine.decode() == engine.decoded


@on("ext-mtp")
@pytest.mark.parametrize("spoil", damage.UNLOADABLE)
def test_a_bad_checkpoint_is_named_before_any_weight_is_written(engine, spoil):
    engine.install(engine.other)
    culprit = spoil(engine.shard)
    report = engine.ask("fastreload_reload")
    assert not report["ok"] and culprit in report["error"]
    engine.assert_as_started()

    engine.sleep(2)
    engine.wake_up(["weights"])
    assert culprit in engine.ask("fastreload_reload")["error"]
    with pytest.raises(ChildError):
        engine.wake_up(["kv_cache"])
    engine.install(engine.clean)
    engine.reload()
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()


@on("ext-mtp")
def test_wake_refuses_files_that_changed_during_the_sleep(engine):
    engine.sleep(2)
    damage.with_a_flipped_bit(engine.shard)
    with pytest.raises(ChildError, match=r"has changed.*layers\.1\.self_attn\.o_proj"):
        engine.call("wake")
    engine.install(engine.clean)
    assert engine.call("wake")["verified"]
    engine.assert_as_started()


@on("ext-tp2", "fmt-repacked", "fmt-tp2")
@pytest.mark.parametrize("rank", [0, -1])
def test_a_load_that_stops_half_way_on_one_rank_pauses_until_a_retry(engine, rank):
    engine.rpc("break_loading", rank % engine.ranks, 6)
    report = engine.ask("fastreload_reload", path=str(engine.other / "target"), route="stream")
    assert "the loader broke" in report["error"]
    assert engine.status()["models"]["target"]["state"] == "failed"
    assert engine.is_sleeping()
    with pytest.raises(ChildError):
        engine.resume_scheduler()
    engine.reload()
    engine.assert_as_started()


@on("ext-mtp", FORMAT[0])
def test_unmapped_weights_are_never_written(engine):
    engine.sleep(2)
    for method in ("fastreload_reload", "fastreload_verify"):
        assert "weights are asleep" in engine.ask(method)["error"]
    with pytest.raises(ChildError, match="weights are asleep"):
        engine.rpc("reload_weights")


@on("ext-mtp", "fmt-eagle3")
def test_reload_weights_follows_the_configuration(engine):
    engine.rpc("update_config", {"model_config": {"model": str(engine.other / "target")}})
    engine.rpc("reload_weights")
    assert engine.changed() >= engine.named("proj.weight")


@on("fmt-mtp-fp8", "fmt-eagle3")
def test_a_trainers_folder_replaces_the_target_and_keeps_a_trained_drafter(engine, tmp_path):
    target = sources.mapping(engine.other / "target" / engine.shard.name)
    save_file({n: t for n, t in target.items() if "mtp." not in n}, tmp_path / engine.shard.name)
    engine.rpc("overwrite", "layers.", 1, "draft")
    trained = engine.tensors()
    engine.rpc("reload_weights", weights_path=str(tmp_path))
    changed = engine.changed(trained)
    assert changed >= engine.named("proj.weight") and not changed & engine.named("layers.", "draft")


@on("fmt-moe")
def test_the_first_checkpoint_is_closed_once_another_serves(engine):
    engine.sleep(2)
    engine.wake_up()
    assert str(engine.shard) in engine.rpc("open_files")[0]
    engine.reload(path=str(engine.other / "target"))
    assert str(engine.shard) not in engine.rpc("open_files")[0]
