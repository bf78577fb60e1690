"""`fastreload ps`. It reads what servers and jobs have recorded, so none can hold it up."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastreload.cli import status
from fastreload.cli.cache import add_folder_to
from fastreload.cli.output import printable
from fastreload.restore.cache import chosen_folder
from fastreload.turns import tickets
from fastreload.turns.tickets import Entry, Link
from fastreload.turns.turn import ahead_of

#: What only a server that has started says of itself.
_DETAILS = ("address", "live", "healthy", "failure", "until", "in_flight", "waiting", "waiting_for")


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("ps", help="list the servers and jobs that share a folder")
    parser.add_argument("--json", action="store_true", help="print a list of objects")
    add_folder_to(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    folder = chosen_folder(args.cache_dir)
    found = listing(folder / "turns")
    if args.json:
        print(json.dumps(found, indent=2))
    elif found:
        print(status.table([(each, _live(each)) for each in found], "LIVE"))
        for each in (each for each in found if each["failure"]):
            print(printable(f"{each['model_name']}: {each['failure']}"))
    else:
        print(printable(f"No server or job uses {folder}."))


def listing(folder: Path) -> list[dict[str, Any]]:
    """Describe each server and job. One of an earlier release shows only while it has a ticket."""
    entries = tickets.read(folder, Link.EXISTS, Link.HOLDS, Link.QUEUES)
    queue = [entry for entry in entries if entry.path.suffix != Link.EXISTS.value]
    # While a server's owner takes over from its first process, both have a file.
    latest = {e.ticket.server: e for e in sorted(entries, key=lambda e: not e.ticket.starting)}
    return sorted((_described(each, queue) for each in latest.values()), key=_order)


def _described(entry: Entry, queue: list[Entry]) -> dict[str, Any]:
    ticket = entry.ticket
    own = [each.path for each in queue if each.ticket.server == ticket.server]
    rivals = [
        e for e in queue if e.ticket.server != ticket.server and e.ticket.overlaps(ticket.devices)
    ]
    has_claimed = any(path.suffix == Link.HOLDS.value for path in own)
    ahead = ahead_of(own[0], rivals) if own and not has_claimed else []
    is_holding = has_claimed or bool(own and ticket.version < 2 and not ahead)
    if ticket.is_job:
        state = "running" if is_holding else "waiting"
    elif entry.is_silent:
        state = "stuck"
    else:
        state = "starting" if ticket.starting else ticket.details.get("state", "unknown")
    return (
        {"model_name": ticket.model, "kind": "job" if ticket.is_job else "server"}
        | dict.fromkeys(_DETAILS)
        | ticket.details
        | {"state": state, "pid": ticket.pid, "devices": sorted(ticket.devices)}
        | {
            "turn": "holding"
            if is_holding
            else "waiting"
            if own
            else "out"
            if ticket.devices
            else None
        }
        | {"ahead": [each.ticket.model for each in ahead], "footprints": ticket.footprints}
    )


def _order(each: dict[str, Any]) -> tuple[bool, str, int]:
    return each["kind"] == "job", each["model_name"], each["pid"] or 0


def _live(each: dict[str, Any]) -> str | None:
    """Name the weights that it has, and the other checkpoints that requests wait for."""
    if not (live := each["live"]):
        return None
    name = live["path"] if live["name"] == each["model_name"] else live["name"]
    others = ", ".join(other for other in each["waiting_for"] or () if other != live["name"])
    return (f"{name} ({live['digest']})" if name else "-") + f", then {others}" * bool(others)
