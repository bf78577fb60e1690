"""The folder of images: what is in it, and what may be removed."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fastreload import _core
from fastreload.errors import CheckpointError

UPDATES_KEY = "updates"
PARTIAL = ".partial"

#: Nothing else in the folder is ours to list or remove.
_OURS = re.compile(r"(cache|updates)-[0-9a-f]{32}(\.safetensors|-\w+\.partial)")


@dataclass
class Listed:
    path: Path
    nbytes: int
    #: Empty for a file that is damaged or half written.
    labels: dict[str, str]
    in_use: bool

    @property
    def holds_updates(self) -> bool:
        return self.path.name.startswith("updates-") and self.path.suffix != PARTIAL


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastreload"


def listing(folder: Path) -> Iterator[Listed]:
    for path in sorted(folder.glob("*")):
        if not _OURS.fullmatch(path.name):
            continue
        labels = {}
        with suppress(CheckpointError):
            [labels] = _core.Catalog([(path, "")], {}).metadata()
        # An engine may remove its own at any moment, and another user's are private.
        with suppress(FileNotFoundError, PermissionError):
            with _if_unused(path) as unused:
                found = Listed(path, path.stat().st_size, labels, not unused)
            yield found


def remove_if_unused(path: Path) -> bool:
    """Whether it is gone now. An engine may remove its own at any moment."""
    with suppress(FileNotFoundError), _if_unused(path) as unused:
        if not unused:
            return False
        path.unlink()
    return True


def remove_abandoned(folder: Path) -> None:
    """Removes what a killed process was writing."""
    for path in folder.glob(f"*{PARTIAL}"):
        with suppress(OSError):
            # A writer locks its file after creating it, but before the first byte.
            if path.stat().st_size and _OURS.fullmatch(path.name):
                remove_if_unused(path)


@contextmanager
def _if_unused(path: Path) -> Iterator[bool]:
    # Open for writing, which an exclusive lock needs on NFS.
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            # A writer may have put its own file at this path since it was opened.
            yield os.path.samestat(os.fstat(file.fileno()), path.stat())
