"""The figures, as text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from gpu.measure import Table
from gpu.methods import LEVEL_1

_COLUMNS: tuple[str, ...] = (
    *("", "wake, s", "GB/s", "to level 1", "first sleep, s", "later sleep, s"),
    *("host asleep, GB", "image, MB", "bytes", "graph"),
)


@dataclass
class Report:
    card: str
    versions: dict[str, str]
    cores: int
    #: Bytes a second from pinned host memory to the device.
    link_rates: list[float]
    #: Empty on a CPU, and where pinning is refused.
    pin_seconds: list[float]
    tables: list[Table] = field(default_factory=list)


def heading(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    return (
        f"{report.card}; {report.cores} cores; {versions}\n"
        "Each figure is the median, with the range in brackets.\n"
        f"Ceiling, pinned host to device: {_spread(report.link_rates, 1e-9)} GB/s\n"
        f"Pinning and unpinning the staging, in ms: {_spread(report.pin_seconds, 1e3)}"
    )


def text(table: Table) -> str:
    title = f"{table.kind}, {table.cache}"
    skipped = [f"Not measured: {what} ({why})" for what, why in table.skipped.items()]
    if not table.rows:
        return "\n".join([title, *skipped])
    cells, backup = [_COLUMNS], table.rows.get(LEVEL_1)
    for name, row in table.rows.items():
        wake = median(row.wake_seconds)
        cells.append(
            (
                name,
                _spread(row.wake_seconds),
                f"{table.weight_bytes / wake / 1e9:.2f}",
                f"{wake / median(backup.wake_seconds):.2f}x" if backup else "-",
                f"{row.sleep_seconds[0]:.3f}",
                _spread(row.sleep_seconds[1:]),
                f"{row.asleep_host_bytes / 1e9:.2f}",
                f"{row.image_bytes / 1e6:.2f}",
                *("same" if same else "WRONG" for same in (row.bytes_match, row.graph_matches)),
            )
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        [
            f"{title}: {table.weight_bytes / 1e9:.2f} GB in {table.tensors:,} tensors, an image of "
            f"{table.image_bytes / 1e6:.2f} MB, {len(table.read_rates)} rounds",
            *("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells),
            f"Ceiling, a bare read to host memory: {_spread(table.read_rates, 1e-9)} GB/s",
            *skipped,
        ]
    )


def _spread(values: Sequence[float], scale: float = 1) -> str:
    if not values:
        return "-"
    low, middle, high = (pick(values) * scale for pick in (min, median, max))
    return f"{middle:.3f} ({low:.3f}-{high:.3f})"
