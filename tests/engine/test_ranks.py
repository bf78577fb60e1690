"""Pipeline, expert and data parallelism, with multiprocessing and with Ray."""

import pytest
from engine import damage, sources
from engine.setups import DATA_PARALLEL, MANY_RANKS, on
from fastreload.bench.child import ChildError


@on(*MANY_RANKS)
def test_both_routes_put_every_byte_back(engine):
    assert engine.decoded[0] == [13, 14, 15, 16, 17]
    engine.sleep(2)
    report = engine.call("wake")
    assert (report["route"], report["verified"], len(report["ranks"])) == ("replay", True, 2)
    engine.assert_as_started()
    for rank in report["ranks"]:
        assert rank["bytes_read"] == sum(model["bytes"] for model in rank["models"].values())

    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.rpc("overwrite", "", 1)
    assert engine.reload(route="stream")["verified"]
    engine.wake_up(["kv_cache"])
    engine.assert_as_started()


@on(*MANY_RANKS)
def test_an_update_reaches_every_rank_and_outlasts_a_sleep(engine):
    engine.sleep(0)
    engine.reload(path=str(engine.other / "target"))
    wanted = engine.tensors()
    engine.reload(path=str(engine.shard.parent))
    engine.sleep(2)
    engine.update(sources.generator, str(engine.other / "target" / engine.shard.name))
    engine.sleep(2)
    engine.wake_up()
    assert engine.changed() and not engine.changed(wanted)


@on(*MANY_RANKS)
def test_a_read_that_fails_on_one_rank_reaches_the_caller(engine, rank=0):
    engine.sleep(2)
    engine.rpc("break_reads", rank, str(engine.shard), True)
    try:
        for resume in (lambda: engine.call("wake"), engine.wake_up, engine.resume_scheduler):
            with pytest.raises(ChildError, match=r"model\.safetensors.* cannot be read"):
                resume()
    finally:
        engine.rpc("break_reads", rank, str(engine.shard), False)
    assert engine.call("wake")["verified"]
    engine.assert_as_started()


@on(*MANY_RANKS)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_load_that_fails_on_one_rank_reaches_the_caller(engine, rank):
    engine.sleep(0)
    engine.rpc("break_loading", rank, 6)
    assert "the loader broke" in engine.ask("fastreload_reload", route="stream")["error"]
    with pytest.raises(ChildError, match="the loader broke"):
        engine.wake_up()
    engine.reload()
    engine.wake_up()
    engine.assert_as_started()


@on("experts", *DATA_PARALLEL)
@pytest.mark.parametrize(("level", "when"), [(2, "before"), (2, "after"), (1, "midway")])
def test_a_sleep_or_a_wake_that_vllm_fails_on_one_rank_can_be_repeated(engine, level, when):
    engine.rpc("fail_next", 0, "sleep", when)
    with pytest.raises(ChildError):
        engine.sleep(level)
    for rank, tag in ((0, "weights"), (1, "kv_cache")):
        engine.sleep(level)
        engine.rpc("fail_next", rank, "wake_up", when, tag)
        with pytest.raises(ChildError):
            engine.wake_up()
        engine.wake_up()
        engine.assert_as_started()


@on("pipeline", "ray", *DATA_PARALLEL)
def test_a_sleep_that_cannot_save_on_one_rank_loses_nothing(engine, rank=0):
    engine.rpc("overwrite_apart", rank)
    updated = engine.tensors()
    with engine.full_disk(rank), pytest.raises(ChildError, match="cannot be saved"):
        engine.sleep(2)
    engine.wake_up()
    assert not engine.changed(updated)


@on("dp-moe")
def test_engines_that_run_each_others_tokens_reload_only_while_paused(engine):
    assert "sleep(level=0) first" in engine.ask("fastreload_reload")["error"]
    with pytest.raises(ChildError, match=r"sleep\(level=0\) first"):
        engine.rpc("reload_weights")
    engine.assert_as_started()


@on("fmt-mtp-fp8", "pipeline")
def test_a_rewrite_with_the_same_size_and_time_is_caught(engine):
    engine.sleep(2)
    damage.with_the_same_size_and_time(engine.shard)
    with pytest.raises(ChildError, match=r"model\.safetensors"):
        engine.wake_up()
    engine.install(engine.clean)
    engine.wake_up()
    engine.assert_as_started()


@on("ext-tp2", "pipeline")
def test_ranks_exchange_values_of_any_size(engine):
    for lengths in ((1, 2), (5000, 1), (1, 5000), *((n, n) for n in range(995, 1015))):
        wanted = ["0" * lengths[0], "1" * lengths[1]]
        assert engine.rpc("gather_text", lengths) == [wanted, wanted]
