"""Puts one rank's models to sleep, and wakes them."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fastreload.device import Device
from fastreload.errors import WakeError, sentence
from fastreload.options import Options, Restore
from fastreload.reports import Report
from fastreload.restore import snapshot as snapshots
from fastreload.worker import load
from fastreload.worker.dummies import Dummies
from fastreload.worker.engine import KV_CACHE, TAGS, WEIGHTS, Engine, Role
from fastreload.worker.model import Model
from fastreload.worker.ranks import Agreed, Ranks
from fastreload.worker.recorder import Outcome, Recorder, Route
from fastreload.worker.saves import Saves
from fastreload.worker.state import Discarded, Incomplete, State, Valid
from fastreload.worker.write import Write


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
        self.dummies = Dummies(
            engine, self.state, [m for m in self.models if m.role in self.restored]
        )

    def begin(self, *call: object) -> None:
        """Start any call but a query. An update whose caller has gone is ended first."""
        self.ranks.together(self.state.settle, call=call)
        operation = self.state.operation
        if operation and any(self.ranks.gather(operation.is_abandoned())):
            operation.abort("The caller of the update has gone.")

    def sleep(self, level: int, *, across_engines: bool = True) -> None:
        together = partial(self.ranks.together, across_engines=across_engines)
        start, was_mapped = time.perf_counter(), self.state.is_mapped
        level = 2 if self.options.always_level2 else level
        try:
            together(lambda: self._begin_sleep(level))
            saved = self.saves.save(across_engines=across_engines) if level == 2 else {}
            together(lambda: self._unmap(level, saved))
        except BaseException as error:
            self.recorder.count_failure("sleep", sentence(error))
            raise
        self.state.set_tags(TAGS)
        if was_mapped:
            self.recorder.count("sleep", level, time.perf_counter() - start)

    def wake_up(self, tags: Collection[str] | None) -> None:
        """Do what vLLM's `wake_up` asks. Waking the weights alone leaves the engine paused."""
        waking, state = frozenset(tags or TAGS), self.state
        # Engines that run each other's tokens resume together, or not at all.
        # Only what they change together may decide this, and one may have mapped its weights.
        is_wide = KV_CACHE in waking or KV_CACHE not in state.memory.tags
        together = partial(self.ranks.together, across_engines=is_wide)
        together(lambda: self.begin("wake_up", sorted(waking)))
        is_resuming = any(self.ranks.gather(state.memory.tags <= waking, across_engines=is_wide))
        if WEIGHTS in waking:
            together(self.map_weights)
        if is_resuming:
            together(self._get_ready)
            together(self._advise)
        elif WEIGHTS in waking:
            # This does not fail the call, since a reload may follow.
            self.try_to_restore(self.restored)
        if rest := waking - {WEIGHTS}:
            self._map(rest, across_engines=is_wide)
        if is_resuming:
            self.saves.prepare()

    def resume(self) -> None:
        """Raise unless the weights may serve."""

        def check() -> None:
            self.begin("resume")
            self._get_ready()

        self.ranks.together(check, across_engines=True)

    def wake_all(self) -> Report:
        """Bring back every model as it was, for `fastreload.wake`. The engine stays paused."""
        self.begin("wake")
        self.ranks.together(self._check_nothing_lost)
        self.map_weights()
        try:
            report = self._restore(set(Role))
        finally:
            self.ranks.together(self.state.mark)
        self.ranks.together(self.state.check_valid)
        return report or self.recorder.describe(Outcome(), 0.0)

    def discard(self, tags: Collection[str], stock: Callable[[], None]) -> None:
        """Follow vLLM when it frees the KV cache alone."""
        self.begin("discard")
        self.state.set_tags(self.state.memory.tags | TAGS.intersection(tags) - {WEIGHTS})
        self.ranks.together(stock)

    def map_weights(self) -> None:
        if not self.state.is_mapped:
            self._map(frozenset({WEIGHTS}), across_engines=False)

    def try_to_sleep(self, level: int) -> None:
        """Give back memory that was woken in vain. The recorder logs a failure."""
        with suppress(Agreed):
            self.sleep(level, across_engines=False)

    def try_to_restore(self, roles: set[Role], *, mark: bool = True) -> None:
        """Restore what can be. The recorder logs a failure, and the state keeps its cause."""
        try:
            with suppress(Agreed):
                self._restore(roles)
        finally:
            if mark:
                self.ranks.together(self.state.mark)

    def _restore(self, roles: set[Role]) -> Report | None:
        """Bring back what the sleep discarded, except what someone has written since."""
        state = self.state
        wanted = [m for m in self.models if m.role in roles and isinstance(state[m], Discarded)]
        if not (state.is_mapped and self.ranks.union(model.role for model in wanted)):
            return None
        with self.recorder.recording("wake") as outcome:
            self.ranks.together(lambda: self._replay(wanted, outcome))
            self._stream_back(wanted, outcome)
            # The rest wait for a trainer, which is no failure of the wake.
            whole = [model for model in wanted if not isinstance(state[model], Incomplete)]
            self.ranks.together(lambda: state.check_valid(whole))
        return self.recorder.last

    def _begin_sleep(self, level: int) -> None:
        self.begin("sleep", level)
        self.ranks.together(self.state.check_idle)
        if level == 2 and self.state.is_mapped:
            self.dummies.fill()

    def _advise(self) -> None:
        if self.state.memory.level == 2:
            self.dummies.warn_of_unwritten()
            self.saves.warn_if_wasted()

    def _unmap(self, level: int, saved: dict[Model, Discarded]) -> None:
        memory = self.state.memory
        if self.state.is_mapped:
            for model in self.models:
                model.saver.stop()
            self.state.fall_asleep(level, saved)
            self.engine.sleep(level)
        elif memory.is_partial or memory.tags != TAGS:
            self.engine.sleep(memory.level or level)

    def _map(self, tags: frozenset[str], *, across_engines: bool) -> None:
        asleep = self.state.memory.tags

        def wake_up() -> None:
            if tags & asleep:
                self.engine.wake_up(sorted(tags & asleep))

        self.state.set_tags(asleep, is_partial=True)
        try:
            self.ranks.together(wake_up, across_engines=across_engines)
        except BaseException as error:
            self.recorder.count_failure("wake", sentence(error))
            raise
        self.state.set_tags(asleep - tags)

    def _get_ready(self) -> None:
        self.ranks.together(self.state.check_idle)
        self.try_to_restore(self.restored)
        self.ranks.together(self.state.check_valid)

    def _replay(self, wanted: list[Model], outcome: Outcome) -> None:
        state, chosen = self.state, {}
        for model in wanted:
            weights = state[model]
            if isinstance(weights, Discarded) and weights.snapshot:
                unwritten, _ = weights.marks.check() if weights.marks else ((), ())
                # A storage that is half written can be neither kept nor put back.
                if weights.written.isdisjoint(unwritten):
                    chosen[model] = weights, weights.snapshot.without(weights.written)
                    state.become(model, replace(weights, marks=None))
        if not chosen:
            return
        done = snapshots.restore([snapshot for _, snapshot in chosen.values()], self.device)
        outcome.add(Outcome(Route.REPLAY, True, done.bytes_read, [*done.cold]))
        for (model, (weights, _)), problem in zip(chosen.items(), done.problems, strict=True):
            if problem:
                state.become(model, replace(weights, marks=None, error=problem))
            elif changes := weights.changes:
                changes = changes.outside(weights.written)
                state.become(model, Incomplete(changes, model.mark_changes(changes)))
                state.settle(model)
            else:
                state.become(model, Valid())

    def _stream_back(self, wanted: list[Model], outcome: Outcome) -> None:
        """Load what no replay brought back from the checkpoint, unless that undoes an update.

        Some loaders run collectives, so a model is streamed on all ranks or on none.
        """
        state, ranks = self.state, self.ranks
        if not any(ranks.gather(any(isinstance(state[m], Discarded) for m in wanted))):
            return
        roles = ranks.union(ranks.together(lambda: [m.role for m in wanted if self._lacks(m)]))
        chosen = [model for model in self.models if model.role in roles]
        roles -= ranks.union(ranks.together(lambda: [m.role for m in chosen if self._differs(m)]))
        if not roles:
            return
        chosen = [model for model in chosen if model.role in roles]
        jobs = ranks.together(lambda: [self._job(model) for model in chosen])
        for model in chosen:
            if isinstance(state[model], Valid):
                # So that a failed load leaves this rank free to try again.
                state.become(model, Discarded(None))
        outcome.add(load.run(jobs, Write(self.engine, state), may_replay=True))

    def _job(self, model: Model) -> load.Job:
        try:
            return load.Job(model, model.origin.as_loaded(), model.origin.is_real)
        except Exception as error:
            if isinstance(weights := self.state[model], Discarded):
                self.state.become(model, replace(weights, error=sentence(error)))
            raise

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

    def _check_nothing_lost(self) -> None:
        self.state.check_idle()
        for model in filter(self.state.is_lost, self.models):
            raise WakeError(
                f"The sleep discarded an update to the {model.role}, which a wake would undo; "
                "write it again, or call fastreload_reload to go back to the checkpoint."
            )
