"""Saves images in a folder that several engines may share."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import torch

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.device.memory import words
from fastreload.errors import CheckpointError, Error, WakeError
from fastreload.restore import cache
from fastreload.restore.image import Contents, Labels
from fastreload.restore.stop import Poll, never

_CURE = "make room there, or set cache_dir to another folder."


class Image:
    """One save's hold on a file. Its shared lock tells others that the file is in use."""

    def __init__(self, path: Path, contents: Contents, labels: Labels, threads: int) -> None:
        self.path, self.contents, self.labels, self._threads = path, contents, labels, threads
        #: The file that holds the labels, if the header has those of another save.
        self._beside: Path | None = None
        #: Whether the file gave the contents when it was last read through.
        self.was_sound = False
        self._hold = cache.Hold(path)
        with ExitStack() as on_failure:
            on_failure.callback(self._hold.release)
            self.catalog, locked = Catalog([Location(path)]), self._hold.stat
            if locked.st_uid != os.geteuid():
                raise PermissionError(0, f"{path.name} belongs to another user")
            if self.catalog.files[0][1][:2] != (locked.st_dev, locked.st_ino):
                raise CheckpointError(f"{str(path)!r} was replaced meanwhile; sleep again.")
            self.plan = contents.plan(self.catalog)
            on_failure.pop_all()

    def is_sound(self, poll: Poll = never) -> bool:
        """Whether the open file holds the contents, wherever it is now. This reads it through."""
        chunks, digests = self.contents.chunks, self.contents.digests
        try:
            found = words(self.plan.digests(self._threads, poll))
            self.was_sound = torch.equal(found[chunks], digests[chunks])
        except CheckpointError:
            self.was_sound = False
        return self.was_sound

    def will_do(self, labels: Labels) -> bool:
        """Whether its path leads to the file that was verified, kept as safely as `labels` ask."""
        is_labelled = labels == self.labels and (self._beside is None or self._beside.exists())
        if not (is_labelled if labels.updates else not self.labels.updates):
            return False
        try:
            return self.was_sound and self.catalog.reopened() is self.catalog
        except CheckpointError:
            return False

    def put_labels_on_disk(self) -> None:
        """Add them in a small file, unless the header has them. The image itself never changes."""
        if self.labels == Labels.of(self.catalog.core.metadata()[0]):
            return
        descriptor, name = tempfile.mkstemp(cache.LABELS, f"{self.path.stem}-", self.path.parent)
        self._beside = Path(name)
        with os.fdopen(descriptor, "w") as file:
            file.write(self.labels.encode())
            file.flush()
            os.fsync(file)

    def release(self) -> None:
        """Give up this save's hold, and leave the image to whoever else needs it."""
        if self._beside:
            with suppress(OSError):
                self._beside.unlink()
        self._hold.release()

    def retire(self) -> None:
        """Delete a superseded image, unless another engine or a later save is using it."""
        self.release()
        with suppress(OSError):
            cache.remove_if_unused(self.path)


class Store:
    def __init__(self, folder: Path | None, threads: int) -> None:
        """With no `folder`, the default one is looked up once there is an image to save."""
        self._folder, self._threads = folder, threads

    @property
    def folder(self) -> Path:
        """Where images go. It raises `Error` if none was given and the user has no home."""
        return self._folder or cache.default_folder()

    def check(self, nbytes: int) -> str | None:
        """Say why an image of this size could not be saved now, if so. This leaves no trace."""
        try:
            folder = self.folder
        except Error as error:
            return str(error)
        try:
            nearest = next(path for path in (folder, *folder.parents) if path.exists())
            with tempfile.TemporaryFile(dir=nearest):
                free = shutil.disk_usage(nearest).free
        except OSError as error:
            return _refusal(nbytes, folder, f"{error.strerror}; {_CURE}")
        if free < nbytes:
            return _refusal(nbytes, folder, f"only {free:,} bytes are free; {_CURE}")
        return None

    def save(
        self, contents: Contents, labels: Labels, earlier: Image | None = None, poll: Poll = never
    ) -> Image:
        """Return a verified image. One that holds updates is on the disk itself by then.

        If `earlier` has the same contents, they are neither written nor read again.
        """
        folder = self.folder
        path = folder / f"{'updates' if labels.updates else 'cache'}-{contents.key}{cache.IMAGE}"
        try:
            with ExitStack() as on_failure:
                image = self._adopt(path, contents, labels, poll, earlier)
                image = image or self._write(path, contents, labels, poll)
                on_failure.callback(image.release)
                if labels.updates:
                    image.put_labels_on_disk()
                    cache.sync_folder(folder)
                on_failure.pop_all()
                return image
        except (OSError, CheckpointError) as error:
            nbytes = sum(run.nbytes for run in contents.runs.values())
            cause = f"{error.strerror}; {_CURE}" if isinstance(error, OSError) else str(error)
            raise WakeError(_refusal(nbytes, folder, cause)) from error

    def _adopt(
        self,
        path: Path,
        contents: Contents,
        labels: Labels,
        poll: Poll,
        earlier: Image | None = None,
    ) -> Image | None:
        """Return the image that is already at `path`, if there is a sound one."""
        try:
            image = Image(path, contents, labels, self._threads)
        except (OSError, CheckpointError):
            return None
        if earlier and earlier.catalog.is_same(image.catalog):
            image.was_sound = earlier.was_sound
        with ExitStack() as unless_sound:
            unless_sound.callback(image.release)
            if not (image.was_sound or image.is_sound(poll)):
                return None
            unless_sound.pop_all()
        return image

    def _write(self, path: Path, contents: Contents, labels: Labels, poll: Poll) -> Image:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        cache.remove_abandoned(path.parent)
        with _partial(path) as (partial, file):
            contents.write(file, labels, self._threads, poll)
            if labels.updates:
                os.fsync(file)
            if not _link(partial, path):
                # Another engine may have been quicker, and its lock and labels are on its file.
                if image := self._adopt(path, contents, labels, poll):
                    return image
                partial.replace(path)
            partial.unlink(missing_ok=True)
            # The writer's lock keeps a prune away until the image has its own.
            image = Image(path, contents, labels, self._threads)
        with ExitStack() as unless_sound:
            unless_sound.callback(image.retire)
            if not image.is_sound(poll):
                raise CheckpointError(
                    f"{str(path)!r} does not read back as the weights were; check the disk, and "
                    "that nothing writes to the weights during a sleep."
                )
            unless_sound.pop_all()
        return image


def _refusal(nbytes: int, folder: Path, cause: str) -> str:
    return f"An image of {nbytes:,} bytes cannot be saved in {str(folder)!r}: {cause}"


@contextmanager
def _partial(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Give a new, locked file beside `path`, and remove its name afterwards."""
    while True:
        descriptor, name = tempfile.mkstemp(cache.PARTIAL, f"{path.stem}-", path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                # A prune may have removed it before it was locked.
                if Path(name).exists():
                    yield Path(name), file
                    return
        finally:
            Path(name).unlink(missing_ok=True)


def _link(partial: Path, path: Path) -> bool:
    """Give a file its name, unless that is taken or the file system has no hard links."""
    try:
        os.link(partial, path)
    except OSError:
        return False
    return True
