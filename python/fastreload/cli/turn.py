"""`fastreload turn`: runs a command in a turn of its own."""

import argparse
import logging
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastreload.cli.cache import add_folder_to
from fastreload.cli.output import printable
from fastreload.client import job

_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_KEYS, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
#: The statuses with which a shell reports a command that it cannot run, or find.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("turn", help="run a command while the servers keep off the GPUs")
    parser.add_argument("--devices", metavar="IDS", help="as 0,1; default: all that are visible")
    add_folder_to(parser)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="put -- before it")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    devices = None if args.devices is None else args.devices.split(",")
    words: list[str] = args.command
    # A turn would put a server to sleep for nothing.
    if not shutil.which(words[0]):
        print(printable(f"fastreload: {words[0]!r} is no command that can run."), file=sys.stderr)
        return _CANNOT_RUN if Path(words[0]).is_file() else _NOT_FOUND
    # Others see the name, so it has the script that a program is given, and none of its options.
    name = " ".join(
        Path(w).name for n, w in enumerate(words) if not n or w.endswith((".py", ".sh"))
    )
    with job.holding(devices, name, args.cache_dir) as descriptors:
        # The command inherits the lock, so the turn outlasts this process if that is killed.
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        try:
            command = subprocess.Popen(words, close_fds=False)
        except OSError as error:
            print(printable(f"fastreload: {words[0]!r} cannot run: {error}."), file=sys.stderr)
            return _CANNOT_RUN
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: _pass_on(number, command))
        code = command.wait()
    return code if code >= 0 else 128 - code


def _pass_on(number: int, command: subprocess.Popen[bytes]) -> None:
    """A key that is pressed in this process's terminal has reached the command already."""
    with suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        if number in _KEYS and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return
    command.send_signal(number)
