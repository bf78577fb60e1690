"""One `vllm serve` on the loopback address, for the benchmarks of switches."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

from fastreload.errors import Error

_HOST = "127.0.0.1"


class Server:
    def __init__(self, model: str, flags: list[str], env: Mapping[str, str], log: Path) -> None:
        with socket.create_server((_HOST, 0)) as free:
            port, self._log = free.getsockname()[1], log
        # vLLM closes an idle connection after five seconds, which may be just as a call is sent.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._client = httpx.Client(
            base_url=f"http://{_HOST}:{port}", timeout=3600, trust_env=False, limits=limits
        )
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
        command += ["--host", _HOST, "--port", str(port)]
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                command, env=env, stdout=file, stderr=file, start_new_session=True
            )

    def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with suppress(httpx.TransportError):
                self._client.get("/health")
                return
            time.sleep(0.2)
        raise Error(f"A server did not start. Its log is {str(self._log)!r}.")

    def post(self, path: str, body: object = None) -> float:
        """Return the seconds that it took."""
        return self._call(path, body)[1]

    def last_report(self) -> dict[str, Any]:
        """Return the workers' report of the last wake or switch."""
        report: dict[str, Any] = self._client.get("/v1/fastreload/status").json()["last"]
        return report

    def complete(self, model: str | None = None) -> tuple[float, float]:
        """Return the seconds until the engine takes a request, and until its one token is here.

        vLLM sends a stream's headers as it hands the request to the engine.
        """
        body = {"prompt": "10 11 12", "max_tokens": 1, "temperature": 0, "stream": True}
        return self._call("/v1/completions", body | {"model": model})

    def memory_bytes(self) -> int:
        """Sum its processes' proportional shares, so that a library counts once."""
        first = psutil.Process(self._process.pid)
        return sum(each.memory_full_info().pss for each in (first, *first.children(recursive=True)))

    def close(self) -> None:
        self._client.close()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _call(self, path: str, body: object = None) -> tuple[float, float]:
        start = time.perf_counter()
        try:
            with self._client.stream("POST", path, json=body) as reply:
                headers = time.perf_counter()
                reply.read()
        except httpx.TransportError as error:
            raise self._failure(path, repr(error)) from error
        end = time.perf_counter()
        if reply.status_code != 200 or (
            path == "/v1/completions" and '"choices"' not in reply.text
        ):
            raise self._failure(path, reply.text[:500])
        return headers - start, end - start

    def _failure(self, path: str, cause: str) -> Error:
        return Error(f"{path} failed: {cause} The log is {str(self._log)!r}.")
