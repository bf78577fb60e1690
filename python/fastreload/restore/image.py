"""Writes and reads an image: a safetensors file of live bytes. `docs/formats.md` has the format."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import BinaryIO, NamedTuple

import torch

from fastreload import _core, stored
from fastreload._core import CHUNK
from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.device import saving
from fastreload.errors import CheckpointError
from fastreload.restore import manifest as manifests
from fastreload.restore.manifest import VERSION, VERSION_KEY, VERSIONS, Labels, Manifest, Storage
from fastreload.restore.stop import Poll, never
from fastreload.restore.storages import Storages

__all__ = ["Contents", "Labels", "Run", "Stored", "read"]

_PAGE = 4096


class Run(NamedTuple):
    """Neighbouring chunks of one storage, kept as one tensor of bytes."""

    storage: int
    start: int
    nbytes: int


@dataclass(frozen=True)
class Stored:
    """What the header of an image says."""

    labels: Labels
    #: Each run's tensor, by the name of its parameter and its start in that one's storage.
    runs: dict[tuple[str, int], Entry]
    #: Version 1 has no manifest, and does not name the files of the checkpoint that it lies on.
    manifest: Manifest | None = None
    checkpoint: Sequence[str] = ()


def read(image: Catalog) -> Stored:
    """Read the header of an image of either version."""
    metadata = image.core.metadata()[0]
    version = metadata.get(VERSION_KEY)
    if version is None:
        raise CheckpointError(f"{image} is not an image; restore the file that was saved.")
    if version not in VERSIONS:
        raise CheckpointError(
            f"{image} is an image of version {version!r}, and this release reads only versions "
            f"{' and '.join(VERSIONS)}; use the release that saved it."
        )
    try:
        labels, runs = Labels.of(metadata), {}
        for entry in image.entries:
            parameter, start = entry.name.rsplit("@", 1)
            runs[parameter, int(start)] = entry
        if version != VERSION:
            return Stored(labels, runs)
        manifest = Manifest.decode(metadata["manifest"])
        return Stored(labels, runs, manifest, stored.decode(list[str], metadata["checkpoint"]))
    except (KeyError, ValueError) as error:
        raise CheckpointError(
            f"{image} is an image with a damaged header ({error}); restore the file that was saved."
        ) from None


class Contents:
    """The chunks of some storages that go in an image, and the checkpoint that has the others."""

    def __init__(
        self,
        storages: Storages,
        chunks: torch.Tensor,
        digests: torch.Tensor,
        checkpoint: Catalog | None = None,
    ) -> None:
        self.storages, self.chunks, self.digests = storages, chunks, digests
        self._checkpoint = [path for path, _ in checkpoint.files] if checkpoint else []
        # Short last chunks go last, so that the others stay aligned for direct reads.
        runs = sorted(self._runs(), key=lambda run: run.nbytes % CHUNK != 0)
        self.runs = {(storages.names[run.storage][0], run.start): run for run in runs}
        #: Equal for equal contents, which lets engines and restarts share a file.
        described = json.dumps([VERSION, runs, self._manifest().encode()])
        self.key = hashlib.sha256(described.encode()).hexdigest()[:32]

    def write(self, file: BinaryIO, labels: Labels, threads: int = 1, poll: Poll = never) -> None:
        metadata = manifests.metadata(labels, self._manifest().encode(), self._checkpoint)
        header: dict[str, object] = {"__metadata__": metadata}
        offset, placed = 0, []
        for (name, start), run in self.runs.items():
            placed.append((offset, self.storages.data[run.storage][start : start + run.nbytes]))
            span = [offset, offset := offset + run.nbytes]
            header[f"{name}@{start}"] = {"dtype": "U8", "shape": [run.nbytes], "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % _PAGE)
        file.write(len(text).to_bytes(8, "little") + text)
        file.flush()
        first = 8 + len(text)
        saving.write(file.fileno(), ((first + at, data) for at, data in placed), threads, poll)

    def plan(self, image: Catalog) -> _core.Plan:
        """Return the plan that reads these contents from an image. Its bytes are not checked."""
        header = read(image)
        found = {place: entry.nbytes for place, entry in header.runs.items()}
        is_like = found == {place: run.nbytes for place, run in self.runs.items()}
        if not is_like or header.manifest != self._manifest():
            raise CheckpointError(f"{image} is not the image that was saved; restore that file.")
        pieces = [
            (0, entry.offset, *self.runs[place], 1, 0, 0) for place, entry in header.runs.items()
        ]
        return _core.Plan(image.core, self.storages.sizes, pieces)

    def _manifest(self) -> Manifest:
        storages = list(map(Storage, self.storages.names, self.storages.sizes))
        return Manifest(storages, self.digests.tolist())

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
