"""The calls that a server makes on its engines. Each raises `WakeError` if it fails."""

from collections.abc import Callable
from typing import Any

from fastreload.client.steps import attempt, call, reset_caches, run_async, wake_steps
from fastreload.engine.frontend import Frontend
from fastreload.engine.guard import OBSERVE
from fastreload.errors import WakeError
from fastreload.reports import Report
from fastreload.server.view import View


class Engines:
    """All of a server's data-parallel engines, which every call reaches."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._client = frontend, frontend.engine_client

    @property
    def are_dead(self) -> bool:
        return self._frontend.has_ended

    async def look(self, *, asks_workers: bool = False) -> View:
        client = self._client
        return View(await _one(lambda: client.collective_rpc(OBSERVE, args=(asks_workers,))))

    def check_can_sleep(self) -> None:
        if not self._frontend.can_sleep:
            raise WakeError("This engine cannot sleep; start it with --enable-sleep-mode.")

    async def sleep(self, level: int, mode: str) -> None:
        """Level 0 only pauses."""
        await _one(lambda: self._client.sleep(level, mode))

    async def wake(self) -> Report:
        return await run_async(wake_steps(self._client))

    async def wake_weights(self) -> None:
        """Give the weights their memory, even if they cannot be restored, and stay paused."""
        await _one(lambda: self._client.wake_up(["weights"]))

    async def prefetch(self) -> Report:
        return await run_async(call(self._client, "fastreload_prefetch"))

    async def check_reload(self) -> str:
        """Return where the model's path leads now, if that fits. Requests go on meanwhile."""
        return (await run_async(call(self._client, "_fastreload_check_roll_out")))["place"]

    async def reload(self, place: str) -> Report:
        """Load what `check_reload` found. The engines must be paused, and may be asleep."""
        await run_async(reset_caches(self._client))
        return await run_async(call(self._client, "_fastreload_roll_out", place=place))


async def _one(action: Callable[[], Any]) -> Any:
    return await run_async(attempt(action))
