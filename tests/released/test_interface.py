"""What each release's reference offers. A program written against one works with every later one.

Add to these lists, and never change or remove an entry. What needs an engine is in
`engine/test_released.py` and `serving/test_server.py`.
"""

import inspect
import subprocess
import sys

import fastreload
import pytest
from fastreload import Checkpoint, WorkerExtension, cli

SIGNATURES = [
    (fastreload.wake, "llm"),
    (fastreload.wake_async, "llm"),
    (fastreload.update, "llm, weights"),
    (fastreload.update_async, "llm, weights, *, mode='wait'"),
    (Checkpoint, "path, *, revision=None"),
    (Checkpoint.names, "self"),
    (
        Checkpoint.stream,
        "self, include=None, exclude=None, device='cpu', *, staging_bytes=268435456",
    ),
    (
        WorkerExtension.fastreload_reload,
        "self, models='all', path=None, draft_path=None, route='auto'",
    ),
    (WorkerExtension.fastreload_verify, "self"),
    (WorkerExtension.fastreload_prefetch, "self"),
    (WorkerExtension.fastreload_status, "self"),
]
REMOTE = ["URL", "--json", "--timeout SECONDS"]
COMMANDS = {
    "bench": ["[MODEL]", "--cold", "--direct", "--runs", "--tokens", "--json", "--plot"],
    "inspect": ["PATH", "--json"],
    "sleep": [*REMOTE, "--level {1,2}", "--mode {wait,abort}"],
    "wake": REMOTE,
    "prefetch": REMOTE,
    "status": REMOTE,
    "cache": ["list", "prune", "--force", "--cache-dir"],
}


@pytest.mark.parametrize(("function", "released"), SIGNATURES)
def test_a_function_takes_the_arguments_that_it_was_released_with(function, released):
    was = inspect.signature(eval(f"lambda {released}: None")).parameters
    now = inspect.signature(function).parameters
    positional = [name for name, p in was.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert list(now)[: len(positional)] == positional
    for name, parameter in was.items():
        assert now[name].kind in (parameter.kind, parameter.POSITIONAL_OR_KEYWORD)
        assert parameter.default in (parameter.empty, now[name].default)
    assert all(now[name].default is not now[name].empty for name in now.keys() - was.keys())


def test_the_async_functions_are_coroutines():
    assert all(map(inspect.iscoroutinefunction, (fastreload.wake_async, fastreload.update_async)))


def test_the_errors_have_one_base_and_a_report():
    assert issubclass(fastreload.CheckpointError, fastreload.Error)
    assert issubclass(fastreload.WakeError, fastreload.Error)
    assert fastreload.WakeError("a", {"ok": False}).report == {"ok": False}
    assert fastreload.WakeError("a").report is None


def test_the_extension_has_no_constructor():
    assert WorkerExtension.__init__ is object.__init__


def test_checkpoint_never_imports_vllm():
    program = "import sys; from fastreload import Checkpoint; sys.exit('vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert [word for word in COMMANDS[command] if word not in shown] == []


def test_the_exit_status_tells_success_from_failure_and_wrong_usage(tmp_path):
    assert cli.main(["cache", "--cache-dir", str(tmp_path)]) == 0
    assert cli.main(["inspect", str(tmp_path)]) == 1
    with pytest.raises(SystemExit, match="2"):
        cli.main(["inspect"])
