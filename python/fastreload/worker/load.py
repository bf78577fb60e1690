"""Loads whole checkpoints, by a replay or through the models' own code, and checks the result."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Use
from fastreload.errors import CheckpointError, WakeError, some
from fastreload.restore import snapshot as snapshots
from fastreload.restore.snapshot import Snapshot
from fastreload.restore.stream import Feed, stream
from fastreload.worker.model import Model
from fastreload.worker.recorder import Outcome, Route
from fastreload.worker.state import Discarded, Valid, Weights
from fastreload.worker.write import Write

Digests = dict[Model, torch.Tensor]


@dataclass
class Job:
    """Making one raises if the checkpoint does not fit, before anything is written."""

    model: Model
    catalog: Catalog
    #: Whether the load must give back the bytes that the last one gave.
    must_match: bool

    def __post_init__(self) -> None:
        self.trace = self.model.validator.check(self.catalog)
        self.reads = self.trace.reads if self.trace else range(len(self.catalog.entries))
        self.has_same_files = self.catalog.is_same(self.model.origin.catalog)


@dataclass
class Selection:
    """Some layers of a model by their parameters, and the numbers of the tensors that fill them."""

    job: Job
    names: set[str] | None
    reads: Collection[int]


def run(jobs: list[Job], write: Write, *, may_replay: bool) -> Outcome:
    """Call it on every rank, even with no jobs."""
    outcome, whole = Outcome(), [Selection(job, None, job.reads) for job in jobs]

    def is_suspect(digests: Digests) -> bool:
        is_wrong = any(job.has_same_files and _wrong(job, digests[job.model]) for job in jobs)
        return any(write.ranks.gather(is_wrong))

    with write.or_abort():
        digests = _replay(jobs, write, outcome) if may_replay else None
        outcome.route = Route.REPLAY
        if digests is None or is_suspect(digests):
            outcome.route, digests = Route.STREAM, _stream(whole, write, outcome, in_place=True)
            # The same files gave other bytes, so some layer may not be safe to load in place.
            if is_suspect(digests):
                digests = _stream(whole, write, outcome, in_place=False)
        write.step(lambda: _check(jobs, digests))
        write.commit()
    outcome.verified = all(
        job.must_match and torch.equal(digests[job.model], job.model.loaded_digests) for job in jobs
    )
    for job in jobs:
        job.model.origin.move_to(job.catalog)
        job.model.record_write(digests[job.model], is_checkpoint=True)
    return outcome


def layers_with(job: Job, names: set[str]) -> Selection:
    """Select the layers that hold these parameters, and those that must be loaded with any."""
    return _part(job, names | _computed(job))


def stream_layers(part: Selection | None, write: Write) -> Digests:
    """Call it on every rank, and end the write afterwards."""
    is_needed = bool(part and part.job.model.processed_anew & (part.names or set()))
    write.make_room(is_needed, is_cache_empty=True)
    return _stream([part] if part else [], write, Outcome(), in_place=True)


def _replay(jobs: list[Job], write: Write, outcome: Outcome) -> Digests | None:
    """Replay what the checkpoints hold as it is, and stream the rest, if every rank can."""
    ranks = write.ranks
    found = ranks.together(lambda: [_snapshot(job, write.state[job.model]) for job in jobs])
    if not all(ranks.gather(all(found))):
        return None
    saved = {job.model: each for job, each in zip(jobs, found, strict=True) if each}
    # Some loaders run collectives, so all ranks load the same layers.
    lacking = ranks.union((j.model.role, n) for j in jobs for n in _lacking(j, saved[j.model]))
    parts = [_part(job, {n for role, n in lacking if role is job.model.role}) for job in jobs]
    is_streaming = {role for role, _ in lacking}
    write.make_room(any(part.job.model.processed_anew & (part.names or set()) for part in parts))

    def replay() -> bool:
        for model in saved:
            write.open(model, None)
        rest = [saved[p.job.model].without(p.job.model.holding(p.names or ())) for p in parts]
        done = snapshots.restore(rest, jobs[0].model.device)
        outcome.bytes_read += done.bytes_read
        outcome.cold += done.cold
        return not any(done.problems)

    if not all(ranks.gather(write.step(lambda: not jobs or replay()))):
        return None
    if is_streaming:
        streamed = [part for part in parts if part.job.model.role in is_streaming]
        return _stream(streamed, write, outcome, in_place=True)
    return {model: each.digests for model, each in saved.items()}


def _snapshot(job: Job, weights: Weights) -> Snapshot | None:
    """A replay runs no loading code, so all that this derives must still be the checkpoint's."""
    model = job.model
    if not (job.must_match and job.trace):
        return None
    if isinstance(weights, Valid) and not model.layers.hides_weights:
        model.record()
    elif not isinstance(weights, Discarded) or weights.written or weights.error:
        return None
    return None if model.is_updated else model.from_checkpoint(job.catalog)


