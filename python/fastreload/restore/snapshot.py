"""The replay route: note where a model's live bytes can be read from, and put them back."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from threading import Event
from typing import NamedTuple

import torch

from fastreload import _core
from fastreload.device import Device
from fastreload.device.memory import covered
from fastreload.errors import RELOAD, sentence, some
from fastreload.restore.image import Contents, Labels
from fastreload.restore.stop import poll_of
from fastreload.restore.storages import Storages
from fastreload.restore.store import Image, Store
from fastreload.restore.verbatim import Verbatim

logger = logging.getLogger("vllm.fastreload")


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
    #: The storages that it cannot give whole.
    lacking: frozenset[int] = frozenset()
    #: What else a user can do about a file that has changed, than to put it back.
    cure: str = f"take what it holds now with {RELOAD}"

    def without(self, storages: Collection[int]) -> "Snapshot":
        return self.without_chunks(self.storages.chunks_of(storages)) if storages else self

    def without_chunks(self, chunks: torch.Tensor) -> "Snapshot":
        wanted = self.wanted & ~chunks
        return replace(self, plan=self.plan.only(wanted.tolist()), wanted=wanted)

    def unwritten(self) -> list[torch.Tensor]:
        """Return the storages of which it puts nothing back."""
        written = set(self.storages.holding(self.wanted))
        return [data for number, data in enumerate(self.storages.data) if number not in written]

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
        wrong = self.wanted & ~(covered(self.plan) & (digests == self.digests))
        if not wrong.any():
            return None
        names = self.storages.names_in(self.storages.holding(wrong))
        path = self.plan.source(int(wrong.nonzero()[0]))
        where = repr(path) if path else str(self.verbatim and self.verbatim.catalog)
        return (
            f"{where} no longer holds the bytes that {some(names)} had before the sleep; "
            f"put the file back, or {self.cure}."
        )


class Restored(NamedTuple):
    #: For each snapshot, what is wrong, or `None` if all its bytes are back and verified.
    problems: list[str | None]
    bytes_read: int
    #: The plans that were read past the page cache, which therefore still lacks their bytes.
    cold: list[_core.Plan]


def estimate(
    verbatim: Verbatim | None, storages: Storages, *, skipped: Collection[int] = ()
) -> int:
    """Return the bytes that an image will at least have. This reads no file."""
    rest = ~storages.chunks_of(skipped)
    return storages.nbytes_of(rest & ~covered(verbatim.plan) if verbatim else rest)


def expect(storages: Storages, digests: torch.Tensor, verbatim: Verbatim) -> Snapshot:
    """Plan each storage that the checkpoint seems to hold whole. This reads no file.

    Only the replay shows whether the files give these digests.
    """
    plan = verbatim.plan
    lacking = frozenset(storages.holding(~covered(plan)))
    wanted = ~storages.chunks_of(lacking)
    return Snapshot(storages, digests, plan.only(wanted.tolist()), verbatim, None, wanted, lacking)


def take(
    storages: Storages,
    digests: torch.Tensor,
    verbatim: Verbatim | None,
    store: Store | None,
    labels: Labels,
    earlier: Snapshot | None = None,
    *,
    skipped: Collection[int] = (),
    stale: torch.Tensor | None = None,
    stop: Event | None = None,
) -> Snapshot:
    """Save whatever the checkpoint lacks in an image, unless `earlier` already has it.

    With no `store`, nothing is written, and each storage that the checkpoint does not hold
    wholly is `lacking`. The `skipped` storages are neither saved, put back nor lacking.
    The `stale` chunks no longer have these digests, so only the checkpoint or `earlier` can give
    them. It raises `Stopped` soon after `stop` is set.
    """
    poll, wanted, lacking = poll_of(stop), ~storages.chunks_of(skipped), frozenset[int]()
    poll()
    if verbatim and not verbatim.is_current(poll):
        verbatim = None
    matching = verbatim.matching(digests) if verbatim else torch.zeros_like(wanted)
    if store is None:
        lacking = frozenset(storages.holding(wanted & ~matching))
        wanted &= ~storages.chunks_of(lacking)
    elif stale is not None:
        lacking = frozenset(storages.holding(wanted & stale & ~matching))
        wanted &= matching | ~stale
    rest = wanted & ~matching
    # The other members of a save count on this image, even if it has nothing but its manifest.
    needs_image = store is not None and (bool(rest.any()) or labels.updates)
    if (
        earlier
        and earlier.verbatim is verbatim
        and earlier.storages is storages
        and (store or earlier.lacking == lacking)
        and torch.equal(earlier.digests, digests)
        and not (wanted & ~earlier.wanted).any()
        and (store and earlier.image.will_do(labels) if earlier.image else not needs_image)
    ):
        return earlier
    plan, image = _core.Plan(None, storages.sizes, []), None
    if verbatim:
        plan = verbatim.plan.only((wanted & matching).tolist())
    if store and needs_image:
        contents = Contents(storages, rest, digests, verbatim.catalog if verbatim else None)
        image = store.save(contents, labels, earlier.image if earlier else None, poll)
        plan = plan.join(image.plan)
    return Snapshot(storages, digests, plan, verbatim, image, wanted, lacking)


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
        if not (problems[number] and (snapshot.verbatim or snapshot.image)):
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
        {id(data) for s in snapshots for data in s.unwritten()},
    )
    problems, cold = [], []
    for snapshot, (digests, uncached_bytes) in zip(snapshots, replayed, strict=True):
        problems.append(snapshot.problem(digests))
        if uncached_bytes and not problems[-1]:
            cold.append(snapshot.plan)
    return Restored(problems, sum(snapshot.plan.nbytes for snapshot in snapshots), cold)
