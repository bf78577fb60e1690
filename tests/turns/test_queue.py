"""The queue's files, and the start-up of a server that uses them."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from fastreload import WakeError
from fastreload.cli.ps import listing
from fastreload.engine import sharing
from fastreload.options import Options
from fastreload.turns.turn import Turn
from turns.fake import used


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=1e9)
    for module in ("turn", "tickets"):
        monkeypatch.setattr(
            f"fastreload.turns.{module}.time", SimpleNamespace(time=lambda: clock.now)
        )
    return clock


def joined(folder, name, devices):
    with suppress(OSError):
        used(folder)
    turn = Turn(folder, name, name, devices)
    turn.step_or_raise(True)
    return turn


def ahead(turn):
    queue = turn.step(True)
    assert queue.is_holding != bool(queue.ahead)
    return list(queue.ahead)


def test_servers_wait_in_order_and_only_for_their_own_devices(tmp_path):
    a, both, b, c = (joined(tmp_path, name, name) for name in ("0", "01", "1", "2"))
    assert [ahead(each) for each in (a, both, b, c)] == [[], ["0"], ["01"], []]
    a.step(False)
    assert [ahead(each) for each in (a, both)] == [["01"], []]


def test_a_killed_holder_frees_its_turn_even_if_a_fork_of_it_lives(tmp_path):
    program = f"""
import os, pathlib, sys
from fastreload.turns.turn import Turn
turn = Turn(pathlib.Path({str(tmp_path)!r}), "holder", "holder", "0")
while not turn.step(True).is_holding:
    pass
if not os.fork():
    print(flush=True)
os.read(0, 1)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as holder:
        holder.stdout.readline()
        waiter = joined(tmp_path, "waiter", "0")
        assert ahead(waiter) == ["holder"]
        holder.kill()
        holder.wait()
        assert ahead(waiter) == [] and len(list(tmp_path.glob("turns/*.ticket"))) == 1


def test_a_holder_puts_its_files_back_before_a_waiter_takes_its_place(tmp_path, clock):
    holder, waiter = (joined(tmp_path / "cache", name, "0") for name in ("holder", "waiter"))
    shutil.rmtree(tmp_path / "cache")
    assert not Turn(tmp_path / "cache", "new", "new", "0").step(True).is_holding
    assert not waiter.step(True).is_holding
    assert holder.step(True).is_wanted
    clock.now += 2
    assert ahead(waiter) == ["holder"]
    assert min(tmp_path.glob("cache/turns/*.ticket")).name.endswith(f"{holder.id}.ticket")


def test_a_silent_waiter_loses_its_place_and_a_silent_holder_does_not(tmp_path, clock):
    holder, silent, last = (joined(tmp_path, name, "0") for name in ("holder", "silent", "last"))
    clock.now += 6
    assert ahead(last) == ["holder"] and "does not respond" in last.step(True).first
    holder.step(False)
    assert (ahead(last), ahead(silent)) == ([], ["last"])


def test_a_process_that_is_stopped_while_it_draws_a_number_keeps_nobody_out(tmp_path, clock):
    joined(tmp_path, "a", "0").close()
    with (tmp_path / "turns" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiter = joined(tmp_path, "b", "0")
        assert not waiter.step(True).is_holding
        clock.now += 2
        assert ahead(waiter) == []


def test_a_turn_needs_no_free_space(tmp_path, monkeypatch, clock):
    def full(*_):
        raise OSError(28, "No space left on device")

    first, second = (joined(tmp_path, name, "0") for name in "ab")
    monkeypatch.setattr(os, "pwrite", full)
    for leaving, coming in [(first, second), (second, first)]:
        clock.now += 3
        leaving.step(False)
        assert (ahead(coming), ahead(leaving)) == ([], [coming.ticket.model])


def test_a_ticket_of_version_1_keeps_its_place_however_old_it_is(tmp_path, clock):
    joined(tmp_path, "a", "0").close()
    old = {"version": 1, "server": "old", "model": "old", "devices": ["0"], "starting": False}
    with (tmp_path / "turns" / f"{1:020}-{'0' * 32}.ticket").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps(old), file=file, flush=True)
        os.utime(file.name, (0, 0))
        waiter = joined(tmp_path, "new", "0")
        assert ahead(waiter) == ["old"]
        assert [each["turn"] for each in listing(tmp_path / "turns")] == ["waiting", "holding"]
    # An earlier release finds all that it reads in a new ticket.
    [ticket] = tmp_path.glob(f"turns/{2:020}-*.ticket")
    new = old | {"version": 2, "server": "new", "model": "new"}
    assert json.loads(ticket.read_text()).items() >= new.items() and ahead(waiter) == []


