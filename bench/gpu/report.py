"""The figures, as text."""

from dataclasses import dataclass, field
from statistics import median

from fastreload.bench import harness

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
        f"Ceiling, pinned host to device: {harness.spread(report.link_rates, 1e-9)} GB/s\n"
        f"Pinning and unpinning the staging, in ms: {harness.spread(report.pin_seconds, 1e3)}"
    )


def text(table: Table) -> str:
    title = f"{table.kind}, {table.cache}"
    skipped = [f"Not measured: {what} ({why})" for what, why in table.skipped.items()]
    if not table.rows:
        return "\n".join([title, *skipped])
    cells, backup = [], table.rows.get(LEVEL_1)
    for name, row in table.rows.items():
        wake = median(row.wake_seconds)
        cells.append(
            (
                name,
                harness.spread(row.wake_seconds),
                f"{table.weight_bytes / wake / 1e9:.2f}",
                harness.ratio(row.wake_seconds, backup.wake_seconds) if backup else "-",
                f"{row.sleep_seconds[0]:.3f}",
                harness.spread(row.sleep_seconds[1:]),
                f"{row.asleep_host_bytes / 1e9:.2f}",
                f"{row.image_bytes / 1e6:.2f}",
                *("same" if same else "WRONG" for same in (row.bytes_match, row.graph_matches)),
            )
        )
    return "\n".join(
        [
            f"{title}: {table.weight_bytes / 1e9:.2f} GB in {table.tensors:,} tensors, an image of "
            f"{table.image_bytes / 1e6:.2f} MB, {len(table.read_rates)} rounds",
            harness.table(_COLUMNS, cells),
            f"The limit, to host memory: {harness.spread(table.read_rates, 1e-9)} GB/s",
            *skipped,
        ]
    )
