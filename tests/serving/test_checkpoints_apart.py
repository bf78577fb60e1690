"""Many checkpoints with all at once: two ranks, FP8, an MTP drafter, two API servers and turns."""

import time
from contextlib import closing

import fastreload
import pytest
from serving import shelf
from serving.server import MTP, Server

STEPS = {"base": 1, "two": 2, "three": 3}


@pytest.fixture(scope="module")
def server(tmp_path_factory, models, engine_env):
    folder = tmp_path_factory.mktemp("apart")
    for name, step in STEPS.items():
        shelf.write("mtp-fp8", models, folder / name, step)
    env = engine_env | {"FASTRELOAD": "1", "FASTRELOAD_MODELS_DIR": str(folder)}
    env |= {"FASTRELOAD_TAKE_TURNS": "1", "FASTRELOAD_TURN_SECONDS": "1"}
    env |= {"FASTRELOAD_IDLE_SECONDS": "5", "FASTRELOAD_CACHE_DIR": str(folder / ".cache")}
    flags = [*MTP, "--tensor-parallel-size", "2", "--api-server-count", "2"]
    with closing(Server(folder / "base", [*flags, "--served-model-name", "base"], env)) as server:
        server.wait()
        yield server


def test_mixed_requests_get_their_own_weights_between_a_jobs_turns(server, monkeypatch):
    monkeypatch.setenv("FASTRELOAD_CPU", "1")

    def meanwhile(answers):
        for count in (3, 6, 9):
            while len(answers) < count:
                time.sleep(0.1)
            with fastreload.turn(cache_dir=server.model.with_name(".cache")):
                assert server.do("status")["asleep"]

    for name, (tokens, *_) in shelf.mixed_requests(server, list(STEPS), meanwhile, clients=3):
        assert tokens == [str(12 + n * STEPS[name]) for n in (1, 2, 3)]
    assert server.metric("fastreload_failures_total") == 0


def test_the_drafter_follows_its_checkpoint(server):
    for name in ("two", "base"):
        shelf.ask(server.openai, name)
        found = server.do("status")["models"]
        assert {m["checkpoint"] for m in found.values()} == {str(server.model.with_name(name))}
    server.assert_drafts_are_accepted()
