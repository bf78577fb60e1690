"""The routes, the commands that drive them and the metrics, on real servers with MTP."""

import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from fastreload.cli import main
from models import checkpoints
from serving.server import KEY, MTP, Server, until


def start(folder, models, env):
    clean = checkpoints.write("mtp", models) / "target" / "model.safetensors"
    model, cache = shutil.copytree(clean.parent, folder / "model"), folder / "cache"
    flags = [*MTP, "--load-format", "fastreload"]
    flags += ["--model-loader-extra-config", json.dumps({"cache_dir": str(cache)})]
    server = Server(model, flags, env | {"VLLM_PLUGINS": "fastreload"})
    server.clean, server.shard, server.cache = clean, model / clean.name, cache
    return server


@pytest.fixture(scope="module")
def servers(tmp_path_factory, models, engine_env):
    """One as it should run, and one in vLLM's development mode."""
    with ExitStack() as stack:
        both = [
            stack.enter_context(closing(start(tmp_path_factory.mktemp("server"), models, env)))
            for env in (engine_env, engine_env | {"VLLM_SERVER_DEV_MODE": "1"})
        ]
        for server in both:
            server.wait()
        yield both


@pytest.fixture
def server(servers):
    yield servers[0]
    if servers[0].shard.stat().st_size != servers[0].clean.stat().st_size:
        shutil.copyfile(servers[0].clean, servers[0].shard)
    servers[0].do("wake")


def test_vllms_own_sequence_keeps_the_drafter(servers):
    server = servers[1]
    server.assert_drafts_are_accepted()
    assert server.post("/sleep?level=2").ok
    assert server.post("/wake_up?tags=weights").ok
    assert server.post("/collective_rpc", json={"method": "reload_weights"}).ok
    assert server.post("/wake_up?tags=kv_cache").ok
    server.assert_drafts_are_accepted()
    assert server.metric("fastreload_wake_seconds_count", route="replay") == 1


def test_vllms_resume_route_does_not_get_past_the_guard(servers):
    server = servers[1]
    server.do("sleep")
    assert server.post("/resume").status_code == 500
    server.do("wake")
    server.assert_drafts_are_accepted()


def test_the_routes_keep_the_drafter_without_development_mode(server):
    assert server.post("/sleep").status_code == 404
    assert (server.do("sleep")["level"], server.do("status")["asleep"]) == (2, True)
    assert server.do("prefetch")["ok"]
    assert server.do("wake")["verified"]
    server.assert_drafts_are_accepted()
    status = server.do("status")
    assert (status["asleep"], status["last"]["route"]) == (False, "replay")
    assert "fastreload wake: replay of" in server.log.read_text()


@pytest.mark.parametrize("key", [None, "wrong"])
def test_every_route_needs_the_key(server, key):
    for method, route in (
        ("POST", "sleep"),
        ("POST", "wake"),
        ("POST", "reload"),
        ("POST", "prefetch"),
        ("GET", "status"),
    ):
        assert server.request(method, f"/v1/fastreload/{route}", key).status_code == 401
    assert not server.do("status")["asleep"]


@pytest.mark.parametrize(
    "call",
    [
        *(f"sleep?{query}" for query in ("level=3", "level=0", "level=two", "mode=keep")),
        *(
            "sleep?levle=1",
            "sleep?until=noon",
            "sleep?level=7&level=2",
            "wake?tags=weights",
            "prefetch?x",
            "reload?path=/",
        ),
    ],
)
def test_a_wrong_parameter_is_refused(server, call):
    assert server.post(f"/v1/fastreload/{call}").status_code == 400
    assert server.get("/v1/fastreload/status?x=1").status_code == 400
    assert not server.do("status")["asleep"]


def test_every_reload_that_is_refused_is_counted(server):
    before = server.metric("fastreload_failures_total", operation="reload")
    server.shard.write_bytes(b"")
    assert [server.post(f"/v1/fastreload/reload{q}").status_code for q in ("", "?x")] == [500, 400]
    assert server.metric("fastreload_failures_total", operation="reload") == before + 2


