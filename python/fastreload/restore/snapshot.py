"""The replay route: note where a model's live bytes can be read from, and put them back."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Device
from fastreload.device.memory import words
from fastreload.errors import CheckpointError, sentence, some
from fastreload.restore.image import Contents, Labels
from fastreload.restore.storages import Storages, address
from fastreload.restore.store import Image, Store
from fastreload.restore.trace import Hint

logger = logging.getLogger("vllm.fastreload")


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
        #: The files' time stamps when they last gave these digests.
        self._stamps = catalog.core.stamps()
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
        """Whether the open files give the same digests, wherever they are. This reads them."""
        try:
            stamps = self.catalog.core.stamps()
            is_same = torch.equal(words(self.plan.digests(self._threads)), self._digests)
        except CheckpointError:
            return False
        self._stamps = stamps if is_same else []
        return is_same

    def is_current(self) -> bool:
        """The same answer, but the files are read only if their time stamps have moved."""
        with suppress(CheckpointError):
            if self.catalog.core.stamps() == self._stamps:
                return True
        return self.is_sound()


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

    def reopened(self) -> "Snapshot":
        """The same, with what has been damaged taken from whatever its path leads to now."""
        plan = _core.Plan(None, self.storages.sizes, [])
        if self.verbatim and (matching := self.wanted & self.verbatim.matching(self.digests)).any():
            catalog = self.verbatim.catalog
            catalog = catalog if self.verbatim.is_sound() else catalog.reopened()
            plan = self.verbatim.plan_from(catalog).only(matching.tolist())
        if self.image and (self.wanted & self.image.contents.chunks).any():
            image = self.image.catalog
            image = image if self.image.is_sound() else image.reopened()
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


class Restored(NamedTuple):
    #: For each snapshot, what is wrong, or `None` if all its bytes are back and verified.
    problems: list[str | None]
    bytes_read: int
    #: The plans that were read past the page cache, which therefore still lacks their bytes.
    cold: list[_core.Plan]


def take(
    storages: Storages,
    digests: torch.Tensor,
    verbatim: Verbatim | None,
    store: Store,
    labels: Labels,
    earlier: Snapshot | None = None,
    *,
    skipped: Collection[int] = (),
) -> Snapshot:
    """Save whatever the checkpoint lacks in an image, unless `earlier` already has it.

    The `skipped` storages are neither saved nor put back.
    """
    wanted = ~storages.chunks_of(skipped)
    if verbatim and not verbatim.is_current():
        verbatim = None
    if (
        earlier
        and earlier.verbatim is verbatim
        and earlier.storages is storages
        and torch.equal(earlier.digests, digests)
        and torch.equal(earlier.wanted, wanted)
        and (earlier.image.will_do(labels) if earlier.image else not labels.updates)
    ):
        return earlier
    plan, rest, image = _core.Plan(None, storages.sizes, []), wanted, None
    if verbatim:
        matching = wanted & verbatim.matching(digests)
        plan, rest = verbatim.plan.only(matching.tolist()), wanted & ~matching
    # The other members of a save count on this image, even if it has nothing but its manifest.
    if rest.any() or labels.updates:
        contents = Contents(storages, rest, digests, verbatim.catalog if verbatim else None)
        image = store.save(contents, labels, earlier.image if earlier else None)
        plan = plan.join(image.plan)
    return Snapshot(storages, digests, plan, verbatim, image, wanted)


def restore(snapshots: Sequence[Snapshot], device: Device) -> Restored:
    """Put all of them back, and say what is wrong with any that cannot be.

    The open files come first, whatever their time stamps say. Where one gives other bytes, the
    file that its path now leads to is tried, since someone may have put a good copy there.
    """
    try:
        problems, bytes_read, cold = replay(snapshots, device)
    except Exception as error:
        problems, bytes_read, cold = [sentence(error)] * len(snapshots), 0, []
    for number, snapshot in enumerate(snapshots):
        if not problems[number]:
            continue
        logger.warning("fastreload tries a replay once more. %s", problems[number])
        try:
            again = replay([snapshot.reopened()], device)
        except Exception as error:
            problems[number] = sentence(error)
        else:
            [problems[number]], bytes_read = again.problems, bytes_read + again.bytes_read
            cold += again.cold
    return Restored(problems, bytes_read, cold)


def replay(snapshots: Sequence[Snapshot], device: Device) -> Restored:
    """Make one attempt at all of them together. It raises if a file cannot be read."""
    replayed = device.replay_checked(
        [(s.plan, s.storages.data) for s in snapshots],
        lambda found: not any(s.problem(f.digests) for s, f in zip(snapshots, found, strict=True)),
    )
    problems, cold = [], []
    for snapshot, (digests, uncached_bytes) in zip(snapshots, replayed, strict=True):
        problems.append(snapshot.problem(digests))
        if uncached_bytes and not problems[-1]:
            cold.append(snapshot.plan)
    return Restored(problems, sum(snapshot.plan.nbytes for snapshot in snapshots), cold)
