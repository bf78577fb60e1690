"""`fastreload bench` works and tells the truth. No time is judged here."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from fastreload import cli
from fastreload.bench import machine
from fastreload.bench.child import ChildError
from fastreload.bench.methods import Method
from fastreload.bench.turns import Lineup
from fastreload.engine import caller
from models import checkpoints


def test_with_no_model_it_shows_that_stock_loses_the_drafter(engine_env, tmp_path):
    result = tmp_path / "result.json"
    command = ["fastreload", "bench", "--runs=1", "--tokens", "4"]
    command += ["--json", result, "--plot", tmp_path / "plot.png"]
    # It downloads nothing, and the variable does not make the stock rows ours.
    env = engine_env | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "FASTRELOAD": "1"}
    shown = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True)

    measured = json.loads(result.read_text())
    rows = {row["method"]: row for row in measured["rows"]}
    assert not measured["skipped"]
    assert all(name in shown.stdout and row["wake_seconds"]["warm"] for name, row in rows.items())
    before = rows["level 1"]["acceptance_before"]
    for method in set(Method) - ({Method.DIRECT} if caller.is_direct_by_default() else set()):
        row = rows[method.value]
        if method in (Method.STOCK, Method.DIRECT):
            assert row["matching"] < 1 and row["acceptance"] < before
        else:
            assert (row["matching"], row["acceptance"]) == (1, before)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_it_measures_a_switch_between_two_servers(engine_env, models, tmp_path):
    first, second = (checkpoints.write(kind, models) / "target" for kind in ("dense", "tied"))
    command = ["fastreload", "bench", first, "--switch", second, "--runs=1"]
    command += ["--json", tmp_path / "result.json"]
    shown = subprocess.run(command, env=engine_env, check=True, stdout=subprocess.PIPE, text=True)

    measured = json.loads((tmp_path / "result.json").read_text())
    seconds = measured["seconds"]
    assert (measured["kind"], measured["version"]) == ("switch", 1)
    assert len(seconds["turns_awake"]) == len(seconds["stock_awake"]) > 1
    for name in ("turns", "level_1"):
        assert 0 < seconds[f"{name}_to_decoding"][0] < seconds[f"{name}_to_token"][0]
        assert f"{measured['asleep_bytes'][name] / 2**20:,.0f}" in shown.stdout


def test_it_measures_a_switch_between_two_checkpoints(engine_env, models, tmp_path):
    first, second = (checkpoints.write("dense", models, seed) / "target" for seed in (0, 1))
    command = ["fastreload", "bench", first, "--checkpoint", second, "--runs=1"]
    command += ["--json", tmp_path / "result.json"]
    shown = subprocess.run(command, env=engine_env, check=True, stdout=subprocess.PIPE, text=True)

    measured = json.loads((tmp_path / "result.json").read_text())
    assert (measured["kind"], measured["version"]) == ("checkpoints", 1)
    counts = {name: len(times) for name, times in measured["seconds"].items()}
    once = dict.fromkeys(("first_visit", "switch", "wake", "stock_reload"), 1)
    assert counts == once | {"live": 20, "stock_awake": 20}
    assert f"{measured['awake_bytes']['all'] / 2**20:,.0f}" in shown.stdout


def test_a_refused_direct_mode_costs_only_its_row_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(caller, "is_direct_by_default", lambda: False)
    engines = {}

    def start(method):
        engine = engines[method] = mock.MagicMock()
        engine.facts().has_drafter = False
        engine.wake.side_effect = ChildError("Refused.") if method.is_direct else None
        return engine

    lineup = Lineup(tokens=0, needs_direct=False)
    lineup.fill(start)
    names = [
        "level 1",
        "stock level 2",
        *(f"fastreload {n}" for n in ("stream", "extension", "replay", "reload")),
    ]
    assert [turn.row.method for turn in lineup.turns] == names
    assert lineup.skipped == {"stock, direct mode": "Refused."}
    assert [method for method in engines if engines[method].close.called] == [Method.DIRECT]
    with pytest.raises(ChildError):
        Lineup(tokens=0, needs_direct=True).fill(start)


def test_a_forked_child_has_the_environment_of_its_own_start(tmp_path):
    # In a process of its own, since a process has only one fork server.
    script = """
import importlib, os, pathlib
from fastreload.bench.child import Child
for name in ("FIRST", "SECOND"):
    os.environ[name] = "1"
    child = Child(pathlib.Path("log"), importlib.import_module, "os", preload="json")
    print(child.getenv("FIRST"), child.getenv("SECOND"))
    child.close()
    del os.environ[name]
"""
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert shown.splitlines() == ["1 None", "None 1"]


def test_memory_is_measured_as_far_as_gvisor_allows(monkeypatch):
    status = "Name:\tpython\nVmSize:\t900 kB\nVmRSS:\t300 kB\nGroups:\t\n"
    monkeypatch.setattr(Path, "read_text", lambda _: status)
    assert machine.memory_bytes(os.getpid(), "RssAnon") == 300 << 10
    reported = []
    with machine.extra_memory([os.getpid()], reported.append):
        pass
    assert not reported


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
