"""Times the host's side of a replay to a GPU beside the limit, with copies that cost nothing.

It needs a C compiler and no GPU. The driver that it builds returns at once from every call.
"""

import argparse
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch
from fastreload import _core
from fastreload.bench import harness, machine
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.device import Limits
from gpu import checkpoint, shapes

CALLS = """cuGetErrorName cuInit cuDeviceGet cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2
cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxSynchronize cuMemHostRegister_v2 cuMemHostUnregister
cuStreamCreate cuStreamDestroy_v2 cuEventCreate cuEventRecord cuEventSynchronize cuEventDestroy_v2
cuMemcpyHtoDAsync_v2"""


def measure(folder: Path, nbytes: int, rounds: int) -> None:
    source = "".join(f"int {call}(void) {{ return 0; }}\n" for call in CALLS.split())
    driver, limits = str(folder / "driver.so"), Limits()
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", driver], input=source, text=True, check=True)
    ring = _core.Ring(driver, 0, limits.staging_bytes, limits.threads)
    target, _ = shapes.layout("dense", nbytes)
    shards = checkpoint.write(folder / "model", target, torch.device("cpu"))
    catalog = Catalog([Location(folder / "model")])
    entries = catalog.entries
    pieces = [(e.file, e.offset, n, 0, e.nbytes, 1, 0, 0) for n, e in enumerate(entries)]
    plan = _core.Plan(catalog.core, [entry.nbytes for entry in entries], pieces)

    placed = [(plan, [(0, entry.nbytes) for entry in entries])]

    def replay(cache: str, _: bool) -> dict[str, float]:
        machine.set_cache(shards, cache)
        return {"replay": harness.timed(lambda: ring.replay(placed, limits.threads))}

    print(f"{plan.nbytes / 1e9:.2f} GB, {limits.threads} threads, a ring of {ring.size >> 20} MiB")
    rows = []
    for cache in ("warm", "cold"):
        turns = {"the ring": partial(replay, cache), harness.LIMIT: harness.limit(shards, cache)}
        ours, least = map(harness.best, harness.take_turns(turns, rounds).values())
        rows.append(
            [cache, harness.spread(ours), harness.spread(least), harness.ratio(ours, least)]
        )
    print(harness.table(["", "The ring, s", "The limit, s", "Ratio"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as temporary:
        measure(Path(temporary), int(args.gb * 1e9), args.rounds)
