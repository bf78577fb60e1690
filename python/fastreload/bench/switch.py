"""`fastreload bench --switch`: two servers that take turns, beside two stock ones at level 1."""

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
from fastreload.options import KEYS, SWITCH, variable
from fastreload.restore import cache

#: The JSON's format.
VERSION = 1
_SLEEP, _WAKE = "/v1/fastreload/sleep", "/v1/fastreload/wake"
_STOCK_SLEEP, _STOCK_WAKE = "/sleep?level=1", "/wake_up"
#: Requests to each awake server, for each run.
_REQUESTS = 20

Times = dict[str, float]


def run(
    models: list[str], flags: list[str], runs: int, report: Callable[[str, int], None]
) -> dict[str, Any]:
    """`report` is told of each step as it begins, and of how many there are."""
    files = [path for model in models for path in locate(model).shards().paths]
    nbytes = sum(path.stat().st_size for path in files)
    is_cpu = cpu.is_asked_for() or not torch.cuda.is_available()

    seconds: dict[str, list[float]] = {}

    def advance(step: str) -> None:
        report(step, 2 * (len(models) + runs + 1) + 1)

    def back_pages() -> None:
        machine.back_free_pages(nbytes)

    def warm() -> None:
        back_pages()
        machine.set_cache(files, "warm")

    def repeat(name: str, measure: Callable[[], Times]) -> None:
        seconds.update(harness.take_turns({name: lambda _: measure()}, runs, report=advance)[name])

    with ExitStack() as stack:
        start = _starter(stack, flags, is_cpu, advance)
        ours = [start(model, False) for model in models]
        repeat("taking turns", lambda: _apart(ours, warm) | _in_turns(ours, warm))
        # Only now, since their copies of the weights could crowd the files out of the page cache.
        stock = [start(model, True) for model in models]
        repeat("level 1", lambda: _at_level_1(stock, back_pages))
        asleep = {
            name: sum(server.memory_bytes() for server in pair)
            for name, pair in (("turns", ours), ("level_1", stock))
        }
        advance("requests to servers that are awake")
        seconds |= _awake(ours[0], stock[0], runs * _REQUESTS)
    return {
        "kind": "switch",
        "version": VERSION,
        "models": models,
        "checkpoint_bytes": nbytes,
        "device": "cpu" if is_cpu else torch.cuda.get_device_name(),
        "cores": _core.cores(),
        "machine": platform.machine(),
        "vllm": version("vllm"),
        "runs": runs,
        "seconds": dict(seconds),
        "asleep_bytes": asleep,
    }


def _starter(
    stack: ExitStack, flags: list[str], is_cpu: bool, advance: Callable[[str], None]
) -> Callable[[str, bool], Server]:
    """Return a function that starts a model's server, stock or not, and leaves it asleep."""
    cache.default_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory(prefix="bench-", dir=cache.default_folder())
    folder, log = Path(stack.enter_context(scratch)), cache.default_folder() / "bench.log"
    log.write_bytes(b"")
    given = {key: value for key, value in os.environ.items() if key in map(variable, KEYS)}
    env = {k: v for k, v in os.environ.items() if k not in (*given, SWITCH, "VLLM_API_KEY")}
    env |= {"VLLM_NO_USAGE_STATS": "1"} | ({"FASTRELOAD_CPU": "1"} if is_cpu else {})
    # Two are awake at once when their requests are compared.
    sizing = ["--max-model-len", "64"] if is_cpu else ["--gpu-memory-utilization", "0.4"]
    flags = ["--enable-sleep-mode", "--max-num-seqs", "4", *sizing, *flags]

    turns = given | {SWITCH: "1", variable("take_turns"): "1", variable("idle_seconds"): "3600"}
    turns[variable("cache_dir")] = str(folder)

    def start(model: str, is_stock: bool) -> Server:
        advance(f"starting a server for {'level 1' if is_stock else 'turns'}")
        variables = {"VLLM_SERVER_DEV_MODE": "1"} if is_stock else turns
        server = stack.enter_context(closing(Server(model, flags, env | variables, log)))
        server.wait_until_ready()
        server.complete()
        server.post(_STOCK_SLEEP if is_stock else _SLEEP)
        return server

    return start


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


def _awake(ours: Server, stock: Server, requests: int) -> dict[str, list[float]]:
    ours.post(_WAKE)
    stock.post(_STOCK_WAKE)
    seconds: dict[str, list[float]] = defaultdict(list)
    order = [("turns_awake", ours), ("stock_awake", stock)]
    for _ in range(requests):
        order.reverse()
        for name, server in order:
            seconds[name].append(server.complete()[1])
    return seconds
