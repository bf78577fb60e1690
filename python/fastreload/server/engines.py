"""A server's engines: what they say of themselves, and the calls that it makes on them."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import psutil

from fastreload.checkpoint import shelf
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.client.steps import Steps, attempt, call, reset_caches, run_async, wake_steps
from fastreload.engine import processes
from fastreload.engine.frontend import Frontend
from fastreload.engine.guard import OBSERVE
from fastreload.errors import Error, WakeError
from fastreload.machine import available_bytes
from fastreload.reports import Footprint, Report, Sighting
from fastreload.restore.shared import key
from fastreload.server.calls import Weights
from fastreload.worker.engine import TAGS
from fastreload.worker.state import BUSY

logger = logging.getLogger("vllm.fastreload")

T = TypeVar("T")

#: vLLM passes on only the text of a worker's error. torch, its allocator and CUDA each spell it so.
_OUT_OF_MEMORY = re.compile("out.?of.?memory|of free device memory", re.IGNORECASE)
#: A call on an engine that has died never returns, so its caller looks for that this often.
_WATCH_SECONDS = 0.25


class OutOfMemory(WakeError):
    """Another process has the memory that a wake needs."""


class MixedWeights(WakeError):
    """Only some of the data-parallel engines have taken the new weights."""


class State(Enum):
    """What a server is doing. `docs/reference.md` describes each."""

    SERVING = "serving"
    DRAINING = "draining"
    PAUSED = "paused"
    ASLEEP = "asleep"
    WAKING = "waking"
    FAILED = "failed"


@dataclass(frozen=True)
class EngineStatus:
    """What a server's data-parallel engines have said, taken together."""

    state: State
    #: Those of vLLM's tags that are asleep in any engine, and whether no engine has any memory.
    tags: frozenset[str] = frozenset()
    is_off_device: bool = False
    #: The lightest level at which a rank sleeps, or 2 if none does.
    level: int = 2
    #: Why weights that have their memory may not serve, unless they only await a trainer.
    failure: str | None = None
    #: Whether some weights are a trainer's, which no checkpoint holds.
    is_trained: bool = False
    has_requests: bool = False
    sightings: list[Sighting] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, engines: list[Sighting]) -> "EngineStatus":
        ranks = [rank for engine in engines for rank in engine["ranks"]]
        failure = next(filter(None, map(_failure, ranks)), None)
        tags = frozenset(tag for engine in engines for tag in engine["tags"])
        states = {
            State.DRAINING: any(engine["is_draining"] for engine in engines),
            State.FAILED: failure,
            State.ASLEEP: tags,
            State.PAUSED: any(engine["is_paused"] for engine in engines),
        }
        # A load or a failed wake maps memory before vLLM's tags say so.
        has_memory = any(rank["mapped"] or rank["partial"] for rank in ranks)
        return cls(
            next((state for state, is_so in states.items() if is_so), State.SERVING),
            tags,
            all(TAGS.issubset(engine["tags"]) for engine in engines) and not has_memory,
            min(rank["level"] or 2 for rank in ranks),
            failure,
            any(model["updated"] for rank in ranks for model in rank["models"].values()),
            any(engine["has_requests"] for engine in engines),
            engines,
        )

    @property
    def ranks(self) -> list[Report]:
        return [rank for engine in self.sightings for rank in engine["ranks"]]

    @property
    def path(self) -> str:
        """The target's checkpoint, with links followed."""
        return self.ranks[0]["models"]["target"]["checkpoint"]

    @property
    def digest(self) -> str:
        """A short name for the weights that the engines have, or will wake with."""
        return key([m["digest"] for rank in self.ranks for m in rank["models"].values()])[:12]

    @property
    def footprints(self) -> dict[str, Footprint]:
        return {name: each for rank in self.ranks for name, each in rank["footprints"].items()}


def _failure(rank: Report) -> str | None:
    is_damaged = any(model["state"] == "failed" for model in rank["models"].values())
    has_failed = is_damaged or (rank["last"] is not None and not rank["last"]["ok"])
    return rank["refusal"] if has_failed and rank["mapped"] and rank["refusal"] != BUSY else None


