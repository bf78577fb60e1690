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
_COLUMNS = ("SERVER", "MODEL", "STATE", "GPU", "DEVICES", "RUNNING", "WAITING")
#: Of a device's name. It is enough to tell UUIDs apart.
_DEVICE_CHARACTERS = 12


def lines(report: dict[str, Any]) -> list[str]:
    server = report["server"]
    found = [_HEADLINES.get(report["state"]) or f"Asleep at level {report['level']}."]
    if server.get("until"):
        who = (
            "An operator must wake it." if server["until"] == "operator" else "A request wakes it."
        )
        found[0] += f" {who}"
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


def problem(report: dict[str, Any]) -> str | None:
    """Say why a server gave no status, or why its `/health` fails."""
    if not report["ok"]:
        return str(report.get("error"))
    server = report["server"]
    is_healthy = server.get("healthy", True)
    return None if is_healthy else f"{server['model_name']!r} cannot serve: {server['failure']}"


def compared(reports: list[dict[str, Any]]) -> str:
    """Return the table of several servers' own reports."""
    servers = []
    for report in reports:
        server = report.get("server", {}) | {"address": report["url"]}
        # Without turns, a server holds its device whenever it has memory there.
        turn = server.get("turn") or ("holding" if report.get("mapped") else None)
        last = report.get("last")
        wake = last and (f"{last['seconds']:.2f} s" if last["ok"] else "failed")
        servers.append((server | {"state": report.get("state", "no status"), "turn": turn}, wake))
    return table(servers, "LAST WAKE")


def table(servers: list[tuple[dict[str, Any], str | None]], last_column: str) -> str:
    """Lay out servers, each with its cell of the last column. What one has not said is a dash."""
    cells = ([*_row(server), last] for server, last in servers)
    texts = (["-" if cell in (None, "") else printable(str(cell)) for cell in row] for row in cells)
    rows = [(*_COLUMNS, last_column), *texts]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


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


def _row(server: dict[str, Any]) -> list[object]:
    state = server["state"] + ",held" * (server.get("until") == "operator")
    devices = ",".join(name[:_DEVICE_CHARACTERS] for name in server.get("devices", ()))
    names, counts = ("address", "model_name"), ("in_flight", "waiting")
    return [*map(server.get, names), state, _turn(server), devices, *map(server.get, counts)]


def _turn(server: dict[str, Any]) -> str:
    if server["turn"] == "waiting" and server["ahead"]:
        return f"waits behind {', '.join(server['ahead'])}"
    return {"holding": "holds it", "waiting": "is next"}.get(server["turn"], "-")
