"""Lets a server's other API servers use the keeper, which lives in the first.

Each call is one connection on a Unix socket, with a line of JSON each way. A visit lasts as long
as its connection, so none outlives the process that made it.
"""

import asyncio
import json
import os
import socket
import struct
from contextlib import closing, suppress
from typing import Any

from fastreload.engine.routes import Effect
from fastreload.errors import WakeError
from fastreload.reports import Report
from fastreload.server.keeper import Keeper
from fastreload.server.visits import Leave, Reason, Refused

#: A status grows with the ranks.
_LINE_BYTES = 64 << 20
#: Linux's `struct ucred`: a process, its user and its group.
_CREDENTIALS = struct.Struct("iII")


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @property
    def is_own_user(self) -> bool:
        """The socket has no file, so no permissions keep other users out."""
        peer = self._writer.get_extra_info("socket")
        found = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return bool(_CREDENTIALS.unpack(found)[1] == os.geteuid())

    def send(self, value: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(value).encode() + b"\n")

    async def receive(self) -> Any:
        """Return `None` once the other end has gone."""
        with suppress(ConnectionError):
            if (line := await self._reader.readline()).endswith(b"\n"):
                return json.loads(line)
        return None

    def close(self) -> None:
        self._writer.close()


class Host:
    """The first API server's end."""

    def __init__(self, keeper: Keeper, guests: int) -> None:
        self._keeper, self._absent = keeper, guests

    async def listen(self, server_id: str) -> None:
        own = _socket()
        own.bind(_address(server_id))
        self._server = await asyncio.start_unix_server(
            self._serve, sock=own, backlog=socket.SOMAXCONN
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(Line(reader, writer)) as line:
            if not (line.is_own_user and (call := await line.receive())):
                return
            if "effect" in call:
                await self._visit(line, Effect(call["effect"]))
            elif "command" in call:
                line.send(await self._keeper.ask(**call))
            else:
                self._absent -= 1
                # Until then, an API server may be loading its LoRA adapters.
                if not self._absent:
                    self._keeper.start()
                line.send({})

    async def _visit(self, line: Line, effect: Effect) -> None:
        ending = asyncio.create_task(line.receive())
        entering = asyncio.create_task(self._keeper.enter(effect))
        ending.add_done_callback(lambda _: entering.cancel())
        await asyncio.wait([entering])
        if entering.cancelled():
            return
        if error := entering.exception():
            reason = error.reason if isinstance(error, Refused) else Reason.FAILED
            line.send({"reason": reason.value, "message": str(error)})
            await ending
            return
        line.send({})
        await entering.result()(bool(await ending))


class Guest:
    """Stands for the keeper in every other API server."""

    def __init__(self, server_id: str) -> None:
        self._address = _address(server_id)

    async def arrive(self) -> None:
        """Wait for the first API server. If that fails to start, vLLM ends the others."""
        while True:
            with suppress(WakeError), closing(await self._call({"arrived": True})) as line:
                await line.receive()
                return
            await asyncio.sleep(0.1)

    async def ask(self, command: str, level: int = 2, mode: str = "wait") -> Report:
        try:
            call = {"command": command, "level": level, "mode": mode}
            with closing(await self._call(call)) as line:
                report: Report = await _answer(line)
                return report
        except WakeError as error:
            return Report(ok=False, error=str(error))

    async def enter(self, effect: Effect) -> Leave:
        line = await self._call({"effect": effect.value})
        try:
            if refusal := await _answer(line):
                raise Refused(Reason(refusal["reason"]), refusal["message"])
        except BaseException:
            line.close()
            raise

        async def leave(is_ok: bool) -> None:
            with closing(line):
                line.send(is_ok)
                await line.receive()

        return leave

    async def _call(self, call: dict[str, Any]) -> Line:
        own = _socket()
        try:
            own.connect(self._address)
        except OSError as error:
            own.close()
            raise WakeError(f"The first API server cannot be reached: {error}.") from error
        line = Line(*await asyncio.open_unix_connection(sock=own, limit=_LINE_BYTES))
        if not line.is_own_user:
            line.close()
            raise WakeError("Another user has taken the first API server's socket.")
        line.send(call)
        return line


async def _answer(line: Line) -> Any:
    if (answer := await line.receive()) is None:
        raise WakeError("The first API server has gone.")
    return answer


def _socket() -> socket.socket:
    """uvloop cannot connect to an abstract address by itself."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _address(server_id: str) -> str:
    return f"\0fastreload-{server_id}"
