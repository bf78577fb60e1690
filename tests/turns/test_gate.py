"""Which HTTP calls wake a server, and what their clients can and cannot hold up."""

import asyncio
import json
import uuid
from asyncio import ensure_future, sleep
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import StreamingResponse
from fastreload.server.calls import Call, Kind
from fastreload.server.gate import Entrance, Gate
from fastreload.server.link import Host, Link
from turns.fake import Server


class Client:
    def __init__(self, app, path, method="POST", parts=(b"{}",), is_whole=True, key=True):
        self.inbox, self.sent, self.is_reading = asyncio.Queue(), [], asyncio.Event()
        self.is_reading.set()
        for number, part in enumerate(parts, 1):
            more = number < len(parts) or not is_whole
            self.inbox.put_nowait({"type": "http.request", "body": part, "more_body": more})
        path, _, query = path.partition("?")
        scope = {"type": "http", "method": method, "path": path, "query_string": query.encode()}
        if method is None:
            scope["type"] = "websocket"
            self.inbox.put_nowait({"type": "websocket.connect"})
        scope["headers"] = [(b"key", b"1")] * key
        self.task = ensure_future(app(scope, self.inbox.get, self._send))

    async def _send(self, message):
        await self.is_reading.wait()
        self.sent.append(message)

    async def reply(self):
        await self.task
        return self.sent[0]["status"], b"".join(each["body"] for each in self.sent[1:])


@pytest.fixture(params=["first API server", "another"])
def sleeper(request, tmp_path):
    async def start(**options):
        server, app = await Server.start(tmp_path, "a", idle_seconds=10, **options), FastAPI()
        desk, server.secret = server.desk, uuid.uuid4().hex
        if request.param == "another":
            server.host, desk = Host(desk, server.secret, 1, lambda: None), Link(server.secret)
            await desk.arrive()

        async def echo(request: Request):
            async def parts(body):
                yield body

            return StreamingResponse(parts(await request.body()))

        async def talk(socket: WebSocket):
            await socket.accept()
            await socket.send_text(await socket.receive_text())

        for path in ("/v1/completions", "/new", "/tokenize", "/v1/a/render", "/collective_rpc"):
            app.add_api_route(path, echo, methods=["GET", "POST"])

        async def respond_in_background():
            frontend.tasks.add(ensure_future(sleep(60)))

        frontend = SimpleNamespace(options=server.owner.status.options, tasks=set())
        frontend.route_path = lambda scope: scope["path"]
        frontend.is_own, frontend.serve_as = lambda model: True, lambda *_, **__: None
        frontend.has_key = lambda headers: "key" in headers
        frontend.background_tasks = lambda path: set(frontend.tasks)
        app.add_api_route("/v1/responses", respond_in_background, methods=["POST"])
        app.add_api_route("/sleep", echo, methods=["POST"])
        app.add_api_websocket_route("/v1/realtime", talk)
        app.add_middleware(Gate, entrance=Entrance(frontend, desk))
        await sleep(11)
        return server, app

    return start


@pytest.mark.parametrize("path", ["/v1/completions", "/new", "/collective_rpc"])
async def test_a_post_wakes_the_server_and_arrives_whole(sleeper, path):
    server, app = await sleeper()
    assert await Client(app, path, parts=[b"[1,", b"2]"]).reply() == (200, b"[1,2]")
    assert (server.state, (await server.status())["in_flight"]) == ("serving", 0)


async def test_a_websocket_wakes_it_and_keeps_it_awake(sleeper):
    server, app = await sleeper()
    client = Client(app, "/v1/realtime", None, parts=())
    await sleep(60)
    assert server.state == "serving"
    client.inbox.put_nowait({"type": "websocket.receive", "text": "hello"})
    await client.task
    assert client.sent[-1]["text"] == "hello"


async def test_a_response_in_the_background_keeps_it_awake(sleeper):
    server, app = await sleeper()
    client = Client(app, "/v1/responses")
    await sleep(50)
    assert (client.sent[0]["status"], server.state) == (200, "serving")
    await sleep(25)
    assert server.state == "asleep"


