"""Takes every call for the first API server's owner, and answers those that change nothing."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Literal, Protocol

from fastreload.errors import Error, WakeError
from fastreload.reports import Report
from fastreload.server import report
from fastreload.server.actions import Change
from fastreload.server.calls import Call, Kind, Reason, Weights
from fastreload.server.engines import Engines, EngineStatus
from fastreload.server.owner import Owner

Query = Literal["status", "metrics", "health", "prefetch", "count denial", "count refused reload"]

#: An engine that is busy delays a status this long at most. It then gives what was last known.
_PATIENCE_SECONDS = 1.0


class Desk(Protocol):
    """The front desk, or the link to it. No call raises, and a failure is a report."""

    async def ask(self, call: Call) -> Report: ...
    async def leave(self, call_id: str, is_ok: bool) -> None: ...
    async def query(self, query: Query) -> Report: ...

    @property
    def is_serving(self) -> bool:
        """Whether it is known that a request would wake nothing."""


class FrontDesk:
    """The `Desk` of the process that has the owner."""

    def __init__(self, owner: Owner, engines: Engines) -> None:
        self._owner, self._engines, self._loop = owner, engines, asyncio.get_running_loop()
        #: All who want the workers' status at one time share a call.
        self._look: asyncio.Task[EngineStatus] | None = None
        self.leave = owner.leave

    @property
    def is_serving(self) -> bool:
        return self._owner.status.is_serving

    async def ask(self, call: Call) -> Report:
        """Do as `Owner.ask`. A checkpoint that does not fit is refused before anything stops."""
        try:
            if call.kind is Kind.RELOAD:
                place = await self._engines.check_reload()
                call = replace(call, weights=Weights(self._owner.counts.model_name, place))
            answer = await self._owner.ask(call)
        except Error as error:
            answer = report.of_error(error)
        if not call.is_order or call.is_vllms:
            return answer
        # The workers count those that they refuse.
        is_refused = call.kind is Kind.RELOAD and not (answer["ok"] or "ranks" in answer)
        self._owner.counts.refused_reloads += is_refused
        status = await self.query("health")
        if call.kind is Kind.SLEEP and answer["ok"]:
            return status
        return answer | Report(state=status["state"], server=status["server"])

    async def query(self, query: Query) -> Report:
        owner, engines = self._owner, None
        if query == "prefetch":
            try:
                return await self._engines.prefetch() | Report(state=owner.counts.logged[0].value)
            except WakeError as error:
                return report.of_error(error)
        if query == "count denial":
            owner.counts.refusals[Reason.KEYLESS.value] += 1
        owner.counts.refused_reloads += query == "count refused reload"
        if query in ("status", "metrics") and not isinstance(owner.status.doing, Change):
            engines = await self._ask_engines(asks_workers=query == "status")
        status = replace(owner.status, engines=engines) if engines else owner.status
        return report.of_status(status, owner.counts, self._loop.time())

    async def _ask_engines(self, *, asks_workers: bool) -> EngineStatus | None:
        if not self._look or self._look.done():
            self._look = asyncio.create_task(self._engines.look(asks_workers=asks_workers))
            # It may fail when nobody waits for it any more.
            self._look.add_done_callback(lambda look: look.cancelled() or look.exception())
        with suppress(WakeError, asyncio.TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._look), _PATIENCE_SECONDS)
        return None
