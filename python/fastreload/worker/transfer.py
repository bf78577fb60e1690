"""Follows the loads that vLLM does itself: from an iterator, or by its weight transfer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from fastreload.errors import sentence
from fastreload.worker.controller import Controller
from fastreload.worker.engine import Role
from fastreload.worker.model import Model
from fastreload.worker.state import Damaged, Discarded, Valid, Weights
from fastreload.worker.write import Write, tidy

Stock = Callable[[], object]


def reload(controller: Controller, stock: Stock) -> None:
    transfer = _begin(controller, Role.TARGET)
    # vLLM would refuse only once the target was open, and so leave it damaged.
    with transfer.or_abort():
        controller.ranks.together(lambda: transfer.write.borrow_room(True))
    transfer.run(controller.engine.check_reload)
    transfer.finish(stock)


def start(controller: Controller, role: Role, stock: Stock) -> None:
    _begin(controller, role).run(stock)


def go_on(controller: Controller, stock: Stock, *, is_last: bool) -> None:
    """Make any later call of a weight transfer. Out of turn, vLLM itself refuses it."""
    controller.begin("transfer", is_last)
    transfer = controller.state.operation
    if not isinstance(transfer, Transfer):
        controller.ranks.together(stock)
    elif is_last:
        transfer.finish(stock)
    else:
        transfer.receive(stock)


def _begin(controller: Controller, role: Role) -> "Transfer":
    controller.begin("start_transfer", role.value)
    controller.ranks.together(controller.state.check_mapped)
    controller.ranks.together(controller.state.check_idle)
    controller.ranks.together(controller.check_new_weights)
    transfer = Transfer(controller, role)
    controller.state.open(transfer)
    transfer.run(transfer.prepare)
    return transfer


class Transfer:
    """What vLLM writes is not known, so only marks can show that void weights are whole again."""

    def __init__(self, controller: Controller, role: Role) -> None:
        self._state, self.write = controller.state, Write(controller.engine, controller.state)
        self._models = [model for model in controller.models if model.role is role]

    def is_abandoned(self) -> bool:
        return False

    def abort(self, error: str) -> None:
        tidy(self.write.engine.end_transfer)
        self.write.abort(error)
        self._state.close()

    def run(self, action: Stock) -> None:
        with self.or_abort():
            self.write.step(action)

    def prepare(self) -> None:
        for model in self._models:
            if isinstance(weights := self._state[model], Damaged):
                self._state.become(model, replace(weights, to_repair=None))
        self._state.mark()
        for model in self._models:
            self.write.load(model, {}).pin()

    def receive(self, stock: Stock) -> None:
        def receive() -> None:
            for model in self._models:
                self.write.open(model, None)
            stock()

        self.run(receive)

    def finish(self, stock: Stock) -> None:
        self.receive(stock)
        with self.or_abort():
            digests = self.write.digests()
            self.write.commit(self._outcome)
            self.write.ranks.together(self._state.settle)
        self._state.close()
        for model in self._models:
            if isinstance(self._state[model], Valid):
                model.record_write(digests[model], is_checkpoint=False)

    def _outcome(self, model: Model) -> Weights:
        before = self.write.writing(model).before
        # vLLM has derived tensors from whatever it did not write, and no replay would mend those.
        return replace(before, snapshot=None) if isinstance(before, Discarded) else before

    @contextmanager
    def or_abort(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abort(sentence(error))
            raise
