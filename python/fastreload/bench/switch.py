"""`fastreload bench --switch` and `--checkpoint`: two models, in two servers or in one."""

import os
import platform
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from importlib.metadata import version
from itertools import permutations
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from fastreload import _core, cpu
from fastreload.bench import harness, machine
from fastreload.bench.server import Server
from fastreload.checkpoint.files import locate
from fastreload.errors import Error
from fastreload.options import KEYS, SWITCH, variable
from fastreload.restore import cache

#: The JSON's format.
VERSION = 1
_SLEEP, _WAKE = "/v1/fastreload/sleep", "/v1/fastreload/wake"
_STOCK_SLEEP, _STOCK_WAKE = "/sleep?level=1", "/wake_up"
#: Requests to each awake server, for each run.
_REQUESTS = 20

Times = dict[str, float]
Result = dict[str, Any]


class Servers:
    """Starts servers of two models, and collects what is measured on them. Closing ends them."""

    def __init__(
        self, models: list[str], flags: list[str], runs: int, advance: Callable[[str], None]
    ) -> None:
        self.models, self.runs, self._advance = models, runs, advance
        self.places = [locate(model, with_settings=True) for model in models]
        self._files = [path for place in self.places for path in place.shards().paths]
        self._nbytes = sum(path.stat().st_size for path in self._files)
        self._is_cpu = cpu.is_asked_for() or not torch.cuda.is_available()
        # Two are awake at once when their requests are compared.
        sizing = ["--max-model-len", "64"] if self._is_cpu else ["--gpu-memory-utilization", "0.4"]
        self._flags = ["--enable-sleep-mode", "--max-num-seqs", "4", *sizing, *flags]
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._stack, self._log = ExitStack(), cache.default_folder() / "bench.log"
        self._log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._log.write_bytes(b"")
        scratch = tempfile.TemporaryDirectory(prefix="bench-", dir=self._log.parent)
        self.folder, self.close = Path(self._stack.enter_context(scratch)), self._stack.close

    def start(self, model: str, **options: object) -> Server:
        """With no `options`, it is a stock server."""
        self._advance(f"starting a {'fastreload' if options else 'stock'} server")
        given = {key: value for key, value in os.environ.items() if key in map(variable, KEYS)}
        env = {k: v for k, v in os.environ.items() if k not in (*given, SWITCH, "VLLM_API_KEY")}
        env |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_SERVER_DEV_MODE": "1"}
        if self._is_cpu:
            env["FASTRELOAD_CPU"] = "1"
        if options:
            ours = {variable(k): str(v) for k, v in (options | {"cache_dir": self.folder}).items()}
            env |= given | ours | {SWITCH: "1"}
        server = self._stack.enter_context(closing(Server(model, self._flags, env, self._log)))
        server.wait_until_ready()
        server.complete()
        return server

    def make_resident(self, sleeper: Server) -> None:
        """Spare its next wake the kernel's zeroing of new pages, which no GPU pays."""
        if self._is_cpu:
            sleeper.post("/collective_rpc", {"method": "make_resident"})

    def back_pages(self) -> None:
        machine.back_free_pages(self._nbytes)

    def warm(self) -> None:
        self.back_pages()
        machine.set_cache(self._files, "warm")

    def repeat(self, name: str, measure: Callable[[], Times]) -> None:
        figures = harness.take_turns({name: lambda _: measure()}, self.runs, report=self._advance)
        self._seconds.update(figures[name])

    def compare_requests(self, **pair: Server) -> None:
        """Time requests to two servers that are awake, in turns."""
        self._advance("requests to servers that are awake")
        order = list(pair.items())
        for _ in range(self.runs * _REQUESTS):
            order.reverse()
            for name, server in order:
                self._seconds[name].append(server.complete()[1])

    def result(self, kind: str, **more: object) -> Result:
        return {
            "kind": kind,
            "version": VERSION,
            "models": self.models,
            "checkpoint_bytes": self._nbytes,
            "device": "cpu" if self._is_cpu else torch.cuda.get_device_name(),
            "cores": _core.cores(),
            "machine": platform.machine(),
            "vllm": version("vllm"),
            "runs": self.runs,
            "seconds": dict(self._seconds),
        } | more


