"""Holds an object in a process of its own, since vLLM allows one sleeping engine a process."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fastreload.errors import Error, sentence


class UsageError(Error):
    """The child rejected its command line."""


class ChildError(Error):
    """The object raised, or its process died."""


class Child:
    """Calls on it become calls on `make(*args)`. The process's output goes to `log`."""

    def __init__(self, log: Path, make: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._log, (self._pipe, theirs) = log, context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log, make, args))
        self._process.start()
        self._group: int = self._process.pid  # type: ignore[assignment]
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


def _serve(pipe: Connection, log: Path, make: Callable[..., Any], args: tuple[Any, ...]) -> None:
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
