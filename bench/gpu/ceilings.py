"""What the hardware can do at best, and what it costs to pin the staging."""

import time
from pathlib import Path

import torch
from fastreload import _core
from fastreload.bench import harness
from fastreload.device import STAGING_BYTES
from fastreload.device.runtime import Runtime

from gpu.pool import Pool

#: Enough for a steady rate. A bare read takes as much memory again as it reads.
_LINK_BYTES, _READ_BYTES = 1 << 30, 4_000_000_000


def link_rates(pool: Pool, nbytes: int, rounds: int) -> list[float]:
    """Bytes a second from pinned host memory to the device."""
    rates = []
    with pool.pinned(min(nbytes, _LINK_BYTES)) as host:
        there = host.fill_(1).to(pool.device, copy=True)
        for _ in range(rounds):
            pool.synchronize()
            start = time.perf_counter()
            there.copy_(host, non_blocking=True)
            pool.synchronize()
            rates.append(host.nbytes / (time.perf_counter() - start))
    return rates


def pin_seconds(device: torch.device, rounds: int) -> list[float]:
    """To pin and unpin fresh staging, as the torch path does. Empty if it is refused."""
    runtime, seconds = Runtime(device), []
    for _ in range(rounds):
        staging, start = _core.Staging(STAGING_BYTES), time.perf_counter()
        if not runtime.pin(staging.address, staging.size):
            return []
        runtime.unpin(staging.address)
        seconds.append(time.perf_counter() - start)
    return seconds


def read_rate(shards: list[Path], cache: str) -> float:
    """Bytes a second at the limit, for as many bytes as the first shards have."""
    some, nbytes = [], 0
    for path in shards:
        if nbytes < _READ_BYTES:
            some.append(path)
            nbytes += path.stat().st_size
    return nbytes / min(harness.limit(some, cache)(True).values())
