"""A running server's place among those that take turns. Without `take_turns` it is always first."""

import asyncio
import logging

from fastreload.turns import Turn

logger = logging.getLogger("vllm.fastreload")


class Place:
    def __init__(self, turn: Turn | None, poll_seconds: float = 0.01) -> None:
        self._turn, self._loop = turn, asyncio.get_running_loop()
        #: How soon a waiter looks at the queue again. A holder looks less often.
        self.poll_seconds = poll_seconds
        #: A server starts up in its first turn.
        self.is_holding = True
        self._joined_at: float | None = None
        self.turns, self.wait_seconds = int(bool(turn)), 0.0

    @property
    def is_shared(self) -> bool:
        return self._turn is not None

    @property
    def is_waiting(self) -> bool:
        return self._joined_at is not None

    @property
    def name(self) -> str | None:
        """What a status calls it."""
        if not self._turn:
            return None
        return "holding" if self.is_holding else "waiting" if self.is_waiting else "out"

    @property
    def devices(self) -> list[str]:
        return sorted(self._turn.devices) if self._turn else []

    def ahead(self) -> list[str]:
        """Name the models that would go before this one, the holders first."""
        return [t.model for t in self._turn.ahead()] if self._turn and not self.is_holding else []

    def is_wanted(self) -> bool:
        """Whether another server waits for one of these devices."""
        return bool(self._turn and any(self._turn.rivals()))

    def ask(self) -> bool:
        """Join the queue if not in it, and return whether the turn has come."""
        if self.is_holding or not self._turn:
            return True
        self._turn.join()
        ahead, now = next(self._turn.ahead(), None), self._loop.time()
        if self._joined_at is None:
            self._joined_at = now
            if ahead:
                logger.info("fastreload: waiting for a turn, behind %r.", ahead.model)
        if not ahead:
            self.turns += 1
            self.wait_seconds += now - self._joined_at
            self.is_holding, self._joined_at = True, None
        return self.is_holding

    def why_waiting(self) -> str:
        ahead = self.ahead()
        return f"It is waiting for its turn on the device, behind {ahead[0]!r}." if ahead else ""

    def leave(self) -> None:
        if self._turn:
            self._turn.leave()
            self.is_holding, self._joined_at = False, None
