"""What a server's engines are doing, taken together."""

from dataclasses import dataclass
from enum import Enum

from fastreload.reports import Live, Report, Sighting
from fastreload.restore.shared import key
from fastreload.worker.engine import TAGS
from fastreload.worker.state import BUSY


class State(Enum):
    SERVING = "serving"
    DRAINING = "draining"
    PAUSED = "paused"
    ASLEEP = "asleep"
    WAKING = "waking"
    FAILED = "failed"


@dataclass(frozen=True)
class View:
    #: One for each data-parallel engine.
    engines: list[Sighting]

    @property
    def ranks(self) -> list[Report]:
        return [rank for engine in self.engines for rank in engine["ranks"]]

    def live(self, name: str) -> Live:
        """Describe the weights that the engines have, or will wake with."""
        digests = [model["digest"] for rank in self.ranks for model in rank["models"].values()]
        path = self.ranks[0]["models"]["target"]["checkpoint"]
        return Live(name=name, path=path, digest=key(digests)[:12])

    @property
    def state(self) -> State:
        if any(engine["is_draining"] for engine in self.engines):
            return State.DRAINING
        if self.failure:
            return State.FAILED
        if self.is_asleep:
            return State.ASLEEP
        return State.PAUSED if any(e["is_paused"] for e in self.engines) else State.SERVING

    @property
    def failure(self) -> str | None:
        """Why weights that have their memory may not serve, unless they only await a trainer."""
        for rank in self.ranks:
            is_damaged = any(model["state"] == "failed" for model in rank["models"].values())
            has_failed = is_damaged or (rank["last"] is not None and not rank["last"]["ok"])
            if has_failed and rank["mapped"] and rank["refusal"] not in (None, BUSY):
                return rank["refusal"]
        return None

    @property
    def is_asleep(self) -> bool:
        """Whether any memory is."""
        return any(engine["tags"] for engine in self.engines)

    @property
    def has_half_answers(self) -> bool:
        return any(engine["has_half_answers"] for engine in self.engines)

    @property
    def is_off_device(self) -> bool:
        """Whether all the memory of all engines is asleep."""
        return all(TAGS.issubset(engine["tags"]) for engine in self.engines)

    @property
    def level(self) -> int:
        """The lightest level at which a rank sleeps, or 2 if none does."""
        return min(rank["level"] or 2 for rank in self.ranks)

    @property
    def is_stuck(self) -> bool:
        """Whether requests are frozen, with no whole weights to finish with."""
        engines = (engine for engine in self.engines if engine["has_requests"])
        return any(rank["refusal"] for engine in engines for rank in engine["ranks"])

    @property
    def weight_bytes(self) -> int:
        return sum(model["bytes"] for rank in self.ranks for model in rank["models"].values())