async def test_what_needs_no_weights_leaves_it_asleep(sleeper):
    server, app = await sleeper()
    status = [b'{"method": "fastreload_status"}']
    clients = [Client(app, "/v1/completions", "GET"), Client(app, "/collective_rpc", parts=status)]
    clients += [Client(app, path) for path in ("/tokenize", "/v1/a/render", "/nowhere")]
    clients += [Client(app, "/new", key=False)]
    assert [(await each.reply())[0] for each in clients] == [200, 200, 200, 200, 404, 401]
    assert server.engines.calls == ["sleep 2"]


@pytest.mark.parametrize("path", ["/new", "/collective_rpc"])
async def test_a_call_without_the_key_never_gets_in_and_is_counted(sleeper, path):
    server, app = await sleeper()
    await Client(app, path).reply()
    # It is refused before its body is read, and although the server is awake.
    assert (await Client(app, path, is_whole=False, key=False).reply())[0] == 401
    assert (server.state, server.owner.counts.refusals) == ("serving", {"keyless": 1})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *((f"/sleep?{query}", "") for query in ("level=7", "mode=soon", "reset_connector=maybe")),
        *(("/collective_rpc", f'{{"method": "{name}"}}') for name in ("sleep", "wake_up")),
    ],
)
async def test_an_operators_call_that_must_not_be_made_costs_no_request(sleeper, path, body):
    server, app = await sleeper()
    waiting = Client(app, "/v1/completions")
    await sleep(0.5)
    assert (await Client(app, path, parts=[body.encode()]).reply())[0] == 400
    assert (await waiting.reply())[0] == 200 and not server.owner.status.is_held


async def test_a_refusal_is_an_openai_error_that_says_when_to_retry(sleeper):
    server, app = await sleeper()
    server.engines.faults["wake"] = "The file is cut off."
    client = Client(app, "/v1/completions")
    status, body = await client.reply()
    error = json.loads(body)["error"]
    assert (status, error["code"]) == (503, 503) and "is cut off" in error["message"]
    assert int(dict(client.sent[0]["headers"])[b"retry-after"]) > 0


async def test_a_client_that_hangs_up_gives_up_its_place(sleeper):
    server, app = await sleeper()
    client = Client(app, "/v1/completions")
    await sleep(0.5)
    assert len(server.owner.status.waiting) == 1
    client.inbox.put_nowait({"type": "http.disconnect"})
    await sleep(0.1)
    assert (server.owner.status.waiting, client.task.done(), client.sent) == ((), True, [])
    await sleep(12)
    assert server.state == "asleep"


async def test_a_client_that_stalls_cannot_hold_the_device(sleeper):
    server, app = await sleeper()
    writer = Client(app, "/v1/completions", is_whole=False)
    reader = Client(app, "/v1/completions")
    reader.is_reading.clear()
    await sleep(25)
    assert server.engines.calls == ["sleep 2", "wake", "sleep 2"] and not writer.task.done()
    reader.is_reading.set()
    assert (await reader.reply(), server.owner.status.requests) == ((200, b"{}"), ())


async def test_an_answer_runs_to_its_end_while_its_client_reads_nothing(sleeper):
    server, app = await sleeper()

    async def slowly():
        async def parts():
            for _ in range(30):
                yield await server.engines.generate(1)

        return StreamingResponse(parts())

    app.add_api_route("/slow", slowly, methods=["POST"])
    client = Client(app, "/slow")
    client.is_reading.clear()
    await sleep(60)
    assert server.state == "asleep"
    client.is_reading.set()
    assert await client.reply() == (200, b"0" * 30)


async def test_the_link_obeys_only_those_who_have_the_secret(sleeper):
    server, _ = await sleeper()
    host, stranger = Host(server.desk, secret := uuid.uuid4().hex, 1, lambda: None), Link(secret)
    await stranger.arrive()
    host._secret = "another"
    assert not (await stranger.ask(Call(Kind.WAKE)))["ok"] and server.state == "asleep"
