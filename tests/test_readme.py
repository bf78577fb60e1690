"""The README's examples run as they are written, on free ports of the loopback address."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
from serving.server import counting, free_port, until

README = (Path(__file__).parents[1] / "README.md").read_text()
# The first block installs the package, and runs these tests.
_, ONE_SERVER, TWO_SERVERS, CHECKPOINTS, PROGRAM = re.findall(r"(?ms)^```\w+\n(.*?)^```", README)
#: In each model, token t is followed by t + its step.
STEPS = {"MODEL": 1, "CHAT_MODEL": 2, "CODE_MODEL": 3, "BASE_MODEL": 4}
STEPS["runs/sft/checkpoint-500"] = 5


@pytest.fixture
def folder(models, tmp_path):
    """Each name that stands for a model is a folder here."""
    for name, step in STEPS.items():
        counting("dense", models, tmp_path / name, step)
    return tmp_path


@pytest.fixture
def env(engine_env):
    """Without the tests' own ways of starting an engine sooner."""
    return {k: v for k, v in engine_env.items() if k != "VLLM_WORKER_MULTIPROC_METHOD"}


@contextmanager
def shell(script, folder, env):
    """Runs a script, and gives its output and the ports that stand for its own."""
    ports = {port: free_port() for port in re.findall(r"--port (\d+)", script)}
    for written, port in ports.items():
        script = script.replace(f"--port {written}", f"--host 127.0.0.1 --port {port}")
        script = script.replace(f"localhost:{written}", f"127.0.0.1:{port}")
    with (folder / "log").open("w") as log:
        command = ["bash", "-e", "-c", script]
        running = subprocess.Popen(command, cwd=folder, env=env, stdout=log, process_group=0)
    try:
        assert running.wait(600) == 0
        yield (folder / "log").read_text(), list(ports.values())
    finally:
        os.killpg(running.pid, signal.SIGKILL)


def answer(port):
    """Waits for the server to start."""

    def is_up():
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/health").ok

    until(is_up)
    body = {"prompt": "10 11 12", "max_tokens": 2, "temperature": 0}
    reply = requests.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=300)
    return reply.json()["choices"][0]["text"].split()


def test_a_server_sleeps_and_wakes(folder, env):
    with shell(ONE_SERVER, folder, env) as (shown, [port]):
        assert "Asleep at level 2." in shown and re.search("Awake: replay .*, verified", shown)
        assert answer(port) == ["13", "14"]


def test_two_servers_take_turns_and_no_stranger_stops_them(folder, env):
    with shell(TWO_SERVERS, folder, env) as (_, [chat, code]):
        assert [answer(chat), answer(code)] == [["14", "16"], ["15", "18"]]
        url = f"http://127.0.0.1:{chat}/v1/fastreload"
        for headers in ({"Origin": "http://page.invalid"}, {"X-Forwarded-For": "192.0.2.1"}):
            assert requests.post(f"{url}/sleep", headers=headers).status_code == 403
        assert requests.get(f"{url}/status").json()["state"] == "asleep"
        assert answer(chat) == ["14", "16"]


def test_one_server_answers_for_a_fine_tune(folder, env):
    with shell(CHECKPOINTS, folder, env) as (shown, [port]):
        assert '"model":"sft/checkpoint-500"' in shown and answer(port) == ["16", "20"]


def test_the_program_wakes_and_updates(folder, env):
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py"]
    shown = subprocess.check_output(command, cwd=folder, env=env, text=True)
    assert re.search(r"(?m)^ ?13 14 15 ", shown)
