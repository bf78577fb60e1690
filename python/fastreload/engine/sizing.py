"""In a worker that takes turns: what it needs of its device, and the room that it keeps for others.

A sleeper leaves its context, its graphs and its communicators on the device. Each server measures
that of its own, and `turns/tickets.py` adds up what they have recorded.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fastreload.engine import internals, kv_cache, sharing
from fastreload.errors import WakeError
from fastreload.reports import Footprint
from fastreload.turns import tickets
from fastreload.turns.tickets import Ticket, gib

logger = logging.getLogger("vllm.fastreload")

#: Room is kept for this many other servers, or for one more than there are.
_PLANNED_OTHERS = 5
#: The share of a device that nobody plans with, and by which vLLM's last sizing may differ.
_MARGIN = 1 / 48
#: vLLM has seen real steps take this many times the peak that it profiles.
_PEAK_FACTOR = 1.5


class Sizing:
    """Use it only during the server's turn, when no other server's memory changes."""

    def __init__(self, worker: Any, folder: Path, ticket: Ticket) -> None:
        self._worker, self._folder, self._ticket = worker, folder, ticket
        #: What the last whole sleep has left, and whether the worker has not woken since.
        self._left: int | None = None
        self._is_asleep = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Surround `init_device`, and measure the context that it makes."""
        worker = self._worker
        before = {name: _used_bytes(name) for name in self._ticket.devices}
        with self.among_sleepers():
            yield
            chosen = worker.parallel_config.assigned_physical_gpu_ids
            stand_in = getattr(worker, "stand_in_name", None)
            self._device: str = stand_in or sharing.device_name(worker.local_rank, chosen)
            self._context = max(_used_bytes(self._device) - before.get(self._device, 0), 0)
            self._first_free, self._total = torch.accelerator.get_memory_info()
        self._sleepers = [t.footprints[self._device]["asleep"] for t in self._others(started=True)]

    @contextmanager
    def among_sleepers(self) -> Iterator[None]:
        """Surround vLLM's check of its budget, which refuses a device where sleepers hold some."""
        worker, cache_config = self._worker, self._worker.cache_config
        given, cache_config.gpu_memory_utilization = (
            cache_config.gpu_memory_utilization,
            sys.float_info.epsilon,
        )
        try:
            yield
        finally:
            cache_config.gpu_memory_utilization = given
        budget = int(self._total * cache_config.resolved_gpu_memory_utilization)
        worker.requested_memory = min(budget, self._usable)

    def leave_room(self, available: int) -> int:
        """Return how much of what vLLM has found for the KV cache it may have.

        The room is never so large that one request of the greatest length would not fit.
        """
        worker = self._worker
        if worker.cache_config.kv_cache_memory_bytes:
            return available
        if available <= 0 and self._sleepers:
            raise WakeError(
                f"The model leaves no room for a KV cache on {self._device}, where sleepers "
                f"hold {gib(sum(self._sleepers))}; stop some of them, which `fastreload ps` lists."
            )
        own = self._held() - self._pooled() + getattr(worker, "cudagraph_memory_estimate", 0)
        each, starting = max([own, *self._sleepers]), len(self._others(started=False))
        later = max(_PLANNED_OTHERS - len(self._sleepers) - starting, 1)
        wanted = starting * each + min(later * each, available // 2)
        wanted += int((_PEAK_FACTOR - 1) * self._peak())
        # What `gpu_memory_utilization` leaves over is room already.
        wanted -= self._usable - worker.requested_memory
        least = kv_cache.bytes_for_one_request(worker.vllm_config) + int(self._total * _MARGIN)
        room = max(min(wanted, available - least), 0)
        worker.requested_memory -= room
        text = "fastreload takes %s from the KV cache, for %d later servers that leave %s each."
        logger.info(text, gib(room), starting + later, gib(each))
        return int(available - room)

    def footprints(self) -> dict[str, Footprint]:
        """The first call measures, so make it once the engine has started and before it sleeps."""
        first = self._first
        return {
            self._device: first | {"asleep": first["asleep"] if self._left is None else self._left}
        }

    @contextmanager
    def sleeping(self) -> Iterator[None]:
        """Surround vLLM's sleep, and measure what it leaves."""
        held, reserved, pooled = self._at_start
        held += torch.accelerator.memory_reserved() - reserved
        before = torch.accelerator.get_memory_info()[0]
        yield
        self._is_asleep = True
        # A sleep that frees much less than the pools has found some of them asleep already.
        if (freed := torch.accelerator.get_memory_info()[0] - before) > 0.9 * pooled:
            self._left = max(held - freed, self._context)

    def check_wake(self) -> None:
        """Raise unless there is room to serve. vLLM's wake needs none for the activations."""
        own, free = self.footprints()[self._device], torch.accelerator.get_memory_info()[0]
        if self._is_asleep and free < (needed := own["awake"] - own["asleep"]):
            raise torch.OutOfMemoryError(
                f"{self._device} is out of memory: the model needs {gib(needed)} to serve, and "
                f"other processes leave {gib(free)}."
            )
        self._is_asleep = False

    @cached_property
    def _at_start(self) -> tuple[int, int, int]:
        """What the worker held, what torch had reserved, and what a sleep would have freed."""
        torch.accelerator.empty_cache()
        return self._held(), torch.accelerator.memory_reserved(), self._pooled()

    @cached_property
    def _first(self) -> Footprint:
        held, _, pooled = self._at_start
        # It has started with what was there, so it never needs more.
        awake = min(
            held + int(_PEAK_FACTOR * self._peak()), max(held, self._context + self._usable)
        )
        return Footprint(
            capacity=self._first_free + self._context + sum(self._sleepers),
            awake=awake,
            asleep=max(held - pooled, self._context),
            context=self._context,
        )

    @property
    def _usable(self) -> int:
        return int(self._first_free - self._total * _MARGIN)

    def _held(self) -> int:
        return self._context + self._first_free - torch.accelerator.get_memory_info()[0]

    def _pooled(self) -> int:
        """Return what a sleep frees. A backend that does not say is taken to leave a context."""
        sleep_backend = self._worker.sleep_mode_backend
        if not hasattr(sleep_backend, "_get_allocator"):
            return self._held() - self._context
        memory_allocator = sleep_backend._get_allocator()
        extensible_kv_cache = getattr(self._worker.model_runner, "extensible_kv_cache", None)
        apart = extensible_kv_cache.physical_bytes if extensible_kv_cache else 0
        return int(memory_allocator.get_current_usage() + apart)

    def _peak(self) -> int:
        """Return the most that a step's activations take, as far as vLLM has measured that."""
        worker = self._worker
        if extensible_kv_cache := getattr(worker.model_runner, "extensible_kv_cache", None):
            growth = extensible_kv_cache.torch_reserve_growth_bytes
            return int(max(extensible_kv_cache.reserved_headroom_bytes, growth))
        graphs = getattr(worker, "cudagraph_memory_estimate", 0)
        return int(getattr(worker, "peak_activation_memory", 0) - graphs)

    def _others(self, *, started: bool) -> list[Ticket]:
        others = tickets.sharing(self._folder, [self._device], but=self._ticket.server)
        return [t for t in others if not t.is_job and (self._device in t.footprints) == started]


def _used_bytes(device: str) -> int:
    """Return what all processes hold of a device. NVML says that without making a context."""
    if not internals.current_platform.is_cuda():
        free, total = torch.accelerator.get_memory_info()
        return total - free
    nvml = internals.import_pynvml()
    for name in (device, device.replace("GPU-", "MIG-")):
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            return int(nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(name)).used)
    return 0
