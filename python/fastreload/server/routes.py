"""The `vllm.endpoint_plugins` entry point. Its routes lie under `/v1`, which `--api-key` guards."""

import os
import secrets
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers

from fastreload.engine import sharing
from fastreload.engine.switch import has_opted_in, options_of
from fastreload.reports import NOT_OPTED_IN, Report
from fastreload.server import metrics
from fastreload.server.control import Control
from fastreload.server.engines import Engines
from fastreload.server.gate import Desk, Entrance, Gate
from fastreload.server.keeper import Keeper
from fastreload.server.link import Guest, Host
from fastreload.server.paths import PREFIX
from fastreload.server.place import Place

Mode = Literal["wait", "abort"]


class Routes:
    name = "fastreload"
    required_tasks = None

    def __init__(self) -> None:
        self._entrance = Entrance()

    def attach_router(self, app: FastAPI) -> None:
        for route in (self.sleep, self.wake, self.reload, self.prefetch):
            app.add_api_route(f"{PREFIX}/{route.__name__}", route, methods=["POST"])
        app.add_api_route(f"{PREFIX}/status", self.status, methods=["GET"])
        metrics.attach(app, partial(self._ask, "metrics"))
        app.add_middleware(Gate, entrance=self._entrance)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if engine_client is None or not has_opted_in(engine_client.vllm_config):
            return
        entrance = self._entrance
        entrance.is_automatic = options_of(engine_client.vllm_config).is_automatic
        if keys := [key for key in args.api_key or [os.environ.get("VLLM_API_KEY")] if key]:
            entrance.has_key = partial(_has_key, keys)
        entrance.desk = await self._open_desk(engine_client)

    async def sleep(
        self, level: Annotated[int, Query(ge=1, le=2)] = 2, mode: Mode = "wait"
    ) -> Response:
        """Free the GPU, once requests in flight have finished or been aborted."""
        return _answer(await self._ask("sleep", level, mode))

    async def wake(self) -> Response:
        """Bring back the weights that were there before the sleep, and serve again."""
        return _answer(await self._ask("wake"))

    async def reload(self, request: Request, mode: Mode = "wait") -> Response:
        """Serve what the model's path holds now, once requests in flight have ended."""
        # A caller who names a path must not be told that it was loaded.
        if request.query_params.keys() - {"mode"} or (await request.body()).strip(b"{} \r\n"):
            error = "reload takes only ?mode, and no path; point the model's path at the new files."
            return JSONResponse(Report(ok=False, error=error), status_code=400)
        return _answer(await self._ask("reload", mode=mode))

    async def prefetch(self) -> Response:
        """Start reading what the next wake needs into the page cache."""
        return _answer(await self._ask("prefetch"))

    async def status(self) -> Response:
        """The server's state, the weights' state, and the last report."""
        return _answer(await self._ask("status"))

    async def _ask(self, command: str, level: int = 2, mode: str = "wait") -> Report:
        if not (desk := self._entrance.desk):
            return Report(ok=False, error=NOT_OPTED_IN)
        return await desk.ask(command, level, mode)

    async def _open_desk(self, client: Any) -> Desk:
        config = client.vllm_config
        (number, count), options = sharing.api_servers(config), options_of(config)
        if count > 1 and number > 0:
            guest = Guest(sharing.server_id(config))
            await guest.arrive()
            return guest
        engines = Engines(client)
        place = Place(sharing.first_turn(config, options) if options.take_turns else None)
        control = Control(engines, options, place, await engines.look())
        keeper = Keeper(control, config.model_config.served_model_name)
        if count > 1:
            self._host = Host(keeper, guests=count - 1)
            await self._host.listen(sharing.server_id(config))
        else:
            keeper.start()
        return keeper


def _answer(report: Report) -> Response:
    return JSONResponse(report, status_code=200 if report["ok"] else 500)


def _has_key(keys: list[str], headers: Headers) -> bool:
    scheme, _, given = headers.get("Authorization", "").partition(" ")
    matches = [secrets.compare_digest(given.encode(), key.encode()) for key in keys]
    return scheme.lower() == "bearer" and any(matches)
