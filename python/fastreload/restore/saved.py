"""Reads an image that another engine saved into this one's storages."""

import hashlib
import json
import re
from pathlib import Path

import torch

from fastreload import _core
from fastreload._core import CHUNK
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.device import Device
from fastreload.device.memory import Lazy, covered, words
from fastreload.errors import CheckpointError, some
from fastreload.restore import image
from fastreload.restore.image import Run
from fastreload.restore.snapshot import Snapshot
from fastreload.restore.storages import Storages

#: Version 1's digest steps its keys by this number, here as a signed one.
_STEP_1 = 0x9E37_79B9_7F4A_7C15 - (1 << 64)
_LOW_HALF = 0xFFFF_FFFF
_CURE = "name another"


class Saved:
    """Making one raises unless the image fits these storages."""

    def __init__(self, path: Path, storages: Storages) -> None:
        self.path, self._storages = path, storages
        self._catalog = Catalog([Location(path)])
        self._stored = stored = image.read(self._catalog)
        numbers = {names[0]: number for number, names in enumerate(storages.names)}
        if stored.manifest:
            theirs = [(tuple(names), nbytes) for names, nbytes in stored.manifest.storages]
            ours = list(zip(map(tuple, storages.names), storages.sizes, strict=True))
            if theirs != ours:
                odd = sorted(set(theirs) ^ set(ours)) or ours
                raise self._misfit(odd[0][0][0])
        self._runs: dict[tuple[str, int], Run] = {}
        for (name, start), entry in stored.runs.items():
            size, end = (
                storages.sizes[numbers[name]] if name in numbers else -1,
                start + entry.nbytes,
            )
            if start < 0 or start % CHUNK or end > size or (end % CHUNK and end != size):
                raise self._misfit(name)
            self._runs[name, start] = Run(numbers[name], start, entry.nbytes)
        pieces = [(0, stored.runs[at].offset, *run, 1, 0, 0) for at, run in self._runs.items()]
        self.plan = _core.Plan(self._catalog.core, storages.sizes, pieces)
        if not stored.manifest:
            self._check_version_1()

    def snapshot(self, loaded: torch.Tensor, device: Device) -> Snapshot:
        """Plan the replay of the image over storages that now have the digests `loaded`."""
        chunks, manifest = covered(self.plan), self._stored.manifest
        if manifest:
            digests = torch.tensor(manifest.digests, dtype=torch.int64, device="cpu")
        else:
            digests = torch.where(chunks, words(self.plan.digests(device.limits.threads)), loaded)
        if other := self._storages.holding(~chunks & (digests != loaded)):
            raise CheckpointError(
                f"{str(self.path)!r} was saved on top of a checkpoint with other values in "
                f"{some(self._storages.names_in(other))}; start from that checkpoint."
            )
        return Snapshot(self._storages, digests, self.plan, None, None, chunks, cure=_CURE)

    def _misfit(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{str(self.path)!r} is of another model or layout, as tensor {name!r} shows; start "
            "the engine as the one that saved it was started."
        )

    def _check_version_1(self) -> None:
        """It names no layout, and only the key in its file's name says what its bytes were."""
        sizes = self._storages.sizes
        if self._runs and all(
            2 * (r.start + r.nbytes) <= sizes[r.storage] for r in self._runs.values()
        ):
            # So it would look if more ranks had shared the model.
            raise self._misfit(next(iter(self._runs))[0])
        if not (key := re.search(r"[0-9a-f]{32}", self.path.name)):
            raise CheckpointError(
                f"{str(self.path)!r} is an image of version 1, which is verified by the key in "
                "its name; give it the name that it was saved with."
            )
        lazy, digests = Lazy.of(self._catalog), list[int]()
        for place in sorted(self._runs, key=self._runs.__getitem__):
            digests += map(_digest_1, lazy.raw(self._stored.runs[place]).split(CHUNK))
        in_file_order = sorted(self._runs, key=lambda place: self._stored.runs[place].offset)
        runs = {f"{name}@{start}": self._runs[name, start] for name, start in in_file_order}
        if hashlib.sha256(json.dumps(["1", runs, digests]).encode()).hexdigest()[:32] != key[0]:
            raise CheckpointError(
                f"{str(self.path)!r} no longer holds the bytes that were saved, or is of another "
                f"model; put the file back, or {_CURE}."
            )


def _digest_1(chunk: torch.Tensor) -> int:
    padded = torch.nn.functional.pad(chunk, (0, -len(chunk) % 8)).view(torch.int64)
    keyed = padded ^ torch.arange(1, len(padded) + 1, device="cpu") * _STEP_1
    return int(((keyed & _LOW_HALF) * (keyed >> 32 & _LOW_HALF) + keyed).sum())
