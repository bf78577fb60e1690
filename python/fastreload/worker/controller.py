"""Puts one rank's models to sleep, and wakes them."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from fastreload.device import Device
from fastreload.errors import RELOAD, WakeError, sentence
from fastreload.options import Options, Restore
from fastreload.reports import Report
from fastreload.worker import load, version
from fastreload.worker.dummies import Dummies
from fastreload.worker.engine import KV_CACHE, TAGS, WEIGHTS, Engine, Role
from fastreload.worker.model import Model
from fastreload.worker.ranks import Agreed, Ranks
from fastreload.worker.recorder import Outcome, Recorder
from fastreload.worker.saves import Saves
from fastreload.worker.state import BUSY, Discarded, Incomplete, State, Valid
from fastreload.worker.version import Version
from fastreload.worker.write import Write

T = TypeVar("T")


class _Need(NamedTuple):
    """What a wake has to put back."""

    #: This rank's versions, and whether any rank has one.
    versions: list[Version]
    is_any: bool
    #: Whether every model on every rank is valid once those have been replayed.
    is_all: bool


class Controller:
    """Its methods are collective: all ranks call them in the same order, and raise `Agreed`."""

    def __init__(self, engine: Engine, options: Options, device: Device) -> None:
        self.engine, self.options, self.device = engine, options, device
        self.ranks = Ranks(engine)
        make = partial(Model, needs_baseline=options.restore is Restore.UNCHANGED)
        target = make(engine.modules[0], device, None)
        self.models = [target, *(make(module, device, target) for module in engine.modules[1:])]
        self.state = State(self.models)
        self.recorder = Recorder(engine, self.models, device.limits.local_ranks)
        self.saves = Saves(engine, options, self.models, self.state)
        #: The roles that some rank has, and those that vLLM's own `wake_up` brings back.
        self.roles = self.ranks.union(model.role for model in self.models)
        self.restored = self.saves.roles
        self.dummies = Dummies(engine, self.state, self.models)
        self._first_digests: list[str] = []
        #: Whether a wake has shown all ranks that they may serve, and no other call has begun.
        self._is_ready = False

    def finish_starting(self) -> None:
        """Call it once the models hold the weights that they begin to serve with."""
        self._first_digests = [model.digest for model in self.models]
        self.saves.prepare()

    def model_in(self, role: Role) -> Model | None:
        """Return this rank's model of that role. In a pipeline, only the last has a drafter."""
        return next((model for model in self.models if model.role is role), None)

    def check_new_weights(self) -> None:
        """Raise if some cache would go on serving what the present weights have computed."""
        if connector := self.engine.unsalted:
            raise WakeError(
                f"{connector} is not known to tell one set of weights from another, so it could "
                "serve the old ones' blocks; restart the engine with the new weights and an empty "
                "store, or use OffloadingConnector or SimpleCPUOffloadConnector."
            )

    def begin(self, *call: object) -> None:
        """Start any call but a query. An update whose caller has gone is ended first."""
        self._is_ready = False
        self.ranks.together(self.state.settle, call=call)
        operation = self.state.operation
        if operation and any(self.ranks.gather(operation.is_abandoned())):
            operation.abort("The caller of the update has gone.")

    def sleep(self, level: int, *, across_engines: bool = True) -> None:
        together = partial(self.ranks.together, across_engines=across_engines)
        start, was_mapped = time.perf_counter(), self.state.is_mapped
        level = 2 if self.options.always_level2 else level
        try:
            self.ranks.with_engines(lambda: self._begin_sleep(level), across_engines)
            saved = self.saves.save(across_engines=across_engines) if level == 2 else {}
            together(lambda: self._unmap(level, saved))
        except BaseException as error:
            self.recorder.count_failure("sleep", sentence(error))
            raise
        self.state.set_tags(TAGS)
        if was_mapped:
            self.recorder.count("sleep", level, time.perf_counter() - start)

    def wake_up(self, tags: Collection[str] | None) -> None:
        """Do what vLLM's `wake_up` asks. Waking the weights alone leaves the engine paused.

        The ranks agree three times: the weights are mapped, their bytes are right, and all resume.
        """
        waking, state, ranks = frozenset(tags or TAGS), self.state, self.ranks
        call, is_resuming = ("wake_up", sorted(waking)), state.memory.tags <= waking
        # The data-parallel engines of an MoE model share experts, so a call that can resume
        # serving needs the agreement of all. One of them may already have mapped its weights.
        is_wide = KV_CACHE in waking or KV_CACHE not in state.memory.tags
        if is_wide and self.engine.layout["data"] > 1:
            is_resuming = any(ranks.vote(lambda: is_resuming, call=call, across_engines=True))
        is_first_serving = is_resuming and state.memory.level == 2
        may_be_written = is_resuming and state.is_mapped

        def wake_weights() -> None:
            is_restoring = is_resuming or WEIGHTS in waking
            roles = self.restored if is_restoring else set()
            if not (is_resuming and self._is_ready):
                need = self._begin_wake(call, waking & {WEIGHTS}, roles, needs_idle=is_resuming)
                # A failure here does not fail the call, since a reload may follow.
                with suppress(Agreed):
                    self._finish_wake(need, mark=is_restoring)
            if is_resuming:
                self._check_ready()
            if is_first_serving:
                self.dummies.warn_of_unwritten()

        def look_back() -> None:
            for model in self.models if may_be_written else ():
                model.notice_writes()
            if is_first_serving:
                self.saves.warn_if_wasted()

        ranks.with_engines(wake_weights, is_wide)
        if is_resuming or KV_CACHE in waking:
            self._map(waking - {WEIGHTS}, look_back, lambda: None, call, across_engines=is_wide)
        if is_resuming:
            self.saves.prepare()

    def resume(self) -> None:
        """Raise unless the weights may serve."""

        def check() -> None:
            if not self._is_ready:
                need = self._begin_wake(("resume",), frozenset(), self.restored, needs_idle=True)
                with suppress(Agreed):
                    self._finish_wake(need, mark=True)
                self._check_ready()
            self._is_ready = False
            if self.engine.has_connector:
                self.ranks.together(self._notice_writes)

        self.ranks.with_engines(check)

    def wake_all(self) -> Report:
        """Bring back every model as it was, for `fastreload.wake`. The engine stays paused."""
        tags, roles = frozenset({WEIGHTS}), set(Role)
        need = self._begin_wake(("wake",), tags, roles, needs_idle=True, check=self._check_not_lost)
        self._finish_wake(need, mark=True)
        self._check_ready()
        last = self.recorder.last if need.is_any else None
        return last or self.recorder.describe(Outcome(), 0.0)

    def discard(self, tags: Collection[str], stock: Callable[[], None]) -> None:
        """Follow vLLM when it frees the KV cache alone."""
        self.begin("discard")
        self.state.set_tags(self.state.memory.tags | TAGS.intersection(tags) - {WEIGHTS})
        self.ranks.together(stock)

    def map_weights(self) -> None:
        if not self.state.is_mapped:
            self._map(frozenset({WEIGHTS}), lambda: None, lambda: None)

    def try_to_sleep(self, level: int) -> None:
        """Give back memory that was woken in vain. The recorder logs a failure."""
        with suppress(Agreed):
            self.sleep(level, across_engines=False)

    def try_to_restore(self, roles: set[Role]) -> None:
        """Restore what can be. The recorder logs a failure, and the state keeps its cause."""
        with suppress(Agreed):
            self._restore(self._find_need(frozenset(), roles, lambda: None))

    def _begin_wake(
        self,
        call: tuple[object, ...],
        tags: frozenset[str],
        roles: set[Role],
        *,
        needs_idle: bool,
        check: Callable[[], None] = lambda: None,
    ) -> _Need:
        """Do as `begin`, map these tags, and say what `roles` need, all in one agreement."""
        self._is_ready = False
        if self.state.operation:
            self.begin(*call)
        if self.state.operation and needs_idle:
            raise Agreed(BUSY)
        return self._find_need(tags, roles, check, call)

    def _find_need(
        self, tags: frozenset[str], roles: set[Role], check: Callable[[], None], call: object = None
    ) -> _Need:
        state, versions = self.state, list[Version]()
        will_be_mapped = state.is_mapped or WEIGHTS in tags

        def prepare() -> None:
            state.settle()
            check()

        def look() -> tuple[bool, bool]:
            is_all = will_be_mapped and not state.operation
            for model in self.models:
                weights = state[model]
                if will_be_mapped and model.role in roles and isinstance(weights, Discarded):
                    versions.append(version.of_sleep(model, weights))
                    is_all &= not weights.changes
                else:
                    is_all &= isinstance(weights, Valid)
            return bool(versions), is_all

        some, every = zip(*self._map(tags, prepare, look, call), strict=True)
        return _Need(versions, any(some), all(every))

    def _finish_wake(self, need: _Need, *, mark: bool) -> None:
        """With `mark`, weights that are not back get marks, so that a trainer's writes show."""
        try:
            self._is_ready = self._restore(need) and need.is_all
        finally:
            if mark and not self._is_ready:
                self.ranks.together(self.state.mark)

    def _restore(self, need: _Need) -> bool:
        """Bring back what the sleep discarded, and return whether a replay was enough."""
        if not need.is_any:
            return True
        state, wanted = self.state, [each.model for each in need.versions]
        with self.recorder.recording("wake") as outcome:
            replayed = load.make_live(need.versions, Write(self.engine, state))
            if replayed.verified:
                outcome.add(replayed)
            else:
                outcome.add(self._load_again(wanted))
                outcome.bytes_read += replayed.bytes_read
                # The rest wait for a trainer, which is no failure of the wake.
                whole = [model for model in wanted if not isinstance(state[model], Incomplete)]
                self.ranks.together(lambda: state.check_valid(whole))
        return replayed.verified

    def _check_ready(self) -> None:
        if not self._is_ready:
            self.ranks.together(self.state.check_valid)
            self._is_ready = True

    def _begin_sleep(self, level: int) -> None:
        self.begin("sleep", level)
        if self.state.operation:
            raise Agreed(BUSY)

    def _unmap(self, level: int, saved: dict[Model, Discarded]) -> None:
        memory = self.state.memory
        if self.state.is_mapped:
            for model in self.models:
                model.saver.stop()
            self.state.fall_asleep(level, saved)
            self.engine.sleep(level)
        elif memory.is_partial or memory.tags != TAGS:
            self.engine.sleep(memory.level or level)

    def _map(
        self,
        tags: frozenset[str],
        first: Callable[[], None],
        then: Callable[[], T],
        call: object = None,
        *,
        across_engines: bool = False,
    ) -> list[T]:
        """Map these tags between two steps, in one agreement. Return each rank's last result."""
        asleep = self.state.memory.tags

        def wake_up() -> T:
            first()
            if tags & asleep:
                self.state.set_tags(asleep, is_partial=True)
                self.engine.wake_up(sorted(tags & asleep))
            return then()

        try:
            results = self.ranks.vote(wake_up, call=call, across_engines=across_engines)
        except BaseException as error:
            self.recorder.count_failure("wake", sentence(error))
            raise
        if tags & asleep:
            self.engine.reconnect()
            self.state.set_tags(asleep - tags)
        return results

    def _notice_writes(self) -> None:
        """A connector's blocks outlive a sleep, in which a trainer may have written the weights."""
        for model in self.models:
            model.record()
        if [model.digest for model in self.models] != self._first_digests:
            self.check_new_weights()

    def _load_again(self, wanted: list[Model]) -> Outcome:
        """Load what no replay brought back from the checkpoint, unless that undoes an update.

        Some loaders run collectives, so a model is loaded on all ranks or on none.
        """
        state, ranks = self.state, self.ranks
        roles = ranks.union(ranks.together(lambda: [m.role for m in wanted if self._lacks(m)]))
        chosen = [model for model in self.models if model.role in roles]
        roles -= ranks.union(ranks.together(lambda: [m.role for m in chosen if self._differs(m)]))
        if not roles:
            return Outcome()
        chosen = [model for model in chosen if model.role in roles]
        write = Write(self.engine, state)
        return load.check_and_make_live(lambda: list(map(self._as_loaded, chosen)), write)

    def _as_loaded(self, model: Model) -> Version:
        """Return the version of the last load. The model's state keeps the cause of a failure."""
        weights = self.state[model]
        try:
            catalog, is_real = model.origin.as_loaded(), model.origin.is_real
            found = version.of_checkpoint(model, catalog, weights, must_match=is_real)
        except Exception as error:
            if isinstance(weights, Discarded):
                self.state.become(model, replace(weights, error=sentence(error)))
            raise
        if isinstance(weights, Valid):
            # So that a failed load leaves this rank free to try again.
            self.state.become(model, Discarded(None))
        return found

    def _lacks(self, model: Model) -> bool:
        """Whether the checkpoint could give what the model's snapshot has not."""
        if not isinstance(weights := self.state[model], Discarded):
            return False
        snapshot = weights.snapshot
        return not snapshot or bool(snapshot.image and not snapshot.image.is_sound())

    def _differs(self, model: Model) -> bool:
        """Whether the weights should be other than the checkpoint's."""
        weights = self.state[model]
        if isinstance(weights, Valid):
            model.record()
        is_known = isinstance(weights, Valid) or (
            isinstance(weights, Discarded) and not weights.written
        )
        return model.is_updated or not is_known

    def _check_not_lost(self) -> None:
        for model in filter(self.state.is_lost, self.models):
            raise WakeError(
                f"The sleep discarded an update to the {model.role}, which a wake would undo; "
                f"write it again, or go back to the checkpoint with {RELOAD}."
            )
