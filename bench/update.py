"""Times an RL step, a level-2 sleep and then new weights: python bench/update.py MODEL"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import fastreload
import torch
from fastreload import cpu
from fastreload.bench import machine
from fastreload.bench.child import Child
from fastreload.bench.probe import Probe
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
    sleeps: list[float] = field(default_factory=list)
    updates: list[float] = field(default_factory=list)
    extra_bytes: int = 0
    disk_bytes: int = 0

    @property
    def steps(self) -> list[float]:
        return [sleep + update for sleep, update in zip(self.sleeps, self.updates, strict=True)]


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
        start = time.perf_counter()
        self._llm.sleep(level=2)
        return time.perf_counter() - start

    def hashes(self) -> list[dict[str, str]]:
        ranks = self._llm.collective_rpc("probe_tensors")
        return [{name: found[0] for name, found in tensors.items()} for tensors in ranks]

    def pids(self) -> list[int]:
        return [os.getpid(), *(pid for pid, *_ in self._llm.collective_rpc("probe_process"))]


def _take_turn(row: Row, trainer: Any, folder: Path, step: int) -> object:
    """Step 1 is not timed. Steps 1 and 2 return the hashes of the engine's new weights."""
    trainer.train(step)
    if not torch.cuda.is_available():
        machine.back_free_pages(2 * trainer.nbytes())
    seconds = trainer.update()
    if step == 1:
        # Awake, where the weights' own pages do not hide what else is in use.
        with machine.extra_memory(trainer.pids(), lambda n: setattr(row, "extra_bytes", n)):
            trainer.update()
    hashes = trainer.hashes() if step <= 2 else None
    row.disk_bytes = max(row.disk_bytes, sum(path.stat().st_size for path in folder.iterdir()))
    # Or its write-back would slow the next row.
    (folder / "model.safetensors").unlink(missing_ok=True)
    slept = trainer.sleep()
    if step > 1:
        row.sleeps.append(slept)
        row.updates.append(seconds)
    return hashes


def _measure(rows: list[Row], model: Path, runs: int) -> None:
    with ExitStack() as stack:
        # On the model's disk, since the temporary folder may be held in memory.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=model.parent)))
        turns = []
        for number, row in enumerate(rows):
            print(f"starting the engine for {row.name}", file=sys.stderr)
            (folder := root / str(number)).mkdir()
            trainer = Child(root / "log", Trainer, row, model, folder)
            stack.enter_context(closing(trainer)).sleep()
            turns.append((row, trainer, folder))
        for step in range(1, runs + 2):
            print(f"step {step} of {runs + 1}", file=sys.stderr)
            first, *others = [_take_turn(*turn, step) for turn in turns]
            if any(hashes != first for hashes in others):
                sys.exit("The engines hold different weights.")


def _show(rows: list[Row]) -> None:
    print("| Engine | Method | Step, s | Ratio | Sleep, s | Update, s | Extra MiB | Disk, GB |")
    print("|---" * 8 + "|")
    for row in rows:
        stock = next(r for r in rows if r.apart == row.apart and not r.restore)
        cells = (
            "own process" if row.apart else "in the trainer's",
            row.name,
            f"{median(row.steps):.2f} ({min(row.steps):.2f}-{max(row.steps):.2f})",
            f"{median(row.steps) / median(stock.steps):.2f}x",
            f"{median(row.sleeps):.2f}",
            f"{median(row.updates):.2f}",
            f"{row.extra_bytes / (1 << 20):,.0f}",
            f"{row.disk_bytes / 1e9:.2f}",
        )
        print(f"| {' | '.join(cells)} |")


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
    groups = [
        [
            Row("stock, a bare `load_weights` loop", None, apart=False, has_loop=True),
            Row('the same loop, `restore="unchanged"`', "unchanged", apart=False, has_loop=True),
            Row('`update`, `restore="unchanged"`', "unchanged", apart=False),
            Row('`update`, `restore="all"`', "all", apart=False),
        ],
        [
            Row("stock, a save and a reload", None, apart=True),
            Row('`update`, `restore="unchanged"`', "unchanged", apart=True),
        ],
    ]
    for rows in groups:
        _measure(rows, args.model, args.runs)
    _show([row for rows in groups for row in rows])


if __name__ == "__main__":
    main()
