"""The `vllm.endpoint_plugins` entry point: our routes, and the gate before all of a server's."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse

from fastreload.engine.frontend import Frontend, attach_sleep_routes
from fastreload.reports import NOT_OPTED_IN, Report
from fastreload.server import metrics
from fastreload.server.control import Control
from fastreload.server.engines import Engines
from fastreload.server.gate import PREFIX, Desk, Entrance, Gate
from fastreload.server.keeper import Keeper
from fastreload.server.link import Guest, Host
from fastreload.server.place import Place

Mode = Literal["wait", "abort"]


class Routes:
    """The plugin. With `serves_routers` it adds vLLM's own routes for a sleep and a wake."""

    name = "fastreload"
    required_tasks = None

    def __init__(self, *, has_own_routes: bool = True, serves_routers: bool = False) -> None:
        self._has_own_routes, self._serves_routers = has_own_routes, serves_routers
        self._entrance = Entrance()

    def attach_router(self, app: FastAPI) -> None:
        app.add_middleware(Gate, entrance=self._entrance)
        if self._serves_routers:
            attach_sleep_routes(app)
        if self._has_own_routes:
            for route in (self.sleep, self.wake, self.reload, self.prefetch):
                app.add_api_route(f"{PREFIX}/{route.__name__}", route, methods=["POST"])
            app.add_api_route(f"{PREFIX}/status", self.status, methods=["GET"])
            metrics.attach(app, partial(self._ask, "metrics"))

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if Frontend.is_wanted_by(engine_client):
            frontend = self._entrance.frontend = Frontend(engine_client, state, args)
            if self._has_own_routes:
                self._entrance.desk = await self._open_desk(frontend)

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

    async def _open_desk(self, frontend: Frontend) -> Desk:
        if frontend.count > 1 and frontend.number > 0:
            guest = Guest(frontend.server_id)
            await guest.arrive()
            return guest
        engines, options = Engines(frontend), frontend.options
        place = Place(frontend.first_turn() if options.take_turns else None)
        keeper = Keeper(Control(engines, options, place, await engines.look()), frontend.model_name)
        if frontend.count > 1:
            self._host = Host(keeper, guests=frontend.count - 1)
            await self._host.listen(frontend.server_id)
        else:
            keeper.start()
        return keeper


def _answer(report: Report) -> Response:
    return JSONResponse(report, status_code=200 if report["ok"] else 500)
