"""State that no checkpoint holds: LoRA slots, and what a model derives from its weights."""

import json

import pytest
import torch
from engine import sources
from engine.setups import on
from fastreload.bench.child import ChildError
from fastreload.bench.probe import fingerprint
from safetensors.torch import load_file, save_file


def wake_by(route, engine):
    engine.sleep(2)
    if route == "update":
        engine.update(sources.mapping, str(engine.shard))
        return
    engine.wake_up(["weights"])
    if route == "stream":
        engine.rpc("overwrite", "", 1)
        engine.reload(route="stream")
    engine.wake_up(["kv_cache"])
    assert (engine.status()["last"]["route"], engine.status()["last"]["verified"]) == (route, True)


@on("mla", "hybrid", "multimodal")
@pytest.mark.parametrize("route", ["replay", "stream", "update"])
def test_other_architectures_get_back_every_tensor(engine, route):
    attributes = engine.rpc("probe_attributes")
    wake_by(route, engine)
    engine.assert_as_started()
    assert engine.rpc("probe_attributes") == attributes


@on("mla", "hybrid")
def test_a_request_that_the_cpu_platform_cannot_run_is_refused_and_ends_nothing(engine):
    with pytest.raises(ChildError, match="FASTRELOAD_CPU can sleep and wake"):
        engine.decode()
    engine.assert_as_started()


@on("mla")
def test_derived_weights_follow_a_new_checkpoint_through_a_sleep(engine):
    before = engine.tensors() | engine.rpc("probe_attributes")[0]
    engine.reload(path=str(engine.other / "target"))
    after = engine.tensors() | engine.rpc("probe_attributes")[0]
    derived = [name for name in before if "W_UV" in name]
    assert derived and all(before[name][0] != after[name][0] for name in derived)
    engine.sleep(2)
    engine.wake_up()
    assert engine.tensors() | engine.rpc("probe_attributes")[0] == after


@on("ext-tp2", "fmt-tp2")
def test_kv_scales_that_a_checkpoint_lacks_go_back_to_their_defaults(engine, tmp_path):
    def assert_in_use(k, v):
        for kind, value in (("k", k), ("v", v)):
            name = f"0:target:model.layers.0.self_attn.attn._{kind}_scale"
            assert engine.tensors()[name][0] == fingerprint(torch.tensor(value))[0]

    # vLLM uses a lone K scale for V as well.
    for given, used in (({"k": 0.5, "v": 0.25}, (0.5, 0.25)), ({"k": 2.0}, (2.0, 2.0))):
        scales = {f"model.layers.0.self_attn.{k}_scale": torch.tensor(v) for k, v in given.items()}
        (folder := tmp_path / "".join(given)).mkdir()
        save_file(load_file(engine.shard) | scales, folder / engine.shard.name)
        engine.reload(path=str(folder))
        assert_in_use(*used)
        engine.sleep(2)
        engine.call("wake")
        assert_in_use(*used)
    engine.reload(path=str(engine.shard.parent))
    assert_in_use(1.0, 1.0)
    engine.assert_as_started()


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Strong enough to stop the model from counting."""
    folder, seeded = tmp_path_factory.mktemp("adapter"), torch.Generator().manual_seed(0)
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.1.self_attn.o_proj.lora_{}.weight"
    shapes = {name.format("A"): (8, 256), name.format("B"): (256, 8)}
    tensors = {name: torch.randn(shape, generator=seeded) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


@on("lora")
@pytest.mark.parametrize("route", ["replay", "stream", "update"])
def test_a_lora_adapter_survives(engine, adapter, route):
    adapted = engine.decode(adapter=adapter)
    assert adapted != engine.decoded
    wake_by(route, engine)
    assert engine.decode(adapter=adapter) == adapted
    engine.assert_as_started()


@on("lora")
def test_an_adapter_is_refused_asleep_and_the_loaded_one_stays(engine, adapter):
    adapted = engine.decode(adapter=adapter)
    engine.sleep(2)
    with pytest.raises(ChildError, match="weights are asleep"):
        engine.add_lora(adapter)
    engine.wake_up()
    assert engine.decode(adapter=adapter) == adapted


@on("always-level-2")
def test_a_level_1_sleep_is_made_level_2_and_keeps_the_adapter(engine, adapter):
    adapted = engine.decode(adapter=adapter)
    engine.sleep(1)
    assert engine.status()["level"] == 2
    engine.wake_up()
    assert engine.status()["last"]["route"] == "replay"
    assert engine.decode(adapter=adapter) == adapted != engine.decoded
    engine.assert_as_started()


@on("reranker")
def test_a_weight_that_each_load_derives_anew_comes_from_the_whole_update(engine):
    engine.update(sources.generator, str(engine.shard))
    engine.assert_as_started()
    with pytest.raises(ChildError, match=r"derives 'score\.weight' anew.*'lm_head\.weight'"):
        engine.update(sources.mapping, str(engine.shard), ["model."])
    engine.assert_as_started()
