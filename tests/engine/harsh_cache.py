"""An extensible KV cache that leaves no free memory beside it. vLLM's own needs a GPU's driver."""

import torch


class ExtensibleCache:
    """Takes the KV cache out of the sleep backend's pools, and maps it on its own."""

    torch_memory_limit = None
    reserved_headroom_bytes = torch_reserve_growth_bytes = 0

    def __init__(self, allocator, num_blocks):
        self._allocator, self._segments = allocator, list(allocator.segments(["kv_cache"]))
        del allocator.allocator_and_pools["kv_cache"]
        self.num_committed_blocks = self.warmup_committable_blocks = num_blocks
        self.buffer = self
        self.loans = 0

    @property
    def physical_bytes(self):
        return sum(segment.size for segment in self._segments if segment.is_mapped)

    def release_physical(self):
        for segment in self._segments:
            self._allocator.unmap(segment)

    def recommit(self):
        for segment in self._segments:
            self._allocator.remap(segment)

    free = release_physical


def make_extensible():
    from fastreload.cpu.platform import Platform
    from fastreload.cpu.worker import CpuWorker
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker import extensible_kv_cache as lending

    stock_initialize = CpuWorker.initialize_from_config
    stock_release = lending._release_for_weight_update
    stock_tell = EngineCore._set_kv_cache_reclaimable

    def initialize_from_config(worker, config):
        stock_initialize(worker, config)
        cache = ExtensibleCache(worker.sleep_mode_backend.allocator, config.num_blocks)
        worker.model_runner.extensible_kv_cache = cache
        Platform.free_device_memory = staticmethod(
            lambda device=None: 0 if cache.physical_bytes else 1 << 40
        )
        torch.accelerator.memory_reserved = torch.accelerator.memory_allocated = lambda *_: 0

    def release_for_weight_update(cache, *args, **kwargs):
        is_lent = stock_release(cache, *args, **kwargs)
        cache.loans += is_lent
        return is_lent

    def set_kv_cache_reclaimable(core, reclaimable):
        # Set any earlier, it would send start-up looking for the driver.
        core.model_executor.vllm_config.cache_config.enable_extensible_kv_cache = True
        stock_tell(core, reclaimable)

    CpuWorker.initialize_from_config = initialize_from_config
    lending._release_for_weight_update = release_for_weight_update
    EngineCore._set_kv_cache_reclaimable = set_kv_cache_reclaimable
