"""The ASGI middleware that checks who makes a call, and holds it until the desk lets it in.

It lies inside vLLM's own middleware, so what that refuses for want of the key never gets here.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastreload.engine import routes
from fastreload.engine.frontend import Frontend
from fastreload.engine.routes import Effect
from fastreload.reports import Report
from fastreload.server import access
from fastreload.server.calls import Call, Kind
from fastreload.server.desk import Desk

#: Our own routes lie under `/v1`, which `--api-key` guards.
PREFIX = "/v1/fastreload"

#: The `type` of an OpenAI-style error, and the headers that go with it.
_ERRORS = {
    HTTPStatus.BAD_REQUEST: ("BadRequestError", {}),
    HTTPStatus.UNAUTHORIZED: ("AuthenticationError", {}),
    HTTPStatus.FORBIDDEN: ("PermissionDeniedError", {}),
    HTTPStatus.NOT_FOUND: ("NotFoundError", {}),
    HTTPStatus.SERVICE_UNAVAILABLE: ("ServiceUnavailableError", {"Retry-After": "5"}),
}
_KINDS = {Effect.CONTROL: Kind.CONTROL, Effect.SLEEP: Kind.SLEEP, Effect.WAKE: Kind.WAKE}
#: The WebSocket status that means "try again later".
_TRY_AGAIN = 1013


@dataclass
class Entrance:
    """What the gate learns only once the engine has started, which is before any call comes."""

    #: It stays `None`, and the gate lets everything through, unless the engine has opted in.
    frontend: Frontend | None = None
    #: It stays `None` on a server that has no routes of ours, and so no owner.
    desk: Desk | None = None


class Gate:
    """Stands before all of a server's routes."""

    def __init__(self, app: ASGIApp, entrance: Entrance) -> None:
        self._app, self._entrance = app, entrance
        #: The route of each path that is known to have one, by its method and itself.
        self._routes: dict[tuple[str | None, str], Any] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        frontend, desk = self._entrance.frontend, self._entrance.desk
        if not frontend or scope["type"] not in ("http", "websocket"):
            return await self._app(scope, receive, send)
        path = frontend.route_path(scope)
        effect = routes.effect_of(scope.get("method"), path)
        # Our own routes go to the desk by themselves.
        effect = Effect.SETTING if effect and path.startswith(PREFIX) else effect
        is_request, is_text = effect is Effect.INFERENCE, routes.is_text(scope.get("method"), path)
        is_listing = frontend.options.has_models and path == "/v1/models"
        if is_listing and desk and (answer := await desk.ask(Call(Kind.NAMES)))["ok"]:
            frontend.serve_as(scope, answer["served"], runs_model=False)
        is_watched = (desk and (effect or is_text)) or (effect and not is_request)
        if not (is_watched and (route := self._route(scope, path))):
            return await self._app(scope, receive, send)
        denial = effect and access.denial(scope, frontend.has_key, changes_state=not is_request)
        if denial and (frontend.options.is_automatic or not is_request):
            if desk:
                await desk.query("count denial")
            if desk and path == f"{PREFIX}/reload":
                await desk.query("count refused reload")
            return await refuse(*denial, scope, receive, send)
        if effect is Effect.SETTING:
            return await self._app(scope, receive, send)

        # A client that is slow to send its request must not hold the device meanwhile.
        inbox = await Inbox.filled(receive)
        query, body, call = scope["query_string"], inbox.body, None
        if not effect or is_request:
            call = desk and await _request(
                Kind.REQUEST if effect else Kind.TEXT, scope, route, body, frontend, desk
            )
        elif text := routes.objection(path, query, body, frontend.options):
            return await refuse(HTTPStatus.BAD_REQUEST, text, scope, inbox.receive, send)
        elif not routes.is_query(path, body):
            call = Call(_KINDS[effect], mode=routes.mode_of(path, query), is_vllms=True)
        if not (desk and call):
            return await self._app(scope, inbox.receive, send)
        # A call that was let in counts until it has ended, so it is never cancelled.
        return await asyncio.shield(self._admit(call, route, scope, inbox, send))

    async def _admit(
        self, call: Call, route: Any, scope: Scope, inbox: "Inbox", send: Send
    ) -> None:
        frontend, desk = self._entrance.frontend, self._entrance.desk
        assert frontend and desk
        answer = asyncio.ensure_future(desk.ask(call))
        # As in vLLM, an operator's call is carried out even if its client hangs up.
        if call.kind is Kind.REQUEST and await inbox.hangs_up_before(answer):
            await desk.leave(call.id, False)
            # The desk may have let it in meanwhile, or have heard of it only now.
            return await desk.leave(call.id, False) if (await answer)["ok"] else None
        report = await answer
        needs_name = frontend.options.has_models or routes.checks_model(route)
        is_unknown = report.get("code") == HTTPStatus.NOT_FOUND
        if is_unknown and (frontend.takes_any_name or not needs_name):
            return await self._admit(replace(call, model=None), route, scope, inbox, send)
        if not report["ok"]:
            inbox.close()
            return await refuse(_code(report), str(report["error"]), scope, inbox.receive, send)
        if call.kind is Kind.TEXT:
            frontend.serve_as(scope, report["served"], runs_model=False)
            return await self._app(scope, inbox.receive, send)
        # An operator's next call is to find the state that this one has left.
        outbox, path = (
            Outbox(send, is_held=call.kind is not Kind.REQUEST),
            frontend.route_path(scope),
        )
        earlier = frontend.background_tasks(path)
        try:
            if call.kind is Kind.REQUEST:
                frontend.serve_as(scope, report["served"], runs_model=True)
            await self._app(scope, inbox.receive, send if scope["type"] != "http" else outbox.send)
            if later := frontend.background_tasks(path) - earlier:
                await asyncio.wait(later)
        finally:
            inbox.close()
            await desk.leave(call.id, outbox.status < HTTPStatus.BAD_REQUEST)
            await outbox.flush()

    def _route(self, scope: Scope, path: str) -> Any:
        if known := self._routes.get((scope.get("method"), path)):
            return known
        for route in scope["app"].routes:
            match, found = route.matches(dict(scope))
            if match is Match.FULL:
                # A path with parameters could fill the table without end.
                if not found.get("path_params") and len(self._routes) < 256:
                    self._routes[scope.get("method"), path] = route
                return route
        return None


