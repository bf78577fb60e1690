"""The one keeper of a server decides when it sleeps and wakes, and which requests it lets in."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fastreload.client.steps import merged
from fastreload.engine.routes import Effect
from fastreload.errors import WakeError, sentence
from fastreload.machine import available_bytes
from fastreload.reports import Report, ServerReport
from fastreload.server.control import Cause, Control
from fastreload.server.view import State
from fastreload.server.visits import Leave, Reason

logger = logging.getLogger("vllm.fastreload")

T = TypeVar("T")

#: An engine that is busy delays a status or a scrape this long at most. They get the last known.
_PATIENCE_SECONDS = 1.0
#: The pause after a failed sleep or wake doubles from the first of these to the second.
_BACK_OFF_SECONDS = (0.25, 4.0)
_SLEEP_BACK_OFF_SECONDS = 30.0
#: A holder with requests in flight looks at the queue once in so many of a waiter's looks.
_BUSY_POLLS = 20
#: As torch, vLLM's allocator and the CUDA driver each put it.
_OUT_OF_MEMORY = re.compile("out.?of.?memory", re.IGNORECASE)


class Keeper:
    def __init__(self, control: Control, model_name: str) -> None:
        self._control, self._model_name = control, model_name
        self._options, self._lobby, self._place = control.options, control.lobby, control.place
        self._loop = asyncio.get_running_loop()
        self._back_off = self._wake_at = self._sleep_at = 0.0
        #: The looks in progress, by whether they ask the workers.
        self._looks: dict[bool, asyncio.Task[None]] = {}
        #: The event loop keeps only weak references to its tasks.
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self) -> None:
        """Begin to sleep and wake unasked, if the options say so."""
        if self._options.is_automatic:
            self._control.start_clocks()
            self._spawn(self._keep())

    # What the routes call.

    async def ask(self, command: str, level: int = 2, mode: str = "wait") -> Report:
        """Carry out a command to its end, even if its caller hangs up. A failure is a report."""
        control = self._control
        commands: dict[str, Callable[[], Awaitable[Report]]] = {
            "sleep": partial(self._sleep, level, mode),
            "wake": self._wake,
            "reload": partial(self._reload, mode),
            "prefetch": control.engines.prefetch,
            "status": partial(self._status, asks_workers=True),
            "metrics": partial(self._status, asks_workers=False),
            "count_denial": self._count_denial,
        }

        async def run() -> Report:
            try:
                report = await commands[command]()
            except Exception as error:
                report = (isinstance(error, WakeError) and error.report) or Report()
                report = report | Report(ok=False, error=sentence(error))
            return report | Report(state=control.state.value)

        return await asyncio.shield(self._spawn(run()))

    async def enter(self, effect: Effect) -> Leave:
        """Return once the call may go on to vLLM, or raise `Refused`."""
        if effect in (Effect.SLEEP, Effect.ABORT_AND_SLEEP, Effect.WAKE):
            return await self._stand_aside(effect)
        control, lobby = self._control, self._lobby
        # A pause may have come to end the very requests that a drain is waiting for.
        is_draining = control.phase is State.DRAINING and lobby.in_flight > 0
        is_free = effect is Effect.CONTROL and (
            control.is_held or is_draining or not self._options.is_automatic
        )
        if is_free or (control.state is State.SERVING and not control.is_held):
            lobby.enter()
        elif control.is_held:
            raise lobby.refusal(Reason.OPERATOR, control.why_held())
        elif lobby.waiting >= self._options.max_waiting:
            text = f"{lobby.waiting} requests are already waiting for the model. {self._why_not()}"
            raise lobby.refusal(Reason.FULL, text)
        else:
            control.changed.set()
            await lobby.wait(self._options.wait_seconds, self._why_not)

        async def leave(_: bool) -> None:
            try:
                if effect is Effect.CONTROL:
                    control.cause = control.cause if control.phase else Cause.OPERATOR
                    with suppress(WakeError):  # The call itself has met the same error.
                        await control.look()
            finally:
                lobby.leave()
                if control.phase is State.DRAINING or not lobby.in_flight:
                    control.changed.set()

        return leave

    async def _count_denial(self) -> Report:
        self._lobby.count_refusal(Reason.KEYLESS)
        return Report(ok=True)

    # An operator's commands.

    async def _sleep(self, level: int, mode: str) -> Report:
        async with self._control.changing(mode, is_sleep=True):
            await self._control.sleep(level, Cause.OPERATOR)
        return self._report()

    async def _wake(self) -> Report:
        async with self._control.changing():
            while True:
                try:
                    return await self._control.wake(Cause.OPERATOR)
                except WakeError as error:
                    is_worth_it = self._options.is_automatic and _OUT_OF_MEMORY.search(str(error))
                    if not is_worth_it or not self._control.may_wait:
                        raise
                self._control.view = await self._control.engines.look()
                if self._control.view.is_off_device:
                    self._place.leave()
                await asyncio.sleep(self._longer_back_off())

    async def _reload(self, mode: str) -> Report:
        # A checkpoint that will be refused must not abort requests on behalf of an earlier call.
        if mode == "abort" and self._control.state is State.DRAINING:
            await self._control.engines.check_reload()
        async with self._control.changing(mode):
            report = await self._control.reload()
        return report | Report(server=self._report()["server"])

    async def _status(self, *, asks_workers: bool) -> Report:
        control = self._control
        if control.state is not State.WAKING:
            look = self._looks.get(asks_workers)
            if not look or look.done():
                look = self._spawn(control.look(asks_workers=asks_workers))
                self._looks[asks_workers] = look
            await asyncio.wait([look], timeout=_PATIENCE_SECONDS)
            if look.done():
                look.result()
        return self._report()

    async def _stand_aside(self, effect: Effect) -> Leave:
        """Let an operator's call on vLLM's own `/sleep` or `/wake_up` through."""
        control = self._control
        goal = State.SERVING if effect is Effect.WAKE else State.ASLEEP
        mode = "abort" if effect is Effect.ABORT_AND_SLEEP else "wait"
        async with control.changing(mode, is_sleep=goal is State.ASLEEP):
            was, was_held = control.view, control.is_held
            if effect is Effect.WAKE:
                await control.take_turn()
            else:
                control.hold()
            control.cause = Cause.OPERATOR
            control.outside[goal] += 1

        async def leave(is_ok: bool) -> None:
            if goal is State.ASLEEP and is_ok:
                control.failure = None
            elif goal is State.ASLEEP:
                control.is_held = was_held
            elif not is_ok and self._place.is_shared and was.is_off_device:
                await control.give_back(was.level)
            try:
                with suppress(WakeError):  # The call itself has met the same error.
                    control.view = await control.engines.look()
            finally:
                control.outside[goal] -= 1
                control.settle()

        return leave

    # What the keeper does unasked.

    async def _keep(self) -> None:
        control = self._control
        while not control.engines.are_dead:
            async with control.order:
                control.changed.clear()
                try:
                    seconds = await self._step()
                except Exception as error:
                    logger.exception("fastreload could not sleep or wake the server.")
                    self._lobby.refuse_all(Reason.FAILED, sentence(error))
                    seconds = _BACK_OFF_SECONDS[1]
            await control.changed_within(seconds)
        control.is_held, control.failure = True, "Its engine has ended."
        self._lobby.refuse_all(Reason.FAILED, control.why_held())
        self._place.leave()

    async def _step(self) -> float | None:
        """Do what is due, and return how soon something may be, if nothing else happens."""
        control, lobby = self._control, self._lobby
        if control.state is State.SERVING:
            return await self._sleep_if_due()
        if control.is_held or any(control.outside.values()):
            is_wanted = False
        else:
            is_wanted = lobby.wants_wake or lobby.waiting > 0
        if is_wanted:
            return await self._wake_if_due()
        if self._place.is_waiting:
            self._place.leave()
        return None

    async def _sleep_if_due(self) -> float | None:
        control, lobby, now = self._control, self._lobby, self._loop.time()
        idle_seconds = self._options.idle_seconds or float("inf")
        idle_in = idle_seconds if lobby.in_flight else lobby.last_used + idle_seconds - now
        may_yield = not lobby.in_flight or now >= control.woke_at + self._options.turn_seconds
        if now < self._sleep_at:
            return self._sleep_at - now
        if any(control.outside.values()):
            return None
        if may_yield and self._place.is_wanted():
            await self._sleep_unasked(Cause.TURN)
        elif idle_in <= 0:
            await self._sleep_unasked(Cause.IDLE)
        else:
            # A busy holder could not yield at once anyway, and its requests need the processor.
            poll = self._place.poll_seconds * (_BUSY_POLLS if lobby.in_flight else 2)
            return min(idle_in, poll) if self._place.is_shared else idle_in
        return 0

    async def _sleep_unasked(self, cause: Cause) -> None:
        control = self._control
        is_room = control.view.weight_bytes < available_bytes() // 2
        # A server that cannot save its weights must still let the others have their turn.
        for level in (2, 1) if cause is Cause.TURN and is_room else (2,):
            async with control.in_order():
                try:
                    if control.view.state is State.SERVING:
                        await control.sleep(level, cause)
                    return
                except WakeError as error:
                    logger.error("fastreload could not sleep at level %d: %s", level, error)
        self._sleep_at = self._loop.time() + _SLEEP_BACK_OFF_SECONDS

    async def _wake_if_due(self) -> float | None:
        control, lobby, place = self._control, self._lobby, self._place
        if (early := self._wake_at - self._loop.time()) > 0:
            return early
        was_waiting = place.is_waiting
        if not place.ask():
            if not was_waiting:
                with suppress(WakeError):  # The wake will say what is wrong with the files.
                    await control.engines.prefetch()
            return place.poll_seconds
        lobby.wants_wake = False
        control.enter(State.WAKING, Cause.REQUEST)
        try:
            async with control.in_order():
                await control.wake(Cause.REQUEST)
            self._back_off = 0.0
        except WakeError as error:
            self._wake_at = self._loop.time() + self._longer_back_off()
            # Whoever holds the memory may give it up, so those requests go on waiting.
            if not _OUT_OF_MEMORY.search(str(error)):
                lobby.refuse_all(Reason.FAILED, f"The model could not be woken: {error}")
        return 0

    def _longer_back_off(self) -> float:
        least, most = _BACK_OFF_SECONDS
        self._back_off = min(max(2 * self._back_off, least), most)
        return self._back_off

    # What it says.

    def _why_not(self) -> str:
        control = self._control
        if control.failure:
            return f"Its last wake failed: {control.failure}"
        return self._place.why_waiting() or f"The server is {control.state.value}."

    def _report(self) -> Report:
        control, lobby, place = self._control, self._lobby, self._place
        server = ServerReport(
            model_name=self._model_name,
            live=control.view.live(self._model_name),
            cause=control.logged[1].value,
            failure=control.failure or control.view.failure,
            waiting=lobby.waiting,
            in_flight=lobby.in_flight if self._options.is_automatic else None,
            turn=place.name,
            devices=place.devices,
            ahead=place.ahead(),
            sleeps=dict(control.sleeps),
            wakes=dict(control.wakes),
            refusals=dict(lobby.refusals),
            waits=dict(lobby.waits),
            wait_seconds=lobby.wait_seconds,
            turns=place.turns,
            turn_wait_seconds=place.wait_seconds,
        )
        return merged(control.view.ranks) | Report(asleep=control.view.is_asleep, server=server)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
