"""Puts one rank's models to sleep, and wakes them."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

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
from fastreload.worker.state import Discarded, Incomplete, State, Valid
from fastreload.worker.version import Version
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
        self.dummies = Dummies(engine, self.state, self.models)
        self._first_digests: list[str] = []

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
            if self.engine.has_connector:
                self.ranks.together(self._notice_writes)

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
        wanted = {
            m: w for m in self.models if m.role in roles and isinstance(w := state[m], Discarded)
        }
        if not (state.is_mapped and self.ranks.union(model.role for model in wanted)):
            return None
        with self.recorder.recording("wake") as outcome:
            versions = self.ranks.together(lambda: [version.of_sleep(*w) for w in wanted.items()])
            replayed = load.make_live(versions, Write(self.engine, state))
            if replayed.verified:
                outcome.add(replayed)
            else:
                outcome.add(self._load_again(list(wanted)))
                outcome.bytes_read += replayed.bytes_read
                # The rest wait for a trainer, which is no failure of the wake.
                whole = [model for model in wanted if not isinstance(state[model], Incomplete)]
                self.ranks.together(lambda: state.check_valid(whole))
        return self.recorder.last

    def _begin_sleep(self, level: int) -> None:
        self.begin("sleep", level)
        self.ranks.together(self.state.check_idle)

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

    def _check_nothing_lost(self) -> None:
        self.state.check_idle()
        for model in filter(self.state.is_lost, self.models):
            raise WakeError(
                f"The sleep discarded an update to the {model.role}, which a wake would undo; "
                f"write it again, or go back to the checkpoint with {RELOAD}."
            )