class Engines:
    """Each call reaches all engines, and raises `WakeError` if it fails or an engine dies.

    A call that is cancelled is carried out all the same.
    """

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._client = frontend, frontend.engine_client
        #: It reads the next checkpoint for as long as it is kept here.
        self._prefetch: object = None

    @property
    def have_ended(self) -> bool:
        return self._frontend.has_ended

    async def watching(self, work: Awaitable[T], why_not: Callable[[], str | None] = str) -> T:
        """Wait for work that needs the engines, while they live and `why_not` gives no reason."""
        task = asyncio.ensure_future(work)
        while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
            if why := "Its engine has ended." if self.have_ended else why_not():
                task.cancel()
                raise WakeError(f"The server cannot serve: {why}")
        return task.result()

    async def look(self, *, asks_workers: bool = False) -> EngineStatus:
        client = self._client
        found = await self._one(lambda: client.collective_rpc(OBSERVE, args=(asks_workers,)))
        return EngineStatus.of(found)

    async def abort(self) -> None:
        await self._one(lambda: self._client.sleep(0, "abort"))

    async def sleep(self, was: EngineStatus, level: int, *, may_fall_back: bool) -> None:
        """A KV connector keeps its blocks, since the same weights will return."""
        if not self._frontend.can_sleep:
            raise WakeError("This engine cannot sleep; start it with --enable-sleep-mode.")
        if level > was.level:
            # Only weights that are on the device can be saved, and their host copy then freed.
            await self._one(lambda: self._client.wake_up(["weights"]))
        # Requests that are frozen, with no whole weights to finish with, would never end.
        frozen = (rank for e in was.sightings if e["is_running"] for rank in e["ranks"])
        mode = "abort" if any(rank["refusal"] for rank in frozen) else "wait"
        try:
            await self._one(lambda: self._client.sleep(level, mode, reset_connector=False))
        except WakeError as error:
            logger.error("fastreload could not sleep at level %d: %s", level, error)
            nbytes = sum(m["bytes"] for rank in was.ranks for m in rank["models"].values())
            if not (may_fall_back and level == 2 and nbytes < available_bytes() // 2):
                raise
            await self._one(lambda: self._client.sleep(1, mode, reset_connector=False))

    async def wake(self) -> Report:
        return await self._run(wake_steps(self._client))

    async def prefetch(self, weights: Weights | None = None) -> Report:
        """With no `weights`, read what the next wake needs."""
        if not weights:
            return await self._run(call(self._client, "fastreload_prefetch"))
        place = Location(Path(weights.place))
        with suppress(Error):  # The load will say what is wrong with the files.
            self._prefetch = await asyncio.to_thread(lambda: Catalog([place]).core.prefetch())
        return await self._run(call(self._client, "fastreload_status"))

    async def check(self, place: str | None = None) -> Report:
        """Raise unless a checkpoint fits. By default it is what the model's path holds now."""
        return await self._run(call(self._client, "_fastreload_check_roll_out", place=place))

    async def load(self, weights: Weights, *, is_switch: bool) -> Report:
        """Pause the engines, which may be asleep, and load what `check` has passed."""
        self._prefetch = None
        await _check_unchanged(weights)
        await self._one(lambda: self._client.sleep(0, "wait"))
        try:
            report = await self._load(weights, is_switch)
        except OutOfMemory:
            if not is_switch:
                raise
            # Layers that a kernel repacks may need the KV cache's memory.
            report = await self._load(weights, is_switch=False)
        await _check_unchanged(weights)
        return report

    async def _load(self, weights: Weights, is_switch: bool) -> Report:
        if not is_switch:
            await self._run(reset_caches(self._client))
        method = "_fastreload_switch" if is_switch else "_fastreload_roll_out"
        try:
            return await self._run(call(self._client, method, place=weights.place))
        except WakeError as error:
            if error.report and any(rank["ok"] for rank in error.report["ranks"]):
                text = f"Only some engines took the new weights; reload again. {error}"
                raise MixedWeights(text, error.report) from error
            raise

    def disk_bytes(self, status: EngineStatus) -> int:
        return processes.disk_bytes(_processes(status))

    def kill(self, status: EngineStatus) -> None:
        processes.kill(_processes(status))

    async def _one(self, action: Callable[[], Any]) -> Any:
        return await self._run(attempt(action))

    async def _run(self, steps: Steps) -> Report:
        try:
            return await self.watching(run_async(steps))
        except WakeError as error:
            if _OUT_OF_MEMORY.search(str(error)):
                raise OutOfMemory(str(error), error.report) from error
            raise


def stamp_of(place: Path, found: shelf.Stamp | None = None) -> str:
    return key(list((found or shelf.stamp(place)).files))


async def _check_unchanged(weights: Weights) -> None:
    """The check of a checkpoint, and its settings, hold only for the files that it had then."""
    if weights.stamp and weights.stamp != await asyncio.to_thread(stamp_of, Path(weights.place)):
        raise WakeError(f"{weights.place!r} has changed since it was asked for; try again.")


def _processes(status: EngineStatus) -> list[psutil.Process]:
    """Find the engines' cores and workers, as far as they are on this host and of this server."""
    found = []
    with suppress(psutil.Error):
        own = psutil.Process()
        for core in (psutil.Process(engine["pid"]) for engine in status.sightings):
            if core.ppid() in (own.pid, own.ppid()):
                found += [core, *core.children(recursive=True)]
    return found
