"""What every benchmark shares: a clock, rows that take turns, the machine's limit, and tables.

It needs no vLLM. `fastreload bench` and the scripts under `bench/` differ only in their rows.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from fastreload.bench import machine

#: One round of one row. It is told whether the round counts, and returns its figures by name.
Turn = Callable[[bool], Mapping[str, float]]
#: For each row and each of its figures, the values of the rounds that count.
Figures = dict[str, dict[str, list[float]]]

LIMIT = "the limit"


def timed(call: Callable[[], object]) -> float:
    """Return the seconds that a call takes."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def take_turns(
    turns: Mapping[str, Turn],
    runs: int,
    *,
    untimed: int = 1,
    report: Callable[[str], object] = lambda step: print(step, file=sys.stderr),
    deadline: float = math.inf,
) -> Figures:
    """Run every row once in each round, so that a machine whose speed drifts favours none.

    The `untimed` rounds come first. No round but the first begins if it would end past `deadline`.
    """
    figures: Figures = {name: defaultdict(list) for name in turns}
    for number in range(1 - untimed, runs + 1):
        start = time.monotonic()
        for name, turn in turns.items():
            report(f"{name}, run {number}" if number > 0 else f"{name}, untimed")
            found = turn(number > 0)
            for key, value in found.items() if number > 0 else ():
                figures[name][key].append(value)
        if 2 * time.monotonic() - start > deadline:
            break
    return figures


def limit(files: Sequence[Path], mode: str, pause: float = 0) -> Turn:
    """Return the row of the least time in which so many bytes could arrive. See `best`.

    Warm, each core makes one copy between resident huge pages. Cold, the files are read directly.
    Each round first waits `pause` seconds.
    """

    def turn(_: bool) -> dict[str, float]:
        time.sleep(pause)
        if mode == "warm":
            return {"copy": machine.bare_copy(sum(path.stat().st_size for path in files))}
        machine.set_cache(files, mode)
        return {f"depth {depth}": machine.bare_read(files, depth) for depth in (8, 16)}

    return turn


def best(ways: Mapping[str, list[float]]) -> list[float]:
    """Return the times of the way whose median is lowest."""
    return min(ways.values(), key=median)


def spread(values: Sequence[float], scale: float = 1) -> str:
    """Give the median, with the range in brackets."""
    if not values:
        return "-"
    low, middle, high = (pick(values) * scale for pick in (min, median, max))
    return f"{middle:.3f} ({low:.3f}-{high:.3f})"


def ratio(values: Sequence[float], base: Sequence[float]) -> str:
    """Give the ratio of two medians."""
    return f"{median(values) / median(base):.2f}x"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay the cells out in Markdown, with the columns aligned for a terminal."""
    lines = [headers, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
