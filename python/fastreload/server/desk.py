"""Takes every call for the first API server's owner, and answers those that change nothing."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Literal, Protocol, TypeVar

from fastreload.errors import Error, WakeError
from fastreload.reports import Report, Served
from fastreload.server import report
from fastreload.server.actions import Change
from fastreload.server.calls import Call, Kind, Reason, Weights
from fastreload.server.checkpoints import Checkpoints
from fastreload.server.engines import Engines, EngineStatus
from fastreload.server.owner import Owner

T = TypeVar("T")
Query = Literal["status", "metrics", "health", "prefetch", "count denial", "count refused reload"]

#: An engine that is busy delays a status this long at most. It then gives what was last known.
_PATIENCE_SECONDS = 1.0


class Desk(Protocol):
    """The front desk, or the link to it. No call raises, and a failure is a report."""

    async def ask(self, call: Call) -> Report: ...
    async def leave(self, call_id: str, is_ok: bool) -> None: ...
    async def query(self, query: Query) -> Report: ...

    def is_serving(self, model: str | None) -> bool:
        """Whether it is known that a request for this model would need no wake and no switch."""


class FrontDesk:
    """The `Desk` of the process that has the owner."""

    def __init__(
        self, owner: Owner, engines: Engines, checkpoints: Checkpoints | None = None
    ) -> None:
        self._owner, self._engines, self._checkpoints = owner, engines, checkpoints
        self._loop = asyncio.get_running_loop()
        #: All who want the workers' status at one time share a call.
        self._look: asyncio.Task[EngineStatus] | None = None
        #: For each call that is being answered, whether its client has hung up.
        self._has_left: dict[str, bool] = {}

    def is_serving(self, model: str | None) -> bool:
        status = self._owner.status
        name = model or self._owner.counts.model_name
        return bool(status.is_serving and status.live and status.live.name == name)

    async def ask(self, call: Call) -> Report:
        """Do as `Owner.ask`. A checkpoint that does not fit is refused before anything stops."""
        self._has_left[call.id], is_checked = False, False
        try:
            call, is_checked = replace(call, weights=await self._weights(call)), True
            answer = await self._answer(call)
        except Error as error:
            answer = report.of_error(error)
        finally:
            del self._has_left[call.id]
        if not call.is_order or call.is_vllms:
            return answer
        # The workers count a load that fails.
        is_refused = not (answer["ok"] or (is_checked and "ranks" in answer))
        self._owner.counts.refused_reloads += call.kind is Kind.RELOAD and is_refused
        status = await self.query("health")
        if call.kind is Kind.SLEEP and answer["ok"]:
            return status
        return answer | Report(state=status["state"], server=status["server"])

    async def leave(self, call_id: str, is_ok: bool) -> None:
        if call_id in self._has_left:
            self._has_left[call_id] = True
        await self._owner.leave(call_id, is_ok)

    async def _weights(self, call: Call) -> Weights | None:
        """Return the weights that a call needs, or that a wake takes if none are live."""
        own, checkpoints = self._owner.counts.model_name, self._checkpoints
        is_named = call.kind in (Kind.REQUEST, Kind.TEXT, Kind.RELOAD)
        if checkpoints and (is_named or (call.kind is Kind.WAKE and not self._owner.status.live)):
            return await self._patiently(
                checkpoints.find(call.model, is_reload=call.kind is Kind.RELOAD)
            )
        if call.model:
            raise WakeError(
                f"The model `{call.model}` does not exist.", Report(code=HTTPStatus.NOT_FOUND)
            )
        if call.kind is not Kind.RELOAD:
            return None
        return Weights(own, (await self._patiently(self._engines.check()))["place"])

    async def _answer(self, call: Call) -> Report:
        if call.kind is Kind.NAMES and self._checkpoints:
            return Report(
                ok=True,
                served=Served(names=await self._checkpoints.names(), settings="{}", digest=""),
            )
        if call.kind is Kind.TEXT:
            return report.served(call, call.weights or self._owner.status.live)
        if call.kind is Kind.RELOAD and self._checkpoints and call.weights:
            return await self._checkpoints.moving(call.weights, self._owner.ask(call))
        deadline = self._loop.time() + self._owner.status.options.wait_seconds
        while not self._has_left[call.id]:
            answer = await self._owner.ask(call)
            is_named = call.kind is Kind.REQUEST and call.weights
            if answer["ok"] or not is_named or self._loop.time() > deadline:
                return answer
            fault = self._owner.status.fault
            if self._checkpoints and fault and fault.weights and not fault.may_pass:
                self._checkpoints.forget(fault.weights)
            # Its checkpoint may have been replaced while it waited, or now be known not to fit.
            if (weights := await self._weights(call)) == call.weights:
                return answer
            call = replace(call, weights=weights)
        return Report(ok=False, error="Its client has hung up.")

    async def query(self, query: Query) -> Report:
        owner, engines = self._owner, None
        if query == "prefetch":
            try:
                answer = await self._patiently(self._engines.prefetch())
                return answer | Report(state=owner.counts.logged[0].value)
            except WakeError as error:
                return report.of_error(error)
        if query == "count denial":
            owner.counts.refusals[Reason.KEYLESS.value] += 1
        owner.counts.refused_reloads += query == "count refused reload"
        if query in ("status", "metrics") and not isinstance(owner.status.doing, Change):
            engines = await self._ask_engines(asks_workers=query == "status")
        status = replace(owner.status, engines=engines) if engines else owner.status
        return report.of_status(status, owner.counts, self._loop.time())

    async def _patiently(self, work: Awaitable[T]) -> T:
        """Wait for work on the engines until the owner takes them to be stuck."""
        owner = self._owner
        return await self._engines.watching(
            work, lambda: owner.status.why_broken(self._loop.time())
        )

    async def _ask_engines(self, *, asks_workers: bool) -> EngineStatus | None:
        if not self._look or self._look.done():
            self._look = asyncio.create_task(self._engines.look(asks_workers=asks_workers))
            # It may fail when nobody waits for it any more.
            self._look.add_done_callback(lambda look: look.cancelled() or look.exception())
        with suppress(WakeError, asyncio.TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._look), _PATIENCE_SECONDS)
        return None
