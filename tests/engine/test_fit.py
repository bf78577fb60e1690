"""Which settings beside a checkpoint's weights make it another model, as vLLM itself reads them."""

import json
import shutil

import pytest
from fastreload import CheckpointError

ENCODER = {"model_type": "bert", "architectures": ["BertModel"], "dtype": "float32"}
OTHERS = {
    "preprocessor_config.json": {"size": 224},
    "modules.json": [{"type": "sentence_transformers.models.Pooling"}],
    "2_Dense/model.safetensors": "old",
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture
def check(tmp_path):
    """Changes some files of a copy of the first checkpoint, and checks the copy."""
    from fastreload.engine.fit import Fit
    from vllm.config import ModelConfig

    first = write(tmp_path / "first", {"config.json": ENCODER})
    model_config = ModelConfig(str(first), skip_tokenizer_init=True)
    write(first, OTHERS | {"model.safetensors": ""})

    def check(files, dtype="auto", inner=""):
        other = write(shutil.copytree(first, tmp_path / "other", dirs_exist_ok=True), files)
        Fit(model_config, first, dtype=dtype, has_text=False).check(other / inner)

    return check


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("preprocessor_config.json", {"size": 448}),
        ("modules.json", [{"type": "sentence_transformers.models.Normalize"}]),
        ("2_Dense/model.safetensors", "new"),
    ],
)
def test_a_file_that_vllm_reads_only_at_start_up_must_be_the_same(check, name, content):
    check({})
    with pytest.raises(CheckpointError, match=name):
        check({name: content})


def test_a_file_of_weights_is_judged_by_the_configuration_beside_it(check):
    with pytest.raises(CheckpointError, match="hidden_act"):
        check({"config.json": ENCODER | {"hidden_act": "relu"}}, inner="model.safetensors")


def test_a_checkpoints_own_type_counts_only_where_the_user_chose_none(check):
    cast = {"config.json": ENCODER | {"dtype": "bfloat16"}}
    check(cast, dtype="float32")
    with pytest.raises(CheckpointError, match="type of weights"):
        check(cast)


def test_training_may_fill_in_a_classifiers_default_problem_type(check):
    check({"config.json": ENCODER | {"problem_type": "single_label_classification"}})
    with pytest.raises(CheckpointError, match="problem_type"):
        check({"config.json": ENCODER | {"problem_type": "regression"}})
