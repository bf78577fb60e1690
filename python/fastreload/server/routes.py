"""The `vllm.endpoint_plugins` entry point: our routes, and the gate before all of a server's."""

import asyncio
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, Literal, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, ValidationError

from fastreload.engine import frontend as frontends
from fastreload.engine.frontend import Frontend
from fastreload.errors import WakeError
from fastreload.reports import NOT_OPTED_IN, Report
from fastreload.server import metrics
from fastreload.server.calls import Call, Kind, Weights
from fastreload.server.checkpoints import Checkpoints
from fastreload.server.desk import Desk, FrontDesk, Query
from fastreload.server.engines import Engines
from fastreload.server.gate import PREFIX, Entrance, Gate
from fastreload.server.link import Host, Link
from fastreload.server.owner import Owner


class _Nothing(BaseModel, extra="forbid"):
    """The parameters of a route that takes none."""


class _Reload(_Nothing):
    model: str | None = None
    mode: Literal["wait", "abort"] = "wait"


class _Sleep(_Nothing):
    mode: Literal["wait", "abort"] = "wait"
    level: int = Field(default=2, ge=1, le=2)
    until: Literal["operator", "request"] = "operator"


P = TypeVar("P", bound=_Nothing)


class Routes:
    """The plugin. With `serves_routers` it adds vLLM's own routes for a sleep and a wake."""

    name = "fastreload"
    required_tasks = None

    def __init__(self, *, has_own_routes: bool = True, serves_routers: bool = False) -> None:
        self._has_own_routes, self._serves_routers = has_own_routes, serves_routers
        self._entrance = Entrance()

    def attach_router(self, app: FastAPI) -> None:
        app.add_middleware(Gate, entrance=self._entrance)
        self._stock_health = frontends.endpoint(app, "/health")
        app.add_api_route("/health", self.health, methods=["GET"])
        if self._serves_routers:
            frontends.attach_sleep_routes(app)
        if self._has_own_routes:
            for route in (self.sleep, self.wake, self.reload, self.prefetch):
                app.add_api_route(f"{PREFIX}/{route.__name__}", route, methods=["POST"])
            app.add_api_route(f"{PREFIX}/status", self.status, methods=["GET"])
            metrics.attach(app, partial(self._query, "metrics"))

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if Frontend.is_wanted_by(engine_client):
            frontend = self._entrance.frontend = Frontend(engine_client, state, args)
            if self._has_own_routes:
                self._entrance.desk = await self._open_desk(frontend)

    async def sleep(self, request: Request) -> Response:
        """Free the GPU. It takes ?level=1, ?mode=abort and ?until=request."""
        if isinstance(given := _parameters(request, _Sleep), Response):
            return given
        until_request = given.until == "request"
        call = Call(Kind.SLEEP, mode=given.mode, level=given.level, until_request=until_request)
        return await self._ask(call)

    async def wake(self, request: Request) -> Response:
        """Bring back the weights that were there before the sleep, and serve again."""
        given = _parameters(request, _Nothing)
        return given if isinstance(given, Response) else await self._ask(Call(Kind.WAKE))

    async def reload(self, request: Request) -> Response:
        """Serve what the model's path holds now. It takes ?mode=abort and ?model=NAME."""
        given = _parameters(request, _Reload)
        # A caller who names a path must not be told that it was loaded.
        if (await request.body()).strip(b"{} \r\n"):
            given = _bad_request("reload takes no path; point the model's path at the new files.")
        if isinstance(given, Response):
            await self._query("count refused reload")
            return given
        frontend = self._entrance.frontend
        model = None if frontend and frontend.is_own(given.model) else given.model
        return await self._ask(Call(Kind.RELOAD, model=model, mode=given.mode))

    async def prefetch(self, request: Request) -> Response:
        """Start reading what the next wake needs into the page cache."""
        given = _parameters(request, _Nothing)
        return given if isinstance(given, Response) else _answer(await self._query("prefetch"))

    async def status(self, request: Request) -> Response:
        """The server's state, the weights' state, and the last report."""
        given = _parameters(request, _Nothing)
        return given if isinstance(given, Response) else _answer(await self._query("status"))

    async def health(self, request: Request) -> Response:
        """Fail if no request can succeed until a person acts, or the server restarts."""
        stock: Response = await self._stock_health(request)
        frontend, failure = self._entrance.frontend, None
        if self._entrance.desk:
            report = await self._query("health")
            is_healthy = report["ok"] and report["server"]["healthy"]
            failure = None if is_healthy else report["error"] or report["server"]["failure"]
        elif frontend:
            with suppress(WakeError, asyncio.TimeoutError):  # An engine that is busy is healthy.
                failure = (await asyncio.wait_for(Engines(frontend).look(), 0.25)).failure
        if failure and stock.status_code == HTTPStatus.OK:
            return JSONResponse({"error": failure}, HTTPStatus.SERVICE_UNAVAILABLE)
        return stock

    async def _ask(self, call: Call) -> Response:
        """The call is carried out even if its client hangs up."""
        if not (desk := self._entrance.desk):
            return _answer(Report(ok=False, error=NOT_OPTED_IN))
        return _answer(await asyncio.shield(desk.ask(call)))

    async def _query(self, query: Query) -> Report:
        desk = self._entrance.desk
        return await desk.query(query) if desk else Report(ok=False, error=NOT_OPTED_IN)

    async def _open_desk(self, frontend: Frontend) -> Desk:
        if frontend.count > 1 and frontend.number > 0:
            link = Link(frontend.secret)
            await link.arrive()
            return link
        engines = Engines(frontend)
        first = await engines.look()
        checkpoints = Checkpoints(frontend, engines) if frontend.options.has_models else None
        own = Weights(frontend.model_name, first.path)
        live = await checkpoints.start(first.path) if checkpoints else own
        turn = frontend.take_over_turn(first.footprints)
        owner = Owner(engines, first, live, frontend.options, turn)
        desk = FrontDesk(owner, engines, checkpoints)
        if frontend.count > 1:
            self._host = Host(desk, frontend.secret, frontend.count - 1, owner.start)
        else:
            owner.start()
        return desk


def _parameters(request: Request, kind: type[P]) -> P | Response:
    """A caller who has misspelt a parameter must not be told that all went well."""
    given = request.query_params
    try:
        # One that is given twice is a list, which no field takes.
        return kind.model_validate(
            {k: v if len(given.getlist(k)) < 2 else [] for k, v in given.items()}
        )
    except ValidationError as error:
        known = ", ".join(f"?{name}" for name in kind.model_fields) or "no parameter"
        problem = f"{error.errors()[0]['loc'][0]!r}: {error.errors()[0]['msg']}"
        return _bad_request(f"{request.url.path} takes {known} ({problem}).")


def _bad_request(text: str) -> Response:
    return _answer(Report(ok=False, error=text, code=HTTPStatus.BAD_REQUEST))


def _answer(report: Report) -> Response:
    code = report.pop("code", HTTPStatus.OK if report["ok"] else HTTPStatus.INTERNAL_SERVER_ERROR)
    return JSONResponse(report, code)
