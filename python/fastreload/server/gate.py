"""The ASGI middleware that checks who makes a call, and holds it until the desk lets it in.

It lies inside vLLM's own middleware, so what that refuses for want of the key never gets here.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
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
        is_request = effect is Effect.INFERENCE
        if not effect or (is_request and not desk) or not (route := self._route(scope, path)):
            return await self._app(scope, receive, send)
        denial = access.denial(scope, frontend.has_key, changes_state=not is_request)
        if denial and (frontend.options.is_automatic or not is_request):
            if desk:
                await desk.query("count denial")
            return await refuse(*denial, scope, receive, send)
        if effect is Effect.SETTING:
            return await self._app(scope, receive, send)

        # A client that is slow to send its request must not hold the device meanwhile.
        inbox = await Inbox.filled(receive)
        query, body = scope["query_string"], inbox.body
        if is_request:
            call = await _request(scope, route, body, frontend, desk)
        elif text := routes.objection(path, query, body, frontend.options):
            return await refuse(HTTPStatus.BAD_REQUEST, text, scope, inbox.receive, send)
        elif not routes.is_query(path, body):
            call = Call(_KINDS[effect], mode=routes.mode_of(path, query), is_vllms=True)
        else:
            call = None
        if not (desk and call):
            return await self._app(scope, inbox.receive, send)
        return await asyncio.shield(self._serve(call, scope, inbox, send, frontend, desk))

    async def _serve(
        self, call: Call, scope: Scope, inbox: "Inbox", send: Send, frontend: Frontend, desk: Desk
    ) -> None:
        """It is never cancelled, since a call that was let in counts until it has ended."""
        is_request, path = call.kind is Kind.REQUEST, frontend.route_path(scope)
        answer = asyncio.ensure_future(desk.ask(call))
        # As in vLLM, an operator's call is carried out even if its client hangs up.
        if is_request and await inbox.hangs_up_before(answer):
            await desk.leave(call.id, False)
            # The desk may have let it in meanwhile, or have heard of it only now.
            return await desk.leave(call.id, False) if (await answer)["ok"] else None
        if not (report := await answer)["ok"]:
            inbox.close()
            return await refuse(_code(report), str(report["error"]), scope, inbox.receive, send)
        # An operator's next call is to find the state that this one has left.
        outbox = Outbox(send, is_held=not is_request)
        earlier = frontend.background_tasks(path)
        try:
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
    scope: Scope, route: Any, body: bytes, frontend: Frontend, desk: Desk | None
) -> Call | None:
    """Return `None` for a request that vLLM is sure to refuse, which must wake nothing."""
    if not (desk and frontend.options.is_automatic) or desk.is_serving:
        return Call(Kind.REQUEST)
    model = await routes.model_in(scope, body)
    is_unknown = routes.checks_model(route) and not frontend.may_serve(model)
    return None if is_unknown or routes.is_malformed(route, scope, body) else Call(Kind.REQUEST)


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
        self._next = asyncio.ensure_future(self._receive())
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
    body = {"error": {"message": message, "type": kind, "param": None, "code": status}}
    await JSONResponse(body, status, headers)(scope, receive, send)
