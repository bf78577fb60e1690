"""A real server as a router drives it: no key, no development mode, and none of our routes.

Its model is a BERT embedder, which has no KV cache and attends to the whole of its input.
"""

import json
import shutil
from contextlib import closing

import pytest
import torch
from models import checkpoints
from serving.server import Server

TEXTS = ["10 11 12", "7 8 9 10 11"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, models, engine_env):
    model = tmp_path_factory.mktemp("router") / "model"
    shutil.copytree(checkpoints.write("encoder", models) / "target", model)
    env = engine_env | {"FASTRELOAD": "on", "FASTRELOAD_ALWAYS_LEVEL2": "yes"}
    env |= {"FASTRELOAD_STAGING_BYTES": "1MiB", "FASTRELOAD_SERVICE_HOST": "192.0.2.1"}
    with closing(Server(model, ["--runner", "pooling"], env, key=None)) as server:
        server.wait()
        yield server


def embeddings(server):
    found = server.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
    return torch.tensor([each["embedding"] for each in found])


def test_an_encoder_gives_the_embeddings_of_transformers(server):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(server.model, dtype=torch.float32)
    tokens = [torch.tensor([list(map(int, text.split()))]) for text in TEXTS]
    firsts = torch.stack([model(each).last_hidden_state[0, 0] for each in tokens])
    expected = torch.nn.functional.normalize(firsts.detach())
    torch.testing.assert_close(embeddings(server), expected, atol=4e-3, rtol=0)


def test_a_routers_calls_sleep_it_at_level_2_and_nothing_else_is_open(server):
    before = embeddings(server)
    assert server.post("/sleep?level=1").ok and server.get("/is_sleeping").json()["is_sleeping"]
    assert server.post("/wake_up").ok and torch.equal(embeddings(server), before)
    assert "fastreload wake: replay of" in server.log.read_text()
    for path in ("/collective_rpc", "/pause", "/v1/fastreload/sleep"):
        assert server.post(path).status_code == 404


def test_its_health_fails_while_a_wake_has_failed(server, tmp_path):
    assert server.post("/sleep").ok and server.get("/health").ok
    shard = (server.model / "model.safetensors").resolve()
    whole = shard.read_bytes()
    shard.write_bytes(b"")
    assert not server.post("/wake_up").ok and server.get("/health").status_code == 503
    shard.write_bytes(whole)
    assert server.post("/wake_up").ok and server.get("/health").ok


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://page.invalid"}, {"X-Forwarded-For": "192.0.2.1"}]
)
def test_with_no_key_a_stranger_may_run_the_model_but_change_nothing(server, headers):
    reply = server.post("/sleep", headers=headers)
    assert reply.status_code == 403 and "--api-key" in reply.json()["error"]["message"]
    assert server.post("/v1/embeddings", json={"input": TEXTS}, headers=headers).ok


def test_one_line_of_the_log_gives_the_options_in_force(server, engine_env):
    [line] = [line for line in server.log.read_text().splitlines() if " runs with " in line]
    options = json.loads(line.partition(" runs with ")[2].removesuffix("."))
    assert (options["always_level2"], options["staging_bytes"]) == (True, 1 << 20)
    assert options["cache_dir"] == f"{engine_env['XDG_CACHE_HOME']}/fastreload"
    assert "take_turns" not in options
