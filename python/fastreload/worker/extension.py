"""The methods that `collective_rpc` reaches."""

import os
from contextlib import suppress
from typing import Any

from fastreload.reports import Report
from fastreload.worker import queries, reload, update
from fastreload.worker.controller import Controller
from fastreload.worker.ranks import Agreed


class WorkerExtension:
    """A mixin for vLLM's `worker_extension_cls`, which a framework's own can inherit.

    Each method returns one JSON object a rank. A failure is a value, and ranks agree on `ok`.
    """

    _fastreload: Controller

    def fastreload_reload(
        self,
        models: str = "all",
        path: str | os.PathLike[str] | None = None,
        draft_path: str | os.PathLike[str] | None = None,
        route: str = "auto",
    ) -> Report:
        """Load the checkpoint into the live weights of `models`: all, target or draft.

        `path` and `draft_path` switch to other checkpoints of the same shape, and an MTP
        drafter follows `path`. `route="stream"` runs the model's loading code on every tensor.
        """
        with suppress(Agreed):  # The last report has it.
            reload.reload(self._fastreload, models, path, draft_path, route)
        return Report(**self._fastreload.recorder.last or {})

    def fastreload_verify(self) -> Report:
        """Compare the live weights with their last recorded digests."""
        return queries.verify(self._fastreload)

    def fastreload_prefetch(self) -> Report:
        """Start reading what the next wake needs into the page cache, and return at once."""
        return queries.prefetch(self._fastreload)

    def fastreload_status(self) -> Report:
        """Say whether each model's weights are valid, and give the last report."""
        return queries.status(self._fastreload)

    def _fastreload_wake(self) -> Report:
        try:
            return self._fastreload.wake_all()
        except Agreed as error:
            return self._fastreload.recorder.failure(str(error))

    def _fastreload_check_roll_out(self, place: str | None = None) -> Report:
        try:
            found = reload.check_roll_out(self._fastreload, place)
        except Agreed as error:
            return self._fastreload.recorder.failure(str(error))
        return self._fastreload.recorder.report(None, found)

    def _fastreload_roll_out(self, place: str, is_switch: bool = False) -> Report:
        try:
            found = reload.roll_out(self._fastreload, place, is_switch=is_switch)
        except Agreed as error:
            return self._fastreload.recorder.failure(str(error))
        return Report(**self._fastreload.recorder.last or {}) | found

    def _fastreload_switch(self, place: str) -> Report:
        """A roll-out under a name by which the engine's core knows to keep its prefix cache."""
        return self._fastreload_roll_out(place, is_switch=True)

    def _fastreload_update(self, step: str, caller: list[str], **arguments: Any) -> Report:
        return update.take(self._fastreload, update.Step(step), caller, arguments)

    #: The same, under a name by which the engine's core knows that no weights become live.
    _fastreload_batch = _fastreload_update

    def _fastreload_resume(self) -> str | None:
        """Say why the scheduler must not resume."""
        try:
            self._fastreload.resume()
        except Agreed as error:
            return str(error)
        return None

    def _fastreload_refusal(self) -> str | None:
        """Say why the scheduler must not go on."""
        controller = self._fastreload
        return next(filter(None, controller.ranks.gather(controller.state.refusal())), None)

    def _fastreload_digest(self) -> list[tuple[str, int]]:
        return [(model.digest, model.generation) for model in self._fastreload.models]

    def _fastreload_asleep(self) -> list[str]:
        return sorted(self._fastreload.state.memory.tags)

    def _fastreload_failure(self, error: str) -> Report:
        return self._fastreload.recorder.failure(error)


METHODS = frozenset(name for name in vars(WorkerExtension) if "fastreload" in name)
