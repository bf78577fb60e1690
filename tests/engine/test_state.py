"""`restore="draft"`, and the calls that change no weight."""

import time

import pytest
from engine.setups import on
from fastreload.bench import machine
from fastreload.bench.child import ChildError
from fastreload.engine.internals import NEED_ALL_MEMORY, NEED_WEIGHTS


@on("ext-mtp", "fmt-mtp-fp8")
def test_wake_after_level_1_or_no_sleep_reads_nothing(engine):
    engine.sleep(1)
    for _ in range(2):
        report = engine.call("wake")
        assert (report["route"], report["bytes_read"], report["verified"]) == (None, 0, False)
    engine.assert_as_started()


@on("ext-mtp", "fmt-tp2")
def test_verify_names_what_differs(engine):
    assert engine.ask("fastreload_verify")["verified"]
    engine.rpc("overwrite", "model.norm", 1)
    engine.rpc("overwrite", "model.fc", 1, "draft")
    report = engine.ask("fastreload_verify")
    assert not report["ok"]
    assert report["mismatched"] == ["model.norm.weight", "draft.model.fc.weight"]


@on("ext-mtp", "fmt-mtp-fp8")
def test_prefetch_fills_the_page_cache_while_asleep(engine):
    engine.sleep(2)
    machine.set_cache([engine.shard], "cold")
    assert engine.ask("fastreload_prefetch")["ok"]
    while engine.status()["prefetching"]:
        time.sleep(0.01)
    assert machine.cached_share([engine.shard]) > 0.9
    assert engine.status()["asleep"]


@on("draft-only")
def test_restore_draft_neither_saves_nor_restores_the_target(engine):
    engine.rpc("overwrite", "", 1)
    engine.sleep(2)
    assert engine.status()["models"]["target"]["image"] is None
    engine.wake_up(["weights"])
    engine.rpc("load_as_trainer", str(engine.shard))
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()


@on("draft-only")
def test_restore_draft_names_the_part_of_the_target_that_was_not_rewritten(engine):
    engine.sleep(2)
    engine.wake_up(["weights"])
    for part in ("embed", "head", "norm", "layers.0.", "mlp", "q_proj", "v_proj", "o_proj"):
        engine.rpc("load_as_trainer", str(engine.shard), part)
    with pytest.raises(ChildError, match=r"target tensor 'model\.layers\.1\.self_attn\.qkv_proj"):
        engine.wake_up(["kv_cache"])
    engine.rpc("load_as_trainer", str(engine.shard), "k_proj")
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()


@on("fmt-tp2")
@pytest.mark.parametrize("level", [1, 2])
def test_no_method_of_vllms_worker_meets_sleeping_memory(engine, level):
    engine.sleep(level)
    for method in NEED_WEIGHTS.split():
        with pytest.raises(ChildError, match=f"{method} needs memory that is asleep"):
            engine.rpc(method)
    engine.wake_up(["weights"])
    assert all(engine.rpc("compute_weight_checksums"))
    for method in NEED_ALL_MEMORY.split():
        with pytest.raises(ChildError, match=r"asleep \(kv_cache\)"):
            engine.rpc(method)
    engine.wake_up()
    engine.assert_as_started()


@on("fmt-tp2")
def test_a_load_fails_if_cuda_graphs_hold_other_scales_for_the_kv_cache(engine):
    engine.rpc("hold_scales", 0.5)
    assert "CUDA graphs hold the old" in engine.ask("fastreload_reload", route="stream")["error"]
    engine.rpc("hold_scales", None)
    assert engine.ask("fastreload_reload")["ok"]
    engine.assert_as_started()
