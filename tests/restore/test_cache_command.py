"""`fastreload cache` shows images, and removes only what nobody needs."""

import pytest
from fastreload.cli import main
from fastreload.restore import cache
from restore.samples import noise
from restore.sleeping import snapshot


@pytest.fixture
def files(tmp_path, host):
    def saved(seed, updates):
        labels = {"model": f"m{seed}\x1b[2J", "role": "target", "rank": "0", "updates": updates}
        return snapshot({"a": noise(1000, seed)}, host, tmp_path, labels=labels).image

    held = saved(0, "false"), saved(1, "true")
    files = {
        "in use": held[0].path,
        "updates in use": held[1].path,
        "unused": saved(2, "false").path,
        "updates": saved(3, "true").path,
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
    lines = dict(line.split(None, 1) for line in run(capsys, "--cache-dir", tmp_path).splitlines())
    assert {kind: lines.get(path.name) for kind, path in files.items()} == {
        "in use": r"5.10 kB  m0\x1b[2J target, rank 0  (in use)",
        "updates in use": r"5.10 kB  m1\x1b[2J target, rank 0  (in use)",
        "unused": r"5.10 kB  m2\x1b[2J target, rank 0  (unused)",
        "updates": r"5.10 kB  m3\x1b[2J target, rank 0  (unused)",
        "partial": "4 B  incomplete  (unused)",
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
