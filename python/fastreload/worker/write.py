"""The one transaction that writes weights, for reloads, updates and vLLM's own loads."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from fastreload.errors import sentence
from fastreload.restore.trace import Regions, merged
from fastreload.worker.engine import Engine, Loading
from fastreload.worker.model import Model
from fastreload.worker.ranks import Ranks
from fastreload.worker.state import Damaged, Discarded, State, Valid, Weights, Writing, to_repair

logger = logging.getLogger("vllm.fastreload")

T = TypeVar("T")


class Write:
    """Open models and write to them inside `step`, and then `commit`, or else `abort`."""

    def __init__(self, engine: Engine, state: State) -> None:
        self.engine, self.ranks, self.state = engine, Ranks(engine), state
        self.loadings: dict[Model, Loading] = {}
        self._other_digests: dict[Model, torch.Tensor] = {}
        self._room: ExitStack | None = None

    def step(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank."""

        def write() -> T:
            self.state.check_mapped()
            with self.engine.writing():
                return action()

        return self.ranks.together(write)

    @contextmanager
    def or_abort(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abort(sentence(error))
            raise

    def make_room(self, is_needed: bool, *, is_cache_empty: bool = False) -> None:
        """Borrow device memory until the end. Only layers that are processed anew need it.

        It is a step of its own, so that no rank has written if another has no room.
        """

        def borrow() -> None:
            if is_needed and self._room is None:
                room = ExitStack()
                room.enter_context(self.engine.room(is_cache_empty))
                self._room = room

        self.ranks.together(borrow)

    def open(self, model: Model, regions: Regions | None, *, in_place: bool = True) -> Loading:
        """Announce that these regions of the model, or else any, are about to be written."""
        state = self.state
        if model not in self.loadings:
            model.saver.stop()
            state.settle(model)
            model.follow_storages()
            before = state[model]
            if isinstance(before, Writing):
                raise AssertionError(f"Another write has the {model.role} open.")
            if isinstance(before, Valid):
                model.padding.keep_optional()
            elif isinstance(before, Discarded):
                self._other_digests[model] = model.other_digests()
            self.loadings[model] = model.layers.loading(in_place)
            state.become(model, Writing(before, {}))
        elif not in_place:
            self.loadings[model] = model.layers.loading(in_place)
        writing = self.writing(model)
        state.become(model, Writing(writing.before, merged(writing.written, regions)))
        return self.loadings[model]

    def writing(self, model: Model) -> Writing:
        if not isinstance(weights := self.state[model], Writing):
            raise AssertionError(f"The {model.role} is not open for writing.")
        return weights

    def derive(self, model: Model) -> None:
        """Bring what vLLM derives from an open model's parameters up to date with their bytes."""
        loading = self.loadings[model] = model.layers.loading(in_place=True)
        loading.open(())
        loading.finish()

    def digests(self) -> dict[Model, torch.Tensor]:
        return self.step(lambda: {model: model.live_digests() for model in self.loadings})

    def commit(self, outcome: Callable[[Model], Weights] = lambda _: Valid()) -> None:
        self.step(self._give_back_room)
        for model in self.loadings:
            self.state.become(model, outcome(model))
        self.loadings = {}

    def abort(self, error: str) -> None:
        """End the write on this rank. It may be called twice, and it never raises."""
        loadings, self.loadings = self.loadings, {}
        _tidy(self.engine.end_transfer)
        for model, loading in loadings.items():
            # Until the layers are back in order, nothing else is known of the weights.
            left = _tidy(partial(self._abandon, model, loading, error))
            self.state.become(model, left or Damaged(error))
        _tidy(self._give_back_room)
        _tidy(self.state.mark)

    def _abandon(self, model: Model, loading: Loading, error: str) -> Weights:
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
                and torch.equal(self._other_digests[model], model.other_digests())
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


def _tidy(action: Callable[[], T]) -> T | None:
    try:
        return action()
    except (Exception, KeyboardInterrupt):
        logger.exception("fastreload could not tidy up after a failed write.")
        return None
