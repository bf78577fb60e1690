"""What `fastreload inspect` says of a sound checkpoint. `test_damaged.py` has the rest."""

import json
import os
import subprocess
import sys

import pytest
from fastreload.checkpoint.names import is_draft_name
from reader.samples import FIRST, SECOND, noise, packed, save, weights


def totals(*names):
    tensors = weights()[FIRST] | weights()[SECOND]
    return {"tensors": len(names), "bytes": sum(tensors[name].nbytes for name in names)}


EMBED, LAYER_0 = weights()[FIRST]
LAYER_1, MTP = weights()[SECOND]


def command(*arguments, **environment):
    line = [sys.executable, "-m", "fastreload", "inspect", *arguments]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)


def test_json_gives_shards_dtypes_and_the_split(folder, inspect):
    status, out, err = inspect(folder, "--json")
    assert (status, err) == (0, "")
    assert json.loads(out) == {
        "ok": True,
        "error": None,
        "path": str(folder),
        **totals(EMBED, LAYER_0, LAYER_1, MTP),
        "shards": {FIRST: totals(EMBED, LAYER_0), SECOND: totals(LAYER_1, MTP)},
        "dtypes": {"BF16": totals(EMBED, MTP), "F32": totals(LAYER_0, LAYER_1)},
        "models": {"target": totals(EMBED, LAYER_0, LAYER_1), "draft": totals(MTP)},
        "warnings": [],
    }


def test_text_gives_the_same_figures(folder, inspect):
    assert inspect(folder)[1].splitlines() == [
        f"{folder}: 4 tensors, 25.60 kB",
        "",
        "shards",
        f"  {FIRST}  2 tensors, 21.50 kB",
        f"  {SECOND}  2 tensors, 4.10 kB",
        "",
        "dtypes",
        "  BF16  2 tensors, 7.17 kB",
        "  F32   2 tensors, 18.43 kB",
        "",
        "models",
        "  target  3 tensors, 23.55 kB",
        "  draft   1 tensor, 2.05 kB",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "config",
    [
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 1, "text_config": None},
        {"num_hidden_layers": 1, "text_config": {"vocab_size": 40}},
        {"num_hidden_layers": 9, "text_config": {"num_hidden_layers": 1}},
    ],
)
def test_layers_past_the_targets_last_belong_to_the_drafter(folder, inspect, config, encoding):
    (folder / "config.json").write_text(json.dumps(config), encoding)
    found = json.loads(inspect(folder, "--json")[1])
    assert (found["models"]["draft"], found["warnings"]) == (totals(LAYER_1, MTP), [])


@pytest.mark.parametrize(
    ("name", "is_draft"),
    [
        ("model.layers.9.weight", False),
        ("model.layers.10.weight", True),
        ("model.mtp_layers.0.weight", True),
        ("visual.model.layers.30.weight", False),
        ("mtpx.weight", False),
    ],
)
def test_the_split_goes_by_whole_prefixes_and_layer_numbers(name, is_draft):
    assert is_draft_name(name, 10) == is_draft


def oversized(path):
    path.write_text("{}")
    os.truncate(path, 100_000_001)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("{"), "line 1"),
        (lambda path: path.write_text("[]"), "not a JSON object"),
        (lambda path: path.write_text("[" * 1_000_000), "decoding a JSON array"),
        (lambda path: path.write_text('{"num_hidden_layers": "1"}'), "not a whole number"),
        (lambda path: path.symlink_to("gone"), "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (oversized, "over the limit"),
    ],
)
def test_an_unreadable_config_is_a_warning(folder, inspect, make, cause):
    make(folder / "config.json")
    status, out, _ = inspect(folder)
    assert status == 0
    assert cause in out.partition("warning: config.json cannot be read")[2]


def test_a_file_that_is_left_out_is_a_warning_in_plain_text(folder, inspect):
    name = "old\x1b[2J\n\x7f\u202e.safetensors"
    save(folder, {name: {"a": noise([4])}}, index=False)
    [warning] = json.loads(inspect(folder, "--json")[1])["warnings"]
    assert warning == f"{name!r} is not part of this checkpoint."
    assert inspect(folder)[1].splitlines()[-1] == f"warning: {warning}"


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_control_characters_in_paths_stay_text(tmp_path, inspect, form):
    folder = save(tmp_path / "a\x1b[2J", {"b\x1b[2J\r\x9b\u202e.safetensors": {"a": noise([4])}})
    status, out, _ = inspect(folder, *form)
    assert (status, out.count("[2J")) == (0, 2)
    assert out.replace("\n", "").isprintable()


def test_a_file_with_no_tensors_is_described(tmp_path, inspect):
    (tmp_path / "model.safetensors").write_bytes(packed({}))
    status, out, _ = inspect(tmp_path)
    assert (status, out.splitlines()[0]) == (0, f"{tmp_path}: 0 tensors, 0 bytes")


def test_the_exit_status_tells_damage_from_wrong_usage(folder):
    (folder / SECOND).write_bytes(b"")
    damaged, misused = command(folder), command()
    assert (damaged.returncode, misused.returncode) == (1, 2)
    assert damaged.stderr.count("\n") == 1
    assert misused.stderr.startswith("usage:")
