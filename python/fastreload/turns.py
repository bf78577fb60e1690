"""The queue in which servers wait for their devices. It is a folder of files, and needs no daemon.

A server that wants its devices takes a numbered ticket, and has its turn once no earlier ticket
names any of them. The earliest ticket of all never waits, so nobody deadlocks or starves. A ticket
counts only while its owner keeps it locked, so the kernel withdraws that of a killed server.
"""

import fcntl
import json
import os
import re
import uuid
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from pydantic import BaseModel

from fastreload import stored
from fastreload.errors import WakeError

#: Of a ticket's JSON. Later versions may add keys, since servers of several releases may queue.
VERSION = 1
#: What a ticket that cannot be parsed is taken to name.
_ANY_DEVICE = frozenset({"*"})
_NAME = re.compile(r"(\d{20})-[0-9a-f]{32}\.ticket")

#: A forked child would keep these locked after their owner's death.
_LOCKED: weakref.WeakSet[TextIO] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [file.close() for file in _LOCKED])


class Ticket(BaseModel, frozen=True):
    """What a server says of itself in the queue."""

    version: int
    #: The id that all of a server's processes share, and the name of its model.
    server: str
    model: str
    devices: frozenset[str]
    #: Whether the server has yet to start, and so has left nothing on its devices.
    starting: bool

    def names_any(self, devices: frozenset[str]) -> bool:
        return bool(self.devices & devices) or self.devices == _ANY_DEVICE


class Turn:
    """One server's place in the queue."""

    def __init__(self, cache_dir: Path, server: str, model: str, devices: Collection[str]) -> None:
        self._folder, self._server, self._model = cache_dir / "turns", server, model
        self.devices = frozenset(devices)
        self._ticket: Path | None = None
        self._lock: TextIO | None = None

    def join(self, *, is_starting: bool = False) -> None:
        """Go to the end of the queue, unless already in it."""
        if self._ticket and self._ticket.exists():
            return
        self.leave()
        try:
            self._take_ticket(is_starting)
        except OSError as error:
            self.leave()
            raise WakeError(
                f"Turns are kept in {str(self._folder)!r}, which cannot be written: "
                f"{error.strerror}; mend that, or give all servers another cache_dir."
            ) from error

    def adopt(self) -> None:
        """Take charge of the ticket that the server's first process drew before start-up."""
        own = (path for path, each in _tickets(self._folder) if each.server == self._server)
        self._ticket = next(own, None)

    def leave(self) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket:
            with suppress(FileNotFoundError, NotADirectoryError):
                ticket.unlink()
        if self._lock:
            # The lock goes even if the text that is still buffered does not fit on the disk.
            with suppress(OSError):
                self._lock.close()

    def rivals(self, *, before: Path | None = None) -> Iterator[Ticket]:
        """Yield the other servers' tickets for any of these devices, earliest first."""
        for _, ticket in _tickets(self._folder, but=self._ticket, before=before):
            if ticket.server != self._server and ticket.names_any(self.devices):
                yield ticket

    def ahead(self) -> Iterator[Ticket]:
        """Yield the rivals that go first."""
        return self.rivals(before=self._ticket)

    def _take_ticket(self, is_starting: bool) -> None:
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        fields = {"version": VERSION, "server": self._server, "model": self._model}
        fields |= {"devices": sorted(self.devices), "starting": is_starting}
        with (self._folder / "lock").open("a") as numbering:
            fcntl.flock(numbering, fcntl.LOCK_EX)
            last = max((int(name[:20]) for name in _names(self._folder)), default=0)
            # It gets its name once it is locked and whole, so readers need no lock of their own.
            draft = self._folder / "draft"
            draft.unlink(missing_ok=True)
            self._lock = draft.open("x")
            _LOCKED.add(self._lock)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            print(json.dumps(fields), file=self._lock, flush=True)
            self._ticket = draft.rename(self._folder / f"{last + 1:020}-{uuid.uuid4().hex}.ticket")


def starting_on(cache_dir: Path, device: str) -> int:
    """Count the servers that are starting on a device, or wait to."""
    return sum(t.starting and device in t.devices for _, t in _tickets(cache_dir / "turns"))


def _names(folder: Path) -> list[str]:
    try:
        return sorted(filter(_NAME.fullmatch, os.listdir(folder)))  # noqa: PTH208 (it is polled)
    except FileNotFoundError:
        return []


def _tickets(
    folder: Path, but: Path | None = None, before: Path | None = None
) -> Iterator[tuple[Path, Ticket]]:
    """Yield those that count, and remove the rest."""
    for name in _names(folder):
        if (but and name == but.name) or (before and name > before.name):
            continue
        path = folder / name
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield path, _decoded(path, file.read())
            else:
                path.unlink()


def _decoded(path: Path, text: bytes) -> Ticket:
    """A damaged ticket's server may hold any device. Whoever waits for it is told the file."""
    try:
        return stored.decode(Ticket, text)
    except ValueError:
        name = f"the server whose ticket {path} is damaged"
        return Ticket(version=VERSION, server="", model=name, devices=_ANY_DEVICE, starting=False)
