"""Times a LoRA step, a sleep, a wake and a new adapter: python bench/lora.py MODEL"""

import argparse
import json
import os
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import fastreload
import torch
from fastreload import cpu
from fastreload.bench import machine
from fastreload.bench.child import Child
from safetensors.torch import save_file

RANK = 16
#: The level that each row's trainer asks for, and its variables.
ROWS = {
    "level 1": (1, {}),
    "stock level 2, with a reload": (2, {"VLLM_RELOAD_MODE": "direct"}),
    "`always_level2`": (1, {"FASTRELOAD": "1", "FASTRELOAD_ALWAYS_LEVEL2": "1"}),
}


class Trainer:
    def __init__(self, model: Path, adapter: Path, level: int, variables: dict[str, str]) -> None:
        os.environ.update(variables, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
        from vllm import LLM

        self._llm = LLM(str(model), enable_sleep_mode=True, enable_lora=True, max_model_len=128)
        self._adapter, self._level = adapter, level

    def sleep(self) -> tuple[float, int]:
        """Return the time, and the memory that is held afterwards."""
        start = time.perf_counter()
        self._llm.sleep(self._level)
        return time.perf_counter() - start, machine.memory_bytes(os.getpid())

    def wake_with_adapter(self, step: int) -> float:
        from vllm.lora.request import LoRARequest

        llm, start = self._llm, time.perf_counter()
        llm.wake_up()
        if self._level == 2:
            llm.collective_rpc("reload_weights")
        if step > 1:
            llm.llm_engine.remove_lora(step - 1)
        llm.llm_engine.add_lora(LoRARequest(f"step-{step}", step, str(self._adapter)))
        return time.perf_counter() - start


def write_adapter(model: Path, folder: Path) -> None:
    tensors = {}
    for name, weight in fastreload.Checkpoint(model).stream():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{stem}.lora_A.weight"] = torch.randn(RANK, weight.shape[1]).to(weight.dtype)
            tensors[f"{stem}.lora_B.weight"] = torch.randn(weight.shape[0], RANK).to(weight.dtype)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def measure(model: Path, folder: Path, runs: int) -> None:
    write_adapter(model, folder)
    files = list(model.glob("*.safetensors"))
    steps: dict[str, list[float]] = {name: [] for name in ROWS}
    trainers, held = {}, {}
    with ExitStack() as stack:
        for name, row in ROWS.items():
            preload = None if torch.cuda.is_available() else "fastreload.cpu.preload"
            trainer = Child(folder / "log", Trainer, model, folder, *row, preload=preload)
            trainers[name] = stack.enter_context(closing(trainer))
            trainer.sleep()
        # The first step is not counted.
        for step in range(1, runs + 2):
            for name, trainer in trainers.items():
                machine.set_cache(files, "warm")
                if not torch.cuda.is_available():
                    machine.back_free_pages(2 * sum(file.stat().st_size for file in files))
                woke = trainer.wake_with_adapter(step)
                slept, held[name] = trainer.sleep()
                steps[name] += [woke + slept] * (step > 1)
    print("| Method | Step, s | MiB held asleep |\n|---|---|---|")
    for name, seconds in steps.items():
        spread = f"{median(seconds):.2f} ({min(seconds):.2f}-{max(seconds):.2f})"
        print(f"| {name} | {spread} | {held[name] >> 20:,} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a dense checkpoint")
    parser.add_argument("--runs", type=int, default=5, help="timed steps (default: %(default)s)")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        cpu.activate()
    with tempfile.TemporaryDirectory() as temporary:
        measure(args.model, Path(temporary), args.runs)
