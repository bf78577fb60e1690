"""Whether a rank may serve. All that decides it is data here, and only `State` assigns it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from fastreload.errors import RELOAD, WakeError, some
from fastreload.restore import shared
from fastreload.restore.marks import Marks
from fastreload.restore.parts import Changes
from fastreload.restore.snapshot import Snapshot
from fastreload.restore.trace import Regions, View
from fastreload.worker.engine import TAGS, WEIGHTS
from fastreload.worker.model import Model

UNMAPPED = 'The weights are asleep; call wake_up(tags=["weights"]) first.'
BUSY = "An update is being written; finish it first."
#: No write has this region, so to repair it is to write all of a parameter.
ALL = {View((), (), -1): 0}


@dataclass(frozen=True)
class Valid:
    """The weights are whole."""


@dataclass(frozen=True)
class Discarded:
    """A level-2 sleep has freed them. The model's digests say what they were."""

    snapshot: Snapshot | None
    marks: Marks | None = None
    #: The storages that a trainer is known to have written since.
    written: frozenset[int] = frozenset()
    #: Why the last attempt to bring them back failed.
    error: str | None = None
    #: What a trainer had changed, if the snapshot leaves that out.
    changes: Changes | None = None


@dataclass(frozen=True)
class Incomplete:
    """They are back, but for what a trainer had changed. Marks stand in its place."""

    changes: Changes
    marks: Marks


@dataclass(frozen=True)
class Damaged:
    """A write stopped half way."""

    error: str
    #: The regions that it reached, if the rest is known to be good.
    to_repair: Regions | None = None
    marks: Marks | None = None


@dataclass(frozen=True)
class Writing:
    before: Valid | Discarded | Incomplete | Damaged
    #: The regions written so far, or `None` if they may be any.
    written: Regions | None


Weights = Valid | Discarded | Incomplete | Damaged | Writing

#: What each kind of weights may become.
TRANSITIONS: dict[type, tuple[type, ...]] = {
    Valid: (Discarded, Writing),
    Discarded: (Valid, Discarded, Incomplete, Damaged, Writing),
    Incomplete: (Valid, Discarded, Incomplete, Writing),
    Damaged: (Valid, Damaged, Writing),
    Writing: (Valid, Discarded, Incomplete, Damaged, Writing),
}


@dataclass(frozen=True)
class Memory:
    """Which of vLLM's tags are asleep. With none, the rank is awake."""

    tags: frozenset[str] = frozenset()
    level: int | None = None
    #: Whether a sleep or a wake failed, and so may have left some of them mapped.
    is_partial: bool = False


class Operation(Protocol):
    """A write that spans several calls: an update, or vLLM's weight transfer."""

    def is_abandoned(self) -> bool: ...
    def abort(self, error: str) -> None: ...


