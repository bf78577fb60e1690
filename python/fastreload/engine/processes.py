"""What a server can see of its engines' processes from outside, and do to them."""

from collections.abc import Iterable
from contextlib import suppress

import psutil


def disk_bytes(processes: Iterable[psutil.Process]) -> int:
    """Sum up what they have read from storage and written to it."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            counters = process.io_counters()
            total += counters.read_bytes + counters.write_bytes
    return total


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Sum up the time that they have computed for, with their children that have ended."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
