"""Files that a release wrote. They are never written again: a new version gets a new file.

Each image is from an engine on the `dense` test model, whose final norm an update had set to
`arange(256) / 128 + 1`. The benchmark is of the `mtp` test model.
"""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from fastreload import Checkpoint, CheckpointError, cli
from fastreload.bench import show
from fastreload.bench.methods import Row
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.restore import image
from fastreload.restore.saved import Saved
from fastreload.restore.storages import Storages

STORED = Path(__file__).parent / "stored"
[IMAGE_1] = STORED.glob("updates-*.safetensors")
#: The number of the final norm's storage in that model.
NORM = 17


@pytest.fixture
def cache(tmp_path, capsys):
    shutil.copy(IMAGE_1, tmp_path)

    def command(*arguments):
        assert cli.main(["cache", *arguments, "--cache-dir", str(tmp_path)]) == 0
        return capsys.readouterr().out

    return command


def test_an_image_of_version_1_is_listed(cache):
    listed = cache("list")
    assert IMAGE_1.name in listed and "dense-seed0/target target, rank 0" in listed


def test_an_image_of_version_1_with_updates_is_pruned_only_by_force(cache, tmp_path):
    assert "needs --force" in cache("prune")
    assert (tmp_path / IMAGE_1.name).read_bytes() == IMAGE_1.read_bytes()
    cache("prune", "--force")
    assert not list(tmp_path.iterdir())


def test_an_image_of_version_1_gives_back_the_trainers_bytes():
    [(name, data)] = Checkpoint(IMAGE_1).stream()
    assert name == "model.norm.weight@0"
    assert torch.equal(data.view(torch.bfloat16), (torch.arange(256.0) / 128 + 1).bfloat16())


def test_the_runs_of_an_image_of_version_1_are_found():
    stored = image.read(Catalog([Location(IMAGE_1)]))
    assert (stored.labels.role, stored.labels.rank, stored.labels.updates) == ("target", 0, True)
    [(place, run)] = stored.runs.items()
    assert (place, stored.manifest) == (("model.norm.weight", 0), None)
    data = bytearray(IMAGE_1.read_bytes()[run.offset : run.offset + run.nbytes])
    expected = (torch.arange(256.0) / 128 + 1).bfloat16()
    assert torch.equal(torch.frombuffer(data, dtype=torch.bfloat16), expected)


def test_a_benchmark_of_version_1_is_still_read_and_shown(tmp_path):
    result = json.loads((STORED / "benchmark-1.json").read_text())
    assert result["version"] == 1
    assert all(row.keys() <= {field.name for field in fields(Row)} for row in result["rows"])
    shown = show.tables(result)
    assert all(row["method"] in shown for row in result["rows"])
    show.plot(result, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_an_image_of_version_1_is_verified_by_its_name(tmp_path):
    def storages(number):
        others = [(f"other.{n}", torch.zeros(1)) for n in range(number)]
        return Storages([*others, ("model.norm.weight", torch.zeros(256, dtype=torch.bfloat16))])

    assert Saved(IMAGE_1, storages(NORM)).plan.nbytes == 512
    damaged = Path(shutil.copy(IMAGE_1, tmp_path))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\0")
    with pytest.raises(CheckpointError, match="no longer holds the bytes"):
        Saved(damaged, storages(NORM))
