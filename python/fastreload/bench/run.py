"""The benchmark's method: an engine for each row, asleep until its turn comes."""

import os
import platform
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastreload import _core
from fastreload.bench import machine
from fastreload.bench.child import Child, ChildError
from fastreload.bench.engine import Engine, Facts
from fastreload.bench.methods import Method, Row
from fastreload.checkpoint.files import locate
from fastreload.errors import Error
from fastreload.restore import cache

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The JSON's format.
VERSION = 1

_CEILINGS = {"bare read, released memory": False, "bare read, resident memory": True}


@dataclass
class Settings:
    model: str | None
    engine_flags: list[str]
    runs: int
    modes: list[str]
    tokens: int
    #: Whether it is an error if vLLM has no direct mode, or refuses it for this model.
    needs_direct: bool

    @property
    def steps_per_row(self) -> int:
        return 2 + len(self.modes) * (self.runs + 1)


def run(settings: Settings, report: Callable[[str, int], None]) -> dict[str, Any]:
    """`report` is told of each step as it begins, and of how many are now expected in all."""
    flags = _prepare(settings)
    methods, skipped = list(Method), {}

    def advance(step: str) -> None:
        report(step, len(methods) * settings.steps_per_row + len(skipped))

    with ExitStack() as stack:
        # Beside real images, since the temporary folder may be held in memory.
        cache.default_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="bench-", dir=cache.default_folder())
        folder = Path(stack.enter_context(scratch))
        log = cache.default_folder() / "bench.log"
        log.write_bytes(b"")
        try:
            turns: list[_Turn] = []
            while len(turns) < len(methods):
                method = methods[len(turns)]
                advance(f"starting the engine for {method.value}")
                try:
                    turn = _start(method, flags, folder, log, settings.tokens)
                except ChildError as error:
                    if settings.needs_direct or not method.is_direct:
                        raise
                    skipped[method.value] = str(error)
                    methods.remove(method)
                    continue
                turns.append(stack.enter_context(closing(turn)))
                if len(turns) == 1 and not turn.facts.has_drafter:
                    methods.remove(Method.DRAFT_KEPT)
            return _measure(settings, turns, advance) | {"skipped": skipped}
        except ChildError as error:
            raise Error(f"The engine failed. {error} Its log is {str(log)!r}.") from error


def _start(method: Method, flags: list[str], folder: Path, log: Path, tokens: int) -> "_Turn":
    # On a GPU, an import may open the driver, which no fork could then use.
    preload = "fastreload.cpu.preload" if os.environ.get("FASTRELOAD_CPU") == "1" else None
    engine = Child(log, Engine, method, flags, str(folder), preload=preload)
    try:
        turn = _Turn(method, engine, tokens)
        if method.is_direct:
            # vLLM may refuse direct mode only when it is asked to reload.
            engine.wake()
            engine.sleep()
    except BaseException:
        engine.close()
        raise
    return turn


def _prepare(settings: Settings) -> list[str]:
    """Sets the environment that the engines inherit, and returns their flags."""
    import torch

    from fastreload import cpu

    # The engine's core lives in the row's process, and so does a single worker.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    flags = ["--enable-sleep-mode", "--max-num-seqs", "4"]
    if os.environ.get("FASTRELOAD_CPU") == "1" or not torch.cuda.is_available():
        cpu.activate()
        flags += ["--max-model-len", str(settings.tokens + 64)]
    else:
        # Each sleeping engine keeps its CUDA context.
        flags += ["--gpu-memory-utilization", "0.8"]
    if settings.model is None:
        drafter = (
            f'{{"method": "draft_model", "model": "{DEFAULT_MODEL}", "num_speculative_tokens": 3}}'
        )
        flags += ["--speculative-config", drafter]
    return [*flags, "--model", settings.model or DEFAULT_MODEL, *settings.engine_flags]


