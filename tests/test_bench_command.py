"""`fastreload bench` works and tells the truth. No time is judged here."""

import json
import subprocess

import pytest
from fastreload import cli
from models import checkpoints


def test_it_shows_that_only_stock_level_2_loses_the_drafter(engine_env, models, tmp_path):
    kwargs, result = checkpoints.llm_kwargs("mtp", models), tmp_path / "result.json"
    command = ["fastreload", "bench", kwargs["model"], "--runs=1", "--tokens", "6"]
    command += ["--speculative-config", json.dumps(kwargs["speculative_config"])]
    command += ["--json", result, "--plot", tmp_path / "plot.png"]
    shown = subprocess.run(command, env=engine_env, check=True, stdout=subprocess.PIPE, text=True)

    rows = {row["method"]: row for row in json.loads(result.read_text())["rows"]}
    assert all(name in shown.stdout and row["wake_seconds"]["warm"] for name, row in rows.items())
    stock = rows["stock level 2"]
    assert stock["matching"] < 1 and stock["acceptance"] < stock["acceptance_before"]
    for name in ("level 1", "fastreload stream", "fastreload replay"):
        assert (rows[name]["matching"], rows[name]["acceptance"]) == (1, stock["acceptance_before"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--runs", "0"], "at least 1"),
        (["--load_format=auto"], "--load-format is set by the benchmark"),
        (["--plot", "plot.txt"], "must name a .png"),
    ],
)
def test_wrong_usage_is_refused_before_an_engine_starts(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", *flags])
    assert cause in capsys.readouterr().err


def test_so_are_a_damaged_model_and_an_unwritable_result(capsys, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert cli.main(["bench", str(tmp_path)]) == 1
    assert cli.main(["bench", "--json", str(tmp_path / "missing" / "result.json")]) == 1
    damaged, unwritable = capsys.readouterr().err.splitlines()
    assert "is empty" in damaged and "cannot be written" in unwritable
