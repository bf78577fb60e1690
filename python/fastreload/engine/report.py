"""What a restore or a reload did, as the JSON that callers get."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import psutil
from vllm.logger import init_logger

from fastreload import _core
from fastreload.errors import sentence

if TYPE_CHECKING:
    from fastreload.engine.model import Model

logger = init_logger("vllm.fastreload")

Report = dict[str, Any]


@dataclass
class Outcome:
    #: "replay" or "stream", or `None` if there was nothing to do.
    route: str | None = None
    verified: bool = False
    bytes_read: int = 0
    #: What was read past the page cache.
    cold: list[_core.Catalog | _core.Plan] = field(default_factory=list)

    def add(self, other: "Outcome") -> None:
        if other.route or other.verified:
            self.verified = other.verified and (self.verified or not self.route)
            self.route = other.route
            self.bytes_read += other.bytes_read
            self.cold += other.cold


@dataclass
class Totals:
    """One kind of operation, since start-up."""

    #: For each route or sleep level: a count, the seconds and the bytes.
    done: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: int = 0

    def add(self, kind: object, seconds: float, nbytes: int = 0) -> None:
        sums = self.done.setdefault(str(kind), {"count": 0, "seconds": 0.0, "bytes": 0})
        for key, amount in (("count", 1), ("seconds", seconds), ("bytes", nbytes)):
            sums[key] += amount


class Reports:
    def __init__(self, identity: Report, models: list["Model"], local_ranks: int) -> None:
        self._identity, self._models, self._local_ranks = identity, models, local_ranks
        self.last: Report | None = None
        #: The route by which the weights last arrived.
        self.last_route: str | None = None
        self.totals = {name: Totals() for name in ("sleep", "wake", "reload", "update")}
        #: Reads that are filling the page cache. Dropping one stops it.
        self.prefetches: list[_core.Prefetch] = []

    def make(self, error: str | None = None, **fields: Any) -> Report:
        models = {model.role: model.summary() for model in self._models}
        return {"ok": not error, "error": error, **self._identity, "models": models, **fields}

    @contextmanager
    def recording(self, operation: str, start: float | None = None) -> Iterator[Outcome]:
        """Times the block, and makes `last` of the outcome that it fills in, or of its error."""
        self.prefetches = []
        outcome, error, start = Outcome(), None, start or time.perf_counter()
        try:
            yield outcome
        except Exception as raised:
            error = sentence(raised)
            raise
        finally:
            self.last = self.make(
                error,
                route=outcome.route,
                verified=outcome.verified and not error,
                seconds=round(time.perf_counter() - start, 6),
                bytes_read=outcome.bytes_read,
            )
            if error:
                self.totals[operation].failures += 1
                logger.error("fastreload's %s failed: %s", operation, error)
        self.last_route = outcome.route
        self.totals[operation].add(outcome.route, self.last["seconds"], outcome.bytes_read)
        logger.info(
            "fastreload %(operation)s: %(route)s of %(bytes_read)d bytes in %(seconds).3f s, "
            "verified: %(verified)s.",
            self.last | {"operation": operation},
        )
        # Direct reads leave the cache cold, and the next wake should be warm if it can be.
        if (
            outcome.cold
            and 2 * outcome.bytes_read * self._local_ranks < psutil.virtual_memory().available
        ):
            self.prefetches = [part.prefetch() for part in outcome.cold]
