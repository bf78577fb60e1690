"""`fastreload cache` shows images, and removes only what nobody needs."""

import os
import pwd
import tempfile
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pytest
from fastreload.cli import main
from fastreload.restore import cache
from fastreload.restore.image import Labels
from restore.samples import noise
from restore.sleeping import snapshot


@pytest.fixture
def files(tmp_path, host):
    def saved(seed, updates):
        labels = Labels(f"m{seed}\x1b[2J", "target", 0, updates)
        return snapshot({"a": noise(1000, seed)}, host, tmp_path, labels=labels).image

    held = saved(0, False), saved(1, True)
    files = {
        "in use": held[0].path,
        "updates in use": held[1].path,
        "unused": saved(2, False).path,
        "updates": saved(3, True).path,
        "partial": tmp_path / f"updates-{'0' * 32}-abc_1.partial",
        "not ours": tmp_path / "model.safetensors",
    }
    files["partial"].write_bytes(b"half")
    files["not ours"].write_bytes(b"")
    yield files
    del held


def run(capsys, *arguments):
    assert main(["cache", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def left(files):
    return {kind for kind, path in files.items() if path.exists()}


def test_list_describes_each_image_and_removes_none(tmp_path, files, capsys):
    for path in files.values():
        os.utime(path, (0, datetime(2026, 1, 2, 3, 4, 5).timestamp()))
    listed = run(capsys, "--cache-dir", tmp_path).split("  saved 2026-01-02 03:04:05\n")[:-1]
    lines = dict(line.split(None, 1) for line in listed)
    assert {kind: lines.get(path.name) for kind, path in files.items()} == {
        "in use": r"5.10 kB  m0\x1b[2J target, rank 0  (in use)",
        "updates in use": r"5.10 kB  m1\x1b[2J target, rank 0  (in use)",
        "unused": r"5.10 kB  m2\x1b[2J target, rank 0  (unused)",
        "updates": r"5.10 kB  m3\x1b[2J target, rank 0  (unused)",
        "partial": "4 bytes  incomplete  (unused)",
        "not ours": None,
    }
    assert left(files) == set(files)


def test_prune_keeps_updates_and_whatever_is_in_use(tmp_path, files, capsys):
    assert "needs --force" in run(capsys, "prune", "--cache-dir", tmp_path)
    assert left(files) == {"in use", "updates in use", "updates", "not ours"}


def test_force_removes_updates_but_nothing_in_use(tmp_path, files, capsys):
    run(capsys, "prune", "--force", "--cache-dir", tmp_path)
    assert left(files) == {"in use", "updates in use", "not ours"}


def test_an_image_that_its_engine_has_just_removed_does_not_stop_a_prune(tmp_path):
    assert cache.remove_if_unused(tmp_path / "gone")


def test_the_default_folder_is_the_users_and_need_not_exist(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert run(capsys, "prune") == f"No images in {tmp_path / 'fastreload'}.\n"


def test_list_says_how_much_of_a_save_is_here(tmp_path, host, capsys, monkeypatch):
    monkeypatch.setenv("FASTRELOAD_CACHE_DIR", str(tmp_path))
    when = int(datetime(2026, 1, 2).timestamp()) * 10**9
    labels = Labels("m", "target", 0, True, 0, {}, "abc", 7, ["0/0/target", "0/1/target"], when)
    snapshot({"a": noise(10)}, host, tmp_path, labels=labels)
    assert "save 7 of run abc, 1 of 2 images here  saved 2026-01-02 00:00:00" in run(capsys)


def test_only_a_command_that_needs_the_default_folder_needs_a_home(tmp_path, capsys, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert "No images" in run(capsys, "--cache-dir", tmp_path)
    assert main(["cache"]) == 1
    assert "no home folder" in capsys.readouterr().err


@pytest.fixture
def image(capsys):
    """A file with an image's name, in a folder whose parents anyone may enter."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"cache-{'0' * 32}.safetensors")).write_bytes(b"x" * 100)
        # Root's first run imports what the command needs.
        run(capsys, "--cache-dir", folder)
        yield path


@contextmanager
def permitted(image, folder_mode, file_mode):
    """Lets this process do only so much. Root may do anything, so it acts as another user."""
    image.chmod(file_mode)
    image.parent.chmod(folder_mode)
    user = os.getuid()
    if user == 0:
        os.setresuid(54321, 54321, 0)
    try:
        yield
    finally:
        os.setresuid(user, user, user)
        image.parent.chmod(0o700)


@pytest.mark.parametrize("action", ["list", "prune"])
@pytest.mark.parametrize("mode", [0o000, 0o111, 0o444], ids=oct)
def test_a_folder_that_cannot_be_read_is_not_called_empty(image, capsys, action, mode):
    with permitted(image, mode, 0o666):
        status = main(["cache", action, "--cache-dir", str(image.parent)])
    out, err = capsys.readouterr()
    assert (status, out) == (1, "")
    assert f"{str(image.parent)!r} cannot be read: Permission denied" in err


def test_a_file_is_not_called_an_empty_folder(image, capsys):
    assert main(["cache", "--cache-dir", str(image)]) == 1
    assert "Not a directory" in capsys.readouterr().err


@pytest.mark.parametrize(("mode", "status"), [(0, "(cannot be read: Perm"), (0o444, "(unused)")])
def test_an_image_is_listed_whatever_its_permissions(image, capsys, mode, status):
    with permitted(image, 0o555, mode):
        listed = run(capsys, "--cache-dir", image.parent)
    assert image.name in listed and status in listed


def test_a_prune_that_may_not_remove_an_image_fails(image, capsys):
    with permitted(image, 0o555, 0o666):
        assert main(["cache", "prune", "--cache-dir", str(image.parent)]) == 1
    assert "not removed: Permission denied" in capsys.readouterr().out
