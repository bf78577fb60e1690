"""`FASTRELOAD_CPU_MEMORY` is the size of each device, which a user's engines share."""

import os
import signal

import pytest
import torch
from fastreload.cpu.ledger import Ledger, device_size


def test_each_device_is_counted_apart():
    first, second = Ledger(0, 100), Ledger(1, 100)
    first.take(70)
    assert (Ledger(0, 100).free(), second.free()) == (30, 100)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_process_frees_its_share():
    if not (pid := os.fork()):
        try:
            share = Ledger(0, 100)
            share.take(70)
            os.kill(os.getpid(), signal.SIGSTOP)
        finally:
            os._exit(1)
    os.waitpid(pid, os.WUNTRACED)
    try:
        ledger = Ledger(0, 100)
        with pytest.raises(torch.OutOfMemoryError, match="31 bytes are needed, and 30 of"):
            ledger.take(31)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    assert ledger.free() == 100


def test_a_link_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / f"fastreload-cpu-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="TMPDIR"):
        Ledger(0, 100)


@pytest.mark.parametrize("text", ["0", "-1", "2 gigs", "1e9"])
def test_a_wrong_size_is_refused_by_name(monkeypatch, text):
    monkeypatch.setenv("FASTRELOAD_CPU_MEMORY", text)
    with pytest.raises(ValueError, match="FASTRELOAD_CPU_MEMORY"):
        device_size()
