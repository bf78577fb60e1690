"""A real server that idles: two API servers, and two data-parallel engines of an MoE model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from fastreload.cli import main
from fastreload.engine import routes
from fastreload.engine.routes import Effect
from serving.server import KEY, Server, counting, until


@pytest.fixture(scope="module")
def started(tmp_path_factory, models, engine_env):
    folder = tmp_path_factory.mktemp("idle")
    for step in (1, 2):
        counting("moe", models, folder / f"step-{step}", step)
    (folder / "current").symlink_to("step-1")
    env = engine_env | {"FASTRELOAD": "1", "FASTRELOAD_IDLE_SECONDS": "2s"}
    env |= {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    env |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "900"}
    flags = ["--data-parallel-size", "2", "--api-server-count", "2", "--served-model-name", "m"]
    flags += ["--chat-template", "{% for m in messages %}{{ m.content }} {% endfor %}"]
    with closing(Server(folder / "current", flags, env)) as server:
        server.wait()
        yield server, server.connect_to_each(2)


@pytest.fixture(params=[0, 1])
def server(request, started):
    """Its calls all go to one of the API servers."""
    server, sessions = started
    yield server.through(sessions[request.param])
    assert server.do("wake")["ok"]


def fall_asleep(server):
    until(lambda: server.do("status")["state"] == "asleep")


def counts(server):
    return server.complete(2).json()["choices"][0]["text"].split()


def point(server, target):
    server.model.unlink()
    server.model.symlink_to(target)


def test_only_an_inference_request_with_the_key_wakes_it(server, started):
    fall_asleep(server)
    wakes, body = server.metric("fastreload_wakes_total"), {"prompt": "10 11"}
    assert all(server.get(path).ok for path in ("/health", "/v1/models", "/metrics", "/version"))
    assert server.post("/tokenize", json=body).ok
    for path in ("/v1/completions", "/invocations"):
        assert server.request("POST", path, key="wrong", json=body).status_code == 401
    assert server.metric("fastreload_state", model_name="m", state="asleep") == 1
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(counts, [server, *[started[0]] * 3])) == [["13", "14"]] * 4
    assert server.metric("fastreload_wakes_total") == wakes + 1
    assert server.metric("fastreload_wait_seconds_sum", model_name="m") > 0


def calls(server):
    """Returns every route of the server that is no GET, each with the effect that we give it."""
    paths = server.get("/openapi.json").json()["paths"].items()
    found = [(method.upper(), path) for path, methods in paths for method in methods]
    return {call: routes.effect_of(*call) for call in found if call[0] != "GET"}


def test_every_route_that_counts_as_inference_runs_the_model(started):
    """A new release's route that changes state must be added to `engine/routes.py`."""
    found = {path for (_, path), effect in calls(started[0]).items() if effect is Effect.INFERENCE}
    assert {path for path in found if not path.startswith("/v1/fastreload/")} <= {
        *("/v1/completions", "/v1/chat/completions", "/v1/chat/completions/batch", "/invocations"),
        *("/v1/responses", "/v1/messages", "/v1/decisions", "/v1/systemone", "/cohere/v2/chat"),
        *("/generative_scoring", "/inference/v1/generate"),
    }


def test_a_request_that_is_sure_to_be_refused_wakes_nothing(server):
    fall_asleep(server)
    wakes, message = server.metric("fastreload_wakes_total"), {"role": "user", "content": "1"}
    body = {"model": "none", "prompt": "1", "messages": [message], "input": "1", "max_tokens": 1}
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/messages"):
        assert server.post(path, json=body).status_code == 404, path
    for (_, path), effect in calls(server).items():
        # That one takes any name, as on a stock server.
        if effect is Effect.INFERENCE and not path.startswith(("/v1/fastreload/", "/invocations")):
            assert server.post(path, json=body).status_code in (400, 404, 501), path
    assert server.post("/v1/completions", json={"prompt": "1", "n": "x"}).status_code == 400
    cut = server.post("/v1/completions", data="{", headers={"Content-Type": "application/json"})
    assert (cut.status_code, server.metric("fastreload_wakes_total")) == (400, wakes)


def test_no_route_wakes_it_or_changes_it_without_the_key(started):
    server = started[0]
    fall_asleep(server)
    before, found = server.do("status")["server"], calls(server)
    assert found.keys() >= {("POST", "/wake_up"), ("POST", "/checkpoint/prepare")}
    for call, effect in found.items():
        status = server.request(*call, key=None, json={}).status_code
        assert status == 401 or not effect, call
    for path in server.get("/openapi.json").json()["paths"]:
        server.request("GET", path, key=None)
    after = server.do("status")
    assert (after["state"], after["server"]["wakes"]) == ("asleep", before["wakes"])
    assert after["server"]["refusals"]["keyless"] > before["refusals"].get("keyless", 0)
    assert counts(server) == ["13", "14"]


