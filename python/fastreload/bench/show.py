"""A benchmark's result as tables and as a plot."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from fastreload.bench.methods import Method

Result = dict[str, Any]


def _heading(result: Result) -> str:
    size = f"{result['checkpoint_bytes'] / 1e9:.2f} GB"
    return f"{size} on {result['device']}, {result['cores']} cores, vLLM {result['vllm']}"


def _spread(seconds: list[float]) -> str:
    return f"{median(seconds):.3f} ({min(seconds):.3f}-{max(seconds):.3f})"


def _mebibytes(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):,.0f}"


def _share(share: float) -> str:
    # Rounded down, so that only a perfect result shows as one.
    return f"{int(share * 1000) / 10:g}%"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "first_sleep_seconds": ("first\nsleep, s", "{:.2f}".format),
    "later_sleep_seconds": ("later\nsleep, s", lambda seconds: f"{median(seconds):.2f}"),
    "asleep_bytes": ("asleep,\nMiB", _mebibytes),
    "extra_wake_bytes": ("+ to wake,\nMiB", _mebibytes),
    "cold_read_share": ("cold read\n/ weights", "{:.2f}".format),
    "matching": ("bytes\nmatching", _share),
    "acceptance": ("drafts\naccepted", _share),
    "tokens_per_second": ("decode,\ntokens/s", "{:.1f}".format),
}


def tables(result: Result, console: Console) -> None:
    def table(*headers: str) -> Table:
        made = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
        made.add_column("", no_wrap=True)
        for header in headers:
            made.add_column(header, justify="right")
        return made

    rows, modes = result["rows"], result["modes"]
    stock = next(row for row in rows if row["method"] == Method.STOCK)["wake_seconds"]
    wakes = table(*(header for m in modes for header in (f"{m} wake, s", "speed-up")))
    costs = table(*(header for header, _ in _COLUMNS.values()))
    for row in rows:
        times = [(row["wake_seconds"][mode], median(stock[mode])) for mode in modes]
        cells = [cell for t, base in times for cell in (_spread(t), f"{base / median(t):.1f}x")]
        wakes.add_row(row["method"], *cells)
        if row["later_sleep_seconds"]:
            cells = [
                "-" if row[key] is None else show(row[key]) for key, (_, show) in _COLUMNS.items()
            ]
            costs.add_row(row["method"], *cells)
    console.print(f"{result['model']}: {_heading(result)}", markup=False, highlight=False)
    console.print(f"Median (range) of {result['runs']} runs\n", wakes, "", costs, highlight=False)
    if any(row["method"] == Method.DRAFT_KEPT for row in rows):
        flag = "--sleep-preserve-parameter-names 'draft.*'"
        console.print(f"\n{Method.DRAFT_KEPT.value!r} is direct mode with {flag}.", highlight=False)
    for method, cause in result.get("skipped", {}).items():
        console.print(f"\nNo row for {method!r}. {cause}", markup=False, highlight=False)


def switch_table(result: Result, console: Console) -> None:
    seconds, asleep = result["seconds"], result["asleep_bytes"]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("", no_wrap=True)
    for header in ("taking turns", "stock, level 1", "ratio"):
        table.add_column(header, justify="right")
    for label, ours, theirs in (
        ("request to decoding, s", "turns_to_decoding", "level_1_to_decoding"),
        ("request to first token, s", "turns_to_token", "level_1_to_token"),
        ("request when awake, s", "turns_awake", "stock_awake"),
    ):
        ratio = median(seconds[ours]) / median(seconds[theirs])
        if ours == "turns_awake":
            # These come in pairs, which takes out the drift of the machine's speed.
            ratio = median(a / b for a, b in zip(seconds[ours], seconds[theirs], strict=True))
        table.add_row(label, _spread(seconds[ours]), _spread(seconds[theirs]), f"{ratio:.3f}x")
    share = f"{asleep['turns'] / asleep['level_1']:.3f}x"
    table.add_row("both asleep, MiB", *map(_mebibytes, asleep.values()), share)
    apart = seconds["sleep_and_wake"]
    console.print(f"{' and '.join(result['models'])}: {_heading(result)}", markup=False)
    console.print(f"Median (range) of {result['runs']} runs\n", table, highlight=False)
    console.print(
        f"\nA sleep plus a wake takes {_spread(apart)} s, and a switch "
        f"{median(seconds['turns_to_decoding']) / median(apart):.2f}x that.",
        highlight=False,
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
