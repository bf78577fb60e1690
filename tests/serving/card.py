"""A worker that takes of the stand-in device what a GPU's would, beyond its tiny model.

`CARD` gives the shares of the device for its context, its weights and its peak of activations.
"""

import os
from types import SimpleNamespace

import torch
from fastreload.cpu.allocator import Pool
from fastreload.cpu.ledger import device_size
from fastreload.cpu.worker import CpuWorker

CONTEXT, WEIGHTS, PEAK = (int(float(n) * device_size()) for n in os.environ["CARD"].split())


class Ballast(SimpleNamespace):
    """A segment that has a size and no pages."""

    def unmap(self, **_):
        self.is_mapped = False

    def remap(self):
        self.is_mapped = True

    def active_addresses(self):
        return []

    def snapshot(self):
        return {"blocks": []}


class Worker(CpuWorker):
    def init_device(self):
        self._allocator._ledger.take(CONTEXT)
        torch.accelerator.memory_stats = lambda *_: {"allocated_bytes.all.peak": PEAK}
        super().init_device()

    def load_model(self, *, load_dummy_weights=False):
        super().load_model(load_dummy_weights=load_dummy_weights)
        self._allocator._ledger.take(WEIGHTS)
        self._allocator._total += WEIGHTS
        pool = Pool([Ballast(size=WEIGHTS, is_mapped=True)])
        self._allocator.allocator_and_pools["weights"].append((pool, None))
