"""Holds an object in a process of its own, since vLLM allows one sleeping engine a process."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fastreload.errors import Error, sentence


class UsageError(Error):
    """The child rejected its command line."""


class ChildError(Error):
    """The object raised, or its process died."""


class Child:
    """Calls on it become calls on `make(*args)`. The process's output goes to `log`.

    With `preload`, the process is a fork of a server that imported that module once, in the
    environment of the first such child. Otherwise it is a new interpreter.
    """

    def __init__(
        self, log: Path, make: Callable[..., Any], *args: Any, preload: str | None = None
    ) -> None:
        context: Any = multiprocessing.get_context("forkserver" if preload else "spawn")
        changes = _changes_since(_prepare_fork_server(preload)) if preload else {}
        self._log, (self._pipe, theirs) = log, context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log, changes, make, args))
        self._process.start()
        self._group: int = self._process.pid
        theirs.close()
        try:
            self._receive()
        except BaseException:
            self.close()
            raise

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._pipe.send((method, args, kwargs))
            return self._receive()

        return call

    def close(self) -> None:
        self._pipe.close()
        # An exit, not a kill, lets an engine stop its workers.
        self._process.terminate()
        self._process.join(30)
        self._process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._group, signal.SIGKILL)

    def _receive(self) -> Any:
        try:
            error, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            if self._process.exitcode == 2:
                raise UsageError(last) from None
            raise ChildError(f"It ended with status {self._process.exitcode}: {last}") from None
        if error:
            raise ChildError(error)
        return result


@cache
def _prepare_fork_server(preload: str) -> dict[str, str]:
    """Returns the environment that the server starts with."""
    multiprocessing.set_forkserver_preload([preload])
    return dict(os.environ)


def _changes_since(environment: dict[str, str]) -> dict[str, str | None]:
    names = {*environment, *os.environ}
    return {name: os.getenv(name) for name in names if os.getenv(name) != environment.get(name)}


def _serve(
    pipe: Connection,
    log: Path,
    changes: dict[str, str | None],
    make: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # So that `close` can end whatever it leaves running.
    os.setsid()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def answer(call: Callable[[], Any], send_result: bool) -> Any:
        try:
            result = call()
        except Exception as error:
            traceback.print_exc()
            return pipe.send((sentence(error), None))
        pipe.send((None, result if send_result else None))
        return result

    try:
        held = answer(lambda: make(*args), send_result=False)
        while True:
            method, given, named = pipe.recv()
            answer(lambda: getattr(held, method)(*given, **named), send_result=True)  # noqa: B023
    except (EOFError, KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
