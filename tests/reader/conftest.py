import json
import subprocess
import sys
import textwrap

import pytest
from fastreload import Checkpoint, CheckpointError
from fastreload.cli import main
from reader.samples import FIRST, SECOND, reference, save, weights


@pytest.fixture
def folder(tmp_path):
    """A sound checkpoint: two shards and their index."""
    return save(tmp_path / "model", weights())


@pytest.fixture
def clean(folder):
    """The tensors of `folder`, from before the test touches it."""
    return reference(folder / FIRST, folder / SECOND)


@pytest.fixture
def inspect(capsys):
    """Runs `fastreload inspect`, and gives its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        return main(["inspect", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def refusal(inspect):
    """Gives the one line that `Checkpoint` and both forms of `inspect` refuse a path with."""

    def run(path):
        with pytest.raises(CheckpointError) as caught:
            Checkpoint(path)
        message = str(caught.value)
        assert message.isprintable()
        assert inspect(path) == (1, "", f"fastreload: {message}\n")
        status, out, _ = inspect(path, "--json")
        assert (status, json.loads(out)) == (1, {"ok": False, "error": message})
        return message

    return run


@pytest.fixture
def python():
    """Runs code in a process of its own, and gives what it printed."""

    def run(code, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
