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
    r"|.*(token|vocab|tekken|merges|chat_template).*|.*\.model"
)
#: The subfolders that a load reads: named chat templates, and Sentence-Transformers' modules.
_READ_FOLDERS = re.compile(r"additional_chat_templates|\d+_(Pooling|Dense)")
#: These may grow for as long as a run lasts, and say nothing of whether a save is complete.
_LOGS = re.compile(r".*(\.(log|out|err|txt|jsonl|csv)|[._]log\b.*)|events\.out\..*")


class Stamp(NamedTuple):
    """What the file system says of a checkpoint, with no file read."""

    #: Each file that a load may read, with its identity, its size and when it last changed.
    files: list[tuple[str, int, int, int, int]]
    #: What changed last, logs aside, and when, in seconds since the epoch. A file that is hidden
    #: or never read counts too, since a copy that is busy with one may have more to come.
    newest: str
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


def read_files(folder: Path) -> list[str]:
    """Name the files that a load may read. They are what makes a version of a checkpoint."""
    found = []
    for name in _visible(folder):
        if _READ_FOLDERS.fullmatch(name):
            found += [f"{name}/{inner}" for inner in _visible(folder / name)]
        elif _READ.fullmatch(name):
            found.append(name)
    return found


def stamp(folder: Path) -> Stamp:
    read, files, changes = read_files(folder), [], [(0.0, "")]
    others = [name for name in _listed(folder) if not _LOGS.fullmatch(name)]
    for name in dict.fromkeys([*read, *others, "."]):
        with suppress(OSError):
            found = (folder / name).stat()
            changes.append((found.st_ctime, name))
            if name in read:
                times = found.st_mtime_ns, found.st_ctime_ns
                files.append((name, found.st_ino, found.st_size, *times))
    changed_at, newest = max(changes)
    return Stamp(files, newest, changed_at)


def _visible(folder: Path) -> list[str]:
    """Leave out the names that trainers and rsync write under before they rename."""
    hidden = (".", "tmp-checkpoint-")
    return [name for name in _listed(folder) if name.isprintable() and not name.startswith(hidden)]


def _listed(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 (each request lists it)
    except OSError:
        return []
