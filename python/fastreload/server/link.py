"""Lets a server's other API servers use the desk, which is in the first.

The socket has no file that a cleaner could remove. Its name and the token that each call must
carry both come from a secret that only the server's own processes have.
"""

import asyncio
import hmac
import json
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import nullcontext
from http import HTTPStatus
from typing import Any

import httpx
import uvicorn
from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fastreload.reports import Report
from fastreload.restore.shared import key
from fastreload.server.calls import Call
from fastreload.server.desk import Desk, Query

_PATH = "/fastreload-link"
_CALL = TypeAdapter(Call)


class Host:
    """The first API server's end. It calls `begin` once all the others have started."""

    def __init__(self, desk: Desk, secret: str, others: int, begin: Callable[[], None]) -> None:
        self._desk, self._secret, self._absent, self._begin = desk, secret, others, begin
        own = socket.socket(socket.AF_UNIX)
        own.bind(_address(secret))
        config = uvicorn.Config(
            self._serve, interface="asgi3", lifespan="off", ws="none", log_config=None
        )
        server = uvicorn.Server(config)
        # vLLM handles the signals, and its log of requests is to have only those of clients.
        vars(server)["capture_signals"] = nullcontext
        logging.getLogger("uvicorn.access").addFilter(lambda line: _PATH not in (line.args or ()))
        self._serving = asyncio.create_task(server.serve([own]))

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = Request(scope, receive), None
        if not hmac.compare_digest(
            request.headers.get("token", "").encode(), self._secret.encode()
        ):
            return await Response('{"ok": false}', HTTPStatus.FORBIDDEN)(scope, receive, send)
        match await request.json():
            case ["ask", call]:
                answer = await self._desk.ask(_CALL.validate_python(call))
            case ["leave", call_id, is_ok]:
                await self._desk.leave(call_id, is_ok)
            case ["query", query]:
                answer = await self._desk.query(query)
            case ["arrive"]:
                self._absent -= 1
                # Until then, an API server may be loading its LoRA adapters.
                if not self._absent:
                    self._begin()
        await Response(json.dumps(answer or Report(ok=True)))(scope, receive, send)


class Link:
    """The `Desk` of every other API server."""

    def __init__(self, secret: str) -> None:
        self._secret, self._unused_tls = secret, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def is_serving(self, model: str | None) -> bool:
        return False

    async def arrive(self) -> None:
        """Wait for the first API server. If that fails to start, vLLM ends the others."""
        while not (await self._send("arrive"))["ok"]:
            await asyncio.sleep(0.1)

    async def ask(self, call: Call) -> Report:
        return await self._send("ask", _CALL.dump_python(call, mode="json"))

    async def leave(self, call_id: str, is_ok: bool) -> None:
        await self._send("leave", call_id, is_ok)

    async def query(self, query: Query) -> Report:
        return await self._send("query", query)

    async def _send(self, *message: Any) -> Report:
        headers, body = {"token": self._secret}, json.dumps(message)
        request = httpx.Request("POST", f"http://desk{_PATH}", headers=headers, content=body)
        # Each call has a connection of its own, since httpx's pool is slow with a thousand in use.
        transport = httpx.AsyncHTTPTransport(self._unused_tls, uds=_address(self._secret))
        try:
            async with transport:
                reply = await transport.handle_async_request(request)
                answer: Report = json.loads(await reply.aread())
                return answer
        except httpx.TransportError as error:
            return Report(ok=False, error=f"The first API server cannot be reached: {error!r}.")


def _address(secret: str) -> str:
    return f"\0fastreload-{key([secret])}"
