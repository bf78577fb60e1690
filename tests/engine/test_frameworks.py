"""A framework's own ways to write weights."""

import pytest
from engine.setups import on
from fastreload.bench.child import ChildError


def transfer(engine, *chunks):
    engine.start_weight_update()
    for chunk in chunks:
        engine.update_weights({"update_info": chunk})
    engine.finish_weight_update()


@on("fmt-eagle3", "draft-only")
def test_vllms_weight_transfer_fills_a_sleeping_engine(engine):
    engine.rpc("overwrite", "layers.", 1)
    engine.sleep(2)
    engine.wake_up(["weights"])
    transfer(engine, *({"file": str(engine.shard), "part": part} for part in ("model.", "lm_head")))
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()
    assert engine.ask("fastreload_verify")["ok"]


@on("fmt-eagle3")
def test_a_transfer_outlasts_a_sleep(engine):
    transfer(engine, {"file": str(engine.other / "target" / engine.shard.name)})
    assert engine.changed() >= engine.named("proj.weight")
    transferred = engine.tensors()
    engine.sleep(2)
    engine.wake_up()
    assert not engine.changed(transferred)


@on("fmt-eagle3")
def test_nothing_serves_or_sleeps_during_a_transfer_or_after_a_failed_one(engine):
    engine.start_weight_update()
    engine.update_weights({"update_info": {"file": str(engine.shard), "part": "layers.0"}})
    assert engine.is_sleeping()
    for call in (engine.resume_scheduler, lambda: engine.sleep(2)):
        with pytest.raises(ChildError, match="update is being written"):
            call()
    with pytest.raises(ChildError, match="No such file"):
        engine.update_weights({"update_info": {"file": "gone"}})
    with pytest.raises(ChildError, match="No such file"):
        engine.wake_up()
    transfer(engine, {"file": str(engine.shard)})
    # The sleep that was refused has paused it, and that pause is the caller's to end.
    engine.wake_up()
    engine.assert_as_started()


@on("fmt-moe", "fmt-eagle3")
def test_a_trainers_own_load_weights_calls_work_after_a_bare_wake(engine):
    engine.rpc("overwrite", "", 1)
    engine.sleep(2)
    engine.wake_up()
    engine.rpc("load_as_trainer", str(engine.shard))
    engine.assert_as_started()


@on("fmt-moe")
def test_a_framework_can_use_the_configured_loader_many_times(engine):
    engine.rpc("load_by_configured_loader", str(engine.other / "target"))
    assert engine.changed() >= engine.named("proj.weight")
    engine.rpc("load_by_configured_loader", str(engine.shard.parent))
    engine.assert_as_started()
