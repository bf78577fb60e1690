"""Which folders of a trainer's output are checkpoints, and when one has changed."""

import pytest
from fastreload.checkpoint import shelf

FILES = [
    *("sft/model.safetensors", "sft/checkpoint-5/model.safetensors.index.json"),
    *("a/b/c/model.safetensors", "a/b/c/too-deep/model.safetensors", "old/pytorch_model.bin"),
    *("lora/adapter_model.safetensors", "begun/config.json", "logs/events.out"),
    *(
        ".hidden/model.safetensors",
        "sft/tmp-checkpoint-6/model.safetensors",
        "a\nb/model.safetensors",
    ),
]


@pytest.fixture
def root(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "latest").symlink_to("sft/checkpoint-5")
    return tmp_path


def test_only_whole_models_up_to_three_levels_down_are_listed(root):
    assert list(shelf.names(root)) == ["a/b/c", "latest", "old", "sft", "sft/checkpoint-5"]


def test_a_folder_that_cannot_be_served_is_found_so_that_its_error_can_say_why(root):
    folders = {name.rpartition("/")[0] for name in FILES}
    found = {name for name in folders if shelf.find(root, name)}
    assert found == {*shelf.names(root), "lora", "begun"} - {"latest"}
    assert shelf.find(root, "latest") == root / "sft" / "checkpoint-5"


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((n, True) for n in ("config.json", "generation_config.json", "chat_template.jinja")),
        *((n, True) for n in ("tokenizer.json", "merges.txt", "model.safetensors")),
        *((n, False) for n in ("optimizer.pt", "trainer_state.json", "train.log", "README.md")),
    ],
)
def test_only_a_file_that_a_load_reads_makes_a_new_version(root, name, counts):
    before = shelf.stamp(root / "sft").files
    (root / "sft" / name).write_text("new")
    assert (shelf.stamp(root / "sft").files != before) == counts
