"""Threads and memory are fitted to the host, the binding and the control groups."""

import os

import pytest
from fastreload import machine
from fastreload.device import Limits

GIB = 1 << 30
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "proc/self/mountinfo": "30 24 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n",
}
#: As in a container with no namespace of its own: the mount starts part of the way down.
VERSION_1 = {
    "proc/self/cgroup": "3:cpuset:/\n2:memory:/pod/box\n1:cpu,cpuacct:/pod/box\n0::/\n",
    "proc/self/mountinfo": "".join(
        f"30 24 0:26 {top} /{name} rw - cgroup cgroup rw,{name}\n"
        for name, top in {"cpu,cpuacct": "/pod", "memory": "/pod", "cpuset": "/"}.items()
    ),
}


@pytest.fixture
def host_with(tmp_path, monkeypatch):
    """A host of 64 cores with 100 GiB available."""

    def build(files, bound=64):
        for name, text in {"proc/meminfo": f"MemAvailable:  {100 << 20} kB\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        monkeypatch.setattr(machine, "_ROOT", tmp_path)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(bound)))

    return build


def quota_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("files", "bound", "ranks", "threads"),
    [
        ({}, 64, 1, 16),
        ({}, 64, 8, 8),
        ({}, 32, 8, 8),
        ({}, 4, 8, 4),
        (VERSION_2 | {"cg/pod/box/cpuset.cpus.effective": "0-6,9\n"}, 8, 2, 4),
        (VERSION_1 | {"cpuset/cpuset.effective_cpus": "8-15\n"}, 8, 2, 4),
        (
            VERSION_2 | {"cg/pod/box/cpu.max": "max 100000", "cg/pod/cpu.max": "1200000 100000"},
            32,
            4,
            3,
        ),
        (VERSION_2 | {"cg/pod/box/cpu.max": "50000 100000"}, 64, 2, 1),
        (VERSION_1 | quota_1("cpu,cpuacct/box", -1) | quota_1("cpu,cpuacct", 600_000), 64, 2, 3),
    ],
    ids=[
        "alone",
        "shared",
        "node",
        "own cores",
        "cpuset 2",
        "cpuset 1",
        "quota 2",
        "half",
        "quota 1",
    ],
)
def test_a_rank_takes_its_share_of_the_cores(host_with, files, bound, ranks, threads):
    host_with(files, bound)
    assert Limits(local_ranks=ranks).threads == threads
    assert Limits(local_ranks=ranks, threads=40).threads == 40


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        (VERSION_2 | {"cg/pod/box/memory.max": "max\n"}, 100),
        (VERSION_2 | {"cg/pod/box/memory.high": GIB, "cg/pod/box/memory.current": 2 * GIB}, 0),
        (
            VERSION_2
            | {"cg/pod/memory.max": 10 * GIB, "cg/pod/memory.current": 9 * GIB}
            | {"cg/pod/memory.stat": f"file 8\nactive_file {GIB}\ninactive_file {2 * GIB}\n"},
            4,
        ),
        (
            VERSION_1
            | {
                "memory/box/memory.limit_in_bytes": 10 * GIB,
                "memory/memory.limit_in_bytes": 1 << 62,
            }
            | {"memory/box/memory.usage_in_bytes": 9 * GIB}
            | {"memory/box/memory.stat": f"inactive_file 5\ntotal_inactive_file {2 * GIB}\n"},
            3,
        ),
    ],
    ids=["no limit", "over", "version 2", "version 1"],
)
def test_the_page_cache_has_what_the_tightest_limit_leaves(host_with, files, gibibytes):
    host_with(files)
    assert machine.available_bytes() == gibibytes * GIB


def test_only_the_gpus_own_devices_are_counted(host_with):
    host_with({f"dev/nvidia{name}": "" for name in ("0", "13", "ctl", "-uvm")})
    assert machine.gpus() == 2
