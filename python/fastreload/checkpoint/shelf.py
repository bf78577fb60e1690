"""The checkpoints in a folder that a trainer may still be writing to."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

#: How many levels below the folder a checkpoint may lie.
_DEPTH = 3
_WEIGHTS = re.compile(r".*\.safetensors(\.index\.json)?|(pytorch|adapter)_model.*\.bin")
#: The files that a load may read. A trainer's logs, results and optimizer state are none of them.
_READ = re.compile(
    r".*\.(safetensors|index\.json|jinja|py)|.*config\.json|(params|modules)\.json"
    r"|.*(token|vocab|tekken|merges|chat_template).*"
)


class Stamp(NamedTuple):
    """What the file system says of a checkpoint, with no file read."""

    #: Each file that a load may read, with its identity, its size and when it was written.
    files: list[tuple[str, int, int, int]]
    #: When any of them, or the folder's list, last changed, in seconds since the epoch.
    changed_at: float


def names(root: Path, depth: int = _DEPTH) -> Iterator[str]:
    """Yield the relative name of each folder that holds a whole model's weights."""
    for name in _visible(root) if depth else ():
        inside = _visible(root / name)
        if any(_WEIGHTS.fullmatch(file) and not file.startswith("adapter_") for file in inside):
            yield name
        yield from (f"{name}/{below}" for below in names(root / name, depth - 1) if inside)


def find(root: Path, name: str) -> Path | None:
    """Return the folder of that name, with links followed, if it has weights or a configuration.

    Each part of the name is looked up in a listing, so none can lead anywhere else.
    """
    folder, parts = root, name.split("/", _DEPTH - 1)
    for part in parts:
        if part not in _visible(folder):
            return None
        folder /= part
    is_model = any(file == "config.json" or _WEIGHTS.fullmatch(file) for file in _visible(folder))
    return folder.resolve() if is_model else None


def stamp(folder: Path) -> Stamp:
    files, times = [], [0.0]
    for name in (".", *filter(_READ.fullmatch, _visible(folder))):
        with suppress(OSError):
            found = (folder / name).stat()
            times.append(found.st_ctime)
            files += [(name, found.st_ino, found.st_size, found.st_mtime_ns)] * (name != ".")
    return Stamp(files, max(times))


def _visible(folder: Path) -> list[str]:
    """List a folder, or nothing. Trainers and rsync write under these names, and then rename."""
    try:
        found = os.listdir(folder)  # noqa: PTH208 (each request lists it)
    except OSError:
        return []
    return sorted(
        n for n in found if n.isprintable() and not n.startswith((".", "tmp-checkpoint-"))
    )
