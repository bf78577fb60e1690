"""The folder of images: what is in it, what belongs together, and what may be removed."""

import fcntl
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from fastreload import _core
from fastreload.errors import CheckpointError, Error
from fastreload.restore.manifest import Labels

IMAGE, PARTIAL, LABELS, RECORD = ".safetensors", ".partial", ".labels", ".record"

#: Nothing else in the folder is ours to list or remove.
_OURS = re.compile(
    r"(cache|updates)-[0-9a-f]{32}(\.safetensors|-\w+\.partial|-\w+\.labels)"
    r"|run-[0-9a-f]+-\d+-\d+\.record"
)


@dataclass
class Listed:
    """An image in the folder, or a file that is being written there."""

    path: Path
    nbytes: int
    written_ns: int
    #: Those in its header, then those in files beside it. A half-written file has none.
    labels: list[Labels] = field(default_factory=list)
    in_use: bool = False
    #: Why it cannot be opened, as when it is another user's.
    error: str | None = None
    #: The image, or the file of labels beside it, that cannot be parsed.
    damaged: Path | None = None

    @property
    def holds_updates(self) -> bool:
        return self.path.name.startswith("updates-") and self.path.suffix != PARTIAL


@dataclass
class Save:
    """The images with updates that one sleep left, as far as they are in this folder."""

    #: The run's name, or else its id.
    run: str
    sequence: int
    members: tuple[str, ...]
    #: The image of each member that was found.
    images: dict[str, Path]
    saved_ns: int

    @property
    def is_whole(self) -> bool:
        return self.images.keys() == set(self.members)


class Hold:
    """Shows that a file is in use, for as long as this object lives."""

    def __init__(self, path: Path, *, is_sole: bool = False) -> None:
        """Nobody shares a file that `is_sole`, so any number of processes can ask about it."""
        file = path.open("r+b" if is_sole else "rb")
        self.release = weakref.finalize(self, _unlock, file)
        fcntl.flock(file, fcntl.LOCK_EX if is_sole else fcntl.LOCK_SH)
        self.stat = os.fstat(file.fileno())
        _HOLDS.add(self)


_HOLDS: weakref.WeakSet[Hold] = weakref.WeakSet()


def _unlock(file: BinaryIO) -> None:
    # Closing alone would leave it locked while a child that was just forked has it open.
    with file:
        fcntl.flock(file, fcntl.LOCK_UN)


def _let_go_in_child() -> None:
    """A fork, such as a data loader's worker, would keep images locked and their space taken."""
    if not _HOLDS:
        return
    with Path(os.devnull).open("rb") as nothing:
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if _OURS.match(link.readlink().name):
                    os.dup2(nothing.fileno(), int(link.name), inheritable=False)


os.register_at_fork(after_in_child=_let_go_in_child)


def default_folder() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastreload"
    except RuntimeError:
        raise Error(
            "This user has no home folder to keep images in; set XDG_CACHE_HOME, or give a "
            "folder as cache_dir or --cache-dir."
        ) from None


def chosen_folder(given: str | os.PathLike[str] | None) -> Path:
    """Return the folder of a command or a job: the one given, the variable's, or the default."""
    given = given or os.environ.get("FASTRELOAD_CACHE_DIR", "").strip()
    return Path(given).expanduser().absolute() if given else default_folder()


def listing(folder: Path) -> list[Listed]:
    """Raises `Error` if the folder exists and cannot be read."""
    images = []
    try:
        for path in ours(folder, IMAGE, PARTIAL):
            # An engine may remove its own at any moment.
            with suppress(FileNotFoundError):
                images.append(describe(path))
    except OSError as error:
        raise Error(
            f"{str(folder)!r} cannot be read: {error.strerror}; check the path, and run this as "
            "the engine's user."
        ) from error
    return images


def saves(images: Iterable[Listed]) -> list[Save]:
    """Group the images that belong together, oldest first."""
    found: dict[tuple[str, int], Save] = {}
    for image in images:
        for labels in image.labels if image.holds_updates else ():
            if labels.place in labels.members:
                save = Save(
                    labels.run_key, labels.sequence, tuple(labels.members), {}, labels.saved_ns
                )
                found.setdefault((labels.run, save.sequence), save).images[labels.place] = (
                    image.path
                )
    return sorted(found.values(), key=lambda save: (save.saved_ns, save.sequence))


def remove_if_unused(path: Path) -> bool:
    """Whether it is gone now. An engine may remove its own at any moment."""
    with suppress(FileNotFoundError), _if_unused(path) as unused:
        if not unused:
            return False
        # These go first: once the image is gone, a new one of its name may get labels.
        for beside in _labels_beside(path):
            beside.unlink(missing_ok=True)
        path.unlink()
    return True


def remove_abandoned(folder: Path) -> None:
    """Remove what a killed process was writing, and the labels of images that are gone."""
    for path in ours(folder, PARTIAL, LABELS):
        with suppress(OSError):
            if path.suffix == LABELS:
                if not os.path.lexists(path.with_name(path.name.rpartition("-")[0] + IMAGE)):
                    path.unlink()
            # An empty one costs nothing, and its writer may be about to lock it.
            elif path.stat().st_size:
                remove_if_unused(path)


def ours(folder: Path, *suffixes: str) -> list[Path]:
    try:
        return sorted(
            p for p in folder.iterdir() if p.suffix in suffixes and _OURS.fullmatch(p.name)
        )
    except FileNotFoundError:
        return []


def _labels_beside(image: Path) -> list[Path]:
    return [p for p in ours(image.parent, LABELS) if p.name.startswith(f"{image.stem}-")]


def describe(path: Path) -> Listed:
    image = Listed(path, path.stat().st_size, path.stat().st_mtime_ns)
    try:
        image.in_use = is_in_use(path)
    except FileNotFoundError:
        raise
    except OSError as error:
        image.error = error.strerror
    if image.error or path.suffix == PARTIAL:
        return image
    reading = path
    try:
        image.labels.append(Labels.of(_core.Catalog([(path, "")], {}).metadata()[0]))
        for reading in _labels_beside(path):
            # An empty one is from a sleep that never ended.
            with suppress(FileNotFoundError):
                image.labels += [Labels.decode(text)] if (text := reading.read_bytes()) else []
    except (CheckpointError, OSError, ValueError):
        # Its engine may have removed it meanwhile.
        image.damaged = reading if reading.exists() else None
    return image


def is_in_use(path: Path) -> bool:
    with _if_unused(path) as unused:
        return not unused


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _if_unused(path: Path) -> Iterator[bool]:
    # An exclusive lock needs a file that is open for writing, but only on NFS.
    with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            # A writer may have put its own file at this path since it was opened.
            yield os.path.samestat(os.fstat(file.fileno()), path.stat())
