"""`fastreload.update`. The oracle is a reload of a checkpoint with the same values."""

import pytest
import torch
from engine import sources
from engine.setups import STAGING_BYTES, on
from fastreload.bench.child import ChildError
from safetensors.torch import load_file, save_file

ENGINES = ("fmt-mtp-fp8", "fmt-moe", "fmt-tp2", "fmt-repacked", "draft-only", "ext-mtp")
O_PROJ = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture
def new(engine):
    return str(engine.other / "target" / engine.shard.name)


def expected(engine, new, tmp_path, parts=("",)):
    """The tensors of an engine that has loaded the old checkpoint with these parts replaced."""
    save_file(load_file(engine.shard) | sources.mapping(new, parts), tmp_path / engine.shard.name)
    engine.reload(path=str(tmp_path))
    found = engine.tensors()
    assert engine.changed()
    engine.reload(path=str(engine.shard.parent))
    return found


def is_repacked(engine):
    return "quantization" in engine.setup.kwargs


def assert_serving(engine, tensors):
    assert not engine.changed(tensors)
    assert not engine.is_sleeping()
    assert engine.ask("fastreload_verify")["ok"]


@on(*ENGINES, "harsh")
def test_every_form_gives_the_bytes_of_a_load(engine, new, tmp_path):
    wanted = expected(engine, new, tmp_path)
    for form, level in (
        (sources.mapping, 2),
        (sources.generator, 2),
        (sources.awkward, 0),
        (str, 1),
    ):
        if level:
            engine.sleep(level)
        report = engine.update(form, new)
        assert report["ok"] and report["bytes_read"] >= engine.shard.stat().st_size / 2
        assert_serving(engine, wanted)
        engine.reload()
    engine.assert_as_started()


@on(*ENGINES)
@pytest.mark.parametrize("level", [None, 2])
def test_what_an_update_does_not_name_stays(engine, new, tmp_path, level):
    parts = ("layers.0.mlp", "model.norm", "embed_tokens", "layers.1.self_attn.o_proj")
    if not is_repacked(engine):
        parts += ("layers.1.self_attn.k_proj",)
    wanted = expected(engine, new, tmp_path, parts)
    if level:
        engine.sleep(level)
    engine.update(sources.mapping, new, parts)
    assert_serving(engine, wanted)


@on("fmt-mtp-fp8", "fmt-tp2", "fmt-repacked")
def test_updates_add_up_and_outlast_a_sleep(engine, new, tmp_path):
    wanted = expected(engine, new, tmp_path, ("layers.0.", "layers.1."))
    engine.update(sources.mapping, new, ["layers.0."])
    engine.sleep(2)
    engine.update(sources.generator, new, ["layers.1."])
    engine.sleep(2)
    engine.wake_up()
    assert_serving(engine, wanted)


@on("fmt-mtp-fp8", "fmt-tp2", "draft-only")
def test_a_whole_target_skips_its_replay_and_keeps_the_drafter(engine):
    def replayed():
        return engine.status()["totals"]["wake"]["done"].get("replay", {"bytes": 0})["bytes"]

    engine.sleep(2)
    before = replayed()
    engine.update(sources.mapping, str(engine.shard), ["model.", "lm_head"])
    assert replayed() - before == engine.status()["models"]["draft"]["bytes"]
    engine.assert_as_started()


@on("fmt-moe", "fmt-eagle3")
def test_a_transformers_state_dict_is_taken_as_it_is(engine, new, tmp_path):
    wanted = expected(engine, new, tmp_path)
    engine.sleep(2)
    engine.update(sources.transformers, str(engine.other / "target"))
    assert_serving(engine, wanted)


@on("fmt-moe", "fmt-tp2")
def test_a_generator_is_never_held_whole(engine, new):
    assert engine.shard.stat().st_size > 10 * STAGING_BYTES
    assert engine.update(sources.never_held, new, 4 * STAGING_BYTES)["ok"]


@on("fmt-moe", "fmt-tp2")
def test_no_cached_prefix_outlives_an_update(engine, new):
    prompt = " ".join(map(str, range(10, 110)))
    assert [engine.cached_tokens(prompt) for _ in range(2)][1] > 0
    engine.update(sources.mapping, new)
    assert engine.cached_tokens(prompt) == 0


