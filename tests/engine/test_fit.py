"""Which settings beside a checkpoint's weights make it another model, as vLLM itself reads them."""

import json
import shutil

import pytest
from engine import variants
from fastreload import CheckpointError
from models import checkpoints

ENCODER = {"model_type": "bert", "architectures": ["BertModel"], "dtype": "float32"}
ROPE = {"rope_type": "default", "rope_theta": 7.0}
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

    def check(files, dtype="auto", inner="", own=None, theirs=None):
        """`own` and `theirs` add to the two configurations."""
        write(first, {"config.json": ENCODER | (own or {})})
        files = {"config.json": ENCODER | (theirs or {})} | files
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


@pytest.fixture
def check_text(models, tmp_path):
    """Does the same for a language model, whose engine has these arguments."""
    from fastreload.engine.fit import Fit
    from vllm.config import ModelConfig

    first = shutil.copytree(checkpoints.write("dense", models) / "target", tmp_path / "first")

    def check(change, both=lambda _: None, has_text=True, **kwargs):
        both(first)
        fit = Fit(ModelConfig(str(first), **kwargs), first, dtype="auto", has_text=has_text)
        other = shutil.copytree(first, tmp_path / "other", dirs_exist_ok=True)
        change(other)
        fit.check(other)

    return check


def generation(**settings):
    return lambda folder: write(folder, {"generation_config.json": settings})


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


@pytest.mark.parametrize(
    ("culprit", "kwargs"),
    [
        ("hidden_act", {"hf_overrides": {"hidden_act": "relu"}}),
        ("hidden_act", {"hf_overrides": lambda c: c.update({"hidden_act": "relu"}) or c}),
        ("rope_theta", {"hf_overrides": {"rope_parameters": ROPE}}),
        ("presence_penalty", {"generation_config": "vllm"}),
        ("vocabulary", {"has_text": False}),
        ("eos_token_id", {"has_text": False}),
    ],
)
def test_a_setting_counts_unless_the_engine_does_not_use_it(check_text, culprit, kwargs):
    check_text(variants.OTHER[culprit], **kwargs)
    with pytest.raises(CheckpointError, match=culprit):
        check_text(variants.OTHER[culprit])


def test_settings_that_the_engine_takes_from_another_folder_do_not_count(check_text, tmp_path):
    check_text(variants.OTHER["hidden_act"], hf_config_path=str(tmp_path / "first"))
    check_text(variants.OTHER["eos_token_id"], generation_config=str(tmp_path / "first"))


@pytest.mark.parametrize(
    "change",
    [
        variants.SAME["a trainer's keys"],
        variants.SAME["no tokenizer"],
        variants.SAME["resaved"],
        remove("config.json"),
    ],
)
def test_what_changes_no_output_fits(check_text, change):
    check_text(change)


def test_stop_tokens_and_sampling_defaults_are_compared_by_their_effect(check_text):
    first = generation(eos_token_id=14)
    check_text(generation(eos_token_id=[14], temperature=1.0, do_sample=True), both=first)
    for change in (remove("generation_config.json"), generation(eos_token_id=[14, 15])):
        with pytest.raises(CheckpointError, match="eos_token_id"):
            check_text(change, both=first, generation_config="vllm")


def test_a_tokenizer_with_the_same_words_may_still_split_text_otherwise(check_text):
    def lower_case(folder):
        given = json.loads((folder / "tokenizer.json").read_text())
        write(folder, {"tokenizer.json": given | {"normalizer": {"type": "Lowercase"}}})

    with pytest.raises(CheckpointError, match="normalizer"):
        check_text(lower_case)


def test_settings_that_cannot_be_read_are_never_taken_to_fit(models, tmp_path):
    from fastreload.engine.fit import Fit
    from vllm.config import ModelConfig

    good = checkpoints.write("dense", models) / "target"
    bad, model_config = shutil.copytree(good, tmp_path / "bad"), ModelConfig(str(good))
    (bad / "config.json").write_text("{")
    (bare := tmp_path / "bare").mkdir()
    for own, other in ((good, bad), (bad, good)):
        fit = Fit(model_config, own, dtype="auto", has_text=True)
        fit.check(bare)
        with pytest.raises(CheckpointError, match="bad' cannot be read"):
            fit.check(other)


