"""A worker that treats the stand-in device as vLLM treats a GPU: it takes all that it may."""

from types import SimpleNamespace

from fastreload.cpu.worker import CpuWorker
from fastreload.engine import sharing
from vllm.v1.worker.utils import request_memory

#: What a sleeper leaves behind, as a share of the device.
RESIDUE = 0.055
#: For the rounding of allocations.
_SLACK = 4 << 20

# The stand-in device is far smaller than any GPU.
sharing._LEAST_RESIDUE = 0


class Worker(CpuWorker):
    def init_device(self):
        super().init_device()
        ledger = self._allocator._ledger
        ledger.take(int(RESIDUE * ledger.size))
        self.init_snapshot = SimpleNamespace(
            free_memory=ledger.free(), total_memory=ledger.size, device_=self.device
        )
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)

    def determine_available_memory(self):
        weights = self.init_snapshot.free_memory - self._allocator._ledger.free()
        return self.requested_memory - weights - _SLACK
