"""Times a sleep and a wake of a synthetic target and drafter, by fastreload and by its peers."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch
from fastreload import _core

from gpu import ceilings, shapes
from gpu.measure import FAILED, Table, failure, measure
from gpu.pool import open_pool
from gpu.report import Report, heading, text

_DEFAULT_GB = {"cuda": 27.0, "cpu": 1.0}
#: Five rounds of every method on a whole model would take a slow disk most of an hour.
_COLD_GB = 3.0


def main() -> None:
    args = _arguments()
    end, nbytes = time.monotonic() + args.seconds, int((args.gb or _what_fits(args)) * 1e9)
    sizes = {"warm": nbytes, "cold": int(args.cold_gb * 1e9) or min(nbytes, int(_COLD_GB * 1e9))}
    with open_pool(args.device) as pool:
        report = Report(
            pool.name,
            {name: version(name) for name in ("torch", "fastreload")},
            _core.cores(),
            ceilings.link_rates(pool, nbytes, args.rounds),
            ceilings.pin_seconds(pool.device, args.rounds) if pool.device.type == "cuda" else [],
        )
    print(heading(report), flush=True)

    tables = [Table(kind, cache) for cache in args.cache for kind in args.kind]
    # Time that one table leaves goes to the later ones.
    shares = [2 if _is_large(table) else 1 for table in tables]
    for number, table in enumerate(tables):
        if (left := end - time.monotonic()) > 0:
            deadline = time.monotonic() + left * shares[number] / sum(shares[number:])
            size = sizes["warm" if _is_large(table) else "cold"]
            try:
                measure(table, size, args.device, args.dir, args.rounds, deadline)
            except Exception as error:
                table.skipped["the rest of this table"] = failure(error)
                table.rows = {name: row for name, row in table.rows.items() if row.wake_seconds}
        else:
            table.skipped["this table"] = "out of time; raise --seconds"
        report.tables.append(table)
        print(f"\n{text(table)}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(asdict(report), indent=1))
    if not all(r.bytes_match and r.graph_matches for t in tables for r in t.rows.values()):
        sys.exit("A wake gave wrong weights.")
    if any(why.startswith(FAILED) for table in tables for why in table.skipped.values()):
        sys.exit("A row failed.")


def _is_large(table: Table) -> bool:
    return table.cache == "warm" and table.kind in ("dense", "moe")


def _what_fits(args: argparse.Namespace) -> float:
    # The host holds the page cache and level 1's backup, and peers need room on the device.
    rooms = {
        "disk": 0.8 * shutil.disk_usage(args.dir).free,
        "host memory": 0.3 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }
    if args.device.type == "cuda":
        rooms["device memory"] = 0.7 * torch.cuda.mem_get_info(args.device)[0]
    tightest = min(rooms, key=rooms.__getitem__)
    gb = min(_DEFAULT_GB[args.device.type], rooms[tightest] / 1e9)
    if gb < _DEFAULT_GB[args.device.type]:
        print(f"The {tightest} has room for a model of only {gb:.1f} GB.")
    return gb


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python bench/gpu", description=__doc__)
    add, caches = parser.add_argument, ("warm", "cold")
    add("--device", type=torch.device, default="cuda:0", help="cuda:N, or cpu for a smoke test")
    add("--gb", type=float, default=0, help="the model's size (27 on a GPU, where that fits)")
    add("--cold-gb", type=float, default=0, help="in cold, tp and interleaved tables (3 at most)")
    add("--kind", nargs="+", choices=shapes.KINDS, default=shapes.KINDS)
    add("--cache", nargs="+", choices=caches, default=caches, help="the state of the page cache")
    add("--rounds", type=int, default=5, help="wakes by each method (%(default)s)")
    add("--seconds", type=float, default=480, help="drop rounds to end by then (%(default)s)")
    add("--dir", type=Path, default=tempfile.gettempdir(), help="a folder on the disk to measure")
    add("--json", type=Path, metavar="FILE", help="also write every figure there")
    args = parser.parse_args()
    if args.device.type not in _DEFAULT_GB:
        parser.error("--device must be cuda:N or cpu")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu --gb 0.01 is a smoke test")
    if args.rounds < 1 or min(args.gb, args.cold_gb) < 0:
        parser.error("--rounds and the sizes must be above 0")
    if not args.dir.is_dir():
        parser.error(f"{args.dir} is not a folder")
    return args
