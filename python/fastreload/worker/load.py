"""The one driver that makes a version of the weights live.

A wake, `start_from`, a dummy start, every reload and an update by path all end here. It replays
what it can, streams the rest, checks the digests, and derives again what kernels compute.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from fastreload.device import Use
from fastreload.errors import RELOAD, CheckpointError, WakeError, some
from fastreload.restore import snapshot as snapshots
from fastreload.restore.stream import Feed, stream
from fastreload.worker.engine import Role
from fastreload.worker.model import Model
from fastreload.worker.ranks import Agreed
from fastreload.worker.recorder import Outcome, Route
from fastreload.worker.version import Kind, Version
from fastreload.worker.write import Write

Digests = dict[Model, torch.Tensor]


class _Vote(NamedTuple):
    """What one rank's replay has left to do for one model."""

    role: Role
    kind: Kind
    #: Why the replay did not give the version, and whether a checkpoint still may.
    problem: str | None
    can_stream: bool
    lacking: frozenset[str]
    is_derived: bool


class _Selection(NamedTuple):
    """The layers of a model that are streamed, by their parameters. `None` stands for all."""

    version: Version
    names: set[str] | None = None

    @property
    def reads(self) -> Collection[int]:
        """The numbers of the checkpoint's tensors that fill them."""
        catalog, trace = self.version.catalog, self.version.trace
        assert catalog
        if not trace or self.names is None:
            return trace.reads if trace else range(len(catalog.entries))
        wanted = trace.computed.union(*(trace.sources.get(name, ()) for name in self.names))
        return {number for number in trace.reads if catalog.entries[number].name in wanted}


def check_and_make_live(choose: Callable[[], list[Version]], write: Write) -> Outcome:
    """Let every rank choose its versions and find room for them, before any rank writes."""

    def check() -> list[Version]:
        versions = choose()
        write.borrow_room(any(version.needs_room for version in versions))
        return versions

    with write.or_abort():
        versions = write.ranks.together(check)
    return make_live(versions, write)


def make_live(versions: list[Version], write: Write) -> Outcome:
    """Call it on every rank, even with no versions.

    What a sleep discarded comes back model by model: a failure stays in that model's state, and
    the outcome is then not verified. Any other versions are taken all together, or it raises.
    """
    outcome = Outcome(Route.REPLAY)
    with write.or_abort():
        ranks = write.vote(lambda: _replay(versions, write, outcome))
        votes = [vote for rank in ranks for vote in rank]
        if all(vote.kind is Kind.SLEPT for vote in votes):
            outcome.verified = all(vote.problem is None for vote in votes)
            return outcome
        digests = _complete(versions, votes, write, outcome)
        write.commit()
    outcome.verified = all(_is_expected(version, digests[version.model]) for version in versions)
    for version in versions:
        model, before = version.model, version.model.digest
        if version.kind is Kind.CHECKPOINT and version.catalog:
            model.origin.move_to(version.catalog)
            if version.snapshot and outcome.route is Route.REPLAY:
                model.note_replay(version.snapshot)
        elif version.catalog:
            model.remember(version.catalog, digests[model])
        model.record_write(digests[model], is_checkpoint=version.kind is Kind.CHECKPOINT)
        outcome.changed |= model.digest != before
    return outcome


def _replay(versions: list[Version], write: Write, outcome: Outcome) -> list[_Vote]:
    """Replay all of this rank's snapshots together, which also verifies them."""
    known = {version.model: version.snapshot for version in versions if version.snapshot}
    slept = {version.model for version in versions if version.kind is Kind.SLEPT}
    problems: dict[Model, str | None] = {version.model: "" for version in versions}
    for model in known:
        if model in slept:
            write.state.forget_marks(model)
        else:
            write.open(model, None)
    if known:
        done = snapshots.restore(list(known.values()), versions[0].model.device)
        problems |= zip(known, done.problems, strict=True)
        outcome.bytes_read, outcome.cold = done.bytes_read, [*done.cold]
    for model in slept.intersection(known):
        write.state.note_replay(model, problems[model])
    return [
        _Vote(v.model.role, v.kind, problems[v.model], bool(v.catalog), v.lacking, v.is_derived)
        for v in versions
    ]


