"""The worker's side of `fastreload.update`. `client/update.py` has the order of its steps."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch

from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.checkpoint.files import Location, has_config
from fastreload.errors import RELOAD, WakeError, sentence, some
from fastreload.options import Restore
from fastreload.reports import Report
from fastreload.restore import rows, shared
from fastreload.restore.stream import Feed, stream
from fastreload.restore.trace import Effect, Pair, Regions, are_plain, merged, regions
from fastreload.worker import load, opening, routing, version
from fastreload.worker.controller import Controller
from fastreload.worker.engine import TAGS, Loading, Role
from fastreload.worker.model import Model
from fastreload.worker.ranks import Agreed
from fastreload.worker.recorder import Outcome, Route
from fastreload.worker.reload import holds_drafter
from fastreload.worker.state import ALL, Weights, to_repair
from fastreload.worker.version import Kind
from fastreload.worker.write import Write

logger = logging.getLogger("vllm.fastreload")

#: An `Entry` as a list, which is how it crosses a process boundary.
Listed = Sequence[Any]
Used = dict[int, Effect]

#: A caller on another host cannot be seen, so it is taken to have gone after so long.
_PATIENCE_SECONDS = 600


class Step(Enum):
    BEGIN, CHECK, FINISH, ABORT = "begin", "check", "finish", "abort"
    NEXT, ATTACH, CAN_SPLIT = "next", "attach", "can_split"
    LOAD, LOAD_ROWS, LOAD_PATH = "load", "load_rows", "load_path"


#: The steps of which an update has many. Where the ranks have one caller, they need no agreement.
BATCHES = (Step.CAN_SPLIT, Step.LOAD, Step.LOAD_ROWS)


def take(controller: Controller, step: Step, caller: list[str], arguments: Any) -> Report:
    """Take one step of the update whose id is `caller`. A step that fails ends the update."""
    update, report = controller.state.operation, controller.recorder.report
    if step is Step.BEGIN:
        return _begin(controller, caller)
    if not (isinstance(update, Update) and update.caller == caller):
        return report(None if step is Step.ABORT else "The update has been ended; repeat it.")
    try:
        update.last_heard = time.monotonic()
        # An abort meets whichever step the other ranks' callers are taking.
        if step not in BATCHES or controller.engine.has_own_caller:
            problem = update.failure or arguments.get("error")
            controller.ranks.together(lambda: _refuse(problem), call=step.value)
        facts = _STEPS[step](update, **arguments)
        return report(update.failure, Report(is_open=True)) if update.failure else facts or report()
    except BaseException as error:
        update.abort(sentence(error))
        if not isinstance(error, Agreed):
            raise
        return controller.recorder.last or report(str(error))


def _begin(controller: Controller, caller: list[str]) -> Report:
    busy, tied = "Another update is running; make one at a time.", controller.engine.tied_shape
    try:
        controller.begin("update")
        controller.ranks.together(controller.check_new_weights)
        controller.ranks.together(lambda: _refuse(busy if controller.state.is_updating else None))
    except Agreed as error:
        return controller.recorder.report(str(error))
    controller.state.open(Update(controller, caller))
    storages = [
        p.untyped_storage() for m in controller.models for p in m.module.parameters().values()
    ]
    is_whole = not controller.state.refusal()
    facts = Report(
        process=shared.process(),
        staging_bytes=controller.options.staging_bytes,
        tied_shape=list(tied) if tied else None,
        valid=is_whole and not controller.state.memory.tags,
        is_whole=is_whole,
        spans=[[each.data_ptr(), each.data_ptr() + each.nbytes()] for each in storages],
        prefixes=routing.own_prefixes(controller),
    )
    return controller.recorder.report(None, facts)


def _refuse(problem: str | None) -> None:
    if problem is not None:
        raise WakeError(problem)


@dataclass
class _Source:
    """The tensors for the target, which may include an MTP drafter's, or for the drafter."""

    role: Role
    #: All of them, unless they come from a generator.
    known: list[Entry] | None
    catalog: Catalog | None = None


