"""Images appear whole or not at all, stay private, and do not pile up."""

import errno
import os
import pwd
import resource
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier

import pytest
from fastreload import Error, WakeError
from fastreload.cli import main
from fastreload.restore.snapshot import replay, take
from fastreload.restore.storages import Storages
from fastreload.restore.store import Store
from fastreload.restore.verbatim import Verbatim
from restore.reference import CHUNK, held
from restore.samples import destroy, noise, opened, write
from restore.sleeping import CACHE, UPDATES, again, snapshot, whole

STOPS_HALF_WAY = """
import pathlib, signal, sys
from fastreload.device import Limits
from fastreload.device.host import Host
from fastreload.restore.image import Contents
from restore.samples import noise
from restore.sleeping import snapshot

def write_half(contents, file, *rest, write=Contents.write):
    write(contents, file, *rest)
    file.truncate(500_000)
    signal.raise_signal(signal.SIGSTOP)

Contents.write = write_half
snapshot({"a": noise(1_000_000)}, Host(Limits()), pathlib.Path(sys.argv[1]))
"""


@contextmanager
def room_for(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def wakes(taken, tensors, device):
    before = held(tensors)
    destroy(tensors)
    return replay([taken], device)[0] == [None] and held(tensors) == before


def test_images_are_private_whatever_the_umask(tmp_path, host):
    umask = os.umask(0)
    try:
        path = snapshot({"a": noise(10)}, host, tmp_path / "images").image.path
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o600, 0o700]


def test_a_writer_killed_half_way_leaves_no_image_and_is_cleared_up_after(tmp_path, host):
    command = [sys.executable, "-c", STOPS_HALF_WAY, tmp_path]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as writer:
        try:
            assert os.WIFSTOPPED(os.waitpid(writer.pid, os.WUNTRACED)[1])
            [partial] = tmp_path.iterdir()
            assert (partial.suffix, partial.stat().st_size) == (".partial", 500_000)
            other = snapshot({"b": noise(10)}, host, tmp_path)
            assert partial.exists(), "its writer is still alive"
        finally:
            writer.send_signal(signal.SIGKILL)
    tensors = {"a": noise(1_000_000)}
    taken = snapshot(tensors, host, tmp_path)
    assert set(tmp_path.iterdir()) == {taken.image.path, other.image.path}
    assert wakes(taken, tensors, host)


@pytest.mark.parametrize("room", [0, 5000, 4096 + CHUNK + 50])
def test_a_full_disk_is_a_wake_error_that_leaves_only_the_earlier_image(tmp_path, host, room):
    tensors = {"a": noise(CHUNK + 100)}
    earlier = snapshot(tensors, host, tmp_path)
    tensors["a"][0] += 1
    with pytest.raises(WakeError, match=f"cannot be saved in '{tmp_path}'"), room_for(room):
        again(earlier, host, tmp_path)
    assert list(tmp_path.iterdir()) == [earlier.image.path]
    assert wakes(again(earlier, host, tmp_path), tensors, host)


def test_a_folder_that_cannot_be_made_is_a_wake_error(tmp_path, host):
    (tmp_path / "file").touch()
    with pytest.raises(WakeError, match="set cache_dir"):
        snapshot({"a": noise(10)}, host, tmp_path / "file" / "images")


def test_weights_that_change_while_they_are_saved_leave_no_image(tmp_path, host):
    storages = Storages([("a", noise(1000))])
    digests = host.digests(storages.data)
    storages.data[0][5] += 1
    with pytest.raises(WakeError, match="does not read back"):
        take(storages, digests, None, Store(tmp_path, 1), UPDATES)
    assert list(tmp_path.iterdir()) == []


