"""One update's writes to one model, which may arrive in many calls and cover only part of it."""

from collections.abc import Iterable

import torch

from fastreload.checkpoint.catalog import Entry
from fastreload.engine.loading import Loading
from fastreload.engine.model import Model, State
from fastreload.errors import WakeError, some
from fastreload.restore import rows
from fastreload.restore.trace import Effect, Pair, Regions, View, regions

#: Owing it means owing all of a parameter, since no write has this region.
_ALL = View((), (), -1)


class Rewrite:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._written = regions(())
        self._loading: Loading | None = None
        self._was, self._owed, self._digests_after = model.state, model.owed, model.digests

    def unwritten(self, written: Regions, with_optional: bool = False) -> list[str]:
        """The parameters that a whole load would write more of."""
        needed = self.model.survey.needed(with_optional)
        return [n for n, size in needed.items() if sum(written.get(n, {}).values()) < size]

    def check(self, written: Regions, is_valid: bool) -> None:
        """Raises unless these writes would leave the model whole."""
        model = self.model
        if not is_valid:
            owed = self._owed if self._loading else model.owed
            lacking = [
                name
                for name in self.unwritten(written)
                if owed is None or not owed.get(name, set()) <= written.get(name, {}).keys()
            ]
            if lacking:
                raise WakeError(
                    f"The update leaves out {model.role} tensor {some(lacking)}, and the engine no "
                    "longer has the old values; include them, or call fastreload_reload first."
                )
        for names in self._partly(written):
            if not model.layers.takes_parts(names[0]):
                raise _partial(model, names)

    def load(self, pairs: Iterable[Pair], effects: list[Effect]) -> None:
        self._open(effects).feed(pairs)

    def can_split(self, entry: Entry, effect: Effect) -> bool:
        return rows.can_split(effect, entry.shape, self.model.layers.in_place)

    def load_rows(self, tensor: torch.Tensor, first: int, effect: Effect) -> None:
        self._open([effect])
        rows.write(effect, tensor, first, self.model.layers.in_place)

    def finish(self) -> None:
        if self._loading is None:
            return
        model = self.model
        self.check(self._written, self._was is State.VALID)
        partly = self._partly(self._written)
        before = [self._digests(names) for names in partly]
        self._loading.finish()
        for names, digests in zip(partly, before, strict=True):
            # Processing has rearranged the old part a second time.
            if not torch.equal(digests, self._digests(names)):
                self._written |= {name: {_ALL: 0} for name in names}
                raise _partial(model, names)
        self._digests_after = model.live_digests()

    def commit(self) -> None:
        if self._loading:
            self.model.digests = self._digests_after
            self.model.become(State.VALID)

    def abort(self, error: str) -> None:
        if self._loading is None:
            return
        model = self.model
        self._loading.abandon()
        if self._was is State.VALID or self._owed is not None:
            # What this update has not reached is still good, so repeating it is enough.
            model.become(State.FAILED, f"An update stopped half way, so repeat it. {error}")
            owed = self._owed or {}
            model.owed = owed | {n: {*r, *owed.get(n, ())} for n, r in self._written.items()}
        else:
            model.become(self._was, error)
            model.mark()

    def _open(self, effects: list[Effect]) -> Loading:
        model = self.model
        if self._loading is None:
            model.settle()
            self._was, self._owed = model.state, model.owed
            if model.state is not State.VALID and model.owed is None:
                model.survey.reset()
            model.become(State.FAILED, "An update is being written; wait for it to end.")
            model.owed = {}  # Keeps marks out of the weights meanwhile.
            self._loading = model.loading()
        regions(effects, self._written)
        self._loading.open(model.layers.owning(regions(effects)))
        return self._loading

    def _partly(self, written: Regions) -> list[list[str]]:
        return self.model.layers.partly(written, self.unwritten(written, with_optional=True))

    def _digests(self, names: list[str]) -> torch.Tensor:
        storages = self.model.storages
        numbers = [n for n, held in enumerate(storages.names) if not set(held).isdisjoint(names)]
        return self.model.device.digests([storages.data[number] for number in numbers])


def _partial(model: Model, names: list[str]) -> WakeError:
    return WakeError(
        f"The update gives only part of the layer that holds {model.role} tensor {some(names)}, "
        "which is processed as a whole; give all of its tensors together."
    )
