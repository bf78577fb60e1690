"""The benchmark's method: an engine for each row, asleep until its turn comes."""

import json
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastreload import _core, cpu, options
from fastreload.bench import harness
from fastreload.bench.child import Child, ChildError
from fastreload.bench.engine import Engine
from fastreload.bench.methods import Method, Row
from fastreload.bench.turns import Lineup, Turn
from fastreload.errors import Error
from fastreload.restore import cache

_GENERATED = "A generated 135M Llama, with a copy as its drafter"
#: The options that the replay row takes from the environment. The rest would change what it does.
_TUNING = ("staging_bytes", "threads", "whole_image")
#: The JSON's format.
VERSION = 1


@dataclass
class Settings:
    model: str | None
    engine_flags: list[str]
    runs: int
    modes: list[str]
    tokens: int
    #: Whether it is an error if vLLM has no direct mode, or refuses it for this model.
    needs_direct: bool


def run(settings: Settings, report: Callable[[str, int], None]) -> dict[str, Any]:
    """`report` is told of each step as it begins, and of how many are now expected in all."""
    tuning = _take_options()
    with ExitStack() as stack:
        # Beside real images, since the temporary folder may be held in memory.
        cache.default_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="bench-", dir=cache.default_folder())
        folder = stack.enter_context(scratch)
        flags = _prepare(settings, Path(folder))
        log = cache.default_folder() / "bench.log"
        log.write_bytes(b"")
        # On a GPU, an import may open the driver, which no fork could then use.
        preload = "fastreload.cpu.preload" if cpu.is_asked_for() else None
        lineup = stack.enter_context(closing(Lineup(settings.tokens, settings.needs_direct)))

        def advance(step: str) -> None:
            rounds = len(settings.modes) * (settings.runs + 1)
            report(step, len(lineup.methods) * (2 + rounds) + rounds + len(lineup.skipped))

        def start(method: Method) -> Child:
            advance(f"starting the engine for {method.value}")
            return Child(
                log, Engine, method, flags, tuning | {"cache_dir": folder}, preload=preload
            )

        try:
            lineup.fill(start)
            return _measure(settings, lineup.turns, advance) | {"skipped": lineup.skipped}
        except ChildError as error:
            raise Error(f"The engine failed. {error} Its log is {str(log)!r}.") from error


def _prepare(settings: Settings, folder: Path) -> list[str]:
    """Set the environment that the engines inherit, and return their flags."""
    # The engine's core lives in the row's process, and so does a single worker.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    flags = ["--enable-sleep-mode", "--max-num-seqs", "4"]
    if cpu.is_asked_for() or not torch.cuda.is_available():
        cpu.activate()
        flags += ["--max-model-len", str(settings.tokens + 64)]
    else:
        # Each sleeping engine keeps its CUDA context.
        flags += ["--gpu-memory-utilization", "0.8"]
    if (path := settings.model) is None:
        from fastreload.bench import model

        path = str(model.write(folder / "model"))
        # vLLM's own reload covers a drafter that has the target's very path, as no real one does.
        copy = shutil.copytree(path, folder / "drafter")
        drafter = {"method": "draft_model", "model": str(copy), "num_speculative_tokens": 3}
        flags += ["--speculative-config", json.dumps(drafter)]
    return [*flags, "--model", path, *settings.engine_flags]


def _take_options() -> dict[str, Any]:
    """Take our variables out of the environment, so that a stock row does not opt in."""
    found = options.from_environment(os.environ)
    for name in (options.SWITCH, *map(options.variable, options.KEYS)):
        os.environ.pop(name, None)
    return {key: found[key] for key in _TUNING if key in found}


def _measure(
    settings: Settings, turns: list[Turn], advance: Callable[[str], None]
) -> dict[str, Any]:
    facts = turns[0].facts
    rows = [*(turn.row for turn in turns), Row(harness.LIMIT)]
    for mode in settings.modes:
        cycles: dict[str, harness.Turn] = {t.row.method: partial(t.cycle, mode) for t in turns}
        cycles[harness.LIMIT] = harness.limit(facts.files, mode, facts.spin_seconds)
        report = partial(lambda mode, step: advance(f"{mode}: {step}"), mode)
        figures = harness.take_turns(cycles, settings.runs, report=report)
        for row in rows[:-1]:
            row.wake_seconds[mode] = figures[row.method]["wake"]
            row.later_sleep_seconds += figures[row.method]["sleep"]
        rows[-1].wake_seconds[mode] = harness.best(figures[harness.LIMIT])
    for turn in turns:
        advance(f"{turn.row.method}, last check")
        turn.finish()
    return {
        "version": VERSION,
        "model": settings.model or _GENERATED,
        "checkpoint_bytes": sum(path.stat().st_size for path in facts.files),
        "device": facts.device,
        "cores": _core.cores(),
        "machine": platform.machine(),
        "vllm": facts.vllm,
        "runs": settings.runs,
        "modes": settings.modes,
        "rows": list(map(asdict, rows)),
    }