@pytest.mark.parametrize("mode", ["wait", "abort"])
def test_a_reload_counts_a_beam_search_as_one_request(server, mode):
    body = {"prompt": "10", "max_tokens": 12, "temperature": 0, "use_beam_search": True}
    steps = server.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor() as pool:
        search = pool.submit(server.post, "/v1/completions", json=body)
        until(lambda: server.metric("vllm:generation_tokens_total") > steps)
        server.do(f"reload?mode={mode}")
        after = server.metric("vllm:generation_tokens_total")
        assert search.result().ok or mode == "abort"
    assert server.metric("vllm:generation_tokens_total") == after


def test_a_reload_applies_the_settings_of_a_save_that_comes_while_it_drains(server):
    def length():
        body = {"prompt": "10", "max_tokens": 9, "temperature": 0}
        return server.post("/v1/completions", json=body).json()["usage"]["completion_tokens"]

    defaults = server.shard.with_name("generation_config.json")
    assert not defaults.exists()
    lines = server.complete(490, stream=True).iter_lines(chunk_size=1)
    next(lines)
    with ThreadPoolExecutor() as pool:
        reload = pool.submit(server.do, "reload")
        until(lambda: server.do("status")["state"] == "draining")
        defaults.write_text(json.dumps({"eos_token_id": 12}))
        list(lines)
    capped = length()
    defaults.unlink(), server.do("reload")
    assert (capped, length()) == (2, 9) and "settings" not in json.dumps(reload.result())


def test_level_1_is_there_for_the_asking(server):
    assert server.do("sleep?level=1")["level"] == 1
    assert server.do("wake")["route"] is None
    server.assert_drafts_are_accepted()


def test_a_level_2_sleep_frees_the_host_copy_of_level_1(server):
    server.do("sleep?level=1")
    assert server.do("sleep")["level"] == 2
    assert server.do("wake")["route"] == "replay"


def test_a_repeated_sleep_aborts_no_request_that_waits(server):
    server.do("sleep")
    with ThreadPoolExecutor() as pool:
        request = pool.submit(server.complete, 2)
        time.sleep(1)
        server.do("sleep")
        server.do("wake")
        assert request.result().json()["choices"][0]["finish_reason"] == "length"


def test_status_and_metrics_tell_of_a_pause_that_they_did_not_make(servers):
    server = servers[1]
    assert server.post("/sleep?level=0").ok
    assert server.metric("fastreload_state", state="paused") == 1
    assert server.do("status")["state"] == "paused"
    assert server.do("wake")["state"] == "serving"


def test_an_abort_overtakes_a_sleep_that_waits(server):
    lines = server.complete(490, stream=True).iter_lines(chunk_size=1)
    next(lines)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.do, "sleep")
        until(lambda: server.do("status")["state"] == "draining")
        assert server.do("sleep?mode=abort")["asleep"] and waiting.result()["asleep"]
    assert b'"finish_reason":"abort"' in b"".join(lines)


def test_a_reload_refuses_to_finish_a_frozen_answer_with_new_weights(servers):
    server = servers[1]
    lines = server.complete(490, stream=True).iter_lines(chunk_size=1)
    next(lines)
    assert server.post("/pause?mode=keep").ok
    assert "stopped half way" in server.post("/v1/fastreload/reload").json()["error"]
    assert server.do("reload?mode=abort")["state"] == "paused"
    assert b'"finish_reason":"abort"' in b"".join(lines) and server.post("/resume").ok


def test_a_reload_cures_a_wake_that_failed_and_takes_no_path(server):
    assert server.post("/v1/fastreload/reload", json={"path": "/tmp"}).status_code == 400
    server.do("sleep")
    server.shard.write_bytes(b"")
    assert server.post("/v1/fastreload/wake").json()["state"] == "failed"
    shutil.copyfile(server.clean, server.shard)
    assert server.do("reload")["state"] == "serving"
    server.assert_drafts_are_accepted()


def test_sleeps_and_wakes_may_come_twice_and_together(server):
    with ThreadPoolExecutor(8) as pool:
        assert all(r["ok"] for r in pool.map(server.do, ["sleep", "sleep", "wake", "wake"] * 6))
    server.do("wake")
    server.assert_drafts_are_accepted()


@pytest.mark.parametrize(
    ("mode", "tokens", "reason"), [("wait", 15, "length"), ("abort", 490, "abort")]
)
def test_a_sleep_waits_for_requests_or_aborts_them(server, mode, tokens, reason):
    lines = server.complete(tokens, stream=True).iter_lines(chunk_size=1)
    next(lines)
    assert server.do(f"sleep?mode={mode}")["asleep"]
    *_, last, _ = filter(None, lines)
    assert json.loads(last.removeprefix(b"data: "))["choices"][0]["finish_reason"] == reason


