"""The queue's files, and the start-up of a server that uses them."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fastreload import WakeError, turns
from fastreload.engine import sharing
from fastreload.options import Options
from fastreload.turns import Turn


def joined(folder, name, devices, **kwargs):
    turn = Turn(folder, name, name, devices)
    turn.join(**kwargs)
    return turn


def ahead(turn):
    return [ticket.model for ticket in turn.ahead()]


def test_servers_wait_in_order_and_only_for_their_own_devices(tmp_path):
    a, both, b, c = (joined(tmp_path, name, name) for name in ("0", "01", "1", "2"))
    assert [ahead(each) for each in (a, both, b, c)] == [[], ["0"], ["01"], []]
    a.leave()
    a.join()
    assert [ahead(each) for each in (a, both)] == [["01"], []]


def test_a_killed_holder_frees_its_turn_even_if_a_fork_of_it_lives(tmp_path):
    program = f"""
import os, pathlib, sys
from fastreload.turns import Turn
turn = Turn(pathlib.Path({str(tmp_path)!r}), "holder", "holder", "0")
turn.join()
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


def test_another_process_of_the_server_can_end_its_first_turn(tmp_path):
    first, waiter = joined(tmp_path, "a", "0", is_starting=True), joined(tmp_path, "b", "0")
    assert (turns.starting_on(tmp_path, "0"), turns.starting_on(tmp_path, "1")) == (1, 0)
    keeper = Turn(tmp_path, "a", "a", first.devices)
    keeper.adopt()
    keeper.leave()
    assert ahead(waiter) == []


def test_a_holder_still_sees_waiters_after_the_folder_is_removed(tmp_path):
    holder = joined(tmp_path / "cache", "holder", "0")
    shutil.rmtree(tmp_path / "cache")
    assert not any(holder.rivals())
    waiter = joined(tmp_path / "cache", "waiter", "0")
    assert [ticket.devices for ticket in holder.rivals()] == [waiter.devices]


def test_a_ticket_keeps_its_format(tmp_path):
    turn = joined(tmp_path, "a", "10")
    [ticket] = tmp_path.glob("turns/00000000000000000001-*.ticket")
    expected = {"version": 1, "server": "a", "model": "a", "starting": False}
    assert json.loads(ticket.read_text()) == expected | {"devices": sorted(turn.devices)}


@pytest.mark.parametrize("text", [b"", b'{"version": 1, "serv', b"[]", b"\xff", b'{"devices": 3}'])
def test_a_damaged_ticket_is_named_and_gives_nobody_the_device(tmp_path, text):
    holder = joined(tmp_path, "holder", "0")
    [ticket] = tmp_path.glob("turns/*.ticket")
    ticket.write_bytes(text)
    waiter = joined(tmp_path, "waiter", "0")
    [name] = ahead(waiter)
    assert f"{ticket} is damaged" in name
    holder.leave()
    assert ahead(waiter) == []


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(WakeError, match=r"file/turns.*cannot be written"):
        joined(tmp_path / "file", "a", "0")


@pytest.mark.parametrize(
    ("device", "newcomers", "room"), [(80, 2, 10), (24, 2, 3), (192, 3, 21), (8, 20, 4)]
)
def test_the_room_for_sleepers_follows_the_device(device, newcomers, room):
    assert sharing.room_for(newcomers, device << 30) == room << 30


@pytest.mark.parametrize(
    ("settings", "options", "need"),
    [
        ({"enable_sleep_mode": False}, {"idle_seconds": 1}, "idle_seconds needs --enable-sleep"),
        ({}, {"idle_seconds": 1, "restore": "unchanged"}, 'needs restore="all"'),
        ({"data_parallel_external_lb": True}, {"idle_seconds": 1}, "no external or hybrid"),
        ({"nnodes": 2}, {"take_turns": True}, "one host"),
        ({"distributed_executor_backend": "ray"}, {"take_turns": True}, "other than Ray"),
    ],
)
def test_a_server_that_could_not_keep_its_word_does_not_start(settings, options, need):
    both = {"enable_sleep_mode": True, "is_moe": True, "nnodes": 1}
    both |= {"data_parallel_size": 1, "data_parallel_size_local": 1}
    both |= dict.fromkeys(["data_parallel_external_lb", "data_parallel_hybrid_lb"], False)
    both |= dict.fromkeys(["distributed_executor_backend", "data_parallel_backend"], "mp")
    both = SimpleNamespace(**both | settings)
    config = SimpleNamespace(model_config=both, parallel_config=both)
    with pytest.raises(WakeError, match=need):
        sharing.begin(config, Options.parse(options), is_headless=False)
