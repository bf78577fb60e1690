"""`fastreload turn` and `fastreload.turn()`, beside a queue's other users."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fastreload
import pytest
from fastreload.cli import main
from fastreload.cli.ps import listing
from fastreload.turns.turn import Turn
from serving.server import until
from turns.fake import used

#: It says that it runs, and ends with its input or with status 7 on a signal.
JOB = """
import signal, sys
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda *_: sys.exit(7))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRELOAD_CPU", "1")
    monkeypatch.setenv("FASTRELOAD_CACHE_DIR", str(tmp_path))
    used(tmp_path)
    return Turn(tmp_path, "server", "server", ["cpu-0"])


def start(*words):
    command = [sys.executable, "-m", "fastreload", "turn", "--", sys.executable, *words]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_a_command_waits_for_its_turn_gets_signals_and_gives_its_status(server, capsys):
    server.step(True)
    with start("-c", JOB, "--token=secret") as job:
        until(lambda: server.step(True).is_wanted)
        assert main(["ps", "--json"]) == 0
        shown = capsys.readouterr().out
        assert [(e["state"], e["ahead"]) for e in json.loads(shown)][1] == ("waiting", ["server"])
        assert "secret" not in shown
        server.step(False)
        job.stdout.readline()
        assert "the job 'python" in server.step(True).first
        job.send_signal(signal.SIGHUP)
        assert job.wait() == 7 and server.step(True).is_holding


def test_the_turn_lasts_as_long_as_the_command_even_if_fastreload_is_killed(server):
    with start("-c", JOB) as job:
        job.stdout.readline()
        job.kill()
        job.wait()
        for path in server.folder.glob("*.server"):
            os.utime(path, (0, 0))
        assert not server.step(True).is_holding
        assert listing(server.folder)[-1]["state"] == "running"
    until(lambda: server.step(True).is_holding)


def test_a_program_that_takes_turns_itself_runs_inside_the_commands(server):
    program = "import fastreload, os\nwith fastreload.turn([1]): os.kill(os.getpid(), 9)"
    with start("-c", program) as job:
        assert job.wait(120) == 128 + 9


def test_what_is_no_command_or_no_device_takes_no_turn(server, capsys):
    assert main(["turn", "--", "no-such-command"]) == 127
    assert main(["turn", "--devices", "0,x", "--", "true"]) == 1
    assert "are not among" in capsys.readouterr().err and not listing(server.folder)


def test_a_block_has_only_its_own_devices_and_frees_them_after_an_error(server):
    with fastreload.turn([1]):
        with ThreadPoolExecutor() as pool:
            pool.submit(fastreload.turn([2])(lambda: None)).result()
        with fastreload.turn([1]):
            assert server.step(True).is_holding
        with pytest.raises(fastreload.Error, match="on other devices"), fastreload.turn():
            pass
    server.step(False)
    with pytest.raises(ZeroDivisionError), fastreload.turn(), fastreload.turn([0]):
        assert not server.step(True).is_holding
        raise ZeroDivisionError
    assert server.step(True).is_holding and len(listing(server.folder)) == 1


def test_another_thread_waits_for_a_turn_of_its_own(server):
    def other():
        with fastreload.turn():
            pass

    with ThreadPoolExecutor() as pool, fastreload.turn():
        pool.submit(other)
        until(lambda: len(listing(server.folder)) == 2)
        assert sorted(each["state"] for each in listing(server.folder)) == ["running", "waiting"]
