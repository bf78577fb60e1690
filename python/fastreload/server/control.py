"""Changes a server's state. All that decides it is here, and nothing else assigns it."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from enum import Enum

from fastreload.errors import WakeError
from fastreload.options import Options
from fastreload.reports import Report
from fastreload.server.engines import Engines
from fastreload.server.lobby import Lobby
from fastreload.server.place import Place
from fastreload.server.view import State, View
from fastreload.server.visits import Reason

logger = logging.getLogger("vllm.fastreload")

_HALF_ANSWERED = (
    "Requests have been stopped half way, and new weights would finish their answers; let the "
    'server resume first, or use mode "abort".'
)


class Cause(Enum):
    START = "start"
    OPERATOR = "operator"
    REQUEST = "request"
    IDLE = "idle"
    TURN = "turn"
    RELOAD = "reload"


class Control:
    """`sleep`, `wake` and `reload` run one at a time, each inside `changing`."""

    def __init__(self, engines: Engines, options: Options, place: Place, view: View) -> None:
        self.engines, self.options, self.place, self.lobby = engines, options, place, Lobby()
        self._loop = asyncio.get_running_loop()
        #: What the engines last said.
        self.view = view
        #: What a change in progress has come to. It overrides the view.
        self.phase: State | None = None
        self.cause = Cause.START
        #: Why the last wake or reload left the server unable to serve.
        self.failure: str | None = None
        #: Whether it is for an operator, and not a request, to make the server serve again.
        self.is_held = False
        #: Operators' calls on vLLM's own routes that are in progress, by the state they lead to.
        self.outside: Counter[State] = Counter()
        self.sleeps: Counter[str] = Counter()
        self.wakes: Counter[str] = Counter()
        self.woke_at = self._loop.time()
        #: Set whenever something happens that a drain or the keeper may be waiting for.
        self.changed = asyncio.Event()
        #: Held through each change, and while the keeper decides on one.
        self.order = asyncio.Lock()
        #: Calls that wait for `order` or hold it: those that abort requests, and sleeps.
        self._aborts = self._sleeps_asked = 0
        #: When the change in progress stops waiting for the device.
        self._deadline = 0.0
        #: Whether the last thing counted was a sleep.
        self._has_slept = False
        #: The state, and the cause of the change to it, as the log has them.
        self.logged = self.state, self.cause

    @property
    def state(self) -> State:
        if self.phase:
            return self.phase
        if self.view.state is State.SERVING:
            return State.DRAINING if self.outside[State.ASLEEP] else State.SERVING
        if self.outside[State.SERVING]:
            return State.WAKING
        return State.FAILED if self.failure else self.view.state

    @property
    def may_wait(self) -> bool:
        """Whether the change in progress may go on waiting for the device."""
        return self._loop.time() < self._deadline and not self._sleeps_asked

    async def look(self, *, asks_workers: bool = False) -> None:
        """Take in what the engines say, which others may have changed."""
        self.view = await self.engines.look(asks_workers=asks_workers)
        self.settle()

    @asynccontextmanager
    async def changing(self, mode: str = "wait", *, is_sleep: bool = False) -> AsyncIterator[None]:
        """Wait for earlier changes.

        With mode "abort", none of them waits for requests. For a sleep, none waits for the device.
        """
        deadline = self._loop.time() + self.options.wait_seconds
        self._aborts += mode == "abort"
        try:
            if mode == "abort" and self.state is State.DRAINING:
                await self.engines.sleep(0, mode)
                self.changed.set()
            self._sleeps_asked += is_sleep
            try:
                await self.order.acquire()
            finally:
                self._sleeps_asked -= is_sleep
            try:
                self._deadline = deadline
                async with self.in_order():
                    yield
            finally:
                self.order.release()
        finally:
            self._aborts -= mode == "abort"

    @asynccontextmanager
    async def in_order(self) -> AsyncIterator[None]:
        """Make a change, for a caller that holds `order`."""
        try:
            self.view = await self.engines.look()
            yield
        finally:
            try:
                self.view = await self.engines.look()
            finally:
                self.phase = None
                self.settle()

    async def sleep(self, level: int, cause: Cause) -> None:
        """A server that cannot sleep goes on serving."""
        self.engines.check_can_sleep()
        was = self.view
        if cause is Cause.OPERATOR:
            self.hold()
        if level > was.level:
            # Only weights that are on the device can be saved, and their host copy then freed.
            async with self._on_device(cause):
                await self.engines.wake_weights()
        if not was.is_off_device:
            await self._drain(cause)
        # An abort has paused the engines, and a sleep is the one way on from there.
        is_unasked = cause is not Cause.OPERATOR and not self._aborts
        if is_unasked and not (self.view.state is State.SERVING and self._is_still_due(cause)):
            return
        try:
            await self.engines.sleep(level, self._mode())
        except WakeError:
            if was.state is State.SERVING:
                with suppress(WakeError):  # The workers log it, and the status has it.
                    self.view = await self.engines.look()
                    await self.wake(cause)
            raise
        self.failure = None

    async def wake(self, cause: Cause) -> Report:
        if self.view.state is State.SERVING:
            return await self.engines.wake()
        was_held, self.is_held = self.is_held, False
        try:
            await self.take_turn()
        except WakeError:
            self.is_held = was_held
            raise
        return await self._resume(self.view, cause)

    async def reload(self) -> Report:
        """A server that an operator had put to sleep or paused is left so."""
        while any(self.outside.values()):
            await self._next_change()
        was = self.view
        stays = was.state if self.is_held and not self.failure else State.SERVING
        # What is refused here costs no turn and no request.
        place = await self.engines.check_reload()
        try:
            if was.is_asleep:
                await self.take_turn()
            await self._drain(Cause.RELOAD)
            if was.state is State.SERVING and self.view.state is State.PAUSED and not self._aborts:
                was, stays = self.view, State.PAUSED  # An operator has paused it meanwhile.
            await self.engines.sleep(0, self._mode())
            self.enter(State.PAUSED, Cause.RELOAD)
            if (await self.engines.look()).has_half_answers:
                raise WakeError(_HALF_ANSWERED)
            report = await self.engines.reload(place)
        except WakeError as error:
            await self._after_failed_reload(was, error)
            raise
        self.failure = None
        if stays is State.ASLEEP and was.is_off_device:
            await self.engines.sleep(was.level, "wait")
        elif stays not in (State.ASLEEP, State.PAUSED):
            await self._resume(was, Cause.RELOAD)
        return report

    async def take_turn(self) -> None:
        if self.place.ask():
            return
        with suppress(WakeError):  # The wake will say what is wrong with the files.
            await self.engines.prefetch()
        while not self.place.ask():
            if not self.may_wait:
                why = "a later sleep withdrew it" if self._sleeps_asked else "wait_seconds ran out"
                error = WakeError(f"The wake has ended, since {why}. {self.place.why_waiting()}")
                self.place.leave()
                raise error
            await asyncio.sleep(self.place.poll_seconds)

    def hold(self) -> None:
        """From now on, requests are refused until an operator makes the server serve."""
        self.is_held, self.cause = True, Cause.OPERATOR
        self.lobby.refuse_all(Reason.OPERATOR, self.why_held())

    def why_held(self) -> str:
        if failure := self.failure or self.view.failure:
            return f"The server cannot serve: {failure}"
        return "An operator has put the server to sleep or paused it, and must wake it."

    def start_clocks(self) -> None:
        """The turn and the idle time count from now."""
        self.woke_at = self.lobby.last_used = self._loop.time()

    async def give_back(self, level: int) -> None:
        """Free what a failed wake has left on the device."""
        try:
            await self.engines.sleep(level, "wait")
        except WakeError as error:
            logger.error("fastreload could not give the device back: %s", error)

    def log_change(self) -> None:
        if self.state is not (before := self.logged[0]):
            change = (before.value, self.state.value, self.cause.value)
            logger.info("fastreload: %s -> %s (%s).", *change)
            self.logged = self.state, self.cause

    def enter(self, phase: State, cause: Cause) -> None:
        self.phase, self.cause = phase, cause
        self.log_change()

    def settle(self) -> None:
        """Draw the consequences of the view, unless a change is in progress."""
        self.changed.set()
        if self.phase:
            return
        self._count()
        if self.state is State.SERVING:
            if self.logged[0] not in (State.SERVING, State.DRAINING):
                self.start_clocks()
            self.is_held, self.failure = False, None
            self.lobby.let_all_in()
        elif not (self.options.is_automatic and self.view.is_off_device):
            # Frozen requests or a trainer's writes may be in it, so nothing is safe to do unasked.
            self.is_held = True
        if self.is_held:
            self.lobby.refuse_all(Reason.OPERATOR, self.why_held())
        if self.view.is_off_device and self.place.is_holding and not self.outside[State.SERVING]:
            self.place.leave()
        self.log_change()

    def _count(self) -> None:
        """Calls may overlap or be repeated, so count what has come of them."""
        if self.view.is_off_device and not self._has_slept:
            self.sleeps[self.cause.value] += 1
            self._has_slept = True
        elif self.view.state is State.SERVING and self._has_slept:
            self.wakes[self.cause.value] += 1
            self._has_slept = False

    @asynccontextmanager
    async def _on_device(self, cause: Cause) -> AsyncIterator[None]:
        """Take the turn for a block that wakes memory. If that fails, others get the device."""
        was = self.view
        await self.take_turn()
        self.enter(State.WAKING, cause)
        try:
            yield
        except WakeError as error:
            self.failure = str(error)
            if self.options.is_automatic and was.is_off_device:
                await self.give_back(was.level)
            raise

    async def _drain(self, cause: Cause) -> None:
        """Admit no more requests, and wait for those in flight. Frozen ones would never end."""
        self.enter(State.DRAINING, cause)
        while self.lobby.in_flight and self.view.state is State.SERVING and not self._aborts:
            if not self._is_still_due(cause):
                return
            await self._next_change(2 * self.place.poll_seconds if cause is Cause.TURN else None)

    async def _next_change(self, seconds: float | None = None) -> None:
        self.changed.clear()
        await self.changed_within(seconds)

    async def changed_within(self, seconds: float | None) -> None:
        """Return once `changed` is set, or after so long."""
        timer = None if seconds is None else self._loop.call_later(seconds, self.changed.set)
        await self.changed.wait()
        if timer:
            timer.cancel()

    def _is_still_due(self, cause: Cause) -> bool:
        """A rival may leave the queue during a drain, and an idle server may get a request."""
        if cause is Cause.TURN:
            return self.place.is_wanted()
        return cause is not Cause.IDLE or not self.lobby.waiting

    def _mode(self) -> str:
        return "abort" if self._aborts or self.view.is_stuck else "wait"

    async def _resume(self, was: View, cause: Cause) -> Report:
        self.view = was
        async with self._on_device(cause):
            report = await self.engines.wake()
        self.failure = None
        return report

    async def _after_failed_reload(self, was: View, error: WakeError) -> None:
        if error.report and self.phase is State.PAUSED and _is_mixed(error.report):
            self.failure = f"Only some engines took the new weights; reload again. {error}"
        elif was.is_off_device:
            await self.give_back(was.level)
        elif was.state is State.SERVING and self.phase:
            with suppress(WakeError):  # It is refused unless the old weights are whole.
                await self._resume(was, Cause.RELOAD)


def _is_mixed(report: Report) -> bool:
    return any(rank["ok"] for rank in report["ranks"])