class State:
    def __init__(self, models: Iterable[Model]) -> None:
        self._weights: dict[Model, Weights] = dict.fromkeys(models, Valid())
        self._memory = Memory()
        self._operation: Operation | None = None
        self._last_caller: list[str] | None = None

    def __getitem__(self, model: Model) -> Weights:
        return self._weights[model]

    @property
    def memory(self) -> Memory:
        return self._memory

    @property
    def operation(self) -> Operation | None:
        return self._operation

    @property
    def is_mapped(self) -> bool:
        return WEIGHTS not in self._memory.tags

    def become(self, model: Model, new: Weights) -> None:
        old = self._weights[model]
        if not (self.is_mapped and type(new) in TRANSITIONS[type(old)]):
            names = type(old).__name__, type(new).__name__
            raise AssertionError(f"The {model.role} cannot go from {' to '.join(names)} now.")
        self._weights[model] = new

    def open(self, operation: Operation) -> None:
        self.check_idle()
        self._operation = operation

    def close(self, caller: list[str] | None = None) -> None:
        self._operation, self._last_caller = None, caller

    @property
    def is_updating(self) -> bool:
        """Whether a write is open, or the last update's caller has yet to resume the engine."""
        return bool(self._operation or (self._last_caller and shared.exists(*self._last_caller)))

    def fall_asleep(self, level: int, saved: dict[Model, Discarded]) -> None:
        """Call it before vLLM's sleep, which may have freed the memory even if it fails."""
        self.check_idle()
        if level == 2:
            for model, weights in self._weights.items():
                self.become(model, _discarded(weights, saved.get(model)))
        self._memory = Memory(TAGS, level, is_partial=True)

    def set_tags(self, tags: frozenset[str], *, is_partial: bool = False) -> None:
        self._memory = Memory(tags, self._memory.level, is_partial) if tags else Memory()

    def settle(self, *models: Model) -> None:
        """Take in what a trainer has written behind our back, to these models or to all."""
        for model in models or self._weights:
            if (seen := self.seen(model)) is not self._weights[model]:
                self.become(model, seen)

    def forget_marks(self, model: Model) -> None:
        """Call it before a replay of discarded weights, which writes over the marks."""
        if isinstance(weights := self._weights[model], Discarded):
            self.become(model, replace(weights, marks=None))

    def note_replay(self, model: Model, problem: str | None) -> None:
        """Take in that a replay has put back what a sleep discarded, or why it has not."""
        weights = self._weights[model]
        assert isinstance(weights, Discarded)
        if problem:
            self.become(model, replace(weights, error=problem))
        elif changes := weights.changes:
            changes = changes.outside(weights.written)
            self.become(model, Incomplete(changes, model.mark_changes(changes)))
            self.settle(model)
        else:
            self.become(model, Valid())

    def mark(self) -> None:
        """Put marks in weights that hold nothing of worth, so that a trainer's writes show."""
        for model, weights in self._weights.items() if self.is_mapped else ():
            if isinstance(weights, Discarded) and not weights.marks:
                self.become(model, replace(weights, marks=model.mark(weights.written)))
            elif isinstance(weights, Damaged) and not weights.marks and weights.to_repair is None:
                self.become(model, replace(weights, marks=model.mark(())))

    def seen(self, model: Model) -> Weights:
        """Return what `settle` would make of the model's weights, and change nothing."""
        weights = self._weights[model]
        if isinstance(weights, Valid | Writing) or not (weights.marks and self.is_mapped):
            return weights
        unwritten, touched = weights.marks.check()
        if not unwritten:
            return Valid()
        if isinstance(weights, Incomplete):
            return replace(weights, changes=weights.changes.outside(touched - unwritten))
        return replace(weights, written=touched) if isinstance(weights, Discarded) else weights

    def is_lost(self, model: Model) -> bool:
        """Whether the sleep has discarded an update that nothing can bring back."""
        weights = self._weights[model]
        return isinstance(weights, Discarded) and not weights.snapshot and model.is_updated

    def refusal(self) -> str | None:
        """Say why these weights must not run a request."""
        if not self.is_mapped:
            return UNMAPPED
        return next(filter(None, map(self.problem, self._weights)), None)

    def problem(self, model: Model) -> str | None:
        weights = self.seen(model)
        if isinstance(weights, Valid):
            return None
        if isinstance(weights, Writing):
            return BUSY
        unwritten, touched = weights.marks.check() if weights.marks else ((), ())
        names = model.storages.names_in(sorted(unwritten))
        what = f"{model.role} tensor {some(names)}" if names else f"the {model.role}'s weights"
        if isinstance(weights, Incomplete):
            return (
                f"Nothing has written {what} since the level-2 sleep. A trainer had changed it, "
                'and restore="unchanged" saves no change; write it again, and then wake again.'
            )
        if weights.error and not touched:
            return weights.error + model.caution
        since = "a load failed" if isinstance(weights, Damaged) else "the level-2 sleep"
        lost = f"The sleep discarded an update to the {model.role}. " * self.is_lost(model)
        if isinstance(weights, Discarded) and weights.error:
            lost += f"{weights.error} "
        return (
            f"{lost}Nothing has written {what} since {since}; write them, or make "
            f"{RELOAD}, and then wake again.{model.caution}"
        )

    def check_mapped(self) -> None:
        if not self.is_mapped:
            raise WakeError(UNMAPPED)

    def check_valid(self, models: Iterable[Model] | None = None) -> None:
        self.check_mapped()
        for problem in filter(None, map(self.problem, self._weights if models is None else models)):
            raise WakeError(problem)

    def check_idle(self) -> None:
        if self._operation:
            raise WakeError(BUSY)


def _discarded(weights: Weights, saved: Discarded | None) -> Weights:
    """What a level-2 sleep makes of `weights`."""
    if isinstance(weights, Damaged):
        return Damaged(weights.error)
    if isinstance(weights, Discarded) and weights.written:
        # Putting back what the sleep before saved would silently undo these writes.
        return Damaged("A sleep discarded weights that were half written; write them all.")
    if isinstance(weights, Discarded):
        return Discarded(weights.snapshot, changes=weights.changes)
    return saved or Discarded(None)


def to_repair(model: Model, weights: Weights) -> Regions | None:
    """Return the regions whose old values are gone, or `None` if all are."""
    weights = weights.before if isinstance(weights, Writing) else weights
    if isinstance(weights, Damaged):
        return weights.to_repair
    if isinstance(weights, Incomplete):
        found = dict.fromkeys(model.storages.names_in(weights.changes.storages), ALL)
        for name, view in filter(None, (part.region for part in weights.changes.parts)):
            found.setdefault(name, {})[view] = 0
        return found
    return {} if isinstance(weights, Valid) else None
