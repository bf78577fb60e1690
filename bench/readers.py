"""Times each loader into resident tensors: python bench/readers.py MODEL"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from fastreload import Checkpoint
from fastreload.bench import harness, machine
from fastreload.checkpoint.files import locate
from fastreload.cpu.allocator import Allocator
from gpu.peers import PEERS, Read
from safetensors.torch import load_file

OURS = "fastreload"


def _ours(
    model: Path, paths: list[str], device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    return Checkpoint(model).stream(device=device)


def _load(
    read: Read, shards: list[Path], into: dict[str, torch.Tensor], mode: str, _: bool = False
) -> dict[str, float]:
    def load() -> None:
        for name, tensor in read(list(map(str, shards)), torch.device("cpu")):
            into[name].copy_(tensor)

    for tensor in into.values():
        tensor.untyped_storage().fill_(0xFF)
    machine.set_cache(shards, mode)
    machine.back_free_pages(1 << 30)
    return {"load": harness.timed(load)}


def _is_right(shards: list[Path], into: dict[str, torch.Tensor]) -> bool:
    return all(
        torch.equal(tensor, into[name]) for s in shards for name, tensor in load_file(s).items()
    )


def _measure(model: Path, runs: int) -> dict[str, dict[str, list[float]]]:
    shards = locate(model).shards().paths
    into = {name: torch.zeros_like(t) for s in shards for name, t in load_file(s).items()}
    Allocator().adopt("weights", [t.untyped_storage() for t in into.values() if t.numel()])
    readers: dict[str, Read] = {OURS: partial(_ours, model), **PEERS}
    for name, read in list(readers.items()):
        try:
            _load(read, shards, into, "warm")
        except Exception as error:
            print(f"{name} cannot run: {error}")
            del readers[name]
        else:
            if not _is_right(shards, into):
                sys.exit(f"{name} gave wrong tensors.")

    times: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for mode in ("warm", "cold"):
        turns = {name: partial(_load, read, shards, into, mode) for name, read in readers.items()}
        rows = {**turns, harness.LIMIT: harness.limit(shards, mode)}
        for name, ways in harness.take_turns(rows, runs, untimed=0).items():
            times[name][mode] = harness.best(ways)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a checkpoint")
    parser.add_argument("--runs", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    times = _measure(args.model, max(args.runs, 1))
    rows = [[name, *map(harness.spread, modes.values())] for name, modes in times.items()]
    print(harness.table(["Loader", "Warm, s", "Cold, s"], rows))


if __name__ == "__main__":
    main()
