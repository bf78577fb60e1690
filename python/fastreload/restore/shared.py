"""Memory that a trainer fills and the workers on its host read."""

import ctypes
import mmap
import os
import secrets
from contextlib import closing
from pathlib import Path

from fastreload.checkpoint.catalog import Entry
from fastreload.device.memory import Window, tensor, window
from fastreload.errors import WakeError
from fastreload.restore.trace import Pair

_RUN = secrets.token_hex(8)


def process() -> str:
    """Equal only within one process. An id alone may recur on another host."""
    return f"{os.getpid()}-{_RUN}"


class Shared:
    """An anonymous file, so that it outlives no process and no size of /dev/shm limits it.

    Only the pages that are written take memory.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes, name = nbytes, f"fastreload-{secrets.token_hex(16)}"
        self._descriptor = os.memfd_create(name)
        os.ftruncate(self._descriptor, nbytes)
        self.memory = _window(mmap.mmap(self._descriptor, nbytes))
        #: What `attach` needs.
        self.address = [f"/proc/{os.getpid()}/fd/{self._descriptor}", name]

    def close(self) -> None:
        os.close(self._descriptor)
        del self.memory


def attach(path: str, name: str) -> Window:
    try:
        # On another host, the path may lead to some other process's file.
        if name not in str(Path(path).readlink()):
            raise FileNotFoundError
        with Path(path).open("r+b") as file:
            return _window(mmap.mmap(file.fileno(), 0))
    except OSError as error:
        raise WakeError(
            "Tensors cannot reach a worker on another node, in another container or of another "
            "user; save them where every worker can read them, and give update that path."
        ) from error


def blanks(entries: list[Entry]) -> list[Pair]:
    """Such tensors, for a trace. They lie on the same pages, which take no memory unread."""
    with closing(Shared(max(1, *(entry.nbytes for entry in entries)))) as shared:
        return [(entry.name, tensor(shared.memory, 0, entry)) for entry in entries]


def _window(memory: mmap.mmap) -> Window:
    return window(ctypes.addressof(ctypes.c_char.from_buffer(memory)), memory)
