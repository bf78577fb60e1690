"""The ASGI middleware that holds a request until the keeper lets it in.

It lies inside vLLM's own middleware, so what that refuses for want of the key never gets here.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastreload.errors import Error
from fastreload.reports import Report
from fastreload.server import paths
from fastreload.server.visits import Leave, Reason, Refused, Visit

_REQUESTS = (Visit.REQUEST, Visit.KEYLESS)
_RETRY_AFTER_SECONDS = 5
#: A client that reads nothing for so long, at most twice over, stops holding up a sleep.
_STALL_SECONDS = 5.0
#: The WebSocket status that means "try again later".
_TRY_AGAIN = 1013


class Desk(Protocol):
    """The keeper, or the link to it."""

    async def ask(self, command: str, level: int = 2, mode: str = "wait") -> Report: ...
    async def enter(self, visit: Visit) -> Leave: ...


@dataclass
class Entrance:
    """What the gate learns only once the engine has started. Until then it lets all through."""

    desk: Desk | None = None
    is_automatic: bool = False
    has_key: Callable[[Headers], bool] = lambda _: True


class Gate:
    def __init__(self, app: ASGIApp, entrance: Entrance) -> None:
        self._app, self._entrance = app, entrance
        #: The paths that are known to have a route, each with its kind of connection.
        self._routed: set[tuple[str, str]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        desk = self._entrance.desk
        if not (desk and (visit := self._visit(scope))):
            return await self._app(scope, receive, send)
        # A client that is slow to send its request must not hold the device meanwhile.
        inbox = await Inbox.filled(receive)
        if visit is Visit.CONTROL and paths.is_query(get_route_path(scope), inbox.body):
            return await self._app(scope, inbox.receive, send)
        try:
            # As in vLLM, an operator's call is carried out even if its client hangs up.
            entering = partial(desk.enter, visit)
            leave = await (inbox.unless_gone(entering) if visit in _REQUESTS else entering())
        except Error as error:
            return await _refuse(error, scope, inbox.receive, send)
        if not leave:
            return None
        stay = Stay(leave, send, ends_at_reply=visit not in _REQUESTS)
        earlier = _background_tasks(scope)
        try:
            await self._app(scope, inbox.receive, stay.send)
            if later := _background_tasks(scope) - earlier:
                await asyncio.wait(later)
        finally:
            inbox.close()
            await stay.end(is_ok=False)

    def _visit(self, scope: Scope) -> Visit | None:
        if scope["type"] != "websocket" and scope.get("method") != "POST":
            return None
        path, entrance = get_route_path(scope), self._entrance
        visit = paths.visit_of(path, scope["query_string"])
        is_ignored = not entrance.is_automatic and visit is Visit.REQUEST
        if not visit or is_ignored or not self._has_route(scope, path):
            return None
        if visit is Visit.REQUEST and not entrance.has_key(Headers(scope=scope)):
            return Visit.KEYLESS
        return visit

    def _has_route(self, scope: Scope, path: str) -> bool:
        if (scope["type"], path) in self._routed:
            return True
        for route in scope["app"].routes:
            match, found = route.matches(dict(scope))
            if match is Match.FULL:
                # A path with parameters could fill the set without end.
                if not found.get("path_params") and len(self._routed) < 256:
                    self._routed.add((scope["type"], path))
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


def _background_tasks(scope: Scope) -> set[asyncio.Task[None]]:
    """A response with `background` set goes on after its HTTP call has been answered."""
    if not scope["path"].endswith("/v1/responses"):
        return set()
    responses = getattr(scope["app"].state, "openai_serving_responses", None)
    return set(responses.background_tasks.values()) if responses else set()


async def _refuse(error: Error, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        return await send({"type": "websocket.close", "code": _TRY_AGAIN})
    status, kind, headers = (
        503,
        "ServiceUnavailableError",
        {"Retry-After": f"{_RETRY_AFTER_SECONDS}"},
    )
    if isinstance(error, Refused) and error.reason is Reason.KEYLESS:
        status, kind, headers = 401, "AuthenticationError", {}
    body = {"error": {"message": str(error), "type": kind, "param": None, "code": status}}
    await JSONResponse(body, status, headers)(scope, receive, send)