@on("fmt-moe", "fmt-tp2")
@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("model.layers.0.nonsense.weight", (4, 4), "names"),
        ("model.layers.9.self_attn.o_proj.weight", (256, 256), "names"),
        ("base.lora_A", (4,), "names"),
        ("model.norm.weight", (512,), r"has shape \[512\], but the model needs \[256\]"),
        (O_PROJ, (256, 512), "has shape"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_is_written(engine, new, name, shape, cause):
    with pytest.raises(ChildError, match=f"'{name}'.*{cause}"):
        engine.update(sources.mapping, new, **{name: shape})
    engine.assert_as_started()


@on("fmt-moe")
def test_fused_experts_that_are_too_large_are_named(engine, new):
    name = "model.layers.0.mlp.experts.down_proj"
    with pytest.raises(ChildError, match=name):
        engine.update(sources.mapping, new, [], **{name: (8, 256, 256)})
    engine.assert_as_started()


@on("fmt-mtp-fp8")
def test_plain_floats_are_not_taken_for_quantized_ones(engine, new):
    with pytest.raises(ChildError, match=f"{O_PROJ}' is BF16, but the model needs F8_E4M3"):
        engine.update(sources.as_dtype, new, O_PROJ, torch.bfloat16)
    engine.assert_as_started()


@on("fmt-moe", "fmt-tp2", "fmt-repacked")
def test_an_update_that_stops_half_way_pauses_until_it_is_repeated(engine, new, tmp_path):
    wanted = expected(engine, new, tmp_path, ["layers."])
    with pytest.raises(ChildError, match="nonsense"):
        engine.update(sources.generator, new, ["layers."], nonsense=(1,))
    assert engine.is_sleeping()
    with pytest.raises(ChildError, match="stopped half way"):
        engine.wake_up()
    with pytest.raises(ChildError, match="leaves out target tensor"):
        engine.update(sources.mapping, new, ["model.norm"])
    engine.update(sources.generator, new, ["layers."])
    assert_serving(engine, wanted)


@on("fmt-tp2")
def test_a_whole_update_that_fails_asleep_leaves_the_old_weights_to_wake(engine, new):
    engine.update(sources.mapping, str(engine.shard))
    engine.sleep(2)
    engine.rpc("break_loading", 1, 1)
    with pytest.raises(ChildError, match="On rank 1: OSError: the loader broke"):
        engine.update(sources.mapping, new)
    engine.wake_up()
    engine.assert_as_started()


@on("fmt-repacked")
def test_part_of_a_layer_that_is_processed_as_a_whole_never_serves(engine, new, tmp_path):
    wanted = expected(engine, new, tmp_path, ["layers.0.self_attn"])
    # The second keeps its shape, so only its bytes show that it is processed.
    for part, layer in (("mlp.up_proj", "gate_up_proj"), ("self_attn.k_proj", "qkv_proj")):
        with pytest.raises(ChildError, match=f"only part of the layer .*{layer}"):
            engine.update(sources.mapping, new, [f"layers.0.{part}"])
        engine.assert_as_started()
    engine.update(sources.mapping, new, ["layers.0.self_attn"])
    assert_serving(engine, wanted)


@on("draft-only", "ext-mtp")
@pytest.mark.parametrize("form", [sources.mapping, sources.generator])
def test_a_partial_update_never_brings_back_older_weights(engine, new, form):
    engine.update(sources.mapping, new, ["model.", "lm_head"])
    engine.sleep(2)
    with pytest.raises(ChildError, match=r"leaves out target tensor '(lm_head|model.embed)"):
        engine.update(form, new, ["model.layers."])
    assert engine.is_sleeping()
    engine.update(form, str(engine.shard), ["model.", "lm_head"])
    engine.assert_as_started()


@on("fmt-eagle3", "whole-image")
def test_a_separate_drafter_is_updated_alone(engine):
    is_module = engine.setup.kind == "draft"
    for folder in (engine.other / "drafter", engine.clean / "drafter"):
        assert engine.changed() <= engine.named(role="draft")
        assert bool(engine.changed()) == (folder.parent == engine.clean)
        engine.sleep(2)
        if is_module:
            engine.update_draft(sources.module, folder)
        else:
            engine.update_draft(sources.generator, folder / "model.safetensors")
    engine.assert_as_started()
