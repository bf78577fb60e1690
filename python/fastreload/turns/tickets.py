"""The files of `cache_dir/turns`, as anybody reads them. `docs/formats.md` has their format.

Each server or job keeps one file there, and gives it further names by hard links, which need no
free space. A file counts only while its owner keeps it locked, so the kernel withdraws that of a
process which is killed.
"""

import fcntl
import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from fastreload import stored
from fastreload.reports import Footprint

#: Later versions may only add keys, since servers of several releases may share a folder.
VERSION = 2
#: The devices of a ticket that names all of them.
EVERY_DEVICE = frozenset({"*"})
#: An owner writes its file every second. After so long without that, it is taken to be stuck.
SILENT_SECONDS = 5.0
_NAME = re.compile(r"(\d{20}-)?[0-9a-f]{32}\.[a-z]+")


class Link(Enum):
    """What one of a file's names says of its owner. The value is the name's suffix."""

    EXISTS = ".server"
    QUEUES = ".ticket"
    HOLDS = ".holder"
    #: A worker of a server that is starting has got as far as needing the device.
    NEEDS = ".needs"


class Ticket(BaseModel, frozen=True):
    """What a server or a job says of itself."""

    version: int
    #: The id that all of a server's processes share, and the name of its model or of the job.
    server: str
    model: str
    devices: frozenset[str]
    starting: bool
    is_job: bool = False
    pid: int | None = None
    #: When its turn began, in seconds since the epoch.
    held_since: float | None = None
    footprints: dict[str, Footprint] = {}
    #: The rest of what `fastreload ps` shows.
    details: dict[str, Any] = {}

    def overlaps(self, devices: frozenset[str]) -> bool:
        both = (self.devices, devices)
        return bool(self.devices & devices) or (EVERY_DEVICE in both and all(both))


class Entry(NamedTuple):
    """One name in the folder, whose owner lives."""

    path: Path
    ticket: Ticket
    is_silent: bool

    @property
    def name(self) -> str:
        """What a message calls the owner."""
        if self.ticket.is_job:
            return f"the job {self.ticket.model!r} (process {self.ticket.pid})"
        return repr(self.ticket.model) + ", which does not respond" * self.is_silent


def names(folder: Path) -> list[str]:
    """List the folder, with the tickets in their order."""
    try:
        return sorted(filter(_NAME.fullmatch, os.listdir(folder)))  # noqa: PTH208 (it is polled)
    except FileNotFoundError:
        return []


def read(folder: Path, *links: Link, but: str = "") -> list[Entry]:
    """Return the entries of these kinds, less those with the id `but`. Remove those of the dead."""
    found, suffixes = [], tuple(link.value for link in links)
    for name in names(folder):
        if not name.endswith(suffixes) or (but and but in name):
            continue
        path = folder / name
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                ticket = _decoded(path, file.fileno())
                age = time.time() - os.fstat(file.fileno()).st_mtime
                found.append(Entry(path, ticket, ticket.version > 1 and age > SILENT_SECONDS))
            else:
                with suppress(PermissionError):
                    path.unlink()
    return found


def sharing(folder: Path, devices: Collection[str], but: str) -> list[Ticket]:
    """Return the servers on any of these devices, other than the server `but`."""
    tickets = (entry.ticket for entry in read(folder, Link.EXISTS))
    return [t for t in tickets if t.server != but and not t.devices.isdisjoint(devices)]


def shortfall(ticket: Ticket, others: Sequence[Ticket]) -> str | None:
    """Say why a server could not wake beside what the others leave on its devices, if so."""
    for device, own in ticket.footprints.items():
        sleepers = [other for other in others if device in other.footprints]
        left = [other.footprints[device]["asleep"] for other in sleepers]
        if own["awake"] + sum(left) > own["capacity"]:
            each = ", ".join(f"{t.model!r} {gib(n)}" for t, n in zip(sleepers, left, strict=True))
            return (
                f"{ticket.model!r} needs {gib(own['awake'])} of the {gib(own['capacity'])} of "
                f"{device}, and sleeping servers leave {gib(sum(left))} there ({each})"
            )
    return None


def gib(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB"


def _decoded(path: Path, descriptor: int) -> Ticket:
    """A damaged ticket's server may hold any device. Whoever waits for it is told the file."""
    # A read can meet its owner's write half way.
    for _ in range(3):
        with suppress(ValueError):
            return stored.decode(Ticket, os.pread(descriptor, 1 << 16, 0))
    name = f"the server whose ticket {path} is damaged"
    return Ticket(version=1, server="", model=name, devices=EVERY_DEVICE, starting=False)
