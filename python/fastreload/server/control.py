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
        self.woke_at = asyncio.get_running_loop().time()
        #: Set whenever something happens that a drain or the keeper may be waiting for.
        self.changed = asyncio.Event()
        #: Held through each change, and while the keeper decides on one.
        self.order = asyncio.Lock()
        self._aborts = 0
        self._logged = self.state

    @property
    def state(self) -> State:
        if self.phase:
            return self.phase
        if self.view.state is State.SERVING:
            return State.DRAINING if self.outside[State.ASLEEP] else State.SERVING
        if self.outside[State.SERVING]:
            return State.WAKING
        return State.FAILED if self.failure else self.view.state

    async def look(self, *, asks_workers: bool = False) -> None:
        """Take in what the engines say, which others may have changed."""
        self.view = await self.engines.look(asks_workers=asks_workers)
        if not self.phase:
            self._settle()

    @asynccontextmanager
    async def changing(self, mode: str = "wait") -> AsyncIterator[None]:
        """Wait for earlier changes. With mode "abort", none of them waits for requests."""
        self._aborts += mode == "abort"
        try:
            if mode == "abort" and self.phase is State.DRAINING:
                await self.engines.sleep(0, mode)
                self.changed.set()
            async with self.order, self.in_order():
                yield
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
                self._settle()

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
        if cause is not Cause.OPERATOR and not self._is_still_due(cause):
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
        self.sleeps[cause.value] += not was.is_off_device

    async def wake(self, cause: Cause) -> Report:
        if self.view.state is State.SERVING:
            return await self.engines.wake()
        was_asleep = any(engine["tags"] for engine in self.view.engines)
        self.is_held = False
        async with self._on_device(cause):
            report = await self.engines.wake()
        self.note_wake(cause if was_asleep else None)
        return report

    async def reload(self) -> Report:
        """A server that an operator had put to sleep or paused is left so."""
        was = self.view
        stays = was.state if self.is_held and not self.failure else State.SERVING
        try:
            if any(engine["tags"] for engine in was.engines):
                async with self._on_device(Cause.RELOAD):
                    await self.engines.wake_weights()
            await self.engines.check_reload()
            await self._drain(Cause.RELOAD)
            await self.engines.sleep(0, self._mode())
            self.enter(State.PAUSED, Cause.RELOAD)
            report = await self.engines.reload()
        except WakeError as error:
            await self._after_failed_reload(was, error)
            raise
        self.failure = None
        if stays is State.ASLEEP and was.is_off_device:
            await self.engines.sleep(was.level, "wait")
        elif stays not in (State.ASLEEP, State.PAUSED):
            await self._resume(was)
        return report

    def hold(self) -> None:
        """From now on, requests are refused until an operator makes the server serve."""
        self.is_held, self.cause = True, Cause.OPERATOR
        self.lobby.refuse_all(Reason.OPERATOR, self.why_held())

    def why_held(self) -> str:
        if failure := self.failure or self.view.failure:
            return f"The server needs an operator: {failure}"
        return "An operator has put the server to sleep or paused it, and must wake it."

    def note_wake(self, cause: Cause | None) -> None:
        """With no cause, the engines were only paused."""
        self.failure, self.woke_at = None, asyncio.get_running_loop().time()
        self.lobby.last_used = self.woke_at
        if cause:
            self.wakes[cause.value] += 1

    async def give_back(self, level: int) -> None:
        """Free what a failed wake has left on the device."""
        try:
            await self.engines.sleep(level, "wait")
        except WakeError as error:
            logger.error("fastreload could not give the device back: %s", error)

    def log_change(self) -> None:
        if self.state is not self._logged:
            change = (self._logged.value, self.state.value, self.cause.value)
            logger.info("fastreload: %s -> %s (%s).", *change)
            self._logged = self.state

    def enter(self, phase: State, cause: Cause) -> None:
        self.phase, self.cause = phase, cause
        self.log_change()

    def _settle(self) -> None:
        """Draw the consequences of the view, between changes."""
        if self.state is State.SERVING:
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
        self.changed.set()

    @asynccontextmanager
    async def _on_device(self, cause: Cause) -> AsyncIterator[None]:
        """Take the turn for a block that wakes memory. If that fails, others get the device."""
        was = self.view
        if not self.place.ask():
            await self.engines.prefetch()
            await self.place.take(asyncio.get_running_loop().time() + self.options.wait_seconds)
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
            self.changed.clear()
            await self.changed.wait()

    def _is_still_due(self, cause: Cause) -> bool:
        """Whether the cause of a sleep has outlasted the drain, and no operator has stepped in."""
        is_due = cause is not Cause.TURN or self.place.is_wanted()
        # An abort has paused the engines, and a sleep is the one way on from there.
        return bool(self._aborts) or (is_due and self.view.state is State.SERVING)

    def _mode(self) -> str:
        return "abort" if self._aborts or self.view.is_stuck else "wait"

    async def _resume(self, was: View) -> None:
        self.view = was
        async with self._on_device(Cause.RELOAD):
            await self.engines.wake()
        if was.state is not State.SERVING:
            self.note_wake(Cause.RELOAD if was.is_off_device else None)

    async def _after_failed_reload(self, was: View, error: WakeError) -> None:
        if error.report and self.phase is State.PAUSED and _is_mixed(error.report):
            self.failure = f"Only some engines took the new weights; reload again. {error}"
        elif was.is_off_device:
            await self.give_back(was.level)
        elif was.state is State.SERVING and self.phase:
            with suppress(WakeError):  # It is refused unless the old weights are whole.
                await self._resume(was)


def _is_mixed(report: Report) -> bool:
    return any(rank["ok"] for rank in report["ranks"])
