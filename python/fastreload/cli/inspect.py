"""`fastreload inspect`."""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.checkpoint.files import locate
from fastreload.checkpoint.names import is_draft_name
from fastreload.cli.output import printable, size
from fastreload.errors import CheckpointError

#: A configuration that lists how each layer is quantized reaches tens of megabytes.
_MAX_CONFIG_BYTES = 100_000_000


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("inspect", help="describe a checkpoint, and anything wrong with it")
    parser.add_argument("path", metavar="PATH", help="folder, file, index file or Hub id")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    try:
        found = _describe(Catalog([locate(args.path)]))
    except CheckpointError as error:
        if args.json:
            print(json.dumps({"ok": False, "error": str(error)}, indent=2))
        raise
    if args.json:
        print(json.dumps(found, indent=2))
        return
    print(f"{printable(found['path'])}: {_amount(found)}")
    for title in ("shards", "dtypes", "models"):
        print(f"\n{title}")
        names = [printable(name) for name in found[title]]
        width = max(map(len, names), default=0)
        for name, totals in zip(names, found[title].values(), strict=True):
            print(f"  {name:{width}}  {_amount(totals)}")
    for warning in found["warnings"]:
        print(f"\nwarning: {printable(warning)}")


def _amount(totals: dict[str, Any]) -> str:
    return f"{totals['tensors']:,} tensor{'s' * (totals['tensors'] != 1)}, {size(totals['bytes'])}"


def _describe(catalog: Catalog) -> dict[str, Any]:
    path, entries = catalog.locations[0].path, catalog.entries
    folder, warnings = path if path.is_dir() else path.parent, []
    shards = [str(Path(file).relative_to(folder)) for file, _ in catalog.files]
    if path.is_dir():
        others = {p.name for p in path.glob("[!.]*.safetensors")}.difference(shards)
        warnings += [f"{name!r} is not part of this checkpoint." for name in sorted(others)]
    try:
        layers = _target_layers(folder / "config.json")
    except (OSError, ValueError, RecursionError) as error:
        layers = None
        warnings.append(f"config.json cannot be read ({error}), so the split may miss a drafter.")

    def role(entry: Entry) -> str:
        return "draft" if is_draft_name(entry.name, layers) else "target"

    return {
        "ok": True,
        "error": None,
        "path": str(path),
        **_totals(entries),
        "shards": _grouped(entries, lambda entry: shards[entry.file], sorted(shards)),
        "dtypes": _grouped(entries, lambda entry: entry.dtype),
        "models": _grouped(entries, role, ["target"]),
        "warnings": warnings,
    }


def _target_layers(path: Path) -> int | None:
    if not os.path.lexists(path):
        return None
    if not path.is_file():
        raise ValueError("it is not a regular file")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_CONFIG_BYTES:,} bytes")
    match json.loads(path.read_bytes()):
        case {"text_config": {"num_hidden_layers": layers}} | {"num_hidden_layers": layers}:
            if type(layers) is not int:
                raise ValueError("num_hidden_layers is not a whole number")
            return layers
        case dict():
            return None
    raise ValueError("it is not a JSON object")


def _totals(entries: list[Entry]) -> dict[str, int]:
    return {"tensors": len(entries), "bytes": sum(entry.nbytes for entry in entries)}


def _grouped(
    entries: list[Entry], key: Callable[[Entry], str], always: Iterable[str] = ()
) -> dict[str, dict[str, int]]:
    groups: dict[str, list[Entry]] = defaultdict(list, {name: [] for name in always})
    for entry in entries:
        groups[key(entry)].append(entry)
    return {name: _totals(group) for name, group in groups.items()}
