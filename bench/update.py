"""Times an RL step, a level-2 sleep and then new weights: python bench/update.py MODEL"""

import argparse
import gc
import os
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import fastreload
import torch
from fastreload import cpu
from fastreload.bench import harness, machine
from fastreload.bench.child import Child
from fastreload.bench.probe import Probe
from fastreload.cpu.pages import trim_heap
from safetensors.torch import save_file


@dataclass
class Row:
    name: str
    #: fastreload's `restore` option, or `None` for stock vLLM.
    restore: str | None
    #: Whether the engine has a process of its own, as it does by default.
    apart: bool
    #: Whether the trainer calls the model's `load_weights` itself, as most frameworks do.
    has_loop: bool = False
    steps: int = 0
    extra_bytes: int = 0
    disk_bytes: int = 0


class Trainer:
    """An engine and the state dict beside it, in a process of their own."""

    def __init__(self, row: Row, model: Path, folder: Path) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(row.apart))
        if row.restore:
            os.environ.update(
                FASTRELOAD="1", FASTRELOAD_RESTORE=row.restore, FASTRELOAD_CACHE_DIR=str(folder)
            )
        from vllm import LLM

        self._llm = LLM(
            str(model),
            enable_sleep_mode=True,
            max_model_len=128,
            gpu_memory_utilization=0.6,
            worker_extension_cls=f"{Probe.__module__}.{Probe.__name__}",
        )
        # vLLM leaves torch one thread, which would slow a loop's copies on a CPU.
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        self._row, self._model, self._folder = row, model, folder
        self._state: dict[str, torch.Tensor] = {}

    def train(self, step: int) -> None:
        """Changes every weight, to values that depend only on `step`."""
        pairs = fastreload.Checkpoint(self._model).stream()
        self._state = {name: tensor * (1 + step / 64) for name, tensor in pairs}
        if cpu.is_asked_for():
            self._llm.collective_rpc("make_resident")

    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._state.values())

    def update(self) -> float:
        start = time.perf_counter()
        if self._row.has_loop:
            if self._llm.llm_engine.is_sleeping():
                self._llm.wake_up(["weights"])
            self._llm.apply_model(lambda model: model.load_weights(self._state.items()))
            self._llm.wake_up()
        elif self._row.restore:
            fastreload.update(self._llm, self._state)
        else:
            # Never flushed, so the reload reads it from memory.
            save_file(self._state, self._folder / "model.safetensors")
            if self._llm.llm_engine.is_sleeping():
                self._llm.wake_up(["weights"])
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(self._folder)})
            self._llm.wake_up()
        return time.perf_counter() - start

    def sleep(self) -> float:
        self._state = {}
        # Or every row's process would keep a state dict's worth of freed memory.
        gc.collect()
        trim_heap()
        start = time.perf_counter()
        self._llm.sleep(level=2)
        return time.perf_counter() - start

    def hashes(self) -> list[dict[str, str]]:
        ranks = self._llm.collective_rpc("probe_tensors")
        return [{name: found[0] for name, found in tensors.items()} for tensors in ranks]

    def pids(self) -> list[int]:
        return [os.getpid(), *(pid for pid, *_ in self._llm.collective_rpc("probe_process"))]


def _step(
    row: Row, trainer: Any, folder: Path, hashes: dict[int, object], is_timed: bool
) -> dict[str, float]:
    """Every engine must hold the same bytes after each of the first three steps."""
    row.steps += 1
    trainer.train(row.steps)
    if not torch.cuda.is_available():
        machine.back_free_pages(trainer.nbytes())
    seconds = trainer.update()
    if not is_timed:
        # Awake, where the weights' own pages do not hide what else is in use.
        with machine.extra_memory(trainer.pids(), lambda n: setattr(row, "extra_bytes", n)):
            trainer.update()
    if row.steps <= 3 and hashes.setdefault(row.steps, found := trainer.hashes()) != found:
        sys.exit("The engines hold different weights.")
    row.disk_bytes = max(row.disk_bytes, sum(path.stat().st_size for path in folder.iterdir()))
    # Or its write-back would slow the next row.
    (folder / "model.safetensors").unlink(missing_ok=True)
    slept = trainer.sleep()
    return {"update": seconds, "sleep": slept, "step": seconds + slept}


def _measure(rows: list[Row], model: Path, runs: int) -> harness.Figures:
    with ExitStack() as stack:
        # On the model's disk, since the temporary folder may be held in memory.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=model.parent)))
        turns, hashes = dict[str, harness.Turn](), dict[int, object]()
        for number, row in enumerate(rows):
            print(f"starting the engine for {row.name}", file=sys.stderr)
            (folder := root / str(number)).mkdir()
            trainer = Child(root / "log", Trainer, row, model, folder)
            stack.enter_context(closing(trainer)).sleep()
            turns[row.name] = partial(_step, row, trainer, folder, hashes)
        return harness.take_turns(turns, runs)


def _show(rows: list[Row], figures: harness.Figures) -> str:
    loop, cells = figures[rows[0].name], []
    for row in rows:
        own = figures[row.name]
        cells.append(
            [
                row.name,
                harness.spread(own["update"]),
                harness.ratio(own["update"], loop["update"]),
                f"{median(own['sleep']):.2f}",
                harness.ratio(own["step"], loop["step"]),
                f"{row.extra_bytes / (1 << 20):,.0f}",
                f"{row.disk_bytes / 1e9:.2f}",
            ]
        )
    headers = ["Method", "Update, s", "Ratio", "Sleep, s", "Ratio with it", "Extra MiB", "Disk, GB"]
    return harness.table(headers, cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with an unquantized checkpoint")
    parser.add_argument("--runs", type=int, default=5, help="timed steps (default: %(default)s)")
    args = parser.parse_args()
    if args.runs < 1 or not args.model.is_dir():
        parser.error("MODEL must be a folder, and --runs at least 1")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not torch.cuda.is_available():
        cpu.activate()
    rows = [
        Row("Stock, a bare `load_weights` loop", None, apart=False, has_loop=True),
        Row('The same loop, `restore="unchanged"`', "unchanged", apart=False, has_loop=True),
        Row('`update`, `restore="unchanged"`', "unchanged", apart=False),
        Row("The same from another process", "unchanged", apart=True),
        Row("Stock from another process, a save and a reload", None, apart=True),
        Row('`update`, `restore="all"`', "all", apart=False),
    ]
    print(_show(rows, _measure(rows, args.model, args.runs)))


if __name__ == "__main__":
    main()