def test_updates_reach_the_disk_before_they_get_their_name(tmp_path, host, monkeypatch):
    synced, fsync = [], os.fsync

    def watched(file):
        path = Path(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}").resolve()
        synced.append("folder" if path.is_dir() else (path.suffix, path.stat().st_size))
        fsync(file)

    monkeypatch.setattr(os, "fsync", watched)
    as_cache = snapshot({"a": noise(10)}, host, tmp_path)
    assert synced == []
    # The same bytes, which a checkpoint no longer stands behind.
    as_updates = again(as_cache, host, tmp_path, UPDATES)
    assert synced == [(".partial", 4096 + 10), "folder"]
    assert as_updates.image.path.name.startswith("updates-")


def test_engines_share_an_image_until_the_last_one_retires_it(tmp_path, host):
    models = [{"a": noise(1000)}, {"a": noise(1000)}]
    first, second = (snapshot(tensors, host, tmp_path) for tensors in models)
    assert first.image.catalog.is_same(second.image.catalog)
    first.image.retire()
    assert list(tmp_path.iterdir()) == [second.image.path]
    assert wakes(second, models[1], host)
    second.image.retire()
    assert list(tmp_path.iterdir()) == []


def train(steps, device, folder, others=None):
    tensors = {"a": noise(5000)}
    taken = snapshot(tensors, device, folder, labels=UPDATES)
    for _ in range(steps):
        tensors["a"] += 1
        earlier, taken = taken, again(taken, device, folder, UPDATES)
        if others:
            others.wait()
        earlier.image.retire()
        assert wakes(taken, tensors, device)
    return taken


def test_many_steps_leave_one_image_and_no_open_files(tmp_path, host):
    open_files = set(Path("/proc/self/fd").iterdir())
    last = train(40, host, tmp_path).image.path
    assert list(tmp_path.iterdir()) == [last]
    assert len(set(Path("/proc/self/fd").iterdir())) <= len(open_files)


def test_engines_that_save_the_same_images_at_once_all_wake(tmp_path, host):
    replicas = Barrier(4, timeout=60)
    with ThreadPoolExecutor(4) as pool:
        lasts = list(pool.map(lambda _: train(40, host, tmp_path, replicas), range(4)))
    assert set(tmp_path.iterdir()) == {taken.image.path for taken in lasts}


@pytest.mark.parametrize("labels", [CACHE, UPDATES], ids=["cache", "updates"])
@pytest.mark.parametrize("call", ["mkstemp", "link", "fsync"])
def test_a_prune_at_any_step_does_not_fail_a_save(tmp_path, host, monkeypatch, call, labels):
    module = tempfile if call == "mkstemp" else os
    real, prunes = getattr(module, call), iter(range(3))

    def then_prune(*arguments):
        result = real(*arguments)
        if next(prunes, None) is not None:
            assert main(["cache", "prune", "--force", "--cache-dir", str(tmp_path)]) == 0
        return result

    monkeypatch.setattr(module, call, then_prune)
    taken = snapshot(tensors := {"a": noise(1000)}, host, tmp_path, labels=labels)
    assert list(tmp_path.iterdir()) == [taken.image.path]
    assert wakes(taken, tensors, host)


def test_a_file_system_without_hard_links_takes_images_too(tmp_path, host, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    taken = snapshot(tensors := {"a": noise(1000)}, host, tmp_path)
    assert list(tmp_path.iterdir()) == [taken.image.path]
    assert wakes(taken, tensors, host)


def test_a_user_with_no_home_needs_a_folder_only_for_an_image(tmp_path, host, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    tensors = {"a": noise(1000)}
    catalog, storages = opened(write(tmp_path / "a", tensors)), Storages(tensors.items())
    verbatim = Verbatim(catalog, whole(tensors), tensors, storages, host)
    digests = host.digests(storages.data)
    assert wakes(take(storages, digests, verbatim, Store(None, 1), CACHE), tensors, host)
    with pytest.raises(Error, match=r"no home folder.*cache_dir"):
        take(storages, digests, None, Store(None, 1), CACHE)
    assert "no home folder" in Store(None, 1).check(1000)
