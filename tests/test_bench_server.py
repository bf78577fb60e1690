"""How the benchmarks of switches call a server. A plain HTTP server stands in for vLLM's."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from fastreload import Error
from fastreload.bench.server import Server


class Hasty(BaseHTTPRequestHandler):
    """Answers one request, and drops the connection just as another one comes on it."""

    protocol_version = "HTTP/1.1"
    is_used = False

    def do_POST(self):
        self.close_connection = self.is_used or self.path == "/crash"
        if not self.close_connection:
            self.is_used = True
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()


@pytest.fixture
def server(tmp_path):
    with mock.patch("subprocess.Popen") as start:
        server = Server("model", [], {}, tmp_path / "bench.log")
    host, _, port = start.call_args.args[0][-3:]
    with ThreadingHTTPServer((host, int(port)), Hasty) as stand_in:
        threading.Thread(target=stand_in.serve_forever).start()
        yield server
        stand_in.shutdown()


def test_no_call_races_with_the_end_of_an_idle_connection(server):
    assert all(server.post("/sleep") > 0 for _ in range(3))


def test_a_server_that_drops_a_call_gives_an_error_that_names_its_log(server):
    with pytest.raises(Error, match=r"/crash failed: .*bench\.log"):
        server.post("/crash")