@pytest.mark.parametrize("key", ["max_new_tokens", "top_k", "frequency_penalty"])
def test_every_kind_of_sampling_default_counts(check_text, key):
    with pytest.raises(CheckpointError, match=key):
        check_text(generation(**{key: 2}))


def test_a_nested_configuration_is_compared_in_the_same_way(check):
    check({}, own={"part": {"size": 1}}, theirs={"part": {"size": 1, "dropout": 0.5}})
    for own, theirs in (({"size": 1}, {"size": 2}), ({"size": 1}, None), (None, {"size": 1})):
        with pytest.raises(CheckpointError, match="'part"):
            check({}, own={"part": own}, theirs={"part": theirs})


def test_the_problem_type_counts_where_it_overrides_an_activation(check):
    own = {"sbert_ce_default_activation_function": "torch.nn.Tanh"}
    with pytest.raises(CheckpointError, match="problem_type"):
        check({}, own=own, theirs=own | {"problem_type": "single_label_classification"})


def test_a_stop_token_that_the_tokenizer_has_anyway_may_be_listed(check_text):
    def with_stop_token(folder):
        given = json.loads((folder / "tokenizer_config.json").read_text())
        write(folder, {"tokenizer_config.json": given | {"eos_token": "15"}})
        generation(eos_token_id=14)(folder)

    check_text(generation(eos_token_id=[14, 15]), both=with_stop_token)


def test_a_tokenizers_own_options_count(check_text):
    def splitting(folder):
        given = json.loads((folder / "tokenizer_config.json").read_text())
        write(folder, {"tokenizer_config.json": given | {"split_special_tokens": True}})

    with pytest.raises(CheckpointError, match="split_special_tokens"):
        check_text(splitting)


def test_a_part_of_a_tokenizer_is_not_taken_for_none(check_text):
    def template_alone(folder):
        variants.SAME["no tokenizer"](folder)
        (folder / "chat_template.jinja").write_text("{{ messages }}")

    with pytest.raises(CheckpointError, match="tokenizer"):
        check_text(template_alone)


def test_only_served_settings_that_are_in_force_change_what_fits(models, tmp_path):
    from fastreload.engine.fit import Fit
    from vllm.config import ModelConfig

    own = checkpoints.write("dense", models) / "target"
    fit = Fit(ModelConfig(str(own)), own, dtype="auto", has_text=True)
    first, second = (shutil.copytree(own, tmp_path / name) for name in "ab")
    for size, folder in enumerate((first, second)):
        write(folder, {"preprocessor_config.json": {"size": size}})
        generation(top_k=7)(folder)
    fitted = fit.check(first, is_served=True)
    assert fitted.settings["sampling"] == {"top_k": 7} and not fit.check(own).settings
    fitted.put_in_force()
    fit.check(second)
    with pytest.raises(CheckpointError, match="top_k"):
        fit.check(own)


def test_a_multimodal_checkpoint_is_served_with_one_template_but_not_with_named_ones(
    models, tmp_path
):
    from fastreload.engine.fit import Fit
    from vllm.config import ModelConfig

    first = checkpoints.write("multimodal", models) / "target"
    fit = Fit(ModelConfig(str(first)), first, dtype="auto", has_text=True)
    other = shutil.copytree(first, tmp_path / "other")
    (other / "chat_template.jinja").write_text("7")
    assert fit.check(other, is_served=True).settings["chat_template"] == "7"

    (other / "additional_chat_templates").mkdir()
    (other / "additional_chat_templates/tool_use.jinja").write_text("8")
    with pytest.raises(CheckpointError, match="chat_template"):
        fit.check(other, is_served=True)
