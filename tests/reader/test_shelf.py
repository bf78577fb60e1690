"""Which folders of a trainer's output are checkpoints, and when one has changed."""

import os
import time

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
        *((n, True) for n in ("tokenizer.json", "merges.txt", "model.safetensors", "spiece.model")),
        *((n, True) for n in ("additional_chat_templates/tool_use.jinja", "1_Pooling/config.json")),
        ("checkpoint-5/config.json", False),
        *((n, False) for n in ("optimizer.pt", "trainer_state.json", "train.log", "README.md")),
    ],
)
def test_only_a_file_that_a_load_reads_makes_a_new_version(root, name, counts):
    before = shelf.stamp(root / "sft").files
    (root / "sft" / name).parent.mkdir(exist_ok=True)
    (root / "sft" / name).write_text("new")
    assert (shelf.stamp(root / "sft").files != before) == counts


def after_a_tick_of_the_clock():
    time.sleep(0.02)


def test_an_overwrite_that_keeps_the_size_and_the_time_makes_a_new_version(root):
    shard, before = root / "sft" / "model.safetensors", shelf.stamp(root / "sft").files
    was = shard.stat()
    after_a_tick_of_the_clock()
    shard.write_bytes(b"")
    os.utime(shard, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert shelf.stamp(root / "sft").files != before


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((n, True) for n in ("optimizer.pt", ".model-00002-of-00002.safetensors.XyZ123")),
        *((n, True) for n in ("merges.txt", "model.safetensors.8fA3")),
        *((n, False) for n in ("train.log", "trainer_log.jsonl", "events.out.tfevents.1.host")),
    ],
)
def test_any_file_but_a_log_shows_that_a_folder_is_being_written(root, name, counts):
    (root / "sft" / name).touch()
    before = shelf.stamp(root / "sft")
    after_a_tick_of_the_clock()
    (root / "sft" / name).write_text("more")
    after = shelf.stamp(root / "sft")
    assert (after.changed_at > before.changed_at and after.newest == name) == counts
