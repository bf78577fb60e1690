"""Finds the chunks of a model's storages that its checkpoint holds as they are in memory."""

import copy
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from threading import Event
from typing import NamedTuple

import torch

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Device
from fastreload.device.memory import Lazy, covered, words
from fastreload.errors import CheckpointError
from fastreload.restore.hints import Hint
from fastreload.restore.interleave import Sample
from fastreload.restore.stop import Poll, never, poll_of
from fastreload.restore.storages import Storages, address

logger = logging.getLogger("vllm.fastreload")


class _Parameter(NamedTuple):
    storage: int
    start: int
    hints: list[Hint]
    #: Until the files have shown whether its rows are still where the load put them.
    sample: Sample | None


class Verbatim:
    """The chunks that a checkpoint seems to hold as they are in memory, and their digests there.

    Making one reads a few live rows and no file. The first `is_current` reads the files.
    """

    def __init__(
        self,
        catalog: Catalog,
        hints: Sequence[Hint],
        parameters: Mapping[str, torch.Tensor],
        storages: Storages,
        device: Device,
        *,
        stop: Event | None = None,
    ) -> None:
        self.catalog, self._sizes, self._threads = catalog, storages.sizes, device.limits.threads
        poll, by_name = poll_of(stop), defaultdict(list)
        for hint in hints:
            poll()
            by_name[hint.parameter].append(hint)
        self._parameters: list[_Parameter] = []
        for name, own in by_name.items():
            poll()
            live = parameters.get(name)
            if live is not None and (storage := storages.numbers.get(address(live))) is not None:
                sample = Sample(live) if live.numel() and Sample.can_take(live) else None
                start = int(live.storage_offset()) * live.itemsize
                self._parameters.append(_Parameter(storage, start, own, sample))
        #: The plan, once it follows the rows that a kernel has moved.
        self._plan: _core.Plan | None = None
        #: The digests that the files first gave for it.
        self._digests: torch.Tensor | None = None
        #: The files' time stamps when they last gave those.
        self._stamps: Sequence[object] = []

    @property
    def plan(self) -> _core.Plan:
        """Until the files have been read, it takes every row to be where the load put it."""
        return self._plan or self.plan_from(self.catalog)

    def moved_to(self, catalog: Catalog) -> "Verbatim | None":
        """Return the same for other files, none of them read, if their tensors lie as these do."""
        if not (self._plan and catalog.entries is self.catalog.entries):
            return None
        moved = copy.copy(self)
        moved.catalog, moved._plan = catalog, self._plan.moved(self.catalog.core, catalog.core)
        moved._digests, moved._stamps = None, []
        return moved

    def note_replay(self, plan: _core.Plan, digests: torch.Tensor) -> None:
        """Take it that this plan, which fills every chunk, has just read these from the files."""
        self._plan, self._digests = plan, digests
        self._parameters = [each._replace(sample=None) for each in self._parameters]
        self._stamps = [stamp for _, stamp in self.catalog.files]

    def plan_from(self, catalog: Catalog, poll: Poll = never) -> _core.Plan:
        """Plan by name, which finds the same tensors in files that were saved anew."""
        entries, pieces = {entry.name: entry for entry in catalog.entries}, []
        for storage, start, hints, _ in self._parameters:
            poll()
            for hint in hints:
                entry = entries.get(hint.tensor)
                fits = start + hint.parameter_end <= self._sizes[storage]
                if fits and entry and hint.tensor_end <= entry.nbytes:
                    offset, at = entry.offset + hint.tensor_start, start + hint.parameter_start
                    rows = hint.nbytes, hint.rows, hint.tensor_step, hint.parameter_step
                    pieces.append((entry.file, offset, storage, at, *rows))
        return _core.Plan(catalog.core, self._sizes, pieces)

    def matching(self, digests: torch.Tensor) -> torch.Tensor:
        """Mark the chunks that have these digests in the files: none, until those are read."""
        if self._digests is None:
            return torch.zeros_like(digests, dtype=torch.bool)
        return covered(self.plan) & (self._digests == digests)

    def is_sound(self, poll: Poll = never) -> bool:
        """Whether the open files give the digests that they first gave. This reads them."""
        try:
            stamps = self.catalog.core.stamps()
            self._plan = self._plan or self._plan_as_live(poll)
            digests = words(self._plan.digests(self._threads, poll))
        except CheckpointError as error:
            logger.warning("fastreload cannot take weights from the checkpoint. %s", error)
            return False
        self._digests = digests if self._digests is None else self._digests
        is_same = torch.equal(digests, self._digests)
        self._stamps = stamps if is_same else []
        return is_same

    def is_current(self, poll: Poll = never) -> bool:
        """The same answer, but the files are read again only if their time stamps have moved."""
        with suppress(CheckpointError):
            if self._digests is not None and self.catalog.core.stamps() == self._stamps:
                return True
        return self.is_sound(poll)

    def _plan_as_live(self, poll: Poll) -> _core.Plan:
        """Follow the rows that a kernel has moved since the load."""
        lazy, entries = Lazy.of(self.catalog), {e.name: e for e in self.catalog.entries}
        for number, (storage, start, hints, sample) in enumerate(self._parameters):
            poll()
            hints = [hint for hint in hints if hint.tensor in entries]
            if sample and (found := sample.guess(hints, lambda name: lazy.raw(entries[name]))):
                hints = [moved for hint in hints for moved in found.applied_to(hint)]
            self._parameters[number] = _Parameter(storage, start, hints, None)
        return self.plan_from(self.catalog, poll)
