"""A real server with many checkpoints, and with vLLM's connector that keeps blocks on a disk."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import openai
import pytest
from fastreload.cli import main
from safetensors.torch import load_file, save_file
from serving import shelf
from serving.server import KEY, Server, until
from serving.shelf import MESSAGES, ask, write

#: Its template ends a prompt with its own stop token, and it counts on to another.
OTHER = {"chat_template": shelf.TEMPLATE + "{{ eos_token }}", "eos_token": "100"}
LONG = " ".join(map(str, range(200, 370)))


@pytest.fixture(scope="module")
def server(tmp_path_factory, models, engine_env):
    folder = tmp_path_factory.mktemp("many")
    runs, base = folder / "runs", write("dense", models, folder / "base", 1)
    write("dense", models, folder / "two", 2)
    (folder / "current").symlink_to("two")
    write("dense", models, runs / "a" / "b" / "three", 3)
    write("dense", models, runs / "own", 4, OTHER, {"eos_token_id": 108, "max_new_tokens": 1})
    env = engine_env | {"FASTRELOAD": "1", "FASTRELOAD_MODELS_DIR": str(runs)}
    env |= {"FASTRELOAD_MODELS": json.dumps({"named": str(folder / "current")})}
    env |= {"FASTRELOAD_TURN_SECONDS": "1", "VLLM_SERVER_DEV_MODE": "1"}
    disk = {
        "kv_offload_backend": "disk",
        "disk_path": str(folder / "kv"),
        "disk_capacity_bytes": 1 << 26,
    }
    connector = {"kv_connector": "SimpleCPUOffloadConnector", "kv_role": "kv_both"}
    flags = ["--served-model-name", "base", "--enable-prompt-tokens-details", "--block-size=16"]
    flags += ["--kv-transfer-config", json.dumps(connector | {"kv_connector_extra_config": disk})]
    with closing(Server(base, flags, env)) as server:
        server.wait()
        server.runs, server.cache = runs, f"{env['XDG_CACHE_HOME']}/fastreload"
        yield server


@pytest.fixture
def new(server, tmp_path):
    """A place for a checkpoint, which is removed afterwards."""
    yield server.runs / tmp_path.name
    shutil.rmtree(server.runs / tmp_path.name, ignore_errors=True)


def step(server, name):
    return int(ask(server.openai, name)[0][0]) - 12


def error(server, name):
    reply = server.post("/v1/completions", json={"model": name, "prompt": "1", "max_tokens": 1})
    return reply.status_code, reply.json()["error"]["message"]


def cached(server, name, prompt=LONG, **body):
    """Returns the share of a long prompt that was not computed, and the answer."""
    given = {"model": name, "prompt": prompt, "max_tokens": 2, "temperature": 0}
    reply = server.post("/v1/completions", json=given | body).json()
    tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return tokens / reply["usage"]["prompt_tokens"], reply["choices"][0]["text"].strip()


def test_each_name_is_listed_and_answers_with_its_own_weights_and_digest(server):
    assert [m.id for m in server.openai.models.list()] == ["base", "named", "a/b/three", "own"]
    assert [m.root for m in server.openai.models.list()][1:] == ["named", "a/b/three", "own"]
    endings = set()
    for name, by in [("named", 2), ("a/b/three", 3), ("base", 1), ("named", 2), (None, 1)]:
        body = {"model": name, "prompt": "12", "max_tokens": 1, "temperature": 0}
        reply, live = (
            server.post("/v1/completions", json=body).json(),
            server.do("status")["server"]["live"],
        )
        assert (reply["model"], reply["choices"][0]["text"].strip()) == (live["name"], str(12 + by))
        assert live["name"] == (name or "base") and reply["system_fingerprint"].endswith(
            live["digest"]
        )
        assert server.metric("fastreload_live_model", name=live["name"]) == 1
        endings.add(live["digest"])
    assert len(endings) == 3 and server.do("status")["last"]["route"] == "replay"


def test_a_switch_logs_no_warning_that_the_engine_was_awake(server):
    assert [step(server, name) for name in ("named", "base")] == [2, 1]
    assert "not sleeping" not in server.log.read_text()


def test_the_benchmark_can_give_a_sleeper_its_pages_without_waking_it(server):
    server.do("sleep?until=request")
    assert server.post("/collective_rpc", json={"method": "make_resident"}).status_code == 200
    assert server.get("/is_sleeping").json()["is_sleeping"] and step(server, "base") == 1


def test_other_routes_choose_by_name_too(server):
    body = {"model": "a/b/three", "temperature": 0}
    for path, more in [
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}),
        ("/v1/responses", {"input": "10 11 12", "max_output_tokens": 1}),
        ("/invocations", {"prompt": "12", "max_tokens": 1}),
    ]:
        assert server.post(path, json=body | more | {"model": "none"}).status_code == 404
        assert step(server, "base") == 1
        reply = server.post(path, json=body | more)
        assert reply.json()["model"] == "a/b/three" and '15"' in reply.text, path


def test_a_name_has_its_own_template_stop_tokens_and_defaults(server):
    assert ask(server.openai, "own")[:2] == (["104", "108"], "stop")
    reply = server.post("/v1/chat/completions", json={"model": "own", "messages": MESSAGES})
    assert reply.json()["usage"]["completion_tokens"] == 1
    assert ask(server.openai, "base")[:2] == (["13", "14", "15"], "length")
    switches = server.metric("fastreload_switches_total")
    tokens = server.post("/tokenize", json={"model": "own", "messages": MESSAGES}).json()["tokens"]
    assert (tokens, server.metric("fastreload_switches_total")) == ([10, 11, 12, 100], switches)


@pytest.mark.parametrize("name", ["none", "a", "a/b", "../two", "own/", "./own", "own/..", "a\0b"])
def test_a_name_is_never_read_as_a_path(server, name):
    status, text = error(server, name)
    assert status == 404 and text.startswith(f"The model `{name}` does not exist.")
    assert error(server, str(server.runs / "own"))[0] == 404


@pytest.mark.parametrize(
    "flaw", ["is cut off", "another 'rms_norm_eps'", "--enable-lora", "no config.json"]
)
def test_a_bad_folder_is_an_error_for_its_name_alone(server, models, new, flaw):
    shard, config = write("dense", models, new, 5) / "model.safetensors", new / "config.json"
    if flaw == "is cut off":
        os.truncate(shard, shard.stat().st_size - 9)
    elif "eps" in flaw:
        config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    else:
        config.rename(new / ("adapter_config.json" if "lora" in flaw else "gone"))
    assert step(server, "named") == 2
    switches, (status, text) = server.metric("fastreload_switches_total"), error(server, new.name)
    assert status == 400 and flaw in text and server.get("/health").ok
    assert (step(server, "named"), server.metric("fastreload_switches_total")) == (2, switches)


def test_a_folder_is_served_once_it_is_whole_and_anew_once_it_changes(
    server, models, new, tmp_path
):
    whole = write("dense", models, tmp_path / "whole", 5, OTHER)
    shutil.copytree(whole, new, ignore=shutil.ignore_patterns("token*"))
    with ThreadPoolExecutor() as pool:
        early = pool.submit(ask, server.openai, new.name)
        shutil.copytree(
            whole, new, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
        )
        assert early.result()[0][0] == "105"
    shutil.copyfile(
        write("dense", models, tmp_path / "next", 6) / "model.safetensors",
        new / "model.safetensors",
    )
    assert ask(server.openai, new.name)[0][0] == "106"
    shutil.rmtree(new)
    assert (error(server, new.name)[0], step(server, "base")) == (404, 1)


def prompt(server, name, **body):
    reply = server.post("/tokenize", json={"model": name, "messages": MESSAGES} | body)
    assert reply.ok, reply.text
    return reply.json()["tokens"]


def test_a_template_sees_only_its_own_files_and_special_tokens(server, models, new):
    text = shelf.TEMPLATE + "{% if eos_token is defined %}77 {% endif %}{{ eos_token }} "
    write("dense", models, new, 5, {"eos_token": None})
    (new / "chat_template.jinja").write_text(text)
    (named := new / "additional_chat_templates").mkdir()
    tools = [{"type": "function", "function": {"name": "f"}}]
    for end in (30, 40):
        (named / "tool_use.jinja").write_text(text + str(end))
        assert prompt(server, new.name, tools=tools) == [10, 11, 12, end]
    assert prompt(server, new.name) == [10, 11, 12]


def test_a_copy_that_is_busy_with_a_file_that_is_not_read_is_waited_for(
    server, models, new, tmp_path
):
    whole = write("dense", models, tmp_path / "whole", 5, OTHER)
    shutil.copytree(whole, new, ignore=shutil.ignore_patterns("token*"))
    with ThreadPoolExecutor() as pool, (new / "optimizer.pt").open("wb", buffering=0) as state:
        early = pool.submit(ask, server.openai, new.name)
        while not wait([early], timeout=0.2).done and state.tell() < 15:
            state.write(b"1")
        for path in whole.glob("token*"):
            shutil.copy(path, new)
        assert early.result()[0][0] == "105"


def test_what_a_sleeper_could_not_check_breaks_no_name_and_is_then_refused(server, models, new):
    shard, link = (
        write("dense", models, new, 5) / "model.safetensors",
        server.runs.parent / "current",
    )
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    save_file({name: t for name, t in tensors.items() if name != "model.norm.weight"}, shard)
    server.do("sleep?until=request")
    status, text = error(server, new.name)
    assert status == 503 and "model.norm.weight" in text and step(server, "named") == 2
    assert error(server, new.name)[0] == 400
    server.do("sleep?until=request")
    link.unlink(), link.symlink_to(new)
    try:
        assert not server.post("/v1/fastreload/reload?model=named").ok
    finally:
        link.unlink(), link.symlink_to("two")
    assert step(server, "named") == 2


def test_a_checkpoint_that_is_replaced_while_its_request_waits_serves_the_new_one(
    server, models, new, tmp_path, capsys
):
    write("dense", models, new, 5)
    assert step(server, new.name) == 5
    long = server.openai.completions.create(
        model="base", prompt="1", max_tokens=400, temperature=0, stream=True
    )
    with ThreadPoolExecutor() as pool, long:
        waiter = pool.submit(step, server, new.name)
        until(lambda: server.metric("fastreload_waiting_for", name=new.name) == 1)
        until(
            lambda: (
                main(["ps", "--cache-dir", server.cache])
                or f"then {new.name}" in capsys.readouterr().out
            )
        )
        (write("dense", models, tmp_path / "next", 7) / "model.safetensors").replace(
            new / "model.safetensors"
        )
    assert waiter.result() == 7


def test_a_reload_follows_one_names_link_and_no_route_writes_other_weights(server, monkeypatch):
    link = server.runs.with_name("current")
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    for target, before, after in (("runs/a/b/three", 2, 3), ("two", 3, 2)):
        link.unlink(), link.symlink_to(target)
        assert step(server, "named") == before
        assert main(["reload", server.url, "--model", "named"]) == 0
        assert (step(server, "base"), step(server, "named")) == (1, after)
    assert main(["reload", server.url, "--model", "none"]) == 1
    assert server.post("/collective_rpc", json={"method": "reload_weights"}).status_code == 400


def test_a_checkpoint_finds_its_own_prefixes_after_a_switch_or_a_sleep_and_never_anothers(server):
    first, hits = cached(server, "named"), "vllm:external_prefix_cache_hits_total"
    assert (first[0], cached(server, "base")[0]) == (0, 0)
    share, text = cached(server, "named")
    assert share > 0.9 and text == first[1] and server.metric(hits) == 0
    assert cached(server, "named", cache_salt="a client's")[0] == 0
    server.do("sleep?until=request")
    share, text = cached(server, "named")
    assert share > 0.9 and text == first[1] and server.metric(hits) > 150
    server.do("sleep?until=request")
    assert (cached(server, "a/b/three")[0], cached(server, "base")[0] > 0.9) == (0, True)


def test_new_weights_under_the_same_name_get_no_old_block(server, models, new, tmp_path):
    write("dense", models, new, 5)
    assert [cached(server, new.name)[0] > 0.9 for _ in range(2)] == [False, True]
    (write("dense", models, tmp_path / "next", 8) / "model.safetensors").replace(
        new / "model.safetensors"
    )
    assert cached(server, new.name) == (0, "377 385")


def test_every_answer_is_a_stock_servers_while_a_trainer_saves_and_removes(server, engine_env):
    shelf.assert_as_stock_while_training(
        server, server.runs, {"own": server.runs / "own"}, 3, engine_env
    )
    with pytest.raises(openai.NotFoundError):
        ask(server.openai, "sft/checkpoint-1")
    shutil.rmtree(server.runs / "sft")
