"""Times opening, planning and replaying ever more tensors: python bench/scaling.py"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch
from fastreload import device as devices
from fastreload.bench.harness import table
from fastreload.bench.machine import back_free_pages, memory_bytes
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import INDEX, Location
from fastreload.restore.image import Labels
from fastreload.restore.snapshot import Snapshot, replay, take
from fastreload.restore.storages import Storages
from fastreload.restore.store import Store
from fastreload.restore.trace import trace, watch
from fastreload.restore.verbatim import Verbatim

T = TypeVar("T")

#: Tiny tensors, so that the cost of each one shows. As in an MoE, experts are fused on loading.
_BYTES, _EXPERTS, _SHARD = 1024, 250, 5000


def _write(folder: Path, count: int) -> None:
    owners = {}
    for first in range(0, count, _SHARD):
        numbers = range(first, min(first + _SHARD, count))
        header = {
            f"layers.{number // _EXPERTS}.experts.{number % _EXPERTS}": {
                "dtype": "U8",
                "shape": [_BYTES],
                "data_offsets": [place * _BYTES, (place + 1) * _BYTES],
            }
            for place, number in enumerate(numbers)
        }
        text, shard = json.dumps(header).encode(), f"{first}.safetensors"
        data = os.urandom(len(numbers) * _BYTES)
        (folder / shard).write_bytes(len(text).to_bytes(8, "little") + text + data)
        owners |= dict.fromkeys(header, shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": owners}))


def _parameters(count: int, device: str) -> dict[str, torch.Tensor]:
    make = partial(torch.zeros, _EXPERTS, _BYTES, dtype=torch.uint8, device=device)
    return {f"layers.{layer}": make() for layer in range(count // _EXPERTS)}


def _load(parameters: dict[str, torch.Tensor], pairs: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in pairs:
        layer, _, expert = name.partition(".experts.")
        parameters[layer][int(expert)].copy_(tensor)


def _measure(folder: Path, count: int) -> list[tuple[float, int]]:
    """For each step, its seconds, and the peak memory so far beyond the weights."""
    device, steps = devices.choose(torch.device("cpu"), devices.Limits()), []
    live, stand_ins = _parameters(count, "cpu"), _parameters(count, "meta")
    for shard in folder.glob("*.safetensors"):
        text = shard.read_bytes()
        end = 8 + int.from_bytes(text[:8], "little")
        rows = torch.frombuffer(bytearray(text[end:]), dtype=torch.uint8).view(-1, _BYTES)
        _load(live, zip(json.loads(text[8:end]), rows, strict=True))
    # The first trace imports much of torch, as an engine has long since done.
    watch(lambda _: torch.zeros(1), [], {}, ())
    storages = Storages(live.items())
    digests, before = device.digests(storages.data), memory_bytes(os.getpid())
    back_free_pages(4096 * count)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.

    def timed(step: Callable[[], T]) -> T:
        start, result = time.perf_counter(), step()
        steps.append((time.perf_counter() - start, memory_bytes(os.getpid(), "VmHWM") - before))
        return result

    def opened() -> Catalog:
        catalog = Catalog([Location(folder)])
        assert len(catalog.entries) == count
        return catalog

    def planned() -> Snapshot:
        hints = trace(partial(_load, stand_ins), catalog, stand_ins, ()).hints
        verbatim = Verbatim(catalog, hints, live, storages, device)
        labels = Labels("bench", "target", 0, updates=False)
        return take(storages, digests, verbatim, Store(folder / "images", 1), labels)

    catalog = timed(opened)
    snapshot = timed(planned)
    for data in storages.data:
        data.fill_(0xFF)
    problems = timed(lambda: replay([snapshot], device)).problems
    assert problems == [None] and snapshot.image is None
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="default: %(default)s")
    runs = max(parser.parse_args().runs, 1)
    rows = []
    for count in (5_000, 50_000, 500_000):
        with tempfile.TemporaryDirectory() as folder:
            _write(Path(folder), count)
            results = []
            for _ in range(runs):
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                    results.append(fresh.submit(_measure, Path(folder), count).result())
        steps = [tuple(map(median, zip(*s, strict=True))) for s in zip(*results, strict=True)]
        peaks = ", ".join(f"{nbytes / (1 << 20):,.0f}" for _, nbytes in steps)
        rows.append([f"{count:,}", *(f"{seconds:.3f}" for seconds, _ in steps), peaks])
    print(table(["Tensors", "Open, s", "Plan, s", "Replay, s", "Peak MiB after each"], rows))


if __name__ == "__main__":
    main()
