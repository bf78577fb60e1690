"""Whole programs, as trainers write them."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from models import checkpoints

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def test_a_colocated_trainer_under_torchrun_gets_a_fresh_starts_bytes(python, models, tmp_path):
    for seed in (0, 1):
        checkpoints.write("dense", models, seed)
    python(*TORCHRUN.split(), HERE / "colocated.py", models, tmp_path, TRITON_INTERPRET="1")
    for rank in (0, 1):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["fresh"] == found["load_one_at_a_time first"] == found["update first"]
        assert found["fresh"] != found["load_one_at_a_time other"] == found["update other"]
        assert found["fresh"][1] == found["update other"][1] == ["13", "14"]


def test_a_module_is_taken_however_it_is_held_and_stays_as_it_was(python, tmp_path):
    python(*TORCHRUN.split(), HERE / "modules.py", tmp_path, TRITON_INTERPRET="1", FASTRELOAD="1")
    ways = ["plain", "compiled", "sharded", "lora", "dora sharded"]
    assert json.loads((tmp_path / "found.json").read_text()) == {way: [True] * 3 for way in ways}


def test_the_example_trains_and_updates(python, models):
    output = python(ROOT / "examples" / "rl_loop.py", checkpoints.write("dense", models) / "target")
    steps = [line for line in output.splitlines() if line.startswith("step ")]
    assert len(steps) == 3
    assert all("13 14 15 16" in line for line in steps)


@pytest.fixture(scope="module")
def in_flight(python, models, tmp_path_factory):
    results = tmp_path_factory.mktemp("in_flight") / "results.json"
    python(HERE / "in_flight.py", models, results)
    return json.loads(results.read_text())


def steps(tokens):
    return [after - before for before, after in pairwise([10, *tokens])]


def test_wake_async_restores_and_verifies(in_flight):
    assert (in_flight["wake"]["route"], in_flight["wake"]["verified"]) == ("replay", True)


def test_a_request_finishes_on_the_old_weights_by_default(in_flight):
    tokens, reason = in_flight["wait"]
    assert (steps(tokens), reason) == ([1] * 20, "length")


def test_a_kept_request_sees_the_old_weights_and_then_the_new(in_flight):
    found = steps(in_flight["keep"][0])
    assert found == sorted(found) and set(found) == {1, 2} and len(found) == 60


def test_an_aborted_request_saw_only_the_old_weights(in_flight):
    tokens, reason = in_flight["abort"]
    assert (set(steps(tokens)), reason) == ({1}, "abort")


def test_a_second_update_at_the_same_time_is_refused_and_harms_nothing(in_flight):
    assert sum("Another update is running" in result for result in in_flight["together"]) == 1
    assert in_flight["after"][0] == [11, 12, 13]