def _lacking(job: Job, snapshot: Snapshot) -> set[str]:
    """Name what a replay would not give."""
    return _computed(job).union(job.model.storages.names_in(snapshot.lacking | job.model.spared))


def _computed(job: Job) -> set[str]:
    """Name what comes from tensors that are not just copied. An empty name stands for buffers."""
    if not ((trace := job.trace) and trace.computed):
        return set()
    return {"", *(name for name, sources in trace.sources.items() if sources & trace.computed)}


def _part(job: Job, lacking: set[str]) -> Selection:
    model, trace = job.model, job.trace
    assert trace
    derived = {write.parameter for write in model.validator.derived.writes} if lacking else set()
    layers = [layer for layer in model.layers.grouped if (lacking | derived).intersection(layer)]
    names = {name for layer in layers for name in layer}
    wanted = trace.computed.union(*(trace.sources.get(name, ()) for name in names))
    return Selection(job, names, {n for n in job.reads if job.catalog.entries[n].name in wanted})


def _stream(parts: list[Selection], write: Write, outcome: Outcome, *, in_place: bool) -> Digests:
    def feed(part: Selection) -> Feed:
        # Tensors already on the device load fastest, but every rank would get them unsharded.
        is_copied = in_place and write.engine.layout["tensor"] == 1
        is_copied &= not part.job.model.validator.repacked
        return Feed(part.job.catalog, part.reads, Use.COPY if is_copied else Use.SLICE)

    def load() -> None:
        feeds = list(map(feed, parts))
        loadings = [write.open(part.job.model, None, in_place=in_place) for part in parts]
        with stream(feeds, parts[0].job.model.device) as streams:
            for part, loading, pairs in zip(parts, loadings, streams, strict=True):
                model, is_whole = part.job.model, part.names is None
                others = set(range(len(model.storages.sizes))) - model.holding(part.names or ())
                model.padding.reset(skip=() if is_whole else others)
                loading.open(part.names)
                loading.feed(pair for n, pair in enumerate(pairs) if is_whole or n in part.reads)
                loading.finish()
        write.engine.refresh()
        outcome.bytes_read += sum(each.bytes_read for each in feeds)
        outcome.cold += [each.catalog.core for each in feeds if each.uncached_bytes]

    is_whole = [part.job.model for part in parts if part.names is None]
    write.make_room(any(model.processed_anew or not in_place for model in is_whole))
    write.step(lambda: load() if parts else None)
    return write.digests()


def _wrong(job: Job, found: torch.Tensor) -> list[str]:
    model = job.model
    if not job.must_match or found.shape != model.loaded_digests.shape:
        return []
    differing = model.storages.holding(found != model.loaded_digests)
    return model.storages.names_in(n for n in differing if n not in model.padding.zeroed)


def _check(jobs: list[Job], digests: Digests) -> None:
    for job in jobs:
        if not (names := _wrong(job, digests[job.model])):
            continue
        what = f"{job.model.role} tensor {some(names)}"
        if job.has_same_files and job.catalog.core.is_intact():
            raise WakeError(
                f"Loading {job.catalog} again gave other bytes in {what}; check the disk, or "
                "use --load-format fastreload, whose wake needs no loading code."
            )
        raise CheckpointError(
            f"{job.catalog} has changed, and no longer holds {what} as before the sleep; "
            "put the files back, or load the new ones with fastreload_reload."
        )
