"""Three real servers take turns on a device that holds one, started all at once."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import fastreload
import openai
import pytest
import requests
from fastreload.cli import main
from fastreload.cli.ps import listing
from serving.fleet import DEVICE_BYTES, MODELS, Fleet
from serving.server import KEY, until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, models, engine_env):
    with ExitStack() as stack:
        yield Fleet(stack, tmp_path_factory.mktemp("fleet"), models, engine_env)


def test_each_fills_most_of_the_device_and_still_wakes_beside_the_others(fleet):
    for name in MODELS:
        fleet.check(name)
        with fleet.device() as ledger:
            assert ledger.free() < DEVICE_BYTES / 4
    fleet.servers["chat"].assert_drafts_are_accepted()
    assert not any(each.metric("fastreload_failures_total") for each in fleet.servers.values())


def test_mixed_requests_get_their_references_through_disconnects(fleet):
    def client(seed):
        rng = random.Random(seed)
        for name in rng.sample(list(MODELS), 3):
            if rng.random() < 0.3:
                with fleet.stream(name, 12, 400) as chunks:
                    next(chunks)
            elif rng.random() < 0.5:
                with pytest.raises(openai.APITimeoutError):
                    hasty = fleet.client.with_options(timeout=0.2)
                    hasty.completions.create(model=name, prompt="1", max_tokens=400, temperature=0)
            fleet.check(name, rng.randrange(400), is_streaming=rng.random() < 0.7)

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(client, range(5)))
    for server in fleet.servers.values():
        until(lambda: server.do("status")["server"]["in_flight"] == 0)  # noqa: B023
        assert server.metric("fastreload_failures_total") == 0


def test_operators_see_who_holds_the_device(fleet, monkeypatch, capsys):
    fleet.check("code")
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    urls = [server.url for server in fleet.servers.values()]
    assert main(["status", *urls]) == 0
    rows = [line.split()[1:5] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [
        ["chat", "asleep", "-", "cpu-0"],
        ["code", "serving", "holds", "it"],
        ["math", "asleep", "-", "cpu-0"],
    ]
    assert main(["status", "--json", *urls]) == 0
    assert json.loads(capsys.readouterr().out)[1]["server"]["devices"] == ["cpu-0", "cpu-1"]
    code = fleet.servers["code"]
    assert code.metric("fastreload_holds_turn", model_name="code") == 1
    wakes = code.metric("fastreload_wakes_total", model_name="code", cause="request")
    assert code.metric("fastreload_turns_total", model_name="code") == wakes + 1 > 1
    assert code.log.read_text().count("fastreload: waking -> serving (request).") == wakes


def test_the_router_lists_every_model_and_forwards_no_control_route(fleet):
    assert sorted(model.id for model in fleet.client.models.list()) == list(MODELS)
    fleet.check("chat")
    seen = len(fleet.servers["chat"].log.read_text().partition("startup complete")[2])
    headers, body = {"Authorization": f"Bearer {KEY}"}, {"model": "chat"}
    for path in (
        "/v1/fastreload/sleep",
        "/sleep",
        "/vllm/fastreload/sleep",
        "/vllm/v1/fastreload/sleep",
    ):
        assert not requests.post(fleet.url + path, json=body, headers=headers).ok, path
    # None has even reached the server.
    assert (
        "/sleep"
        not in fleet.servers["chat"].log.read_text().partition("startup complete")[2][seen:]
    )


def ps(fleet):
    return {each["model_name"]: each for each in listing(fleet.cache / "turns")}


def test_ps_shows_a_server_that_is_held_or_stuck_beside_the_others(fleet, capsys):
    fleet.check("code")
    chat, math = fleet.servers["chat"], fleet.servers["math"].processes()[0]
    chat.do("sleep")
    math.suspend()
    try:
        until(lambda: ps(fleet)["math"]["state"] == "stuck")
        assert main(["ps", "--cache-dir", str(fleet.cache)]) == 0
    finally:
        math.resume()
        chat.do("sleep?until=request")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:4] for row in rows] == [
        [chat.url, "chat", "asleep,held", "-"],
        [fleet.servers["code"].url, "code", "serving", "holds"],
        [fleet.servers["math"].url, "math", "stuck", "-"],
    ]
    assert rows[1][-2] == str(fleet.servers["code"].model)


def test_a_job_has_the_device_alone_and_requests_wait_for_it(fleet, monkeypatch):
    fleet.check("chat")
    monkeypatch.setenv("FASTRELOAD_CPU", "1")
    with ThreadPoolExecutor() as pool:
        with fastreload.turn([0], name="train", cache_dir=fleet.cache), fleet.device() as job:
            job.take(DEVICE_BYTES * 7 // 8)
            request = pool.submit(fleet.check, "chat")
            until(lambda: ps(fleet)["chat"]["ahead"] == ["train"])
            assert ps(fleet)["train"]["state"] == "running" and not request.done()
        request.result()
    assert fleet.servers["chat"].metric("fastreload_failures_total") == 0


def test_an_engine_that_is_stuck_or_dies_asleep_keeps_nobody_waiting(fleet):
    fleet.check("chat")
    math = fleet.servers["math"]
    [core] = [each for each in math.processes() if "EngineCore" in each.name()]
    core.suspend()
    with ThreadPoolExecutor() as pool:
        request = pool.submit(math.complete, 1)
        until(lambda: math.do("status")["server"]["waiting"])
        fleet.check("code")
        core.kill()
        assert "has ended" in request.result().json()["error"]["message"]
    math.close()
    fleet.start("math")
    until(lambda: ps(fleet).get("math", {}).get("state") == "starting")
    # Its imports take a while, and need no turn.
    assert ps(fleet)["math"]["turn"] == "out"
    fleet.servers["math"].wait()
    for name in MODELS:
        fleet.check(name)


def test_a_wake_outlasts_a_stranger_on_the_device(fleet):
    fleet.check("chat")
    chat = fleet.servers["chat"]
    chat.do("sleep")
    with ThreadPoolExecutor() as pool:
        with fleet.device() as stranger:
            stranger.take(DEVICE_BYTES // 2)
            request = pool.submit(fleet.check, "math")
            until(lambda: fleet.servers["math"].metric("fastreload_failures_total") > 1)
        request.result()
    chat.do("wake")


def test_a_killed_holder_frees_its_turn_and_its_memory(fleet):
    holder = fleet.servers["code"]
    chunks = fleet.stream("code", 12, 240)
    next(chunks)
    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(fleet.check, name, is_streaming=True) for name in ("chat", "math")]
        until(lambda: holder.do("status")["state"] == "draining")
        first, *rest = holder.processes()
        first.kill()
        for waiter in waiters:
            waiter.result()
    until(lambda: not any(each.is_running() and each.status() != "zombie" for each in rest))