class Update:
    def __init__(self, controller: Controller, caller: list[str]) -> None:
        self._controller, self._ranks, self._state = controller, controller.ranks, controller.state
        self._write = Write(controller.engine, controller.state, is_cache_empty=True)
        self.caller, self._was_seen = caller, shared.exists(*caller)
        self.last_heard, self._start = time.monotonic(), time.perf_counter()
        self._outcome = Outcome(Route.STREAM)
        #: Those that have not been loaded to their end. Tensors that arrive are the first one's.
        self._sources: list[_Source] = []
        self._shared: Any = None
        self._names, self._router = routing.Names(controller), routing.Router(controller)
        #: The tensors that are kept for the end of their source.
        self._joint: list[tuple[Entry, torch.Tensor]] = []
        #: If the one source is a whole checkpoint, this rank's models that take it.
        self._whole: dict[Model, Catalog] | None = None
        #: Whether all ranks have borrowed room for layers that are processed anew.
        self._has_room = False
        #: Why a batch failed on this rank. The next step that is no batch tells the others.
        self.failure: str | None = None

    def is_abandoned(self) -> bool:
        if self._was_seen:
            return not shared.exists(*self.caller)
        return time.monotonic() - self.last_heard > _PATIENCE_SECONDS

    def abort(self, error: str) -> None:
        self._write.abort(error)
        self._end(error)

    def check(self, sources: list[dict[str, Any]], tied: dict[str, int]) -> None:
        """Check all that can be known beforehand, and restore what the update will not rewrite."""
        controller, ranks, state = self._controller, self._ranks, self._state
        kinds = [(each["role"], each["entries"] is None, each["path"] is None) for each in sources]
        ranks.together(lambda: None, call=kinds)
        self._sources = [self._open(**each) for each in sources]
        first, asleep = self._sources[0], state.memory
        if first.role is Role.TARGET and (catalog := first.catalog):
            # Opening it has shown that they are equal.
            shape = controller.engine.tied_shape
            tied = {entry.name: 0 for entry in catalog.entries if opening.is_tied(entry, shape)}
        try:
            # A trace may read the model's tensors.
            controller.map_weights()
            self._check_checkpoints()
            self._restore_the_rest(tied)
        except Agreed as error:
            self.abort(str(error))
            if asleep.tags == TAGS:
                controller.try_to_sleep(asleep.level or 2)
            raise

    def next(self) -> None:
        """End the first source."""
        if not self._sources[0].catalog:
            self._admit([entry for entry, _ in self._joint], is_batch=False)
            self._write.step(lambda: self._load(self._joint, is_last=True))
        self._joint, self._sources = [], self._sources[1:]

    def attach(self, address: list[str], handles: dict[str, Any] | None = None) -> Report:
        """`handles` offers each reader a buffer on a GPU. Any earlier buffer is let go."""
        engine, self._shared = self._write.engine, None
        reader = f"{shared.process()}-{engine.number}-{engine.rank}"
        inbox = self._ranks.together(lambda: shared.Inbox(address, (handles or {}).get(reader)))
        self._shared, on_gpu = inbox, all(self._ranks.gather(inbox.gpu is not None))
        facts = Report(reader=reader, has_opened=inbox.has_opened, on_gpu=on_gpu)
        return self._controller.recorder.report(None, facts)

    def load(
        self, entries: list[Listed], tensors: list[torch.Tensor] | None = None, on_gpu: bool = False
    ) -> None:
        """Take the tensors themselves from this process, or else from the shared memory."""
        known = _entries(entries)

        def load() -> None:
            given = zip(known, tensors or [self._in_shared(e, on_gpu) for e in known], strict=True)
            pairs = [(entry, tensor, self._is_joint(entry)) for entry, tensor in given]
            self._joint += [(e, t.to("cpu", copy=True)) for e, t, is_joint in pairs if is_joint]
            self._load([(entry, tensor) for entry, tensor, is_joint in pairs if not is_joint])

        self._take_batch(known, load)
        self._outcome.bytes_read += sum(entry.nbytes for entry in known)

    def can_split(self, entry: Listed) -> Report:
        [known] = _entries([entry])
        facts = Report()

        def look() -> None:
            is_joint = self._is_joint(known)
            uses = self._uses([] if is_joint else [known]).items()
            can = all(rows.can_split(u[0], known.shape, m.layers.in_place) for m, u in uses if u)
            facts["can_split"] = can and not is_joint

        self._take_batch([known], look)
        return self._controller.recorder.report(None, facts)

    def load_rows(self, entry: Listed, part: Listed, first: int, on_gpu: bool = False) -> None:
        """`part` is the rows of `entry` from `first` on."""
        known, some_rows = _entries([entry, part])

        def write(model: Model, _: Loading, used: Used) -> None:
            rows.write(used[0], self._in_shared(some_rows, on_gpu), first, model.layers.in_place)

        self._take_batch([known], lambda: self._write_all([known], write))
        self._outcome.bytes_read += some_rows.nbytes

    def load_path(self) -> None:
        catalog = self._sources[0].catalog
        assert catalog
        # Requests may have taken long to drain, and the old weights are still whole.
        self._ranks.together(catalog.core.check)
        if self._whole is not None:
            return

        def write(model: Model, loading: Loading, used: Used) -> None:
            feed = Feed(catalog, used.keys())
            with stream([feed], model.device) as [pairs]:
                loading.feed(pair for number, pair in enumerate(pairs) if number in used)
            self._outcome.bytes_read += feed.bytes_read

        self._admit(catalog.entries, is_batch=False)
        self._write.step(lambda: self._write_all(catalog.entries, write))

    def finish(self, tied: dict[str, int]) -> Report:
        write = self._write
        if (whole := self._whole) is not None:
            of = partial(version.of_checkpoint, kind=Kind.TRAINED)
            self._outcome = load.check_and_make_live(
                lambda: [of(m, catalog, self._state[m]) for m, catalog in whole.items()], write
            )
            self._ranks.together(self._state.mark)
            return self._end(None)
        self.next()
        written = {model: write.writing(model).written or {} for model in write.loadings}
        self._names.check_whole(written, tied)
        self._check_repaired(written)
        write.step(self._process)
        digests = write.digests()
        write.commit()
        for model, found in digests.items():
            before = model.digest
            model.record_write(found, is_checkpoint=False)
            self._outcome.changed |= model.digest != before
        self._ranks.together(self._state.mark)
        return self._end(None)

    def _open(self, role: str, entries: list[Listed] | None, path: str | None) -> _Source:
        controller = self._controller
        source = _Source(Role(role), None if entries is None else _entries(entries))
        if source.role not in controller.roles:
            raise Agreed("draft was given, but the engine has no drafter with weights.")
        if path is not None:
            engine, model = controller.engine, controller.model_in(source.role)
            place = opening.find(engine, model, (path, None))
            opened = opening.open_checked(engine, model, place).catalog
            # A rank that lacks the model still follows the names, to agree with the others.
            source.catalog = self._ranks.together(lambda: opened or Catalog([Location(place)]))
            source.known = source.catalog.entries
        return source

    def _check_checkpoints(self) -> None:
        """A folder with a configuration must fill its model. Other files may hold any tensors."""
        controller = self._controller
        for source in self._sources:
            if not (source.catalog and has_config(source.catalog.locations[0].path)):
                continue
            roles = {source.role}
            is_shared = source.role is Role.TARGET and controller.engine.is_mtp
            if is_shared and len(self._sources) == 1 and holds_drafter(controller, source.catalog):
                roles.add(Role.DRAFT)
            whole = {model: source.catalog for model in controller.models if model.role in roles}
            self._ranks.each(lambda pair: pair[0].validator.check(pair[1]), whole.items())
            self._whole = whole if len(self._sources) == 1 else None

    def _restore_the_rest(self, tied: dict[str, int]) -> None:
        controller, ranks, models = self._controller, self._ranks, self._controller.models
        ranks.each(Model.follow_storages, models)
        written: dict[Model, Regions] = {}
        names, unknown = routing.Names(controller), set()
        for source in self._sources:
            if source.known is None:
                unknown.update(routing.takers(controller, source.role))
                continue
            uses = self._router.admit(source.role, source.known)
            ranks.together(partial(names.note, source.role, source.known, uses))
            for model, used in uses.items():
                if used:
                    written[model] = merged(written.get(model, {}), regions(used.values())) or {}
        # What a generator gives is checked at its end.
        written = {model: found for model, found in written.items() if model not in unknown}
        names.check_whole(written, tied)
        wanted = ranks.union(m.role for m in models if m.validator.unwritten(written.get(m, {})))
        target = models[0]
        is_worthless = not (target.origin.is_real or target.is_updated)
        is_rewritten = is_worthless or controller.options.restore is Restore.DRAFT
        if all(ranks.gather(target in unknown and is_rewritten)):
            wanted.discard(Role.TARGET)
        lost = ranks.union(model.role for model in models if self._state.is_lost(model))
        controller.try_to_restore(wanted - lost)
        self._check_repaired(written)

    def _check_repaired(self, written: dict[Model, Regions]) -> None:
        """Raise if these writes leave out something whose old values the engine lacks."""

        def check() -> None:
            for model, found in written.items():
                if lacking := _lacking(model, self._state[model], found):
                    raise WakeError(
                        f"The update leaves out {model.role} tensor {some(lacking)}, and the "
                        "engine no longer has the old values; include them, or first make "
                        f"{RELOAD}.{model.caution}"
                    )

        self._ranks.together(check)

    def _is_joint(self, entry: Entry) -> bool:
        models = routing.takers(self._controller, self._sources[0].role)
        return any(model.validator.is_joint(entry.name) for model in models)

    def _uses(self, entries: list[Entry]) -> routing.Uses:
        return routing.uses(self._controller, self._sources[0].role, entries)

    def _admit(self, entries: list[Entry], *, is_batch: bool) -> None:
        """Make the agreements that must come before these are written. Most batches need none."""
        role, router = self._sources[0].role, self._router
        # Whether all ranks are sure to have been given the same.
        is_alike = is_batch and not self._controller.engine.has_own_caller
        if not (is_alike and router.knows(role, entries)):
            router.admit(role, entries, lambda entry: is_batch and self._is_joint(entry))
        needs_room = any(entry.name in router.needing_room for entry in entries)
        if not is_alike or (needs_room and not self._has_room):
            self._ranks.together(lambda: self._write.borrow_room(needs_room))
            self._has_room |= needs_room and is_alike

    def _take_batch(self, entries: list[Entry], action: Callable[[], None]) -> None:
        """A failure stays on this rank, whose report makes the caller end the update on all."""
        self._admit(entries, is_batch=True)
        if self._controller.engine.has_own_caller:
            self._write.step(action)
        elif not self.failure:
            try:
                self._write.run(action)
            except (Exception, KeyboardInterrupt) as error:
                self.failure = sentence(error)
                if isinstance(error, KeyboardInterrupt):
                    raise

    def _load(self, given: list[tuple[Entry, torch.Tensor]], *, is_last: bool = False) -> None:
        def pairs(model: Model, used: Used) -> Iterator[Pair]:
            for number, effect in used.items():
                entry, tensor = given[number]
                # A loader may edit it, and a repacked layer keeps it until it is complete.
                is_kept = any(w.parameter not in model.layers.in_place for w in effect.writes)
                yield entry.name, tensor.clone() if effect.is_computed or is_kept else tensor

        entries = [entry for entry, _ in given]
        self._write_all(entries, lambda m, loading, u: loading.feed(pairs(m, u)), is_last=is_last)

    def _write_all(
        self,
        entries: list[Entry],
        write: Callable[[Model, Loading, Used], None],
        *,
        is_last: bool = False,
    ) -> None:
        uses, transaction = self._uses(entries), self._write
        self._names.note(self._sources[0].role, entries, uses)
        for model, used in uses.items():
            derived, is_new = model.validator.derived, model not in transaction.loadings
            # What the loader derives must be derived once more, from all the new tensors.
            if not (used or (is_last and derived.writes and not is_new)):
                continue
            found = regions([*used.values(), derived])
            loading = transaction.load(model, found)
            if is_new and to_repair(model, self._state[model]) is None:
                model.padding.reset(skip=model.spared)
            loading.open(found)
            with transaction.copying(model, is_plain=are_plain([*used.values(), derived])):
                write(model, loading, used)

    def _process(self) -> None:
        for model, loading in self._write.loadings.items():
            partly = model.validator.partly_written(self._write.writing(model).written or {})
            before = [_digests(model, names) for names in partly]
            loading.finish()
            for names, digests in zip(partly, before, strict=True):
                if not torch.equal(digests, _digests(model, names)):
                    # Processing has rearranged the old part a second time.
                    model.rearranged.update(names)
                    self._write.open(model, dict.fromkeys(names, ALL))
                    raise routing.partial_layer(model, names)
        self._write.engine.refresh()

    def _in_shared(self, entry: Entry, on_gpu: bool) -> torch.Tensor:
        """The trainer may reuse it after this step, whose `Write.step` waits for the device."""
        inbox: shared.Inbox = self._shared
        return inbox.tensor(entry, on_gpu)

    def _end(self, error: str | None) -> Report:
        recorder = self._controller.recorder
        if self._state.operation is self:
            self._state.close(self.caller)
            return recorder.note(
                "update", Outcome() if error else self._outcome, self._start, error
            )
        return recorder.report(error)


_STEPS: dict[Step, Callable[..., Report | None]] = {
    Step.CHECK: Update.check,
    Step.NEXT: Update.next,
    Step.ATTACH: Update.attach,
    Step.CAN_SPLIT: Update.can_split,
    Step.LOAD: Update.load,
    Step.LOAD_ROWS: Update.load_rows,
    Step.LOAD_PATH: Update.load_path,
    Step.FINISH: Update.finish,
}


def _lacking(model: Model, weights: Weights, written: Regions) -> list[str]:
    gone = to_repair(model, weights)
    return [
        name
        for name in model.validator.unwritten(written)
        if gone is None or not gone.get(name, {}).keys() <= written.get(name, {}).keys()
    ]


def _digests(model: Model, names: list[str]) -> torch.Tensor:
    return model.device.digests([model.storages.data[n] for n in sorted(model.holding(names))])


def _entries(listed: list[Listed]) -> list[Entry]:
    return [Entry(name, dtype, tuple(shape), *rest) for name, dtype, shape, *rest in listed]
