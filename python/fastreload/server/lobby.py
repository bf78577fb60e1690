"""A server's requests: those in flight, and those that wait to be let in."""

import asyncio
from collections import Counter
from collections.abc import Callable

from fastreload.server.visits import Reason, Refused

#: The upper bounds of the histogram of waits, in seconds.
BUCKETS = ("0.1", "0.25", "0.5", "1.0", "2.5", "5.0", "10.0", "30.0", "60.0", "300.0", "+Inf")


class Lobby:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        #: Each gets `None` when it is let in. They are in order of arrival.
        self._waiting: dict[asyncio.Future[Refused | None], None] = {}
        self.in_flight = 0
        #: When the last request ended.
        self.last_used = self._loop.time()
        #: Whether a request has asked for a wake that has not been tried. One that times out
        #: leaves this set, so that its retry does not start from the end of the queue.
        self.wants_wake = False
        self.refusals: Counter[str] = Counter()
        self.waits = dict.fromkeys(BUCKETS, 0)
        self.wait_seconds = 0.0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def enter(self) -> None:
        self.in_flight += 1

    def leave(self) -> None:
        self.in_flight -= 1
        self.last_used = self._loop.time()

    async def wait(self, seconds: float, why_not: Callable[[], str]) -> None:
        """Return once the request has entered, or raise `Refused`."""
        answer: asyncio.Future[Refused | None] = self._loop.create_future()
        self._waiting[answer], self.wants_wake = None, True
        start = self._loop.time()
        try:
            await asyncio.wait([answer], timeout=seconds)
        except asyncio.CancelledError:
            if answer.done() and not answer.result():
                self.leave()
            self.wants_wake &= self.waiting > 1
            raise
        finally:
            self._waiting.pop(answer, None)
            self._count_wait(self._loop.time() - start)
        if not answer.done():
            text = f"The model was not ready within {seconds:g} s. {why_not()}"
            raise self.refusal(Reason.TIMEOUT, text)
        if refused := answer.result():
            raise refused

    def let_all_in(self) -> None:
        """They are in flight from this moment, so no sleep can come between."""
        for answer in self._take_all():
            self.enter()
            answer.set_result(None)

    def refuse_all(self, reason: Reason, message: str) -> None:
        for answer in self._take_all():
            answer.set_result(self.refusal(reason, message))

    def refusal(self, reason: Reason, message: str) -> Refused:
        self.count_refusal(reason)
        return Refused(reason, message)

    def count_refusal(self, reason: Reason) -> None:
        self.refusals[reason.value] += 1

    def _take_all(self) -> list[asyncio.Future[Refused | None]]:
        waiting, self._waiting, self.wants_wake = list(self._waiting), {}, False
        return waiting

    def _count_wait(self, seconds: float) -> None:
        self.wait_seconds += seconds
        for bound in BUCKETS:
            self.waits[bound] += seconds <= float(bound)
