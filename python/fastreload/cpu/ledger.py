"""`FASTRELOAD_CPU_MEMORY`: the size of a device, and the share that each engine holds of it."""

import fcntl
import os
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fastreload import units

_VARIABLE = "FASTRELOAD_CPU_MEMORY"


def device_size() -> int | None:
    """The bytes that each device has, or `None` for no limit."""
    text = os.environ.get(_VARIABLE, "").strip()
    return int(units.read(units.Size, _VARIABLE, text)) if text else None


class Ledger:
    """One worker's share of a device that all of a user's engines have in common.

    A share is a file that holds a number of bytes. It counts for as long as its owner keeps it
    locked, so the kernel frees the share of a process that is killed.
    """

    def __init__(self, index: int, size: int) -> None:
        self.size, self._index = size, index
        self._folder = _private_folder() / f"device-{index}"
        self._folder.mkdir(exist_ok=True)
        with self._locked():
            self._share = (self._folder / f"{uuid.uuid4().hex}.share").open("xb", buffering=0)
            fcntl.flock(self._share, fcntl.LOCK_EX)
        self._held = 0

    def take(self, nbytes: int) -> None:
        with self._locked():
            if nbytes > (free := self._free()):
                raise torch.OutOfMemoryError(
                    f"Device {self._index} is out of memory: {nbytes:,} bytes are needed, and "
                    f"{free:,} of {_VARIABLE}={self.size} are free."
                )
            self._write(self._held + nbytes)

    def give(self, nbytes: int) -> None:
        with self._locked():
            self._write(self._held - nbytes)

    def free(self) -> int:
        with self._locked():
            return self._free()

    def close(self) -> None:
        self._share.close()

    def _free(self) -> int:
        return max(0, self.size - sum(map(_bytes_held, self._folder.glob("*.share"))))

    def _write(self, held: int) -> None:
        os.pwrite(self._share.fileno(), held.to_bytes(8, "little"), 0)
        self._held = held

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._folder / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _bytes_held(share: Path) -> int:
    """Also removes a share whose owner is gone."""
    with share.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int.from_bytes(file.read(), "little")
    share.unlink()
    return 0


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"fastreload-cpu-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise PermissionError(
            f"{_VARIABLE} needs {str(folder)!r} to be a folder of yours; remove it, or set TMPDIR."
        )
    return folder
