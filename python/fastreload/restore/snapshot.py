"""The replay route: note where a model's live bytes can be read from, and put them back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Device
from fastreload.device.memory import words
from fastreload.errors import some
from fastreload.restore.image import Contents
from fastreload.restore.storages import Storages, address
from fastreload.restore.store import Image, Store
from fastreload.restore.trace import Hint


def _covered(plan: _core.Plan) -> torch.Tensor:
    return torch.tensor(plan.covered(), dtype=torch.bool, device="cpu")


class Verbatim:
    """The chunks that a checkpoint seems to hold as they are in memory, and their digests there."""

    def __init__(
        self,
        catalog: Catalog,
        hints: Sequence[Hint],
        parameters: Mapping[str, torch.Tensor],
        storages: Storages,
        device: Device,
    ) -> None:
        self.catalog, self._sizes = catalog, storages.sizes
        self._pieces: list[tuple[str, int, int, int, int]] = []
        for tensor, tensor_start, name, start, nbytes in hints:
            parameter = parameters.get(name)
            storage = None if parameter is None else storages.numbers.get(address(parameter))
            if parameter is not None and storage is not None:
                start += int(parameter.storage_offset()) * parameter.itemsize
                if start + nbytes <= storages.sizes[storage]:
                    self._pieces.append((tensor, tensor_start, storage, start, nbytes))
        self.plan = self.plan_from(catalog)
        self._threads, self._covered = device.limits.threads, _covered(self.plan)
        self._digests = words(self.plan.digests(self._threads))

    def plan_from(self, catalog: Catalog) -> _core.Plan:
        """By name, so that it finds the same tensors in files that were saved anew."""
        entries = {entry.name: entry for entry in catalog.entries}
        pieces = [
            (entry.file, entry.offset + start, storage, at, nbytes)
            for tensor, start, storage, at, nbytes in self._pieces
            if (entry := entries.get(tensor)) and start + nbytes <= entry.nbytes
        ]
        return _core.Plan(catalog.core, self._sizes, pieces)

    def matching(self, digests: torch.Tensor) -> torch.Tensor:
        return self._covered & (self._digests == digests)

    def is_sound(self) -> bool:
        """Whether the files that it holds open are as they were. Reads them through."""
        return self.catalog.core.is_intact() and torch.equal(
            words(self.plan.digests(self._threads)), self._digests
        )


@dataclass(frozen=True)
class Snapshot:
    """How to get back the bytes that some storages held."""

    storages: Storages
    digests: torch.Tensor
    plan: _core.Plan
    verbatim: Verbatim | None
    image: Image | None
    #: The chunks to put back.
    wanted: torch.Tensor

    def without(self, storages: Collection[int]) -> "Snapshot":
        if not storages:
            return self
        wanted = self.wanted & ~self.storages.chunks_of(storages)
        return replace(self, plan=self.plan.only(wanted.tolist()), wanted=wanted)

    def is_intact(self) -> bool:
        """Whether nobody has written to the files that the plan holds open."""
        return all(part.catalog.core.is_intact() for part in (self.verbatim, self.image) if part)

    def reopened(self) -> "Snapshot":
        """The same, with what has been damaged taken from whatever its path leads to now."""
        plan = _core.Plan(None, self.storages.sizes, [])
        if self.verbatim and (matching := self.verbatim.matching(self.digests)).any():
            catalog = self.verbatim.catalog
            catalog = catalog if self.verbatim.is_sound() else catalog.reopened()
            plan = self.verbatim.plan_from(catalog).only(matching.tolist())
        if self.image:
            image = self.image.catalog
            image = image if image.core.is_intact() and self.image.is_sound() else image.reopened()
            plan = plan.join(self.image.contents.plan(image))
        return replace(self, plan=plan.only(self.wanted.tolist()))

    def problem(self, digests: torch.Tensor) -> str | None:
        """`None` if a replay that gave these digests put back every wanted chunk."""
        # Where a plan has a gap, its digest means nothing and could be the right one by chance.
        wrong = self.wanted & ~(_covered(self.plan) & (digests == self.digests))
        if not wrong.any():
            return None
        names = self.storages.names_in(self.storages.holding(wrong))
        path = self.plan.source(int(wrong.nonzero()[0]))
        where = repr(path) if path else str(self.verbatim and self.verbatim.catalog)
        return (
            f"{where} no longer holds the bytes that {some(names)} had before the sleep; "
            "put the file back, or load a checkpoint with reload_weights."
        )


def take(
    storages: Storages,
    digests: torch.Tensor,
    verbatim: Verbatim | None,
    store: Store,
    labels: Mapping[str, str],
    earlier: Snapshot | None = None,
) -> Snapshot:
    """Whatever the checkpoint lacks is saved in an image, unless `earlier` already has it."""
    everything = torch.ones_like(digests, dtype=torch.bool)
    if verbatim and not verbatim.catalog.core.is_intact():
        # Its digests tell what the files once held.
        verbatim = None
    if (
        earlier
        and earlier.verbatim is verbatim
        and earlier.storages is storages
        and torch.equal(earlier.digests, digests)
        and (earlier.image is None or earlier.image.will_do(labels))
    ):
        return earlier
    plan, rest, image = _core.Plan(None, storages.sizes, []), everything, None
    if verbatim:
        matching = verbatim.matching(digests)
        plan, rest = verbatim.plan.only(matching.tolist()), ~matching
    if rest.any():
        image = store.save(Contents(storages, rest, digests), labels)
        plan = plan.join(image.plan)
    return Snapshot(storages, digests, plan, verbatim, image, everything)


def replay(snapshots: Sequence[Snapshot], device: Device) -> tuple[list[str | None], int]:
    """Put all of them back at once.

    Returns what is wrong with each, if anything, and the bytes read past the page cache.
    """
    found, uncached_bytes = device.replay([(s.plan, s.storages.data) for s in snapshots])
    return [s.problem(digests) for s, digests in zip(snapshots, found, strict=True)], uncached_bytes
