"""Models that started from `dummy` weights: what no trainer writes comes from the checkpoint."""

import logging

import torch

from fastreload.errors import CheckpointError, some
from fastreload.restore.parts import Part
from fastreload.worker import load
from fastreload.worker.engine import Engine, Role
from fastreload.worker.model import Model
from fastreload.worker.ranks import Agreed, Ranks
from fastreload.worker.state import State, Valid
from fastreload.worker.write import Write

logger = logging.getLogger("vllm.fastreload")


class Dummies:
    """Its methods are collective, and need the weights mapped."""

    def __init__(self, engine: Engine, state: State, models: list[Model]) -> None:
        self._engine, self._ranks, self._state, self._models = engine, Ranks(engine), state, models
        #: The roles that no fill has yet been tried for, and those that no warning has named.
        self._unfilled = self._ranks.union(m.role for m in models if not m.origin.is_real)
        self._unnamed = set(self._unfilled)

    def fill(self) -> None:
        """Load all that still has its dummy values, so that a sleep finds it in the checkpoint."""
        for role in [role for role in Role if role in self._unfilled]:
            model = next((model for model in self._models if model.role is role), None)
            is_able = not model or (self._is_dummy(model) and model.origin.catalog is not None)
            if all(self._ranks.gather(is_able)):
                self._unfilled.remove(role)
                self._fill(model)

    def warn_of_unwritten(self) -> None:
        if not self._unnamed:
            return
        found = self._ranks.together(lambda: list(map(self._dummy_names, self._models)))
        self._unnamed = set()
        unwritten = self._ranks.union(name for names in found for name in names)
        texts = [
            f"{role} tensor {some(names)}"
            for role in Role
            if (names := sorted(name for owner, name in unwritten if owner is role))
        ]
        if texts and not self._engine.rank:
            logger.warning(
                "Dummy values are still in %s. Nobody has written them, and no checkpoint on disk "
                "could give them.",
                ", and in ".join(texts),
            )

    def _is_dummy(self, model: Model) -> bool:
        return not model.origin.is_real and isinstance(self._state[model], Valid)

    def _dummy_names(self, model: Model) -> list[tuple[Role, str]]:
        written = model.changed_parts() if self._is_dummy(model) else None
        return [] if written is None else [(model.role, n) for n in _unwritten(model, written)]

    def _fill(self, model: Model | None) -> None:
        ranks, write = self._ranks, Write(self._engine, self._state)
        try:
            job = ranks.together(lambda: _job(model) if model else None)
        except Agreed as error:
            logger.warning("fastreload leaves dummy weights as they are. %s", error)
            return
        written = ranks.together(lambda: model.changed_parts() if model else set())
        is_untouched = not model or not (written or model.is_updated or model.changed_buffers())
        # A load could undo what the trainer has written where that cannot be told apart.
        is_clear = not job or bool(job.trace and not job.model.layers.hides_weights)
        if all(ranks.gather(is_untouched and written is not None)):
            load.run([job] if job else [], write, may_replay=False)
            ranks.each(Model.find_rearranged, [model] if model else [])
        elif all(ranks.gather(is_clear and written is not None)):
            with write.or_abort():
                _fill_around(job, written or set(), write)


def _job(model: Model) -> load.Job:
    job = load.Job(model, model.origin.as_loaded(), must_match=False)
    if model.role is Role.DRAFT and not job.trace:
        raise CheckpointError(f"{job.catalog} may not fit the drafter that a dummy start built.")
    return job


def _fill_around(job: load.Job | None, written: set[Part], write: Write) -> None:
    """Load each layer that has dummy values, and put back what a trainer had written in it."""
    names = write.ranks.union(_to_load(job.model, written) if job else ())
    part = load.layers_with(job, names) if job else None

    def copy_written() -> list[tuple[torch.Tensor, torch.Tensor]]:
        if not part:
            return []
        model = part.job.model
        loaded = model.holding(part.names or ())
        live = [each.within(model.storages) for each in written if each.storage in loaded]
        live += [model.module.buffers()[name] for name in model.changed_buffers()]
        return [(tensor, tensor.to("cpu", copy=True)) for tensor in live]

    def put_back() -> None:
        if part:
            model = part.job.model
            model.record_fill(model.holding(part.names or ()), as_loaded[model])
            for live, copy in kept:
                live.copy_(copy)
            write.derive(model)

    kept = write.ranks.together(copy_written)
    as_loaded = load.stream_layers(part, write)
    write.step(put_back)
    digests = write.digests()
    write.commit()
    for model, found in digests.items():
        model.origin.is_real = True
        model.record_write(found, is_checkpoint=False)


def _to_load(model: Model, written: set[Part]) -> set[str]:
    """Also name the KV scales that nobody wrote, which a load sets back to their defaults."""
    touched = model.storages.names_in({part.storage for part in written})
    return model.layers.optional.difference(touched).union(_unwritten(model, written))


def _unwritten(model: Model, written: set[Part]) -> list[str]:
    """Name the parameters that a checkpoint fills, and that have a part outside `written`."""
    assert model.baseline
    storages = {part.storage for part in model.baseline.parts if part not in written}
    names = model.storages.names_in(sorted(storages - model.padding.untouched))
    return [name for name in names if name in model.layers.loadable]
