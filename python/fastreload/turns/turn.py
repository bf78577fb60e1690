"""One server's or job's place in the queue for its devices.

Whoever wants its devices takes a numbered ticket, and has its turn once nobody holds any of them
and no earlier ticket names any. The earliest ticket waits only for holders, so nobody deadlocks or
starves. A waiter that has gone silent holds no memory, and loses its ticket.
"""

import fcntl
import io
import json
import logging
import os
import time
import uuid
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fastreload.errors import WakeError
from fastreload.turns import tickets
from fastreload.turns.tickets import Entry, Link, Ticket

logger = logging.getLogger("vllm.fastreload")

#: A file is padded to this size, so that it can be written again on a full disk.
_FILE_BYTES = 8192
#: How long a holder may take to notice that the folder was emptied, and to put its files back.
_PUT_BACK_SECONDS = 1.0

#: A forked child would keep these locked after their owner's death.
_LOCKED: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: list(map(io.FileIO.close, _LOCKED)))


class Queue(NamedTuple):
    """The queue, as one server or job last saw it."""

    is_holding: bool = False
    #: Whether anybody else holds or wants one of its devices.
    is_wanted: bool = False
    #: The models and jobs that would go first, and how a message calls the first of them.
    ahead: tuple[str, ...] = ()
    first: str = ""
    #: For how long that first one has held its turn, if it is a job.
    job_seconds: float | None = None
    #: Why it cannot queue.
    problem: str | None = None


