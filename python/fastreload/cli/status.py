"""Puts servers' reports into words."""

from typing import Any

from fastreload.cli.output import printable, size

_HEADLINES = {
    "serving": "Awake.",
    "draining": "Draining its requests.",
    "paused": "Paused.",
    "waking": "Waking.",
    "failed": "Failed, and paused.",
}
_COLUMNS = ("SERVER", "MODEL", "STATE", "GPU", "DEVICES", "RUNNING", "WAITING", "LAST WAKE")
#: Of a device's name. It is enough to tell UUIDs apart.
_DEVICE_CHARACTERS = 12


def lines(report: dict[str, Any]) -> list[str]:
    server = report["server"]
    found = [_HEADLINES.get(report["state"]) or f"Asleep at level {report['level']}."]
    for role, model in report["models"].items():
        found.append(f"{role}: {model['state']}{', updated' * model['updated']}")
    found.append(f"live: {_live(server)}")
    if server["turn"]:
        found.append(f"GPU: {_turn(server)}")
    if report["last"]:
        found.append(f"last: {described(report['last'])}")
    if why := server["failure"] or (not report["asleep"] and report["refusal"]):
        found.append(f"paused: {why}")
    return found


def table(reports: list[dict[str, Any]]) -> list[str]:
    rows = [_COLUMNS, *(tuple(printable(str(cell)) for cell in _row(each)) for each in reports)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def described(report: dict[str, Any]) -> str:
    if not report["ok"]:
        return f"failed. {report['error']}"
    if not report["route"]:
        return "there was nothing to restore."
    # The first load of a checkpoint has no digests to be compared with.
    checked = "verified" if report["verified"] else "digests recorded"
    amount = f"{size(report['bytes_read'])} in {report['seconds']:.2f} s"
    return f"{report['route']} of {amount}, {checked}."


def rolled_out(report: dict[str, Any]) -> str:
    what = "New weights are live" if report["changed"] else "Nothing changed"
    return (
        f"{what}: {_live(report['server'])}. The server is {report['state']}; {described(report)}"
    )


def _live(server: dict[str, Any]) -> str:
    return f"{server['live']['path']}, digest {server['live']['digest']}"


def _row(report: dict[str, Any]) -> list[object]:
    if not report["ok"]:
        return [report["url"], "-", "no status", *"-" * (len(_COLUMNS) - 3)]
    server, last = report["server"], report["last"]
    devices = ",".join(name[:_DEVICE_CHARACTERS] for name in server["devices"])
    # Without turns, a server holds its device whenever it has memory there.
    gpu = _turn(server) if server["turn"] else "holds it" if report["mapped"] else "-"
    return [
        *(report["url"], server["model_name"], report["state"], gpu, devices or "-"),
        *("-" if server[key] is None else server[key] for key in ("in_flight", "waiting")),
        "-" if not last else f"{last['seconds']:.2f} s" if last["ok"] else "failed",
    ]


def _turn(server: dict[str, Any]) -> str:
    if server["turn"] == "waiting" and server["ahead"]:
        return f"waits behind {', '.join(server['ahead'])}"
    return {"holding": "holds it", "waiting": "is next"}.get(server["turn"], "-")
