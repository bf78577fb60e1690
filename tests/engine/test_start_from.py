"""A new engine begins with the weights that another saved."""

import shutil
from pathlib import Path

import pytest
import torch
from engine import sources
from engine.setups import Setup
from fastreload.bench.child import ChildError
from models import checkpoints

STORED = Path(__file__).parents[1] / "released" / "stored"
[IMAGE_1] = STORED.glob("updates-*")


def hashes(engine):
    return {name: found[0] for name, found in engine.tensors().items()}


def test_after_a_kill_during_a_sleep_both_ranks_have_the_last_whole_save(start, models, tmp_path):
    def setup(ranks=2, **options):
        arguments = {"tensor_parallel_size": ranks, "model": str(model)}
        return Setup("mtp", "switch", arguments, {"cache_dir": tmp_path, **options})

    model = checkpoints.write("mtp", models) / "target"
    engine = start(setup())
    engine.update(sources.mapping, str(engine.other / "target" / engine.shard.name))
    saved, decoded = hashes(engine), engine.decode()
    engine.sleep(2)
    engine.wake_up()
    engine.rpc("overwrite_apart", 2)
    engine.rpc("die_in_save", 1)
    with pytest.raises(ChildError):
        engine.sleep(2)
    assert len(list(tmp_path.glob("updates-*.safetensors"))) == 5

    engine = start(setup(start_from="latest"))
    assert hashes(engine) == saved and engine.decoded == decoded
    engine.sleep(2)
    engine.wake_up()
    engine.assert_as_started()
    with pytest.raises(ChildError, match=r"updates-\w+\.safetensors' is of another layout"):
        start(setup(1, start_from="latest"))


def test_derived_weights_come_back_too(start, tmp_path):
    def setup(**options):
        return Setup("mla", "format", {}, {"cache_dir": str(tmp_path), **options}, decodes=False)

    engine = start(setup())
    engine.update(str, engine.other / "target")
    assert engine.changed() >= engine.named("W_UV")
    saved, derived = hashes(engine), engine.rpc("probe_attributes")
    engine.sleep(2)
    engine = start(setup(start_from="latest"))
    assert (hashes(engine), engine.rpc("probe_attributes")) == (saved, derived)


def test_an_image_of_version_1_is_named_by_its_path(start, tmp_path):
    image = shutil.copy(IMAGE_1, tmp_path)
    engine = start(Setup("dense", "switch", options={"start_from": image}))
    engine.reload(route="stream")
    assert engine.changed() == {"target:model.norm.weight"}
    engine.update(dict, {"model.norm.weight": torch.arange(256.0) / 128 + 1})
    engine.assert_as_started()


def test_a_save_of_version_2_starts_an_engine_that_has_no_sleep_mode(start, tmp_path):
    options = {"cache_dir": shutil.copytree(STORED / "save-2", tmp_path / "save")}
    options["start_from"] = "latest"
    engine = start(Setup("dense", "switch", {"enable_sleep_mode": False}, options))
    engine.reload(route="stream")
    assert engine.changed() == {"target:model.norm.weight"}
    engine.update(dict, {"model.norm.weight": torch.arange(256.0) / 128 + 1})
    engine.assert_as_started()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"FASTRELOAD_START_FROM": "latest"}, "start_from would have no effect"),
        ({"FASTRELOAD": "1", "FASTRELOAD_STARTFROM": "latest"}, "mean FASTRELOAD_START_FROM"),
    ],
)
def test_an_engine_that_would_drop_start_from_does_not_start(start, variables, cause):
    with pytest.raises(ChildError, match=cause):
        start(Setup("dense", "extension"), **variables)
