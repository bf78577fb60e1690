"""Saves what a level-2 sleep would lose, and puts it back."""

from contextlib import suppress

from fastreload.device import Device
from fastreload.engine.model import Model, State
from fastreload.engine.options import Options
from fastreload.engine.report import Outcome
from fastreload.errors import CheckpointError, sentence
from fastreload.restore import cache
from fastreload.restore import snapshot as snapshots
from fastreload.restore.snapshot import Snapshot, Verbatim
from fastreload.restore.store import Store


def save(model: Model, options: Options, rank: int) -> None:
    """The model's digests must have just been recorded."""
    labels = {
        "model": str(model.origin.config.model),
        "role": model.role,
        "rank": str(rank),
        cache.UPDATES_KEY: str(model.is_updated).lower(),
    }
    store, earlier = Store(options.cache_dir, model.device.limits.threads), model.snapshot
    verbatim = None if options.whole_image else _verbatim(model)
    model.snapshot = snapshots.take(model.storages, model.digests, verbatim, store, labels, earlier)
    if earlier and earlier.image and earlier.image is not model.snapshot.image:
        earlier.image.retire()


def _verbatim(model: Model) -> Verbatim | None:
    """With no usable checkpoint, the image holds everything."""
    with suppress(CheckpointError):
        if not model.origin.catalog:
            return None
        catalog, earlier = model.origin.as_loaded(model.module), model.snapshot
        known = earlier.verbatim if earlier and earlier.storages is model.storages else None
        if known and catalog.is_same(known.catalog):
            return known
        if rehearsal := model.survey.check(catalog):
            parameters = dict(model.module.named_parameters(remove_duplicate=False))
            return Verbatim(catalog, rehearsal.hints, parameters, model.storages, model.device)
    return None


def put_back(snapshots_of: dict[Model, Snapshot], device: Device) -> Outcome:
    """Replays all at once. A model that stays discarded has its `error` set."""
    outcome = Outcome()
    held = {model: snapshot for model, snapshot in snapshots_of.items() if snapshot.is_intact()}
    with suppress(Exception):
        outcome.add(_replay(held, device))
    # What is left is tried from whatever the paths lead to, since a file may have been put back.
    for model, snapshot in snapshots_of.items():
        if model.state is not State.VALID:
            try:
                outcome.add(_replay({model: snapshot.reopened()}, device))
            except Exception as error:
                model.error = sentence(error)
    return outcome


def needs_stream(model: Model) -> bool:
    """Whether `load_weights` could bring back what a replay has not."""
    if model.state is State.VALID or model.snapshot is None:
        return model.state is not State.VALID
    return model.snapshot.image is not None and not model.snapshot.image.is_sound()


def _replay(snapshots_of: dict[Model, Snapshot], device: Device) -> Outcome:
    if not snapshots_of:
        return Outcome()
    problems, uncached_bytes = snapshots.replay(list(snapshots_of.values()), device)
    for model, problem in zip(snapshots_of, problems, strict=True):
        if problem:
            model.error = problem
        else:
            model.become(State.VALID)
    plans = [snapshot.plan for snapshot in snapshots_of.values()]
    return Outcome("replay", True, sum(p.nbytes for p in plans), [*plans] if uncached_bytes else [])