def test_a_client_that_hangs_up_leaves_no_wake_half_done(server):
    server.do("sleep")
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        head = f"POST /v1/fastreload/wake HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}"
        client.sendall(f"{head}\r\n\r\n".encode())
    for _ in range(600):
        if not server.do("status")["asleep"]:
            break
        time.sleep(0.05)
    assert not server.do("status")["asleep"]
    server.assert_drafts_are_accepted()


def test_a_failed_wake_is_a_500_with_the_report_and_shows_in_the_metrics(server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    server.do("sleep")
    server.shard.write_bytes(b"")
    failures = server.metric("fastreload_failures_total", operation="wake")
    reply = server.post("/v1/fastreload/wake")
    assert (reply.status_code, reply.json()["ok"], reply.json()["rank"]) == (500, False, 0)
    assert 'model.safetensors" is empty' in reply.json()["error"]
    assert server.metric("fastreload_failures_total", operation="wake") == failures + 1
    assert server.metric("fastreload_weights_state", model="draft", state="discarded") == 1
    assert (server.get("/health").status_code, main(["status", server.url])) == (503, 1)
    shutil.copyfile(server.clean, server.shard)
    server.do("wake")
    assert (server.get("/health").status_code, main(["status", server.url])) == (200, 0)
    server.assert_drafts_are_accepted()


def test_a_server_that_cannot_save_goes_on_serving(server):
    # With no checkpoint it needs an image, and a file lies where the folder for that should be.
    server.shard.write_bytes(b"")
    shutil.rmtree(server.cache, ignore_errors=True)
    server.cache.touch()
    reply = server.post("/v1/fastreload/sleep")
    server.cache.unlink()
    assert reply.status_code == 500 and "cannot be saved" in reply.json()["error"]
    server.assert_drafts_are_accepted()


def test_the_metrics_count_each_sleep_and_wake(server):
    def read():
        return (
            server.metric("fastreload_sleep_seconds_count", level="2"),
            server.metric("fastreload_wake_seconds_count", route="replay"),
            server.metric("fastreload_wake_seconds_sum", route="replay"),
            server.metric("fastreload_read_bytes_total", operation="wake"),
        )

    before = read()
    server.do("sleep")
    assert server.metric("fastreload_asleep") == 1
    report = server.do("wake")
    gained = [now - was for now, was in zip(read(), before, strict=True)]
    assert gained == pytest.approx([1, 1, report["seconds"], report["bytes_read"]])
    assert server.metric("fastreload_weights_state", state="valid") == 2


def test_the_commands_drive_a_server(server, monkeypatch, capsys):
    assert main(["sleep", server.url]) == 1
    assert "needs a key; put it in VLLM_API_KEY" in capsys.readouterr().err
    monkeypatch.setenv("VLLM_API_KEY", "wrong")
    assert main(["sleep", server.url]) == 1
    assert "refused the key" in capsys.readouterr().err
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    for command, said in (
        ("sleep", "Asleep at level 2. An operator must wake it."),
        ("status", "draft: discarded"),
        ("prefetch", "Reading ahead."),
        ("wake", "Awake: replay of"),
    ):
        assert main([command, f"{server.url}/v1/"]) == 0
        assert said in capsys.readouterr().out
    assert main(["sleep", server.url, "--until-request"]) == 0
    assert "A request wakes it." in capsys.readouterr().out and server.get("/health").ok
    server.assert_drafts_are_accepted()
    assert main(["status", server.url.removeprefix("http://"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]


def test_the_example_has_two_models_take_turns(servers, server, engine_env):
    script = Path(__file__).parents[2] / "examples" / "take_turns.py"
    urls = [servers[0].url, servers[1].url.removeprefix("http://"), f"{servers[0].url}/v1/"]
    env = engine_env | {"VLLM_API_KEY": KEY}
    lines = subprocess.check_output(
        [sys.executable, script, *urls], env=env, text=True
    ).splitlines()
    assert [(line.split()[0], line.split()[-3:]) for line in lines] == [
        (url, ["13", "14", "15"]) for url in urls * 2
    ]
    servers[1].do("wake")