def test_no_route_touches_the_memory_of_a_server_that_an_operator_put_to_sleep(started):
    server = started[0]
    server.do("sleep")
    body = {"prompt": "10", "method": "compute_weight_checksums", "update_info": {}}
    body |= {"init_info": {}, "new_version": "1", "new_data_parallel_size": 2}
    for (method, path), effect in calls(server).items():
        if effect is not Effect.WAKE and not path.startswith("/v1/fastreload/"):
            for action in ("checksum", "reset"):
                server.request(method, path, json=body | {"action": action})
    assert "asleep" in server.post("/weight_checker", json={"action": "reset"}).text
    assert server.do("wake")["verified"] and counts(server) == ["13", "14"]


def test_a_response_in_the_background_holds_off_a_sleep(started):
    server, body = started[0], {"input": "10 11 12", "max_output_tokens": 40, "temperature": 0}
    session = server.through(started[1][0])
    assert session.post("/v1/responses", json=body | {"background": True}).ok
    assert server.do("status")["server"]["in_flight"] == 1


@pytest.mark.parametrize(
    ("stop", "state", "start"),
    [
        ("/v1/fastreload/sleep", "asleep", "/v1/fastreload/wake"),
        ("/sleep?level=1", "asleep", "/wake_up"),
        ("/pause", "paused", "/resume"),
    ],
)
def test_an_operators_stop_holds_on_every_api_server(server, started, stop, state, start):
    assert server.post(stop).ok
    for each in map(started[0].through, started[1]):
        reply = each.complete(2)
        assert (reply.status_code, each.do("status")["state"]) == (503, state)
        assert "operator" in reply.json()["error"]["message"] and reply.headers["Retry-After"]
    assert server.post(start).ok and counts(server) == ["13", "14"]


def test_an_abort_overtakes_a_sleep_that_another_api_server_waits_for(server, started):
    other = next(s for s in started[1] if s is not server.session)
    lines = started[0].complete(490, stream=True).iter_lines(chunk_size=1)
    next(lines)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(started[0].through(other).do, "sleep")
        until(lambda: server.do("status")["state"] == "draining")
        assert server.do("sleep?mode=abort")["asleep"] and waiting.result()["asleep"]
    *_, last, _ = filter(None, lines)
    assert json.loads(last.removeprefix(b"data: "))["choices"][0]["finish_reason"] == "abort"


def test_a_reload_follows_a_link_anew_awake_or_asleep(server, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert counts(server) == ["13", "14"]
    point(server, "step-2")
    for said in ("New weights are live", "Nothing changed"):
        assert main(["reload", server.url]) == 0
        live = server.do("status")["server"]["live"]
        assert f"{said}: {live['path']}, digest {live['digest']}." in capsys.readouterr().out
    assert (live["name"], live["path"]) == ("m", str(server.model.with_name("step-2")))
    assert server.metric("fastreload_live_model", model_name="m", name="m") == 1
    assert counts(server) == ["14", "16"]
    fall_asleep(server)
    point(server, "step-1")
    assert counts(server) == ["14", "16"]
    fall_asleep(server)
    assert server.do("reload")["state"] == "serving" and counts(server) == ["13", "14"]


def test_a_reload_applies_the_new_stop_tokens_on_every_api_server(started, tmp_path):
    server, new = (
        started[0],
        shutil.copytree(started[0].model.with_name("step-2"), tmp_path / "new"),
    )
    (new / "generation_config.json").write_text(json.dumps({"eos_token_id": 14}))
    for target, reason in ((new, "stop"), ("step-1", "length")):
        point(server, target)
        server.do("reload")
        for each in map(server.through, started[1]):
            assert each.complete(3).json()["choices"][0]["finish_reason"] == reason


@pytest.mark.parametrize("damage", ["is cut off", "another 'rms_norm_eps'"])
def test_a_bad_checkpoint_is_refused_while_the_old_one_serves(started, tmp_path, damage):
    server = started[0]
    bad = shutil.copytree(server.model.with_name("step-2"), tmp_path / "bad")
    if damage == "is cut off":
        (bad / "model.safetensors").write_bytes((bad / "model.safetensors").read_bytes()[:-9])
    else:
        config = json.loads((bad / "config.json").read_text())
        (bad / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    point(server, bad)
    with ThreadPoolExecutor() as pool:
        request = pool.submit(counts, server)
        reply = server.post("/v1/fastreload/reload?mode=abort")
    point(server, "step-1")
    assert reply.status_code == 500 and damage in reply.json()["error"]
    assert request.result() == counts(server) == ["13", "14"]
