"""One `vllm serve` on the loopback address, for the benchmark of switches."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil

from fastreload.errors import Error

_HOST = "127.0.0.1"


class Server:
    def __init__(self, model: str, flags: list[str], env: Mapping[str, str], log: Path) -> None:
        with socket.create_server((_HOST, 0)) as free:
            self._port, self._log = free.getsockname()[1], log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
        command += ["--host", _HOST, "--port", str(self._port)]
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                command, env=env, stdout=file, stderr=file, start_new_session=True
            )

    def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with suppress(ConnectionError):
                self._call("GET", "/health")
                return
            time.sleep(0.2)
        raise Error(f"A server did not start. Its log is {str(self._log)!r}.")

    def post(self, path: str) -> float:
        """Return the seconds that it took."""
        return self._call("POST", path)[1]

    def complete(self) -> tuple[float, float]:
        """Return the seconds until the engine takes a request, and until its one token is here.

        vLLM sends a stream's headers as it hands the request to the engine.
        """
        body = {"prompt": "10 11 12", "max_tokens": 1, "temperature": 0, "stream": True}
        return self._call("POST", "/v1/completions", json.dumps(body))

    def memory_bytes(self) -> int:
        """Sum its processes' proportional shares, so that a library counts once."""
        first = psutil.Process(self._process.pid)
        return sum(each.memory_full_info().pss for each in (first, *first.children(recursive=True)))

    def close(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _call(self, method: str, path: str, body: str | None = None) -> tuple[float, float]:
        with closing(HTTPConnection(_HOST, self._port, timeout=3600)) as connection:
            start = time.perf_counter()
            connection.request(method, path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            headers = time.perf_counter()
            text = reply.read().decode(errors="replace")
            end = time.perf_counter()
        if reply.status != 200 or (body and '"choices"' not in text):
            raise Error(f"{path} failed: {text[:500]} The log is {str(self._log)!r}.")
        return headers - start, end - start
