"""The methods that `collective_rpc` reaches."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fastreload.errors import Error

if TYPE_CHECKING:
    from fastreload.engine.state import Weights


class WorkerExtension:
    """A mixin for vLLM's `worker_extension_cls`, which a framework's own can inherit.

    Each method returns one JSON object a rank. A failure is a value, and ranks agree on `ok`.
    """

    _fastreload: "Weights"

    def fastreload_reload(
        self,
        models: str = "all",
        path: str | os.PathLike[str] | None = None,
        draft_path: str | os.PathLike[str] | None = None,
        route: str = "auto",
    ) -> dict[str, Any]:
        """Load the checkpoint into the live weights of `models`: all, target or draft.

        `path` and `draft_path` switch to other checkpoints of the same shape, and an MTP
        drafter follows `path`. `route="stream"` reads even if nothing has changed.
        """
        from fastreload.engine import reload

        weights = self._fastreload
        with suppress(Error), weights.reports.recording("reload") as outcome:
            outcome.add(reload.from_disk(weights, models, path, draft_path, route))
        return dict(weights.reports.last or {})

    def fastreload_verify(self) -> dict[str, Any]:
        """Compare the live weights with their last recorded digests."""
        from fastreload.engine import queries

        return queries.verify(self._fastreload)

    def fastreload_prefetch(self) -> dict[str, Any]:
        """Start reading what the next wake needs into the page cache, and return at once."""
        from fastreload.engine import queries

        return queries.prefetch(self._fastreload)

    def fastreload_status(self) -> dict[str, Any]:
        """Whether each model's weights are valid, and the report of the last wake or reload."""
        from fastreload.engine import queries

        return queries.status(self._fastreload)

    def _fastreload_restore(self) -> dict[str, Any]:
        weights = self._fastreload
        try:
            restores = weights.restore_all()
        except Error as error:
            return weights.reports.make(str(error))
        return weights.reports.make(sleeping_tags=sorted(weights.sleeping_tags), restores=restores)

    def _fastreload_update(self, step: str, **arguments: Any) -> dict[str, Any]:
        from fastreload.engine import update

        return update.step(self._fastreload, step, **arguments)

    def _fastreload_refusal(self, in_step: bool = False) -> str | None:
        """With `in_step`, every engine of a data-parallel group must make this call."""
        weights = self._fastreload
        refusals = weights.ranks.gather(weights.refusal(), across_engines=in_step)
        return next(filter(None, refusals), None)

    def _fastreload_failure(self, error: str) -> dict[str, Any]:
        return self._fastreload.reports.make(error)
