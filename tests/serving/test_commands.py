"""What `sleep`, `wake` and `status` say when the other end is not a working server."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from fastreload.cli import main
from serving.server import free_port


@pytest.fixture
def mock():
    """Gives its `answers` in turn, and notes each request's key."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.keys.append(self.headers["Authorization"])
            status, body = server.answers.pop(0)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (404, "", "VLLM_PLUGINS=fastreload"),
        (403, "", "obeys only its own host"),
        (502, "<html>", "answered 502 with no report"),
        (200, "[]", "answered 200 with no report"),
        (500, json.dumps({"ok": False, "error": "a\x1b[2Jb\nc"}), r"a\x1b[2Jb\nc"),
    ],
)
def test_an_unhelpful_answer_is_one_clear_line(mock, capsys, status, body, said):
    mock.answers = [(status, body)]
    assert main(["status", mock.url]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert said in line


def test_a_table_shows_the_servers_that_answer_beside_one_that_does_not(mock, capsys):
    server = {"model_name": "a\x1b[2J", "turn": None, "devices": [], "in_flight": 0, "waiting": 0}
    report = {"ok": True, "state": "serving", "mapped": True, "last": None, "server": server}
    mock.answers = [(200, json.dumps(report))]
    assert main(["status", mock.url, f"127.0.0.1:{free_port()}"]) == 1
    shown = capsys.readouterr()
    _, first, second = shown.out.splitlines()
    assert first.split()[1:5] == [r"a\x1b[2J", "serving", "holds", "it"] and "no status" in second
    assert "Connection refused" in shown.err


def test_a_server_that_never_answers_hides_no_other(mock, capsys):
    mock.answers = [
        (200, json.dumps({"ok": True, "state": "serving", "server": {"model_name": "b"}}))
    ]
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        urls = [f"127.0.0.1:{frozen.getsockname()[1]}", mock.url]
        assert main(["status", *urls, "--timeout", "0.5"]) == 1
    shown = capsys.readouterr()
    assert shown.out.splitlines()[2].split()[1:3] == ["b", "serving"] and "not answer" in shown.err


def test_a_refused_connection_is_explained(capsys):
    assert main(["wake", f"127.0.0.1:{free_port()}"]) == 1
    assert "Connection refused); is the server running" in capsys.readouterr().err


def test_the_key_does_not_follow_a_redirect(mock, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret\r\n")
    mock.answers = [(302, ""), (404, "")]
    assert main(["status", mock.url]) == 1
    assert mock.keys == ["Bearer secret"]


def test_the_key_does_not_go_to_a_proxy_that_the_environment_names(mock, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("http_proxy", mock.url)
    monkeypatch.setenv("no_proxy", "")
    mock.answers = [(404, "")]
    assert main(["status", f"127.0.0.1:{free_port()}", "--timeout", "1m"]) == 1
    assert not mock.keys


def test_a_key_that_no_header_can_hold_is_not_sent_or_shown(mock, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "secret\nX-Other: 1")
    assert main(["status", mock.url]) == 1
    assert not mock.keys and "secret" not in capsys.readouterr().err


@pytest.mark.parametrize("url", ["", "file:///tmp", "http://", "127.0.0.1:port", "http://[::1"])
def test_what_is_no_address_is_wrong_usage(url):
    with pytest.raises(SystemExit, match="2"):
        main(["status", url])