def _complete(
    versions: list[Version], votes: list[_Vote], write: Write, outcome: Outcome
) -> Digests:
    """Stream and derive what the replays have left.

    Some loaders and hooks run collectives, so all ranks load and derive the same layers.
    """
    for vote in votes:
        if vote.problem is not None and not vote.can_stream:
            raise Agreed(vote.problem)
    failed = {vote.role for vote in votes if vote.problem is not None}
    stale = {vote.role for vote in votes if not vote.is_derived} - failed
    digests = {v.model: v.digests for v in versions if v.digests is not None}
    selections, streamed = [], dict[Model, set[str]]()
    for version in versions:
        model = version.model
        lacking = frozenset().union(*(vote.lacking for vote in votes if vote.role is model.role))
        streamed[model] = version.layers_of(lacking)
        if model.role in failed or lacking:
            selections.append(
                _Selection(version, None if model.role in failed else streamed[model])
            )

    def derive() -> None:
        for model in (model for model in streamed if model.role in stale):
            write.derive(model, model.plain_layers() - streamed[model])
        write.engine.refresh()

    if failed or any(vote.lacking for vote in votes):
        outcome.route = Route.STREAM if failed else Route.REPLAY
        digests |= _stream(selections, write, outcome, in_place=True)
        if any(write.ranks.gather(any(_wrong(v, v.digests, digests[v.model]) for v in versions))):
            # Either the files have changed, or some layer is not safe to load in place.
            outcome.route = Route.STREAM
            again = _stream(list(map(_Selection, versions)), write, outcome, in_place=False)
            write.ranks.each(lambda v: _check(v, digests[v.model], again[v.model]), versions)
            return again
    if stale:
        write.step(derive)
    return digests


def _stream(
    selections: list[_Selection], write: Write, outcome: Outcome, *, in_place: bool
) -> Digests:
    """Load these layers through the models' own code, and return the models' digests."""
    models = [selection.version.model for selection in selections]

    def feed(selection: _Selection) -> Feed:
        # Tensors already on the device load fastest, but every rank would get them unsharded.
        is_copied = in_place and write.engine.layout["tensor"] == 1
        is_copied &= not selection.version.model.validator.repacked
        assert selection.version.catalog
        use = Use.COPY if is_copied else Use.SLICE
        return Feed(selection.version.catalog, selection.reads, use)

    def load() -> Digests:
        feeds = list(map(feed, selections))
        loadings = [write.load(model, None, in_place=in_place) for model in models]
        with stream(feeds, models[0].device) as streams:
            for n, (model, (version, names)) in enumerate(zip(models, selections, strict=True)):
                others = set(range(len(model.storages.sizes))) - model.holding(names or ())
                model.padding.reset(skip=() if names is None else others)
                numbered, reads = enumerate(streams[n]), feeds[n].reads
                loadings[n].open(names)
                with write.copying(model, is_plain=bool(version.trace and version.trace.is_plain)):
                    loadings[n].feed(pair for at, pair in numbered if names is None or at in reads)
                loadings[n].finish()
        write.engine.refresh()
        outcome.bytes_read += sum(each.bytes_read for each in feeds)
        outcome.cold += [each.catalog.core for each in feeds if each.uncached_bytes]
        return {model: write.live_digests(model) for model in models}

    def needs_room(model: Model, names: set[str] | None) -> bool:
        return bool(model.processed_anew if names is None else model.processed_anew & names)

    needs = [needs_room(version.model, names) or not in_place for version, names in selections]
    write.ranks.together(lambda: write.borrow_room(any(needs)))
    return write.step(lambda: load() if selections else {})


def _is_expected(version: Version, digests: torch.Tensor) -> bool:
    return version.digests is not None and torch.equal(digests, version.digests)


def _wrong(version: Version, expected: torch.Tensor | None, found: torch.Tensor) -> list[str]:
    """Name the parameters whose digests differ. Padding that was zeroed proves nothing."""
    model = version.model
    if expected is None or found.shape != expected.shape:
        return []
    differing = model.storages.holding(found != expected)
    return model.storages.names_in(n for n in differing if n not in model.padding.zeroed)


def _check(version: Version, first: torch.Tensor, second: torch.Tensor) -> None:
    """Take unexpected bytes for a new version only if two ways of loading agree on them."""
    if not (names := _wrong(version, version.digests, second)):
        return
    what = f"{version.model.role} tensor {some(names)}"
    if _wrong(version, first, second):
        raise WakeError(
            f"Loading {version.catalog} again gave other bytes in {what}; check the disk, or "
            "use --load-format fastreload, whose wake needs no loading code."
        )
    if version.must_match:
        raise CheckpointError(
            f"{version.catalog} has changed, and no longer holds {what} as before the sleep; "
            f"put the files back, or take the new ones with {RELOAD}."
        )
