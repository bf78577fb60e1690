"""The one transaction that writes weights, for reloads, updates and vLLM's own loads."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from fastreload.errors import sentence
from fastreload.restore.copies import Copies
from fastreload.restore.trace import Regions, merged
from fastreload.worker.engine import Engine, Loading
from fastreload.worker.model import Model
from fastreload.worker.ranks import Ranks
from fastreload.worker.state import Damaged, Discarded, State, Valid, Weights, Writing, to_repair

logger = logging.getLogger("vllm.fastreload")

T = TypeVar("T")


class Write:
    """Open models and write to them inside `step`, and then `commit`, or else `abort`."""

    def __init__(self, engine: Engine, state: State, *, is_cache_empty: bool = False) -> None:
        """With `is_cache_empty`, the KV cache holds nothing and its memory may be borrowed."""
        self.engine, self.ranks, self.state = engine, Ranks(engine), state
        self._is_cache_empty = is_cache_empty
        #: The models that are open, and the load that each one's own code is making, if any.
        self.models: list[Model] = []
        self.loadings: dict[Model, Loading] = {}
        self._other_digests: dict[Model, torch.Tensor] = {}
        self._room: ExitStack | None = None
        #: For each model that has been fed, its copies, or `None` once they do not show all writes.
        self._copies: dict[Model, Copies | None] = {}

    def run(self, action: Callable[[], T]) -> T:
        """Run `action` on this rank alone. The device has finished its writes when it returns."""
        self.state.check_mapped()
        with self.engine.writing():
            return action()

    def step(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank, and return this rank's result."""
        return self.ranks.together(partial(self.run, action))

    def vote(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank, and return every rank's result."""
        return self.ranks.vote(partial(self.run, action))

    @contextmanager
    def or_abort(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abort(sentence(error))
            raise

    def borrow_room(self, is_needed: bool) -> None:
        """Borrow device memory until the end. Only layers that are processed anew need it.

        Call it in an earlier step than the write, so that no rank writes if another has no room.
        """
        if is_needed and self._room is None:
            room = ExitStack()
            room.enter_context(self.engine.room(self._is_cache_empty))
            self._room = room

    def open(self, model: Model, regions: Regions | None) -> None:
        """Announce that these regions of the model, or else any, are about to be written."""
        state = self.state
        if model not in self.models:
            model.saver.stop()
            state.settle(model)
            model.follow_storages()
            before = state[model]
            if isinstance(before, Writing):
                raise AssertionError(f"Another write has the {model.role} open.")
            if isinstance(before, Valid):
                model.notice_writes(records=True)
                model.padding.keep_optional()
            state.become(model, Writing(before, {}))
            self.models.append(model)
        writing = self.writing(model)
        state.become(model, Writing(writing.before, merged(writing.written, regions)))

    def load(self, model: Model, regions: Regions | None, *, in_place: bool = True) -> Loading:
        """Do as `open`, for a write by the model's own code."""
        self.open(model, {})
        if model not in self.loadings and isinstance(self.writing(model).before, Discarded):
            self._other_digests[model] = model.other_digests()
        if model not in self.loadings or not in_place:
            self.loadings[model] = model.layers.loading(in_place)
        if not in_place:
            self._copies[model] = None
        self.open(model, regions)
        return self.loadings[model]

    def copying(self, model: Model, *, is_plain: bool) -> AbstractContextManager[None]:
        """Surround each feed of an open model. `is_plain` is what `are_plain` says of the feed."""
        if not is_plain:
            self._copies[model] = None
        elif model not in self._copies:
            self._copies[model] = model.new_copies()
        copies = self._copies[model]
        return copies.taking() if copies else nullcontext()

    def live_digests(self, model: Model) -> torch.Tensor:
        """Call it once the model's load has finished."""
        model.follow_storages()
        copies, self._copies[model] = self._copies.get(model), None
        if copies and copies.storages is model.storages:
            return copies.digests(model.steady)
        return model.live_digests()

    def writing(self, model: Model) -> Writing:
        if not isinstance(weights := self.state[model], Writing):
            raise AssertionError(f"The {model.role} is not open for writing.")
        return weights

    def derive(self, model: Model, stale: Collection[str]) -> None:
        """Bring what vLLM derives from an open model's parameters up to date with their bytes.

        The layers of the `stale` parameters are processed again, which must not change them.
        """
        self.load(model, None)
        loading = self.loadings[model] = model.layers.loading(in_place=True)
        loading.open(stale)
        loading.finish()

    def digests(self) -> dict[Model, torch.Tensor]:
        return self.step(lambda: {model: self.live_digests(model) for model in self.models})

    def commit(self, outcome: Callable[[Model], Weights] = lambda _: Valid()) -> None:
        self.step(self._give_back_room)
        for model in self.models:
            self.state.become(model, outcome(model))
        self.models, self.loadings, self._copies = [], {}, {}

    def abort(self, error: str) -> None:
        """End the write on this rank. It may be called twice, and it never raises."""
        models, loadings, self.models, self.loadings = self.models, self.loadings, [], {}
        self._copies = {}
        for model in models:
            # Until the layers are back in order, nothing else is known of the weights.
            left = tidy(partial(self._abandon, model, loadings.get(model), error))
            self.state.become(model, left or Damaged(error))
        tidy(self._give_back_room)
        tidy(self.state.mark)

    def _abandon(self, model: Model, loading: Loading | None, error: str) -> Weights:
        if loading:
            loading.abandon()
        writing = self.writing(model)
        before, written = writing.before, writing.written
        if written == {}:
            return before
        if isinstance(before, Discarded) and not before.written:
            # A replay puts back only what the sleep discarded, so all else must be as it was.
            is_enough = (
                before.snapshot
                and before.snapshot.storages is model.storages
                and not model.layers.hides_weights
                and (not loading or torch.equal(self._other_digests[model], model.other_digests()))
            )
            return replace(
                before, snapshot=before.snapshot if is_enough else None, marks=None, error=error
            )
        if (gone := merged(to_repair(model, before), written)) is None:
            return Damaged(error)
        return Damaged(f"An update stopped half way, so repeat it. {error}", gone)

    def _give_back_room(self) -> None:
        room, self._room = self._room, None
        if room:
            room.close()


def tidy(action: Callable[[], T]) -> T | None:
    """Clear up after a failure. A second failure is only logged, so that it hides nothing."""
    try:
        return action()
    except (Exception, KeyboardInterrupt):
        logger.exception("fastreload could not tidy up after a failed write.")
        return None
