"""What this process may use of the machine, within its control groups of either version."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")

#: For each version: the files with limits, the one with the use, and the page cache's prefix.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ""),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)


def available_bytes() -> int:
    """Return how much the page cache could hold without pushing anything else out."""
    room = [_fields(_ROOT / "proc/meminfo").get("MemAvailable:", 0) << 10]
    for group in _groups("memory"):
        for limits, used, prefix in _MEMORY_FILES:
            for limit in (n for name in limits for n in _numbers(group / name)):
                stat = _fields(group / "memory.stat")
                cached = sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                room.append(limit - max(sum(_numbers(group / used)) - cached, 0))
    return max(min(room), 0)


def cores_for_one_of(ranks: int) -> int:
    """Return this process's share of the cores, if `ranks` processes on this host work at once.

    A rank that is bound to some cores, as to a NUMA node, may already have no more than its
    share. So it is the host's cores and the quota that are divided, and the binding only caps.
    """
    bound = len(os.sched_getaffinity(0))
    shared = [os.cpu_count() or bound, *_cpuset_sizes(), *_quotas()]
    return max(min(bound, min(shared) // ranks), 1)


def gpus() -> int:
    """Count the NVIDIA GPUs of this host or container, also those hidden from this process."""
    return len(list((_ROOT / "dev").glob("nvidia[0-9]*")))


def _cpuset_sizes() -> Iterator[int]:
    for group in _groups("cpuset"):
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            if spans := re.findall(r"(\d+)(?:-(\d+))?", _text(group / name)):
                yield sum(int(last or first) - int(first) + 1 for first, last in spans)


def _quotas() -> Iterator[int]:
    """Yield each quota, in whole cores."""
    for group in _groups("cpu"):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            # With no quota there is only the period, after "max" or "-1".
            match [number for name in names for number in _numbers(group / name)]:
                case [quota, period]:
                    yield quota // period


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of those above it, whose limits bind too."""
    lines = (line.split(":", 2) for line in _text(_ROOT / "proc/self/cgroup").splitlines())
    paths = {name: PurePosixPath(path) for _, names, path in lines for name in names.split(",")}
    # Version 2 has no name in that file, and has whichever controllers version 1 lacks.
    path = paths.get(controller, paths.get(""))
    for line in _text(_ROOT / "proc/self/mountinfo").splitlines():
        if " - cgroup" not in line or path is None:
            continue
        _, _, _, top, mounted_at, *_, kind, _, options = line.split(" ")
        is_ours = controller in options.split(",") if controller in paths else kind == "cgroup2"
        if is_ours and path.is_relative_to(top):
            inner = path.relative_to(top)
            yield from (_ROOT / mounted_at[1:] / folder for folder in (inner, *inner.parents))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(?m)^(\S+) +(\d+)", _text(path))}
