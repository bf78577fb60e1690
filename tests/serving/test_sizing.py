"""Real servers with an 8B model's figures share a stand-in 24 GB card, by vLLM's own sizing."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from fastreload.cli.ps import listing
from models import checkpoints
from serving.server import Server, until

GIB, CARD_GIB = 1 << 30, 23.5
NAMES = ["a", "b", "c", "d", "e"]


@pytest.fixture(scope="module")
def card(tmp_path_factory, models, engine_env):
    folder = tmp_path_factory.mktemp("card")
    env = engine_env | {"FASTRELOAD": "1", "FASTRELOAD_TAKE_TURNS": "1"}
    env |= {"FASTRELOAD_CACHE_DIR": str(folder), "FASTRELOAD_CPU_MEMORY": f"{CARD_GIB}GiB"}
    # The KV cache is real, and this leaves its pages untouched at a wake.
    env |= {"FASTRELOAD_CPU_DISCARD": "release", "PYTHONPATH": str(Path(__file__).parents[1])}
    with ExitStack() as stack:
        env["TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory())

        def start(name, kind="dense", figures=(0.6, 15, 1.2), flags=()):
            (folder / name).symlink_to(checkpoints.write(kind, models) / "target")
            flags = [*flags, "--served-model-name", name, "--worker-cls", "serving.card.Worker"]
            shares = " ".join(str(each / CARD_GIB) for each in figures)
            return stack.enter_context(
                closing(Server(folder / name, flags, env | {"CARD": shares}))
            )

        # The first knows nothing of the others when it sizes its KV cache.
        servers = [start(NAMES[0])]
        servers[0].wait()
        servers += map(start, NAMES[1:])
        for server in servers:
            server.wait()
        yield start, servers, lambda: {e["model_name"]: e for e in listing(folder / "turns")}


def assert_all_serve(servers):
    for server in servers:
        assert server.complete(1).json()["choices"][0]["text"].split() == ["13"]
        assert server.metric("fastreload_failures_total") == 0


def test_five_fit_and_each_records_what_it_leaves(card):
    _, servers, ps = card
    assert_all_serve(servers)
    for name in NAMES:
        footprint = ps()[name]["footprints"]["cpu-0"]
        assert footprint["asleep"] == pytest.approx(0.6 * GIB, abs=16)
        # Each has a KV cache of over a GiB.
        assert footprint["awake"] > (0.6 + 15 + 1.5 * 1.2 + 1) * GIB


def test_a_server_whose_remainder_would_strand_another_does_not_start(card):
    start, servers, _ = card
    with pytest.raises(AssertionError, match=r"would keep another from waking.*'large' 2\.00 GiB"):
        start("large", figures=(2, 1, 0)).wait()
    assert_all_serve(servers)


def test_an_embedder_starts_among_them_and_one_server_too_many_evicts_nobody(card):
    start, servers, ps = card
    embedder = start("embedder", "encoder", (0.6, 1, 0), ["--runner", "pooling"])
    embedder.wait()
    assert_all_serve(servers)
    assert embedder.post("/v1/embeddings", json={"input": "1 2"}).ok
    until(lambda: ps()["embedder"]["state"] == "serving")
    turns = embedder.metric("fastreload_sleeps_total")
    with pytest.raises(AssertionError, match=r"would keep another from waking.*sleeping servers"):
        start("seventh").wait()
    assert embedder.metric("fastreload_sleeps_total") == turns
