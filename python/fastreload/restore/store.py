"""Saves images in a folder that several engines may share."""

import fcntl
import os
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.device.memory import words
from fastreload.errors import CheckpointError, WakeError
from fastreload.restore import cache
from fastreload.restore.image import Contents


class Image:
    """A verified image. Its shared lock tells others that it is in use."""

    def __init__(self, path: Path, lock: BinaryIO, contents: Contents, threads: int) -> None:
        self.path, self._lock, self.contents = path, lock, contents
        weakref.finalize(self, lock.close)
        self.catalog = Catalog([Location(path)])
        self.plan = contents.plan(self.catalog)
        self._threads = threads
        if not self.is_sound():
            raise CheckpointError(
                f"{str(path)!r} does not read back as the weights were; check the disk, and that "
                "nothing writes to the weights during a sleep."
            )

    def is_sound(self) -> bool:
        """Reads it through."""
        chunks, digests = self.contents.chunks, self.contents.digests
        try:
            return torch.equal(words(self.plan.digests(self._threads))[chunks], digests[chunks])
        except CheckpointError:
            return False

    def will_do(self, labels: Mapping[str, str]) -> bool:
        """Whether its path leads to the file that was verified, kept as safely as `labels` ask."""
        try:
            is_in_place = self.catalog.reopened() is self.catalog
            return is_in_place and self.path.name == _name(self.contents, labels)
        except CheckpointError:
            return False

    def retire(self) -> None:
        """Delete a superseded image, unless another engine is using it."""
        self._lock.close()
        with suppress(OSError):
            cache.remove_if_unused(self.path)


class Store:
    def __init__(self, folder: Path, threads: int) -> None:
        self.folder, self._threads = folder, threads

    def save(self, contents: Contents, labels: Mapping[str, str]) -> Image:
        """An image labelled as holding updates is on the disk itself when this returns."""
        path = self.folder / _name(contents, labels)
        with suppress(OSError, CheckpointError):
            return self._adopt(path, contents)
        try:
            return self._write(path, contents, labels)
        except (OSError, CheckpointError) as error:
            with suppress(OSError):
                cache.remove_if_unused(path)
            nbytes = sum(run.nbytes for run in contents.runs.values())
            cause = (
                f"{error.strerror}; make room there, or set cache_dir to another folder."
                if isinstance(error, OSError)
                else error
            )
            raise WakeError(
                f"An image of {nbytes:,} bytes cannot be saved in {str(self.folder)!r}: {cause}"
            ) from error

    def _adopt(self, path: Path, contents: Contents) -> Image:
        lock = path.open("rb")
        try:
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock.fileno()).st_uid != os.geteuid():
                raise PermissionError(0, f"{path.name} belongs to another user")
            return Image(path, lock, contents, self._threads)
        except BaseException:
            lock.close()
            raise

    def _write(self, path: Path, contents: Contents, labels: Mapping[str, str]) -> Image:
        durable = _holds_updates(labels)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        cache.remove_abandoned(self.folder)
        descriptor, name = tempfile.mkstemp(cache.PARTIAL, f"{path.stem}-", self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                contents.write(file, labels)
                file.flush()
                if durable:
                    os.fsync(file)
                Path(name).replace(path)
                if durable:
                    _sync_folder(self.folder)
                # While the writer's lock still keeps a prune away.
                return self._adopt(path, contents)
        finally:
            Path(name).unlink(missing_ok=True)


def _holds_updates(labels: Mapping[str, str]) -> bool:
    return labels.get(cache.UPDATES_KEY) == "true"


def _name(contents: Contents, labels: Mapping[str, str]) -> str:
    return f"{'updates' if _holds_updates(labels) else 'cache'}-{contents.key}.safetensors"


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
