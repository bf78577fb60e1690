"""One table: a model sleeps and wakes by each method in turn, and is checked after each wake."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from fastreload import Error
from fastreload import device as devices
from fastreload.bench import harness, machine
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.errors import sentence

from gpu import ceilings, checkpoint, shapes
from gpu.methods import Method, Setup, Unavailable, methods
from gpu.model import Model
from gpu.pool import Forward, open_pool
from gpu.update import updates

#: Starts the reason for which something of ours, and not a peer, was not measured.
FAILED = "FAILED"


@dataclass
class Row:
    #: From asking for the memory until the device is idle.
    wake_seconds: list[float] = field(default_factory=list)
    sleep_seconds: list[float] = field(default_factory=list)
    #: How much the process's anonymous memory grew in the first sleep.
    asleep_host_bytes: int = 0
    image_bytes: int = 0
    #: After every wake so far.
    bytes_match: bool = True
    graph_matches: bool = True


@dataclass
class Table:
    kind: str
    cache: str
    tensors: int = 0
    weight_bytes: int = 0
    image_bytes: int = 0
    rows: dict[str, Row] = field(default_factory=dict)
    read_rates: list[float] = field(default_factory=list)
    #: What could not be measured, and why.
    skipped: dict[str, str] = field(default_factory=dict)


def measure(
    table: Table, nbytes: int, where: torch.device, parent: Path, rounds: int, deadline: float
) -> None:
    """Fills `table`. After the first round, starts none that would end past `deadline`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        pool = stack.enter_context(open_pool(where))
        target, draft = shapes.layout(table.kind, nbytes)
        shards = checkpoint.write(folder / "model", target + draft, pool.device)
        try:
            machine.set_cache(shards, table.cache)
        except Error as error:
            table.skipped["this table"] = str(error)
            return
        models = [Model(parts, pool.allocate) for parts in (target, draft)]
        catalog = Catalog([Location(folder / "model")])
        device = devices.choose(pool.device, devices.Limits())
        setup = Setup(pool, device, models, catalog, shards, folder / "images")
        table.tensors = len(catalog.entries)
        table.weight_bytes = sum(p.nbytes for m in models for p in m.parameters.values())
        # An engine has compiled the digest's kernel by the time it has started.
        device.digests([torch.zeros(8, dtype=torch.uint8, device=pool.device)])
        ways = dict(methods(setup, stack))
        if (table.kind, table.cache) == ("dense", "warm"):
            ways.update(updates(setup, stack, nbytes))
        _take_turns(table, setup, ways, rounds, deadline)
        table.image_bytes = max((row.image_bytes for row in table.rows.values()), default=0)


def failure(error: Exception) -> str:
    return f"{FAILED}: {sentence(error)}"


def _take_turns(
    table: Table, setup: Setup, ways: dict[str, Method], rounds: int, deadline: float
) -> None:
    for model in setup.models:
        model.reset()
    graph = setup.pool.capture(lambda: torch.cat([model.forward() for model in setup.models]))
    output = graph()
    table.rows = {name: Row() for name in ways}

    def turn(name: str, _: bool) -> dict[str, float]:
        if name not in table.rows:
            return {}
        try:
            is_right = _cycle(ways[name], table.rows[name], table.cache, graph, output)
        except Exception as error:
            table.skipped[name] = str(error) if type(error) is Unavailable else failure(error)
            del table.rows[name]
            is_right = False
        for model in () if is_right else setup.models:
            model.reset()
        return {}

    turns: dict[str, harness.Turn] = {name: partial(turn, name) for name in ways}
    turns[harness.LIMIT] = lambda _: {"rate": ceilings.read_rate(setup.shards, table.cache)}
    figures = harness.take_turns(turns, rounds, untimed=0, deadline=deadline)
    table.read_rates = figures[harness.LIMIT]["rate"]


def _cycle(method: Method, row: Row, cache: str, graph: Forward, output: torch.Tensor) -> bool:
    """One sleep and one wake. Returns whether the weights came back."""
    setup, pool = method.setup, method.setup.pool

    def timed(step: Callable[[], None]) -> float:
        pool.synchronize()
        return harness.timed(step) + harness.timed(pool.synchronize)

    before = machine.memory_bytes(os.getpid(), "RssAnon")
    saving = timed(method.save)
    if not row.sleep_seconds:
        row.asleep_host_bytes = max(machine.memory_bytes(os.getpid(), "RssAnon") - before, 0)
    row.sleep_seconds.append(saving + timed(pool.unmap))
    try:
        machine.set_cache([*setup.shards, *setup.images.glob("*")], cache)
    finally:
        mapping = timed(pool.map)
    row.image_bytes = method.image_bytes()
    for model in setup.models:
        model.destroy()
    row.wake_seconds.append(mapping + timed(method.restore))
    is_right = all(model.is_right() for model in setup.models)
    row.bytes_match &= is_right
    row.graph_matches &= torch.equal(graph(), output)
    return is_right
