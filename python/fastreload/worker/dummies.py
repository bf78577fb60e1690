"""Models that started from `dummy` weights. They load their checkpoint, if it is on disk."""

import logging

from fastreload.errors import some
from fastreload.worker import load, version
from fastreload.worker.engine import Engine, Role
from fastreload.worker.model import Model
from fastreload.worker.ranks import Ranks
from fastreload.worker.state import State, Valid
from fastreload.worker.write import Write

logger = logging.getLogger("vllm.fastreload")


class Dummies:
    """Its methods are collective, and need the weights mapped."""

    def __init__(self, engine: Engine, state: State, models: list[Model]) -> None:
        self._engine, self._ranks, self._state, self._models = engine, Ranks(engine), state, models
        #: The roles that have dummy values which no warning has named.
        self._unnamed = self._ranks.union(m.role for m in models if not m.origin.is_real)

    def fill(self) -> None:
        """Load each model whose checkpoint every rank has. Call it before anything serves."""
        dummies = [model for model in self._models if not model.origin.is_real]
        lacking = self._ranks.union(model.role for model in dummies if not model.origin.catalog)
        if self._unnamed <= lacking:
            return
        chosen = [model for model in dummies if model.role not in lacking]
        load.check_and_make_live(
            lambda: [version.of_checkpoint(m, m.origin.as_loaded(), Valid()) for m in chosen],
            Write(self._engine, self._state, is_cache_empty=True),
        )
        self._ranks.each(Model.note_start, chosen)
        self._unnamed = lacking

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

    def _dummy_names(self, model: Model) -> list[tuple[Role, str]]:
        """Name the parameters that a checkpoint fills, and that have a part which nobody wrote."""
        is_dummy = not model.origin.is_real and isinstance(self._state[model], Valid)
        written = model.changed_parts() if is_dummy else None
        if written is None or not model.baseline:
            return []
        storages = {part.storage for part in model.baseline.parts if part not in written}
        names = model.storages.names_in(sorted(storages - model.padding.untouched))
        return [(model.role, name) for name in names if name in model.layers.loadable]