class Turn:
    """It changes only in `step`, which its owner calls at least once a second, from one thread."""

    def __init__(self, cache_dir: Path, server: str, model: str, devices: Collection[str]) -> None:
        self.folder, self.id = cache_dir / "turns", uuid.uuid4().hex
        self.ticket = Ticket(
            version=tickets.VERSION,
            server=server,
            model=model,
            devices=frozenset(devices),
            starting=False,
            pid=os.getpid(),
        )
        self.file: io.FileIO | None = None
        #: Its name in the queue, while it has one.
        self._place: Path | None = None
        self._written: tuple[Ticket | None, float] = None, 0.0
        #: It takes no turn before then, and waits for the numbering's lock no longer than that.
        self._calm_at, self._lock_deadline = 0.0, float("inf")

    def say(self, **fields: Any) -> None:
        """Change what its ticket says, from the next step on."""
        self.ticket = self.ticket.model_copy(update=fields)

    def step(self, wants: bool) -> Queue:
        """Join, go on in or leave the queue, and put back what was deleted. It never waits."""
        try:
            if not wants:
                self._leave()
            self._keep_files()
            if not (self._place or self._is_holding):
                if problem := self._shortfall():
                    return Queue(problem=f"{problem}; stop one of them, or restart this one.")
                if wants:
                    self._join()
            return self._look()
        except OSError as error:
            problem = (
                f"Turns are kept in {str(self.folder)!r}, which cannot be written: "
                f"{error.strerror}; mend that, or give all servers another cache_dir."
            )
            return Queue(is_holding=self._is_holding, problem=problem)

    def step_or_raise(self, wants: bool) -> Queue:
        """The same, but it raises `WakeError` if it has no turn and cannot queue for one."""
        if (queue := self.step(wants)).problem and not queue.is_holding:
            raise WakeError(queue.problem)
        return queue

    def close(self) -> None:
        """Remove its files, even if another process has inherited their lock."""
        with suppress(OSError):
            self._leave()
            for link in (Link.NEEDS, Link.EXISTS):
                self.path(link).unlink(missing_ok=True)
        if self.file:
            self.file.close()

    def path(self, link: Link, number: int | None = None) -> Path:
        return self.folder / f"{'' if number is None else f'{number:020}-'}{self.id}{link.value}"

    @property
    def _is_holding(self) -> bool:
        return self.ticket.held_since is not None

    def _keep_files(self) -> None:
        if not self.path(Link.EXISTS).exists():
            self._create()
        if self._place and not self._place.exists():
            self._place = None
        if self._is_holding:
            self._link(Link.HOLDS)
            # Earlier releases know only the numbers, and this one is before any that they draw.
            self._place = self._place or self._link(Link.QUEUES, 0)
        written, at = self._written
        if written != self.ticket or not at <= time.time() < at + 0.5:
            # Some file systems need free space even to overwrite, and the time matters most.
            with suppress(OSError):
                self._write()
            os.utime(self.path(Link.EXISTS), (now := time.time(), now))
            self._written = self.ticket, now

    def _create(self) -> None:
        """Whoever may write to `cache_dir` can read the file, and remove it once it is dead."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.folder.mkdir()
            self.folder.chmod(self.folder.parent.stat().st_mode & 0o2777)
        earlier, draft = self.file, self.path(Link.EXISTS).with_suffix(".draft")
        self.file, self._written = io.FileIO(draft, "w"), (None, 0.0)
        _LOCKED.add(self.file)
        try:
            draft.chmod(0o644)
            fcntl.flock(self.file, fcntl.LOCK_EX)
            self._write()
            draft.rename(self.path(Link.EXISTS))
        except OSError:
            self.file.close()
            self.file = earlier
            draft.unlink(missing_ok=True)
            raise
        if earlier:
            # Its other names would lead to a file that nobody locks.
            for path in filter(None, (self._place, self.path(Link.HOLDS))):
                path.unlink(missing_ok=True)
            earlier.close()
        # The folder may have been emptied, with a holder yet to put its files back.
        if earlier or not (self.folder / "lock").exists():
            self._calm_at = time.time() + _PUT_BACK_SECONDS

    def _write(self) -> None:
        assert self.file
        text = json.dumps(dict(self.ticket) | {"devices": sorted(self.ticket.devices)}).encode()
        size = max(_FILE_BYTES, os.fstat(self.file.fileno()).st_size)
        os.pwrite(self.file.fileno(), text.ljust(size), 0)

    def _link(self, link: Link, number: int | None = None) -> Path:
        if not (path := self.path(link, number)).exists():
            path.hardlink_to(self.path(Link.EXISTS))
        return path

    def _leave(self) -> None:
        if self._place or self._is_holding:
            paths, self._place = (self._place, self.path(Link.HOLDS)), None
            self.say(held_since=None)
            for path in filter(None, paths):
                path.unlink(missing_ok=True)

    def _shortfall(self) -> str | None:
        ticket = self.ticket
        others = tickets.sharing(self.folder, ticket.footprints, ticket.server)
        return tickets.shortfall(ticket, others)

    def _join(self) -> None:
        with _numbering(self.folder) as is_locked:
            # A process that was stopped with the lock in hand must not keep everybody out.
            self._lock_deadline = min(self._lock_deadline, time.time() + _PUT_BACK_SECONDS)
            if is_locked or time.time() >= self._lock_deadline:
                queued = (n for n in tickets.names(self.folder) if n.endswith(Link.QUEUES.value))
                last = max((int(name[:20]) for name in queued), default=0)
                self._place, self._lock_deadline = self._link(Link.QUEUES, last + 1), float("inf")

    def _look(self) -> Queue:
        rivals = self._rivals()
        ahead = [] if self._is_holding else ahead_of(self._place, rivals)
        if self._place and not (self._is_holding or ahead) and time.time() >= self._calm_at:
            # Of two that claim a device at once, at least one sees the other and steps back.
            claim = self._link(Link.HOLDS)
            if (ahead := ahead_of(self._place, self._rivals())) or not self._place.exists():
                claim.unlink(missing_ok=True)
            else:
                self.say(held_since=time.time())
        if not ahead:
            return Queue(self._is_holding, bool(rivals))
        first = ahead[0].ticket
        seconds = time.time() - first.held_since if first.is_job and first.held_since else None
        return Queue(False, True, tuple(e.ticket.model for e in ahead), ahead[0].name, seconds)

    def _rivals(self) -> list[Entry]:
        """Return the other holders and waiters for these devices, and turn out silent waiters."""
        entries = tickets.read(self.folder, Link.HOLDS, Link.QUEUES, but=self.id)
        holders = {e.ticket.server for e in entries if e.path.suffix == Link.HOLDS.value}
        found = []
        for entry in entries:
            if entry.is_silent and entry.ticket.server not in holders:
                entry.path.unlink(missing_ok=True)
            elif entry.ticket.server != self.ticket.server:
                found += [entry] * entry.ticket.overlaps(self.ticket.devices)
        return found


def ahead_of(place: Path | None, rivals: list[Entry]) -> list[Entry]:
    """Pick those that go before a ticket, or before one that is yet to be drawn. Holders lead."""
    holders = [entry for entry in rivals if entry.path.suffix == Link.HOLDS.value]
    earlier = [e for e in rivals if e not in holders and (not place or e.path.name < place.name)]
    return list({entry.ticket.server: entry for entry in [*holders, *earlier]}.values())


def wait_for(turn: Turn) -> None:
    """Block until the turn has come. Raise `WakeError` if it cannot."""
    told = ""
    while not (queue := turn.step_or_raise(True)).is_holding:
        if queue.first and queue.first != told:
            logger.info("fastreload: waiting for a turn, behind %s.", told := queue.first)
        time.sleep(0.01)


@contextmanager
def _numbering(folder: Path) -> Iterator[bool]:
    """Take the lock under which numbers are drawn, if it is free, and yield whether it was."""
    descriptor = os.open(folder / "lock", os.O_RDONLY | os.O_CREAT)
    try:
        with suppress(PermissionError):  # It is another user's, who has done this.
            os.fchmod(descriptor, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)
