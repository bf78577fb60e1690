"""`python bench/gpu` runs from end to end. Its times are not judged."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from gpu import shapes
from gpu.peers import PEERS

COMMAND = [sys.executable, Path(__file__).parents[2] / "bench" / "gpu"]
OURS = {
    "level 1 (pinned backup)",
    "stream, pinned host tensors",
    "stream, tensors on the device",
    "replay, verified",
    "replay, at most 4 CPUs",
}


def test_every_method_wakes_with_the_right_bytes(tmp_path, where):
    flags = ["--device", str(where), "--gb", "0.001", "--rounds", "2", "--seconds", "3600"]
    flags += ["--dir", tmp_path, "--json", path := tmp_path / "report.json"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    text = subprocess.check_output([*COMMAND, *flags], env=env, text=True)
    report = json.loads(path.read_text())

    assert list(tmp_path.iterdir()) == [path]
    assert text.startswith(report["card"])
    assert len(report["link_rates"]) == 2
    assert len(report["pin_seconds"]) == (2 if where.type == "cuda" else 0)
    tables = {(table["kind"], table["cache"]): table for table in report["tables"]}
    assert set(tables) == {(kind, cache) for kind in shapes.KINDS for cache in ("warm", "cold")}
    for (kind, cache), table in tables.items():
        if cache == "cold" and "cannot be made cold" in table["skipped"].get("this table", ""):
            continue  # As on tmpfs.
        ours = OURS | ({"replay, copies by torch"} if where.type == "cuda" else set())
        if (kind, cache) == ("dense", "warm"):
            ours |= {"update, host memory", *["update, CUDA IPC"] * (where.type == "cuda")}
        assert set(table["rows"]) >= ours
        assert {*table["rows"], *table["skipped"]} == {*ours, *PEERS}
        assert 0 < table["image_bytes"] < 0.05 * table["weight_bytes"]
        assert len(table["read_rates"]) == 2
        for name, row in table["rows"].items():
            assert (row["bytes_match"], row["graph_matches"]) == (True, True), name
            assert len(row["wake_seconds"]) == len(row["sleep_seconds"]) == 2
        assert all(name in text for name in (*table["rows"], *table["skipped"]))


@pytest.mark.parametrize("kind", shapes.KINDS)
@pytest.mark.parametrize("nbytes", [3e9, 27e9])
def test_a_model_has_about_the_size_that_was_asked_for_and_never_less(kind, nbytes):
    target, draft = shapes.layout(kind, int(nbytes))
    assert nbytes <= sum(part.nbytes for part in {*target, *draft}) < 1.15 * nbytes
