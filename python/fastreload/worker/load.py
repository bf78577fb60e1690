"""Streams whole checkpoints through the models' own `load_weights`, and checks the result."""

from dataclasses import dataclass

import torch

from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Use
from fastreload.errors import CheckpointError, WakeError, some
from fastreload.restore.stream import Feed, stream
from fastreload.worker.model import Model
from fastreload.worker.recorder import Outcome, Route
from fastreload.worker.write import Write


@dataclass
class Job:
    """Making one raises if the checkpoint does not fit, before anything is written."""

    model: Model
    catalog: Catalog
    #: Whether the load must give back the bytes that the last one gave.
    must_match: bool

    def __post_init__(self) -> None:
        trace = self.model.validator.check(self.catalog)
        self.reads = trace.reads if trace else range(len(self.catalog.entries))
        self.has_same_files = self.catalog.is_same(self.model.origin.catalog)


def run(jobs: list[Job], write: Write) -> Outcome:
    """Call it on every rank, even with no jobs."""
    outcome = Outcome(Route.STREAM)
    with write.or_abort():
        digests = _load(jobs, write, outcome, in_place=True)
        # The same files gave other bytes, so some layer may not be safe to load in place.
        is_suspect = any(_wrong(job, digests[job.model]) and job.has_same_files for job in jobs)
        if any(write.ranks.gather(is_suspect)):
            digests = _load(jobs, write, outcome, in_place=False)
        write.step(lambda: _check(jobs, digests))
        write.commit()
    outcome.verified = all(
        job.must_match and torch.equal(digests[job.model], job.model.loaded_digests) for job in jobs
    )
    for job in jobs:
        job.model.origin.move_to(job.catalog)
        job.model.record_write(digests[job.model], is_checkpoint=True)
    return outcome


def _load(
    jobs: list[Job], write: Write, outcome: Outcome, *, in_place: bool
) -> dict[Model, torch.Tensor]:
    def load() -> None:
        # Tensors already on the device load fastest, but every rank would get them unsharded.
        is_whole = in_place and write.engine.layout["tensor"] == 1
        feeds = [
            Feed(
                j.catalog,
                j.reads,
                Use.COPY if is_whole and not j.model.validator.repacked else Use.SLICE,
            )
            for j in jobs
        ]
        loadings = [write.open(job.model, None, in_place=in_place) for job in jobs]
        with stream(feeds, jobs[0].model.device) as streams:
            for job, loading, pairs in zip(jobs, loadings, streams, strict=True):
                job.model.padding.reset()
                loading.open(None)
                loading.feed(pairs)
                loading.finish()
        write.engine.refresh()
        outcome.bytes_read += sum(feed.bytes_read for feed in feeds)
        outcome.cold += [feed.catalog.core for feed in feeds if feed.uncached_bytes]

    write.make_room(any(job.model.processed_anew or not in_place for job in jobs))
    write.step(lambda: load() if jobs else None)
    return write.digests()


def _wrong(job: Job, found: torch.Tensor) -> list[str]:
    model = job.model
    if not job.must_match or found.shape != model.loaded_digests.shape:
        return []
    differing = model.storages.holding(found != model.loaded_digests)
    return model.storages.names_in(n for n in differing if n not in model.padding.zeroed)


def _check(jobs: list[Job], digests: dict[Model, torch.Tensor]) -> None:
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
