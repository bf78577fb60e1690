"""Makes a rank's reports, and keeps its totals."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum

from fastreload import _core
from fastreload.errors import sentence
from fastreload.machine import available_bytes
from fastreload.reports import ModelReport, Report, Sums, Totals
from fastreload.worker.engine import Engine
from fastreload.worker.model import Model

logger = logging.getLogger("vllm.fastreload")


class Route(Enum):
    REPLAY = "replay"
    STREAM = "stream"


@dataclass
class Outcome:
    #: `None` if there was nothing to do.
    route: Route | None = None
    verified: bool = False
    #: Whether the weights are other than they were.
    changed: bool = False
    bytes_read: int = 0
    #: What was read past the page cache.
    cold: list[_core.Catalog | _core.Plan] = field(default_factory=list)

    def add(self, other: "Outcome") -> None:
        self.verified = other.verified and (self.verified or not self.route)
        self.route, self.changed = other.route, self.changed or other.changed
        self.bytes_read += other.bytes_read
        self.cold += other.cold


class Recorder:
    def __init__(self, engine: Engine, models: list[Model], local_ranks: int) -> None:
        self._engine, self._models, self._local_ranks = engine, models, local_ranks
        self.last: Report | None = None
        self.totals = {
            n: Totals(done={}, failures=0) for n in ("sleep", "wake", "reload", "update")
        }
        #: Reads that are filling the page cache. Dropping one stops it.
        self.prefetches: list[_core.Prefetch] = []

    def report(self, error: str | None = None, fields: Report | None = None) -> Report:
        models = {
            str(model.role): ModelReport(
                tensors=sum(map(len, model.storages.names)),
                bytes=sum(model.storages.sizes),
                checkpoint=str(model.origin.place or model.origin.full_name),
                digest=model.digest,
            )
            for model in self._models
        }
        report = Report(ok=not error, error=error, models=models)
        return report | Report(engine=self._engine.number, rank=self._engine.rank) | (fields or {})

    def describe(self, outcome: Outcome, seconds: float, error: str | None = None) -> Report:
        route, verified = outcome.route and outcome.route.value, outcome.verified and not error
        fields = Report(route=route, verified=verified, seconds=round(seconds, 6))
        return self.report(
            error, fields | Report(bytes_read=outcome.bytes_read, changed=outcome.changed)
        )

    def failure(self, error: str) -> Report:
        return self.describe(Outcome(), 0.0, error)

    def count(self, operation: str, kind: object, seconds: float, nbytes: int = 0) -> None:
        sums = self.totals[operation]["done"].setdefault(
            str(kind), Sums(count=0, seconds=0.0, bytes=0)
        )
        sums["count"] += 1
        sums["seconds"] += seconds
        sums["bytes"] += nbytes

    def count_failure(self, operation: str, error: str) -> None:
        self.totals[operation]["failures"] += 1
        logger.error("fastreload's %s failed: %s", operation, error)

    def note(self, operation: str, outcome: Outcome, start: float, error: str | None) -> Report:
        """Make `last` of an operation that began at `start` and has just ended."""
        last = self.last = self.describe(outcome, time.perf_counter() - start, error)
        if error:
            self.count_failure(operation, error)
            return last
        self.count(operation, last["route"], last["seconds"], outcome.bytes_read)
        text = "%(route)s of %(bytes_read)d bytes in %(seconds).3f s, verified: %(verified)s."
        logger.info("fastreload %s: %s", operation, text % last)
        # Direct reads leave the cache cold, and the next wake should be warm if it can be.
        if outcome.cold and 2 * outcome.bytes_read * self._local_ranks < available_bytes():
            try:
                self.prefetches = [part.prefetch() for part in outcome.cold]
            except Exception:
                logger.exception("fastreload could not refill the page cache.")
        return last

    @contextmanager
    def recording(self, operation: str) -> Iterator[Outcome]:
        """Time the block, and note the outcome that it fills in, or its error."""
        self.prefetches = []
        outcome, start = Outcome(), time.perf_counter()
        try:
            yield outcome
        except BaseException as error:
            self.note(operation, outcome, start, sentence(error))
            raise
        self.note(operation, outcome, start, None)
