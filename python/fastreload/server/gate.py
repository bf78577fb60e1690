"""The ASGI middleware that checks who makes a call, and holds it until the keeper lets it in.

It lies inside vLLM's own middleware, so what that refuses for want of the key never gets here.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Protocol

from starlette.responses import JSONResponse
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastreload.engine import routes
from fastreload.engine.frontend import Frontend
from fastreload.engine.routes import Effect
from fastreload.errors import Error
from fastreload.reports import Report
from fastreload.server import access
from fastreload.server.visits import Leave

#: Our own routes lie under `/v1`, which `--api-key` guards.
PREFIX = "/v1/fastreload"

#: The `type` of an OpenAI-style error, and the headers that go with it.
_ERRORS = {
    HTTPStatus.BAD_REQUEST: ("BadRequestError", {}),
    HTTPStatus.UNAUTHORIZED: ("AuthenticationError", {}),
    HTTPStatus.FORBIDDEN: ("PermissionDeniedError", {}),
    HTTPStatus.SERVICE_UNAVAILABLE: ("ServiceUnavailableError", {"Retry-After": "5"}),
}
#: A client that reads nothing for so long, at most twice over, stops holding up a sleep.
_STALL_SECONDS = 5.0
#: The WebSocket status that means "try again later".
_TRY_AGAIN = 1013


class Desk(Protocol):
    """The keeper, or the link to it."""

    async def ask(self, command: str, level: int = 2, mode: str = "wait") -> Report: ...
    async def enter(self, effect: Effect) -> Leave: ...


@dataclass
class Entrance:
    """What the gate learns only once the engine has started, which is before any call comes."""

    #: It stays `None`, and the gate lets everything through, unless the engine has opted in.
    frontend: Frontend | None = None
    #: It stays `None` on a server that has no routes of ours, and so no keeper.
    desk: Desk | None = None


class Gate:
    """Stands before all of a server's routes."""

    def __init__(self, app: ASGIApp, entrance: Entrance) -> None:
        self._app, self._entrance = app, entrance
        #: The paths that are known to have a route, each with its method.
        self._routed: set[tuple[str | None, str]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        frontend, desk = self._entrance.frontend, self._entrance.desk
        if not (frontend and (effect := self._effect(scope, frontend))):
            return await self._app(scope, receive, send)
        is_request, path = effect is Effect.INFERENCE, frontend.route_path(scope)
        if denial := access.denial(scope, frontend.has_key, changes_state=not is_request):
            if desk:
                await desk.ask("count_denial")
            return await _refuse(*denial, scope, receive, send)
        if effect is Effect.SETTING:
            return await self._app(scope, receive, send)
        # A client that is slow to send its request must not hold the device meanwhile.
        inbox = await Inbox.filled(receive)
        if not is_request and (text := routes.objection(path, scope["query_string"], inbox.body)):
            return await _refuse(HTTPStatus.BAD_REQUEST, text, scope, inbox.receive, send)
        if not desk or (not is_request and routes.is_query(path, inbox.body)):
            return await self._app(scope, inbox.receive, send)
        try:
            # As in vLLM, an operator's call is carried out even if its client hangs up.
            entering = partial(desk.enter, effect)
            leave = await (inbox.unless_gone(entering) if is_request else entering())
        except Error as error:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            return await _refuse(status, str(error), scope, inbox.receive, send)
        if not leave:
            return None
        stay = Stay(leave, send, ends_at_reply=not is_request)
        earlier = frontend.background_tasks(path)
        try:
            await self._app(scope, inbox.receive, stay.send)
            if later := frontend.background_tasks(path) - earlier:
                await asyncio.wait(later)
        finally:
            inbox.close()
            await stay.end(is_ok=False)

    def _effect(self, scope: Scope, frontend: Frontend) -> Effect | None:
        """Return `None` for a call that needs neither a check nor the keeper."""
        if scope["type"] not in ("http", "websocket"):
            return None
        path = frontend.route_path(scope)
        effect = routes.effect_of(scope.get("method"), path, scope["query_string"])
        if effect and path.startswith(PREFIX):
            # These go to the keeper by themselves.
            effect = Effect.SETTING
        if effect is Effect.INFERENCE and not frontend.options.is_automatic:
            return None
        return effect if effect and self._has_route(scope, path) else None

    def _has_route(self, scope: Scope, path: str) -> bool:
        if (scope.get("method"), path) in self._routed:
            return True
        for route in scope["app"].routes:
            match, found = route.matches(dict(scope))
            if match is Match.FULL:
                # A path with parameters could fill the set without end.
                if not found.get("path_params") and len(self._routed) < 256:
                    self._routed.add((scope.get("method"), path))
                return True
        return False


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

    async def unless_gone(self, enter: Callable[[], Awaitable[Leave]]) -> Leave | None:
        """Wait to be let in, and give up if the client hangs up."""
        if _is_goodbye(self._messages[-1]):
            return None
        entering = asyncio.ensure_future(enter())
        try:
            # At a server that is awake, it takes no longer than this.
            await asyncio.sleep(0)
            if not entering.done():
                self._next = asyncio.ensure_future(self._receive())
                await asyncio.wait([entering, self._next], return_when=asyncio.FIRST_COMPLETED)
                if not (self._next.done() and _is_goodbye(self._next.result())):
                    await asyncio.wait([entering])
        finally:
            entering.cancel()
        if not entering.done():
            await asyncio.wait([entering])
        return None if entering.cancelled() else entering.result()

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


class Stay:
    """A visit that has been let in. It ends once, with the reply or when its client stalls."""

    def __init__(self, leave: Leave, send: Send, *, ends_at_reply: bool) -> None:
        self._leave, self._send, self._ends_at_reply = leave, send, ends_at_reply
        self._leaving: asyncio.Future[None] | None = None
        self._blocked: Message | None = None
        self._watch(None)

    async def send(self, message: Message) -> None:
        if self._ends_at_reply and message["type"] == "http.response.start":
            # So that the operator's next call finds the state that this one has left.
            await self.end(is_ok=message["status"] < 400)
        self._blocked = message
        await self._send(message)
        self._blocked = None

    def end(self, *, is_ok: bool) -> asyncio.Future[None]:
        self._timer.cancel()
        self._leaving = self._leaving or asyncio.ensure_future(self._leave(is_ok))
        return asyncio.shield(self._leaving)

    def _watch(self, earlier: Message | None) -> None:
        if earlier is not None and earlier is self._blocked:
            # The engine still finishes the request before it sleeps, and its output is kept.
            self.end(is_ok=False)
        else:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_STALL_SECONDS, self._watch, self._blocked)


def _is_goodbye(message: Message) -> bool:
    return bool(message["type"].endswith(".disconnect"))


async def _refuse(
    status: HTTPStatus, message: str, scope: Scope, receive: Receive, send: Send
) -> None:
    if scope["type"] == "websocket":
        return await send({"type": "websocket.close", "code": _TRY_AGAIN})
    kind, headers = _ERRORS[status]
    body = {"error": {"message": message, "type": kind, "param": None, "code": status}}
    await JSONResponse(body, status, headers)(scope, receive, send)
