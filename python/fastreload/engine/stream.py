"""Streams checkpoints through the models' own `load_weights`, and checks the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Device
from fastreload.engine import releases
from fastreload.engine.model import Model, State
from fastreload.engine.ranks import Agreed, Ranks
from fastreload.engine.report import Outcome
from fastreload.errors import CheckpointError, WakeError, some
from fastreload.restore.stream import Feed, stream


@dataclass
class Job:
    """Made before anything is written. Raises if the checkpoint does not fit."""

    model: Model
    catalog: Catalog
    #: Whether the load must give back the bytes that the last one gave.
    must_match: bool

    def __post_init__(self) -> None:
        rehearsal = self.model.survey.check(self.catalog)
        self.reads = rehearsal.reads if rehearsal else range(len(self.catalog.entries))


def run(jobs: list[Job], worker: Any, ranks: Ranks, device: Device) -> Outcome:
    """Call it on every rank, even with no jobs. Raises `Agreed`."""
    outcome = Outcome("stream", verified=all(job.must_match for job in jobs))
    were = [job.model.state for job in jobs]
    for job in jobs:
        job.model.prepare()
        job.model.become(State.FAILED)
    try:
        digests = ranks.together(lambda: _load(jobs, worker, device, outcome, in_place=True))
        # The same files gave other bytes, so some layer may not be safe to load in place.
        suspect = any(_wrong(j, d) and j.model.origin.is_from(j.catalog) for j, d in digests)
        if any(ranks.gather(suspect)):
            digests = ranks.together(lambda: _load(jobs, worker, device, outcome, in_place=False))
        ranks.together(lambda: _check(digests))
    except Agreed as error:
        for job, was in zip(jobs, were, strict=True):
            job.model.become(was if was is State.DISCARDED else State.FAILED, str(error))
            job.model.mark()
        raise
    for job, found in digests:
        outcome.verified &= torch.equal(found, job.model.loaded_digests)
        job.model.digests = job.model.loaded_digests = found
        job.model.origin.move_to(job.catalog)
        job.model.become(State.VALID)
    return outcome


def _load(
    jobs: list[Job], worker: Any, device: Device, outcome: Outcome, in_place: bool
) -> list[tuple[Job, torch.Tensor]]:
    if not jobs:
        return []
    # Tensors already on the device load fastest, but every rank would get them unsharded.
    is_whole = in_place and worker.parallel_config.tensor_parallel_size == 1
    feeds = [
        Feed(
            job.catalog,
            job.reads,
            "copy" if is_whole and not job.model.layers.repacked else "slice",
        )
        for job in jobs
    ]
    with loading(worker, device), stream(feeds, device) as streams:
        for job, pairs in zip(jobs, streams, strict=True):
            job.model.load(pairs, in_place)
    releases.refresh(worker)
    outcome.bytes_read += sum(feed.bytes_read for feed in feeds)
    outcome.cold += [feed.catalog.core for feed in feeds if feed.uncached_bytes]
    return [(job, job.model.live_digests()) for job in jobs]


@contextmanager
def loading(worker: Any, device: Device) -> Iterator[None]:
    """What vLLM does around a reload of its own, for the whole worker."""
    threads = torch.get_num_threads()
    # vLLM leaves torch one thread, and on a CPU the copies are torch's.
    torch.set_num_threads(max(threads, device.limits.threads if worker.device.type == "cpu" else 1))
    try:
        with releases.kv_cache_lent(worker):
            yield
    finally:
        torch.set_num_threads(threads)


def _wrong(job: Job, found: torch.Tensor) -> list[str]:
    model = job.model
    if not job.must_match or found.shape != model.loaded_digests.shape:
        return []
    differing = model.storages.holding(found != model.loaded_digests)
    return model.storages.names_in(n for n in differing if n not in model.survey.zeroed)


def _check(digests: list[tuple[Job, torch.Tensor]]) -> None:
    for job, found in digests:
        if not (names := _wrong(job, found)):
            continue
        what = f"{job.model.role} tensor {some(names)}"
        if job.model.origin.is_from(job.catalog):
            raise WakeError(
                f"Loading {job.catalog} again gave other bytes in {what}; check the disk, or "
                "use --load-format fastreload, whose wake needs no loading code."
            )
        raise CheckpointError(
            f"{job.catalog} has changed, and no longer holds {what} as before the sleep; "
            "put the files back, or load the new ones with fastreload_reload."
        )
