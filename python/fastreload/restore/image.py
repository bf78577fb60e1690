"""The image format: an ordinary safetensors file of live bytes. `docs/reference.md` has it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import BinaryIO, NamedTuple

import torch

from fastreload import _core
from fastreload._core import CHUNK
from fastreload.checkpoint.catalog import Catalog
from fastreload.device.memory import window
from fastreload.errors import CheckpointError
from fastreload.restore.storages import Storages

VERSION_KEY, VERSION = "fastreload_image", "1"

_PAGE = 4096
_WRITE_BYTES = 32 << 20


class Run(NamedTuple):
    """Neighbouring chunks of one storage, kept as one tensor of bytes."""

    storage: int
    start: int
    nbytes: int


class Contents:
    """The chunks of some storages that go in an image."""

    def __init__(self, storages: Storages, chunks: torch.Tensor, digests: torch.Tensor) -> None:
        self.storages, self.chunks, self.digests = storages, chunks, digests
        # Short last chunks go last, so that the others stay aligned for direct reads.
        runs = sorted(self._runs(), key=lambda run: run.nbytes % CHUNK != 0)
        self.runs = {f"{storages.names[run.storage][0]}@{run.start}": run for run in runs}
        described = json.dumps([VERSION, self.runs, digests[chunks].tolist()])
        #: Equal for equal contents, which lets engines and restarts share a file.
        self.key = hashlib.sha256(described.encode()).hexdigest()[:32]

    def _runs(self) -> Iterator[Run]:
        wanted, firsts = self.chunks.tolist(), self.storages.first_chunks
        for storage, size in enumerate(self.storages.sizes):
            start, whole = 0, size // CHUNK
            for keep, group in groupby(wanted[firsts[storage] : firsts[storage] + whole]):
                nbytes = CHUNK * len(list(group))
                if keep:
                    yield Run(storage, start, nbytes)
                start += nbytes
            if start < size and wanted[firsts[storage] + whole]:
                yield Run(storage, start, size - start)

    def write(self, file: BinaryIO, labels: Mapping[str, str]) -> None:
        header: dict[str, object] = {"__metadata__": {**labels, VERSION_KEY: VERSION}}
        offset = 0
        for name, run in self.runs.items():
            span = [offset, offset := offset + run.nbytes]
            header[name] = {"dtype": "U8", "shape": [run.nbytes], "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % _PAGE)
        file.write(len(text).to_bytes(8, "little") + text)
        for storage, start, nbytes in self.runs.values():
            for part in self.storages.data[storage][start : start + nbytes].split(_WRITE_BYTES):
                host = part.cpu()
                file.write(memoryview(window(host.data_ptr(), host))[: host.nbytes])

    def plan(self, image: Catalog) -> _core.Plan:
        """The plan that reads these contents from an image. Its bytes are not checked."""
        version = image.core.metadata()[0].get(VERSION_KEY)
        if version not in (None, VERSION):
            raise CheckpointError(
                f"{image} is an image of version {version!r}, and this release reads only "
                f"version {VERSION}; restore the file that was saved."
            )
        found = {entry.name: entry.nbytes for entry in image.entries}
        if version is None or found != {name: run.nbytes for name, run in self.runs.items()}:
            raise CheckpointError(f"{image} is not the image that was saved; restore that file.")
        pieces = [(0, entry.offset, *self.runs[entry.name]) for entry in image.entries]
        return _core.Plan(image.core, self.storages.sizes, pieces)
