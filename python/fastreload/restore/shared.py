"""Memory that a trainer fills and the workers on its host read."""

import hashlib
import json
import logging
import mmap
import os
import secrets
import weakref
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from fastreload.checkpoint.catalog import Entry
from fastreload.device import ipc
from fastreload.device.memory import tensor, typed
from fastreload.errors import WakeError, sentence
from fastreload.restore.trace import Pair

logger = logging.getLogger("vllm.fastreload")

_RUN = secrets.token_hex(8)


def process() -> str:
    """Equal only within one process. An id alone may recur on another host."""
    return f"{os.getpid()}-{_RUN}"


def key(values: list[Any]) -> str:
    """A short hash of JSON values, by which processes compare long lists."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


class Shared:
    """An anonymous file, so that it outlives no process and no size of /dev/shm limits it.

    Only the pages that are written take memory.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes, name = nbytes, f"fastreload-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        self._close = weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, nbytes)
        self.memory = mmap.mmap(descriptor, nbytes)
        #: What `attach` and `exists` need.
        self.address = [f"/proc/{os.getpid()}/fd/{descriptor}", name]

    def close(self) -> None:
        """Tensors on its memory stay valid, but nobody can attach to it any more."""
        if self._close.alive:
            self._close()
            del self.memory


def exists(path: str, name: str) -> bool:
    """Whether the `Shared` with this address is still held open by a process that we can see."""
    try:
        # On another host, or once it is closed, the path may lead to some other file.
        return name in str(Path(path).readlink())
    except OSError:
        return False


def attach(path: str, name: str) -> mmap.mmap:
    try:
        if not exists(path, name):
            raise FileNotFoundError
        with Path(path).open("r+b") as file:
            return mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise WakeError(
            "Tensors cannot reach a worker on another node, in another container or of another "
            "user; save them where every worker can read them, and give update that path."
        ) from error


class Inbox:
    """A worker's view of where the trainer puts tensors: host memory, and maybe a GPU's."""

    def __init__(self, address: list[str], handle: ipc.Handle | None = None) -> None:
        """A buffer on a GPU that cannot be used is no error, since the host memory will do."""
        self._host = attach(*address)
        self.gpu: torch.Tensor | None = None
        #: Whether torch will release the handle. If not, the trainer must.
        self.has_opened = False
        if handle:
            try:
                data, self.has_opened = ipc.open_buffer(handle), True
                ipc.check(data, handle)
                self.gpu = data
            except Exception as error:
                logger.warning("The update goes through host memory. %s", sentence(error))

    def tensor(self, entry: Entry, on_gpu: bool) -> torch.Tensor:
        if not on_gpu:
            return tensor(self._host, entry.offset, entry)
        if self.gpu is None:
            raise WakeError("A worker lacks the update's buffer on the GPU; repeat the update.")
        return typed(self.gpu[entry.offset : entry.offset + entry.nbytes], entry)


def blanks(entries: list[Entry]) -> list[Pair]:
    """Such tensors, for a trace. They lie on the same pages, which take no memory unread."""
    with closing(Shared(max(1, *(entry.nbytes for entry in entries)))) as shared:
        return [(entry.name, tensor(shared.memory, 0, entry)) for entry in entries]