async def _request(
    kind: Kind, scope: Scope, route: Any, body: bytes, frontend: Frontend, desk: Desk
) -> Call | None:
    """Return `None` for a request that vLLM is sure to refuse, which must wake nothing."""
    if not frontend.options.has_models and desk.is_serving(None):
        return Call(kind)
    model = await routes.model_in(scope, body)
    model = None if frontend.is_own(model) else model
    is_refused = not desk.is_serving(model) and routes.is_malformed(route, scope, body)
    return None if is_refused else Call(kind, model=model)


class Inbox:
    """What a client has sent while it waited, kept for the route."""

    def __init__(self, receive: Receive, messages: deque[Message]) -> None:
        self._receive, self._messages = receive, messages
        self._next: asyncio.Future[Message] | None = None

    @classmethod
    async def filled(cls, receive: Receive) -> "Inbox":
        """Read the whole request, or as much as comes before its client hangs up."""
        messages = deque([await receive()])
        while messages[-1].get("more_body"):
            messages.append(await receive())
        return cls(receive, messages)

    @property
    def body(self) -> bytes:
        return b"".join(message.get("body", b"") for message in self._messages)

    async def hangs_up_before(self, answer: asyncio.Future[Any]) -> bool:
        """Wait until the answer has come or the client has gone, and return which."""
        if _is_goodbye(self._messages[-1]):
            return True
        self._next = self._next or asyncio.ensure_future(self._receive())
        await asyncio.wait([answer, self._next], return_when=asyncio.FIRST_COMPLETED)
        return self._next.done() and _is_goodbye(self._next.result())

    async def receive(self) -> Message:
        if self._messages:
            return self._messages.popleft()
        if not self._next:
            return await self._receive()
        message = await asyncio.shield(self._next)
        self._next = None
        return message

    def close(self) -> None:
        if self._next:
            self._next.cancel()


class Outbox:
    """Keeps what a client is slow to read, so that its request goes on at the engine's pace."""

    def __init__(self, send: Send, *, is_held: bool) -> None:
        """With `is_held`, nothing is sent before `flush`."""
        self._send, self._messages = send, asyncio.Queue[Message | None]()
        self._sending = None if is_held else asyncio.create_task(self._send_all())
        self.status: int = HTTPStatus.INTERNAL_SERVER_ERROR

    async def send(self, message: Message) -> None:
        if self._sending and self._sending.done():
            self._sending.result()
        self.status = message.get("status", self.status)
        self._messages.put_nowait(message)

    async def flush(self) -> None:
        self._messages.put_nowait(None)
        await (self._sending or self._send_all())

    async def _send_all(self) -> None:
        while message := await self._messages.get():
            await self._send(message)


def _is_goodbye(message: Message) -> bool:
    return bool(message["type"].endswith(".disconnect"))


def _code(report: Report) -> HTTPStatus:
    return HTTPStatus(report.get("code", HTTPStatus.SERVICE_UNAVAILABLE))


async def refuse(
    status: HTTPStatus, message: str, scope: Scope, receive: Receive, send: Send
) -> None:
    if scope["type"] == "websocket":
        return await send({"type": "websocket.close", "code": _TRY_AGAIN})
    kind, headers = _ERRORS[status]
    param = "model" if status is HTTPStatus.NOT_FOUND else None
    body = {"error": {"message": message, "type": kind, "param": param, "code": status}}
    await JSONResponse(body, status, headers)(scope, receive, send)
