"""`Checkpoint`: the Rust reader on its own."""

import os
from collections.abc import Iterable, Iterator

import torch

from fastreload import device as devices
from fastreload import units
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import locate
from fastreload.device.memory import layout
from fastreload.errors import CheckpointError


class Checkpoint:
    """A safetensors checkpoint: a folder, a file, an index file or a Hub id.

    Every header is validated here, and `CheckpointError` names whatever is wrong.
    """

    def __init__(self, path: str | os.PathLike[str], *, revision: str | None = None) -> None:
        self._catalog = Catalog([locate(path, revision)])

    def __repr__(self) -> str:
        return f"Checkpoint({self._catalog})"

    def names(self) -> list[str]:
        """Every tensor's name, sorted."""
        return [entry.name for entry in self._catalog.entries]

    def stream(
        self,
        include: Iterable[str] | None = None,
        exclude: Iterable[str] | None = None,
        device: str | int | torch.device = "cpu",
        *,
        staging_bytes: int | str = devices.STAGING_BYTES,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield (name, tensor) in the order of `names`, while later tensors are being read.

        `include` and `exclude` are name prefixes; with no `include`, everything is included.
        A tensor stays valid for as long as it is held. Reading ahead takes at most
        `staging_bytes` of memory, unless one tensor needs more.
        """
        order = self._catalog.core.select(_prefixes(include) or [""], _prefixes(exclude))
        self._check_dtypes(order)
        limits = devices.Limits(units.read(units.Size, "staging_bytes", staging_bytes))
        return self._stream(order, devices.choose(torch.device(device), limits))

    def _check_dtypes(self, order: list[int]) -> None:
        """Before the first tensor, so that the caller is not left with half a model."""
        for entry in map(self._catalog.entries.__getitem__, order):
            try:
                layout(entry)
            except CheckpointError as error:
                raise CheckpointError(f"{self._catalog.path(entry)!r}: {error}") from None

    def _stream(
        self, order: list[int], device: devices.Device
    ) -> Iterator[tuple[str, torch.Tensor]]:
        with device.receive(self._catalog, order, devices.Use.KEEP) as delivery:
            # No digest judges these bytes, so only the strictest time stamp will do.
            self._catalog.core.check()
            for number in order:
                yield self._catalog.entries[number].name, next(delivery.tensors)


def _prefixes(given: Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())
