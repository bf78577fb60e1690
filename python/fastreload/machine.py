"""What this process may use of the machine."""

from pathlib import Path


def available_bytes() -> int:
    """Return how much the page cache could hold without pushing anything else out."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next((int(n.split()[1]) << 10 for n in lines if n.startswith("MemAvailable:")), 0)
