"""A benchmark's result as tables and as a plot."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from fastreload.bench.harness import LIMIT, ratio, spread, table
from fastreload.bench.methods import Method

Result = dict[str, Any]


def _heading(result: Result) -> str:
    size = f"{result['checkpoint_bytes'] / 1e9:.3g} GB"
    return f"{size} on {result['device']}, {result['cores']} cores, vLLM {result['vllm']}"


def _mebibytes(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):,.0f}"


def _share(share: float) -> str:
    # Rounded down, so that only a perfect result shows as one.
    return f"{int(share * 1000) / 10:g}%"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "first_sleep_seconds": ("first sleep, s", "{:.2f}".format),
    "later_sleep_seconds": ("later ones, s", lambda seconds: f"{median(seconds):.2f}"),
    "asleep_bytes": ("MiB asleep", _mebibytes),
    "extra_wake_bytes": ("more MiB to wake", _mebibytes),
    "cold_read_share": ("read cold", "{:.2f}x".format),
    "matching": ("bytes right", _share),
    "acceptance": ("drafts taken", _share),
    "tokens_per_second": ("tokens/s", "{:.1f}".format),
}

_LEGEND = {
    Method.DRAFT_KEPT.value: "direct mode with --sleep-preserve-parameter-names 'draft.*'.",
    Method.STREAM.value: "a wake into a checkpoint that the engine has not held before.",
    Method.EXTENSION.value: "stock's own calls, with only the worker extension added.",
    Method.REPLAY.value: "a plain wake, with --load-format fastreload.",
    Method.RELOAD.value: "an engine that is awake goes back to a checkpoint that it has held.",
    LIMIT: "one copy of so many bytes on all cores or, cold, direct reads of the files.",
    "read cold": "a worker's disk reads over its weights. A refill of the cache may add to it.",
}


def tables(result: Result) -> str:
    """Give a table of the wakes for each mode, and one of what else each method costs."""
    rows = result["rows"]
    parts = [f"{result['model']}: {_heading(result)}\nMedian (range) of {result['runs']} runs"]
    for mode in result["modes"]:
        times = {row["method"]: row["wake_seconds"][mode] for row in rows}
        stock, least = times[Method.STOCK], times.get(LIMIT) or min(times.values(), key=median)
        cells = [[name, spread(t), ratio(stock, t), ratio(t, least)] for name, t in times.items()]
        parts.append(table([mode, "wake, s", "speed over stock's", "time over the limit"], cells))
    slept = [row for row in rows if row["later_sleep_seconds"]]
    columns = {key: each for key, each in _COLUMNS.items() if None not in (r[key] for r in slept)}
    costs = [[row["method"], *(show(row[k]) for k, (_, show) in columns.items())] for row in slept]
    parts.append(table(["", *(header for header, _ in columns.values())], costs))
    names = {*(row["method"] for row in rows), *(header for header, _ in columns.values())}
    parts.append("\n".join(f"{name}: {text}" for name, text in _LEGEND.items() if name in names))
    parts += [f"No row for {name!r}. {cause}" for name, cause in result.get("skipped", {}).items()]
    return "\n\n".join(parts)


def switch_table(result: Result) -> str:
    """Give the switches of `--switch` or `--checkpoint` beside their baselines."""
    seconds = result["seconds"]

    def row(label: str, ours: str, theirs: str) -> list[str]:
        return [
            label,
            spread(seconds[ours]),
            spread(seconds[theirs]),
            ratio(seconds[ours], seconds[theirs]),
        ]

    def memory(label: str, ours: int, theirs: int) -> list[str]:
        return [label, _mebibytes(ours), _mebibytes(theirs), f"{ours / theirs:.2f}x"]

    if result["kind"] == "switch":
        columns, awake, apart = (
            ["taking turns", "stock, level 1"],
            "turns_awake",
            seconds["sleep_and_wake"],
        )
        rows = [
            row("request to decoding, s", "turns_to_decoding", "level_1_to_decoding"),
            row("request to first token, s", "turns_to_token", "level_1_to_token"),
            memory("both asleep, MiB", *result["asleep_bytes"].values()),
        ]
        share = ratio(seconds["turns_to_decoding"], apart)
        note = f"A sleep plus a wake takes {spread(apart)} s, and a switch {share} that."
    else:
        columns, awake, nbytes = ["one server", "baseline"], "live", result["awake_bytes"]
        rows = [
            row("switch against a wake, s", "switch", "wake"),
            row("switch against stock's reload, s", "switch", "stock_reload"),
            row("first visit against stock's reload, s", "first_visit", "stock_reload"),
            memory("all checkpoints against one, MiB", nbytes["all"], nbytes["one"]),
        ]
        note = "Each switch, wake and reload is timed until the engine has the request."
    # These come in pairs, which takes out the drift of the machine's speed.
    paired = median(a / b for a, b in zip(seconds[awake], seconds["stock_awake"], strict=True))
    rows.append([*row("request when awake, s", awake, "stock_awake")[:3], f"{paired:.3f}x"])
    return (
        f"{' and '.join(result['models'])}: {_heading(result)}\n"
        f"Median (range) of {result['runs']} runs\n\n"
        f"{table(['', *columns, 'ratio'], rows)}\n\n{note}"
    )


def plot(result: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    rows, modes = result["rows"], result["modes"]
    names = [row["method"] for row in rows]
    colours = ["#1b7f5c" if name.startswith("fastreload") else "#9aa3ad" for name in names]
    figure = Figure(figsize=(4 + 3.5 * len(modes), 3.2), layout="constrained")
    *wake_axes, memory_axis = figure.subplots(1, len(modes) + 1, sharey=True)
    for axis, mode in zip(wake_axes, modes, strict=True):
        seconds = [median(row["wake_seconds"][mode]) for row in rows]
        axis.bar_label(axis.barh(names, seconds, color=colours), fmt="%.2f", padding=3)
        axis.set_xlabel(f"{mode} wake, seconds")
    asleep = [(row["asleep_bytes"] or 0) / (1 << 30) for row in rows]
    labels = [f"{size:.1f}" if size else "" for size in asleep]
    memory_axis.bar_label(memory_axis.barh(names, asleep, color=colours), labels, padding=3)
    memory_axis.set_xlabel("host memory asleep, GiB")
    memory_axis.invert_yaxis()
    for axis in figure.axes:
        axis.margins(x=0.2)
        axis.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_heading(result), fontsize=11)
    figure.savefig(path, dpi=130)