@pytest.mark.parametrize("text", [b"", b'{"version": 1, "serv', b"[]", b"\xff", b'{"devices": 3}'])
def test_a_damaged_ticket_is_named_and_gives_nobody_the_device(tmp_path, text, clock):
    holder = joined(tmp_path, "holder", "0")
    [ticket] = tmp_path.glob("turns/*.ticket")
    ticket.write_bytes(text)
    waiter = joined(tmp_path, "waiter", "0")
    [name] = ahead(waiter)
    assert f"{ticket} is damaged" in name and len(listing(tmp_path / "turns")) == 2
    clock.now += 1
    assert (ahead(holder), ahead(waiter)) == ([], ["holder"])


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(WakeError, match=r"file/turns.*cannot be written"):
        joined(tmp_path / "file", "a", "0")


def test_all_who_may_write_to_the_cache_folder_share_the_queue(clock):
    """As root, each is another user. Otherwise only the permissions can be looked at."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o1777)
        for user in (61001, 61002):
            if not (child := os.fork()):
                try:
                    os.umask(0o077)
                    os.setuid(os.getuid() or user)
                    (turn := Turn(folder, str(user), str(user), "0")).step(True)
                    clock.now += 2
                    os._exit(not turn.step(True).is_holding)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0
        assert (folder / "turns").stat().st_mode & 0o7777 == 0o777
        assert all(path.stat().st_mode & 0o4 for path in folder.glob("turns/*"))


@pytest.mark.parametrize(
    ("settings", "options", "need"),
    [
        ({"enable_sleep_mode": False}, {"idle_seconds": 1}, "idle_seconds needs --enable-sleep"),
        ({}, {"idle_seconds": 1, "restore": "unchanged"}, 'needs restore="all"'),
        ({"data_parallel_external_lb": True}, {"idle_seconds": 1}, "no external or hybrid"),
        ({}, {"models_dir": "/", "start_from": "latest"}, "models_dir needs no start_from"),
        ({}, {"models_dir": "/no/such/folder"}, "a models_dir that exists"),
        ({"kv_connector": "ExampleConnector"}, {"models": {"a": "b"}}, "needs a KV connector"),
        ({"nnodes": 2}, {"take_turns": True}, "one host"),
        ({"distributed_executor_backend": "ray"}, {"take_turns": True}, "other than Ray"),
    ],
)
def test_a_server_that_could_not_keep_its_word_does_not_start(settings, options, need):
    both = {"enable_sleep_mode": True, "is_moe": True, "nnodes": 1, "kv_connector": None}
    both["kv_connector_extra_config"] = {}
    both |= {"data_parallel_size": 1, "data_parallel_size_local": 1}
    both |= dict.fromkeys(["data_parallel_external_lb", "data_parallel_hybrid_lb"], False)
    both |= dict.fromkeys(["distributed_executor_backend", "data_parallel_backend"], "mp")
    both = SimpleNamespace(**both | settings)
    config = SimpleNamespace(model_config=both, parallel_config=both, kv_transfer_config=both)
    config.ec_transfer_config = None
    with pytest.raises(WakeError, match=need):
        sharing.begin(config, Options.parse(options), is_headless=False)


@pytest.mark.parametrize(("program", "is_ended"), [("input()", True), ("while 1: pass", False)])
def test_a_start_up_that_hangs_in_others_way_is_ended(program, is_ended, monkeypatch):
    with subprocess.Popen([sys.executable, "-S", "-c", program], stdin=subprocess.PIPE) as engine:
        monkeypatch.setattr(
            psutil.Process, "children", lambda *_, **__: [psutil.Process(engine.pid)]
        )
        watchdog, end = sharing._Watchdog(1), time.monotonic() + 3
        while time.monotonic() < end and engine.poll() is None:
            watchdog.look(is_blocking=True)
            time.sleep(0.05)
        assert (engine.poll() == -9) == is_ended
        engine.kill()
