"""The one task that keeps a server's status, and carries out what the policy chooses."""

import asyncio
import json
import logging
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fastreload.errors import WakeError, sentence
from fastreload.options import Options
from fastreload.reports import Report
from fastreload.server import actions as do
from fastreload.server import policy, report
from fastreload.server.calls import Call, Kind, Weights
from fastreload.server.engines import Engines, EngineStatus
from fastreload.server.events import Done, Event, Left, Polled, after_action, after_event
from fastreload.server.status import Status
from fastreload.turns.turn import Queue, Turn

logger = logging.getLogger("vllm.fastreload")

#: The policy is asked at least this often, so timeouts are this exact.
_TICK_SECONDS = 0.25
#: An aborted request takes a moment to end, and a beam search may have begun its next step.
_ABORT_PAUSE_SECONDS = 0.02


class Owner:
    """Others send it events and read `status`. It never waits for anything but the next event."""

    def __init__(
        self, engines: Engines, first: EngineStatus, live: Weights, options: Options, turn: Turn
    ) -> None:
        """`turn` is the one in which the server has started."""
        self._engines, self._turn, self._loop = engines, turn, asyncio.get_running_loop()
        self.status = Status(options, first, live)
        self.counts = report.Counts(live.name, sorted(turn.ticket.devices))
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        #: What each caller waits for, by the call's id.
        self._answers: dict[str, asyncio.Future[Report]] = {}
        #: Whether the call that vLLM's own route is carrying out has succeeded, by its id.
        self._forwarded: dict[str, asyncio.Future[bool]] = {}
        #: What came of the last call on the engines that carried out an order.
        self._outcome = Report()
        self._disk_bytes = 0
        #: The event loop keeps only weak references to its tasks.
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        """Begin to act. The idle time and the first turn count from now."""
        self._spawn(self._run())

    async def ask(self, call: Call) -> Report:
        """Return once the call is let in, refused or done. If it is let in, it must `leave`."""
        self._answers[call.id] = self._loop.create_future()
        self._events.put_nowait(call)
        return await asyncio.shield(self._answers[call.id])

    async def leave(self, call_id: str, is_ok: bool) -> None:
        """End a call, or withdraw one that waits. After an order, wait for the server to settle."""
        if forwarded := self._forwarded.pop(call_id, None):
            answer = self._answers[call_id] = self._loop.create_future()
            if not forwarded.done():
                forwarded.set_result(is_ok)
            if any(order.id == call_id for order in self.status.orders):
                await asyncio.shield(answer)
        else:
            self._events.put_nowait(Left(call_id))
        self._answer(call_id, Report(ok=False, error="Its client has hung up."))

    async def _run(self) -> None:
        now = self._loop.time()
        self.status = replace(self.status, used_at=now, ready_at=now, turn_at=now)
        while True:
            while action := policy.next_action(self.status, now):
                self.counts.note_action(action, now)
                self._become(after_action(self.status, action, now), now)
                self._begin(action)
            due = (self.status.polled_at or now) + policy.poll_seconds(self.status)
            when = min(max(due, now + policy.POLL_SECONDS), now + _TICK_SECONDS)
            tick = self._loop.call_at(when, self._events.put_nowait, None)
            event = await self._events.get()
            tick.cancel()
            now = self._loop.time()
            self._become(after_event(self.status, event, now) if event else self.status, now)

    def _become(self, status: Status, now: float) -> None:
        self.status = status
        self.counts.note_status(status, now)

    def _begin(self, action: do.Action) -> None:
        match action:
            case do.Admit(calls):
                for call in calls:
                    self._answer(call.id, report.of_admission(self.status, call))
            case do.Refuse(calls, _, text):
                for call in calls:
                    self._answer(call.id, Report(ok=False, error=text))
            case do.Reply(order):
                self._answer(order.id, self._outcome)
            case do.Poll(wants_turn):
                self._spawn(self._poll(wants_turn, self.status))
            case do.Kill():
                logger.error("fastreload ends the engine, which has failed to free the device.")
                self._engines.kill(self.status.engines)
            case _:
                self._spawn(self._call_engines(action, self.status.engines))

    def _answer(self, call_id: str, answer: Report) -> None:
        if waiter := self._answers.pop(call_id, None):
            waiter.set_result(answer)

    async def _poll(self, wants_turn: bool, status: Status) -> None:
        now, engines = self._loop.time(), self._engines
        details = self._turn.ticket.details | report.details(status, self.counts, now)
        is_waiting_long = status.is_slow(now)

        def poll() -> Polled:
            self._turn.say(footprints=status.engines.footprints, details=details)
            queue, before = self._turn.step(wants_turn), self._disk_bytes
            if is_waiting_long:
                self._disk_bytes = engines.disk_bytes(status.engines)
            return Polled(queue, engines.have_ended, self._disk_bytes > before)

        try:
            event = await asyncio.to_thread(poll)
        except Exception as error:
            logger.exception("fastreload could not look at the queue.")
            event = Polled(Queue(problem=sentence(error)), engines.have_ended)
        self._events.put_nowait(event)

    async def _call_engines(self, action: do.EngineAction, was: EngineStatus) -> None:
        failure, outcome = None, Report(ok=True)
        try:
            outcome = await self._carry_out(action, was) or outcome
        except Exception as error:
            failure, outcome = error, report.of_error(error)
        settings = json.dumps(outcome.pop("settings")) if "settings" in outcome else None
        for rank in outcome.get("ranks", ()):
            rank.pop("settings", None)
        if isinstance(action, do.Change) and action.order:
            self._outcome = outcome
        with suppress(WakeError):  # The next poll finds that the engines have ended.
            was = await self._engines.look()
        self._events.put_nowait(Done(was, failure, settings))

    async def _carry_out(self, action: do.EngineAction, was: EngineStatus) -> Report | None:
        engines = self._engines
        match action:
            case do.Prefetch(weights):
                await engines.prefetch(weights)
            case do.Abort():
                await engines.abort()
                await asyncio.sleep(_ABORT_PAUSE_SECONDS)
            case do.Sleep(level=level, may_fall_back=may_fall_back):
                await engines.sleep(was, level, may_fall_back=may_fall_back)
            case do.Wake():
                return await engines.wake()
            case do.Load(weights=Weights() as weights, order=order):
                return await engines.load(weights, is_switch=not order or order.kind is Kind.WAKE)
            case do.Forward(order=Call(id=call_id)):
                ending = self._forwarded[call_id] = self._loop.create_future()
                self._answer(call_id, Report(ok=True))
                if not await engines.watching(ending):
                    raise WakeError("vLLM's own route has failed.")
        return None

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