def in_two_servers(servers: Servers) -> Result:
    """Two servers that take turns, beside two stock ones at level 1."""

    def asleep(route: str, model: str, **options: object) -> Server:
        (server := servers.start(model, **options)).post(route)
        return server

    ours = [asleep(_SLEEP, model, take_turns=1, idle_seconds=3600) for model in servers.models]
    servers.repeat(
        "taking turns", lambda: _apart(ours, servers.warm) | _in_turns(ours, servers.warm)
    )
    # Only now, since their copies of the weights could crowd the files out of the page cache.
    stock = [asleep(_STOCK_SLEEP, model) for model in servers.models]
    servers.repeat("level 1", lambda: _at_level_1(stock, servers.back_pages))
    pairs = {"turns": ours, "level_1": stock}
    nbytes = {name: sum(each.memory_bytes() for each in pair) for name, pair in pairs.items()}
    ours[0].post(_WAKE)
    stock[0].post(_STOCK_WAKE)
    servers.compare_requests(turns_awake=ours[0], stock_awake=stock[0])
    return servers.result("switch", asleep_bytes=nbytes)


def in_one_server(servers: Servers) -> Result:
    """One server with both checkpoints, beside a stock one that reloads its weights."""
    own, other = (place.path for place in servers.places)
    # Under a path of its own, the same checkpoint is new to the server in each run.
    names = [f"copy-{number}" for number in range(servers.runs + 1)]
    for name in names:
        (servers.folder / "models" / name).mkdir(parents=True)
        for file in other.iterdir():
            (servers.folder / "models" / name / file.name).symlink_to(file)
    ours = servers.start(str(own), models_dir=servers.folder / "models")
    stock, with_one = servers.start(str(own)), ours.memory_bytes()

    def request(name: str | None, route: str) -> float:
        servers.warm()
        seconds = ours.complete(name)[0]
        if (taken := ours.last_report()["route"]) != route:
            raise Error(f"A {route} was to be timed, and the server made a {taken}.")
        return seconds

    def reload(path: Path) -> float:
        servers.warm()
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        return stock.post("/collective_rpc", call) + stock.complete()[0]

    def one_run() -> Times:
        first = request(name := names.pop(), "stream")
        switches = [request(None, "replay"), request(name, "replay"), request(None, "replay")]
        ours.post(f"{_SLEEP}?until=request")
        servers.make_resident(ours)
        found = {"first_visit": first, "switch": mean(switches), "wake": request(None, "replay")}
        return found | {"stock_reload": mean(map(reload, (other, own)))}

    servers.repeat("switches", one_run)
    nbytes = {"one": with_one, "all": ours.memory_bytes()}
    servers.compare_requests(live=ours, stock_awake=stock)
    return servers.result("checkpoints", awake_bytes=nbytes)


def _apart(pair: list[Server], settle: Callable[[], None]) -> Times:
    """Time a wake and a sleep of each server through its routes, with nothing to wait for."""
    found = []
    for server in pair:
        settle()
        found.append(server.post(_WAKE) + server.post(_SLEEP))
    return {"sleep_and_wake": mean(found)}


def _in_turns(pair: list[Server], settle: Callable[[], None]) -> Times:
    # The first yields to the second, so that it no longer waits for an operator.
    for server in pair:
        server.post(_WAKE)
    found = []
    for server in pair:
        settle()
        found.append(server.complete())
    pair[-1].post(_SLEEP)
    return _both_ways("turns", found)


def _at_level_1(pair: list[Server], settle: Callable[[], None]) -> Times:
    """Make the calls of a router that loses no time between them."""
    pair[0].post(_STOCK_WAKE)
    found = []
    for holder, other in permutations(pair):
        settle()
        switch = holder.post(_STOCK_SLEEP) + other.post(_STOCK_WAKE)
        decoding, token = other.complete()
        found.append((switch + decoding, switch + token))
    pair[0].post(_STOCK_SLEEP)
    return _both_ways("level_1", found)


def _both_ways(name: str, found: list[tuple[float, float]]) -> Times:
    decoding, token = map(mean, zip(*found, strict=True))
    return {f"{name}_to_decoding": decoding, f"{name}_to_token": token}
