"""The `vllm.endpoint_plugins` entry point. Its routes lie under `/v1`, which `--api-key` guards."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Response
from fastapi.responses import JSONResponse

from fastreload.client.steps import Steps, call, run_async, wake_steps
from fastreload.engine.switch import has_opted_in
from fastreload.errors import WakeError, sentence
from fastreload.reports import NOT_OPTED_IN, Report
from fastreload.server.metrics import Metrics

PREFIX = "/v1/fastreload"


class Routes:
    name = "fastreload"
    required_tasks = None

    def __init__(self) -> None:
        self._engine: Any = None
        self._turn = asyncio.Lock()
        #: The event loop keeps only weak references to its tasks.
        self._running: set[asyncio.Task[Report]] = set()
        self._metrics = Metrics(self._status)

    def attach_router(self, app: FastAPI) -> None:
        app.add_api_route(f"{PREFIX}/sleep", self.sleep, methods=["POST"])
        app.add_api_route(f"{PREFIX}/wake", self.wake, methods=["POST"])
        app.add_api_route(f"{PREFIX}/prefetch", self.prefetch, methods=["POST"])
        app.add_api_route(f"{PREFIX}/status", self.status, methods=["GET"])
        self._metrics.attach(app)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        self._engine = engine_client

    async def sleep(
        self,
        level: Annotated[int, Query(ge=1, le=2)] = 2,
        mode: Literal["wait", "abort"] = "wait",
    ) -> Response:
        """Free the GPU, once requests in flight have finished or been aborted."""
        return await _answer(lambda: self._in_turn(_sleep_steps(self._engine, level, mode)))

    async def wake(self) -> Response:
        """Bring back the weights that were there before the sleep, and serve again."""
        return await _answer(lambda: self._in_turn(wake_steps(self._engine)))

    async def prefetch(self) -> Response:
        """Start reading what the next wake needs into the page cache."""
        steps = call(self._engine, "fastreload_prefetch")
        return await _answer(lambda: self._run(steps))

    async def status(self) -> Response:
        """Whether the engine is asleep, the weights' state, and the last report."""
        return await _answer(self._status)

    async def _status(self) -> Report:
        return await self._run(call(self._engine, "fastreload_status"))

    async def _run(self, steps: Steps) -> Report:
        if not has_opted_in(self._engine.vllm_config):
            raise WakeError(NOT_OPTED_IN)
        return await run_async(steps)

    async def _in_turn(self, steps: Steps) -> Report:
        """One sleep or wake at a time, and each to its end, even if its client hangs up."""

        async def run() -> Report:
            async with self._turn:
                return await self._run(steps)

        task = asyncio.create_task(run())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return await asyncio.shield(task)


def _sleep_steps(engine: Any, level: int, mode: str) -> Steps:
    if not engine.model_config.enable_sleep_mode:
        raise WakeError("This engine cannot sleep; start it with --enable-sleep-mode.")
    was_paused = yield engine.is_sleeping
    try:
        # A paused engine may have no weights for its frozen requests to finish with.
        yield lambda: engine.sleep(level, "abort" if was_paused else mode)
    except Exception:
        # A server that cannot sleep goes on serving, once whatever was freed is back.
        if not was_paused:
            with suppress(WakeError):  # The workers log it, and the status has it.
                yield from wake_steps(engine)
        raise
    return (yield from call(engine, "fastreload_status"))


async def _answer(action: Callable[[], Awaitable[Report]]) -> Response:
    try:
        return JSONResponse(await action())
    except Exception as error:
        report = (isinstance(error, WakeError) and error.report) or {}
        return JSONResponse(report | {"ok": False, "error": sentence(error)}, status_code=500)
