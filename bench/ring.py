"""Times the host's side of a replay to a GPU beside a bare read, with copies that cost nothing.

It needs a C compiler and no GPU. The driver that it builds returns at once from every call.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from fastreload import _core
from fastreload.bench import machine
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

    def replay() -> float:
        start = time.perf_counter()
        ring.replay([(plan, [(0, entry.nbytes) for entry in entries])], limits.threads)
        return time.perf_counter() - start

    print(f"{plan.nbytes / 1e9:.2f} GB, {limits.threads} threads, a ring of {ring.size >> 20} MiB")
    for cache in ("warm", "cold"):
        seconds = {way: list[float]() for way in ("ring", *machine.bare_read_ways(cache))}
        for _ in range(rounds):
            for way, times in seconds.items():
                machine.set_cache(shards, cache)
                times.append(replay() if way == "ring" else machine.bare_read(shards, way, True))
        rates = {way: plan.nbytes / median(times) / 1e9 for way, times in seconds.items()}
        listed = ", ".join(f"{way} {rate:.2f}" for way, rate in rates.items())
        share = rates.pop("ring") / max(rates.values())
        print(f"{cache}, median GB/s: {listed}; {share:.0%} of the best bare read")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as temporary:
        measure(Path(temporary), int(args.gb * 1e9), args.rounds)
