"""What a GPU does to a worker, and the CPU platform only when asked: see `harsh.py`."""

import pytest
from engine import sources
from engine.setups import on
from fastreload.bench.child import ChildError


@pytest.fixture
def new(engine):
    return str(engine.other / "target" / engine.shard.name)


@on("harsh")
def test_weights_outside_the_parameters_outlast_a_sleep(engine, new):
    engine.update(sources.mapping, new, ["down_proj", "o_proj"])
    assert engine.changed() == engine.named("packed") | engine.named("opaque") != set()
    updated = engine.tensors()
    engine.sleep(2)
    engine.wake_up()
    assert not engine.changed(updated) and engine.status()["models"]["target"]["updated"]
    engine.reload()
    engine.assert_as_started()


@on("harsh")
def test_a_parameter_in_host_memory_is_not_rewritten(engine):
    engine.sleep(2)
    report = engine.call("wake")
    table = engine.original["0:target:model.embed_tokens.weight"][2]
    assert report["bytes_read"] == report["models"]["target"]["bytes"] - table


@on("harsh")
def test_the_kv_cache_is_borrowed_only_for_layers_that_need_room(engine, new):
    [loans] = engine.rpc("count_loans")
    engine.update(sources.generator, new, ["gate_proj", "up_proj"])
    assert engine.rpc("count_loans") == [loans]
    engine.update(sources.generator, str(engine.shard))
    assert engine.rpc("count_loans") == [loans + 1]
    engine.assert_as_started()


@on("harsh")
def test_a_reload_with_no_room_leaves_the_engine_serving(engine):
    assert not engine.ask("fastreload_reload", route="stream")["ok"]
    assert not engine.is_sleeping()
    engine.assert_as_started()


@on("harsh")
def test_a_tied_head_is_never_dropped_in_silence(engine, new):
    head = sources.mapping(new)["model.embed_tokens.weight"]
    with pytest.raises(ChildError, match="head is tied"):
        engine.call("update", {"lm_head.weight": head})
    engine.assert_as_started()
    engine.update(sources.transformers, str(engine.other / "target"))
    assert "target:model.embed_tokens.weight" in engine.changed()


@on("experts")
def test_part_of_an_interleaved_layer_is_refused_before_any_write(engine, new):
    with pytest.raises(ChildError, match=r"only part of the layer .*w13_weight"):
        engine.update(sources.mapping, new, ["layers.0.mlp.experts.1."])
    engine.assert_as_started()
