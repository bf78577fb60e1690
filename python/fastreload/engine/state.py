"""The worker's state machine: what a sleep and a wake do to each model's weights."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vllm.model_executor.model_loader.utils import get_draft_load_config

from fastreload import device as devices
from fastreload.engine import releases, replay, stream
from fastreload.engine.model import Model, State
from fastreload.engine.options import LOAD_FORMAT, Options
from fastreload.engine.origin import Origin
from fastreload.engine.ranks import Agreed, Ranks
from fastreload.engine.report import Outcome, Reports
from fastreload.errors import WakeError
from fastreload.restore.attributes import Attributes

if TYPE_CHECKING:
    from fastreload.engine.update import Update

_TAGS = frozenset({"weights", "kv_cache"})
_REPLAYED = {"all": ("target", "draft"), "draft": ("draft",)}
_BUSY = "An update is being written; finish it first."
UNMAPPED = 'The weights are asleep; call wake_up(tags=["weights"]) first.'


class Weights:
    """Every rank makes the same calls here, and every failure is an `Agreed` one."""

    def __init__(self, worker: Any, since_ns: int) -> None:
        config, load_config = worker.vllm_config, worker.load_config
        is_format = load_config.load_format == LOAD_FORMAT
        self.worker, self.ranks = worker, Ranks(config)
        self.options = Options.parse(load_config.model_loader_extra_config if is_format else {})
        self.device = devices.choose(worker.device, self.options.limits(config))

        origin = Origin.find(worker.get_model(), config.model_config, load_config, since_ns)
        self.models = [Model(worker, self.device, origin)]
        if (drafter := worker.get_draft_model()) is not None:
            draft_config = config.speculative_config.draft_model_config
            origin = Origin.find(drafter, draft_config, get_draft_load_config(config), since_ns)
            self.models.append(Model(worker, self.device, origin, target=self.models[0]))
        speculative = config.speculative_config
        #: Whether the drafter's weights lie in the target's checkpoint.
        self.is_mtp = speculative is not None and (
            (speculative.method, speculative.model) == ("mtp", config.model_config.model)
        )
        self.has_drafter = bool(self.ranks.union([m.role for m in self.models[1:]]))
        identity = {"engine": config.parallel_config.data_parallel_index, "rank": worker.rank}
        self.reports = Reports(identity, self.models, self.options.limits(config).local_ranks)
        losing = [] if releases.sleep_keeps_attributes(worker) else self.models
        self._attributes = Attributes((model.module for model in losing), worker.device)

        #: The roles that vLLM's own `wake_up` brings back.
        self._replayed = _REPLAYED[self.options.restore] if is_format else ()
        self.replays = is_format
        #: The tags that the executor takes to be asleep. It changes them only on success.
        self.sleeping_tags: set[str] = set()
        #: Of the last sleep.
        self.level: int | None = None
        self.is_mapped = True
        self._restore_all = False
        self.update: Update | None = None
        #: The roles that the update needs no old weights for.
        self.skipped: Collection[str] = ()

    def sleep(self, level: int, stock_sleep: Callable[[int], None]) -> None:
        totals, start = self.reports.totals["sleep"], time.perf_counter()
        try:
            self.ranks.together(self.check_idle, across_engines=True)
            if level == 2 and self.is_mapped:
                self.ranks.together(self._record, across_engines=True)
            stock_sleep(level)
        except Exception:
            totals.failures += 1
            if self.is_mapped:
                # Or a later wake from level 1 would bring back these older bytes.
                self._attributes.put_back()
            raise
        totals.add(level, time.perf_counter() - start)
        self.level = level
        self.sleeping_tags, self.is_mapped, self._restore_all = set(_TAGS), False, False
        for model in self.models if level == 2 else ():
            if model.state is State.FAILED:
                model.become(State.FAILED, model.error)
            else:
                model.become(State.DISCARDED)

    def _record(self) -> None:
        self._attributes.save()
        for model in self.models:
            _, touched = model.settle()
            if model.state is State.VALID:
                model.digests = model.live_digests()
                model.prepare()
                if model.role in self._replayed:
                    replay.save(model, self.options, self.worker.rank)
            elif touched:
                # Putting back what the last sleep saved would silently undo these writes.
                model.state, model.error = State.FAILED, None

    def wake_up(self, tags: list[str] | None, stock_wake_up: Callable[[Any], None]) -> None:
        waking = set(tags or _TAGS)
        is_resuming = self.sleeping_tags <= waking
        maps_now = "weights" in waking and not self.is_mapped
        if maps_now:
            stock_wake_up(["weights"])
            self._attributes.put_back()
            self.is_mapped = True
        if maps_now or is_resuming:
            # Waking the weights alone does not fail, since a reload may follow.
            with suppress(Agreed):
                self._restore()
        if is_resuming:
            self.ranks.together(self._check_valid, across_engines=True)
        if waking != {"weights"}:
            stock_wake_up(tags and [tag for tag in tags if tag != "weights"])
        self.sleeping_tags -= waking

    def restore_all(self, skipped: Collection[str] = ()) -> bool:
        """For `fastreload.wake`: bring every model back, now or as soon as it has memory.

        Returns whether the last report will be this wake's.
        """
        self.skipped = skipped
        self.ranks.together(self._check_nothing_lost)
        self._restore_all = True
        discarded = self.ranks.union([m.role for m in self.models if m.state is State.DISCARDED])
        if self.is_mapped:
            self._restore()
        return bool(discarded)

    def refusal(self) -> str | None:
        """Why this rank must not serve."""
        if not self.is_mapped:
            return UNMAPPED
        if self.worker._weight_update_active:
            return _BUSY
        return next(filter(None, (model.refusal() for model in self.models)), None)

    def check_mapped(self) -> None:
        if not self.is_mapped:
            raise WakeError(UNMAPPED)

    def check_idle(self) -> None:
        if self.update or self.worker._weight_update_active:
            raise WakeError(_BUSY)

    def look(self) -> None:
        """Notices what a trainer has done to the weights."""
        for model in self.models if self.is_mapped else ():
            model.settle()

    def lost(self) -> list[str]:
        """The roles whose updates the sleep has discarded."""
        discarded = [model for model in self.models if model.state is State.DISCARDED]
        return [model.role for model in discarded if model.is_updated and not model.snapshot]

    def _check_valid(self) -> None:
        if refusal := self.refusal():
            raise WakeError(refusal)

    def _check_nothing_lost(self) -> None:
        self.look()
        for role in self.lost():
            if role not in self.skipped:
                raise WakeError(
                    f"The sleep discarded an update to the {role}, which a wake would undo; "
                    "write it again, or call fastreload_reload to go back to the checkpoint."
                )

    def _restore(self) -> None:
        """Brings back what the sleep discarded, except what someone has written since."""
        wanted, snapshots, written = [], {}, {}
        for model in self.models:
            unwritten, written[model] = model.settle()
            is_wanted = self._restore_all or model.role in self._replayed
            if model.state is State.DISCARDED and is_wanted and model.role not in self.skipped:
                wanted.append(model)
                if (snapshot := model.snapshot) and not set(written[model]) & set(unwritten):
                    snapshots[model] = snapshot.without(written[model])
        try:
            if self.ranks.union([model.role for model in wanted]):
                with self.reports.recording("wake") as outcome:
                    outcome.add(replay.put_back(snapshots, self.device))
                    outcome.add(self._stream_back(wanted, [m for m in wanted if written[m]]))
                    self.ranks.together(lambda: _check_restored(wanted))
        finally:
            for model in self.models:
                is_void = model.state is not State.VALID and model.owed is None
                if is_void and (model in snapshots or not model.is_marked):
                    model.mark(written[model])

    def _stream_back(self, wanted: list[Model], written: list[Model]) -> Outcome:
        """What no replay brought back can come from the checkpoint, unless that undoes an update.

        Some loaders run collectives, so a model is streamed on all ranks or on none.
        """
        roles = self.ranks.union([m.role for m in wanted if replay.needs_stream(m)])
        if roles:
            roles -= self.ranks.union([m.role for m in self.models if m.is_updated or m in written])
        if not roles:
            return Outcome()

        def job(model: Model) -> stream.Job:
            return stream.Job(model, model.origin.as_loaded(model.module), model.origin.is_real)

        chosen = [model for model in self.models if model.role in roles]
        try:
            jobs = self.ranks.together(lambda: [job(model) for model in chosen])
        except Agreed as error:
            for model in chosen:
                model.error = None if model.state is State.VALID else str(error)
            raise
        for model in chosen:
            model.become(State.DISCARDED)
        return stream.run(jobs, self.worker, self.ranks, self.device)


def _check_restored(models: list[Model]) -> None:
    for model in models:
        if model.state is not State.VALID:
            raise WakeError(model.error or model.refusal() or "")
