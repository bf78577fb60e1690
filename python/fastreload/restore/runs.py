"""A run's record: what its last finished sleep saved, and whether its engine is still alive.

`start_from="latest"` needs it to tell a sleep that never finished from a save that lost an image,
and to know of a sleep that needed no image at all. `docs/formats.md` has the format.
"""

import fcntl
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fastreload import stored
from fastreload.errors import CheckpointError, WakeError
from fastreload.restore import cache
from fastreload.restore.manifest import Labels


@dataclass(frozen=True)
class _Contents:
    version: Literal[1]
    labels: Labels


@dataclass(frozen=True)
class Record:
    """One rank's record, as it was found."""

    path: Path
    labels: Labels
    is_alive: bool


def write(folder: Path, labels: Labels) -> cache.Hold:
    """Replace this rank's record. The run counts as alive for as long as the result is kept."""
    path = folder / f"run-{labels.run}-{labels.engine}-{labels.rank}{cache.RECORD}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, prefix=".record-", delete=False) as file:
            try:
                json.dump({"version": 1, "labels": json.loads(labels.encode())}, file)
                file.flush()
                os.fsync(file)
                hold = cache.Hold(Path(file.name), is_sole=True)
                Path(file.name).replace(path)
            finally:
                Path(file.name).unlink(missing_ok=True)
        cache.sync_folder(folder)
    except OSError as error:
        raise WakeError(
            f"The record of this sleep cannot be saved in {str(folder)!r}: {error.strerror}; make "
            "room there, or set cache_dir to another folder."
        ) from error
    return hold


def read(folder: Path) -> list[Record]:
    """Return this user's records. Raises `CheckpointError` if one is damaged."""
    found = []
    for path in cache.ours(folder, cache.RECORD):
        try:
            with suppress(FileNotFoundError, PermissionError):
                labels = stored.decode(_Contents, path.read_bytes()).labels
                found.append(Record(path, labels, _is_held(path)))
        except ValueError as error:
            raise CheckpointError(
                f"{str(path)!r} is damaged ({error}); put it back, or remove it."
            ) from None
    return found


def _is_held(path: Path) -> bool:
    """All ranks ask at once, so each takes a lock that it shares with the others."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