class _Turn:
    """One row's engine. It is asleep between calls."""

    def __init__(self, method: Method, engine: Any, tokens: int) -> None:
        self._engine, self._tokens = engine, tokens
        self.facts: Facts = engine.facts()
        self.row = Row(method.value, start_seconds=engine.start_seconds())
        if tokens:
            _, self.row.acceptance_before = engine.decode(tokens)
        self.row.first_sleep_seconds = engine.sleep()
        self._images = engine.images()
        self.row.image_bytes = sum(self._images.values()) if method is Method.REPLAY else None

    def cycle(self, files: list[Path], mode: str, is_timed: bool) -> None:
        """An untimed cycle is watched more closely than a timed one can be."""
        row, pids = self.row, self.facts.worker_pids
        machine.set_cache([*files, *map(Path, self._images)], mode)
        if is_timed:
            if self.facts.device == "CPU":
                machine.back_free_pages(sum(path.stat().st_size for path in files))
            row.wake_seconds.setdefault(mode, []).append(self._engine.wake())
            self._engine.settle()
            row.later_sleep_seconds.append(self._engine.sleep())
        else:
            # Not every kernel counts reads, and only a cold wake needs the count.
            readers = pids if mode == "cold" else []
            before = list(map(machine.disk_bytes, readers))
            with machine.extra_memory(pids, self._note_extra):
                self._engine.wake()
                after = list(map(machine.disk_bytes, readers))
                self._engine.settle()
            if mode == "cold":
                amounts = zip(before, after, self.facts.worker_bytes, strict=True)
                row.cold_read_share = max((now - was) / share for was, now, share in amounts)
            self._compare()
            self._engine.sleep()
        row.asleep_bytes = sum(map(machine.memory_bytes, pids))

    def finish(self) -> None:
        self._engine.wake()
        self._engine.settle()
        self._compare()
        if self._tokens:
            self.row.tokens_per_second, self.row.acceptance = self._engine.decode(self._tokens)
        self._engine.sleep()

    def close(self) -> None:
        self._engine.close()

    def _compare(self) -> None:
        so_far = 1.0 if self.row.matching is None else self.row.matching
        self.row.matching = min(so_far, self._engine.matching())

    def _note_extra(self, nbytes: int) -> None:
        self.row.extra_wake_bytes = max(self.row.extra_wake_bytes or 0, nbytes)


def _measure(
    settings: Settings, turns: list[_Turn], advance: Callable[[str], None]
) -> dict[str, Any]:
    facts = turns[0].facts
    found = [locate(*checkpoint, facts.download_dir) for checkpoint in facts.checkpoints]
    files = [path for location in found for path in location.shards().paths]
    ceilings = [Row(name) for name in _CEILINGS]
    for mode in settings.modes:
        reads: dict[str, dict[str, list[float]]] = defaultdict(partial(defaultdict, list))
        for number in range(settings.runs + 1):
            for turn in turns:
                advance(f"{turn.row.method}, {mode}, " + (f"run {number}" if number else "check"))
                turn.cycle(files, mode, is_timed=number > 0)
            for name, resident in _CEILINGS.items() if number else ():
                for way in machine.bare_read_ways(mode):
                    machine.set_cache(files, mode)
                    reads[name][way].append(machine.bare_read(files, way, resident))
        for row in ceilings:
            row.wake_seconds[mode] = min(reads[row.method].values(), key=statistics.median)
    for turn in turns:
        advance(f"{turn.row.method}, decoding")
        turn.finish()
    return {
        "version": VERSION,
        "model": settings.model or DEFAULT_MODEL,
        "checkpoint_bytes": sum(path.stat().st_size for path in files),
        "device": facts.device,
        "cores": _core.cores(),
        "machine": platform.machine(),
        "vllm": facts.vllm,
        "runs": settings.runs,
        "modes": settings.modes,
        "rows": [asdict(row) for row in (*(turn.row for turn in turns), *ceilings)],
    }
