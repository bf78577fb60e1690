"""The memory that a sleep frees: whatever was allocated while the model loaded."""

import gc
from itertools import chain
from typing import Any

import torch
from vllm.device_allocator import get_mem_allocator_instance
from vllm.device_allocator.sleep_mode_backend import CuMemBackend

from fastreload.restore.storages import address


class Pool:
    """Make it before the model loads.

    Up to vLLM 0.33, level 2 loses all in it but buffers, such as LoRA slots, ALiBi slopes and
    weights that a kernel keeps in objects of its own. Those are kept here, in host memory.
    """

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._is_walked = not (self.keeps_other_tensors or self._allocator())
        self._earlier = set(map(address, self._all_tensors())) if self._is_walked else set()
        self._walked: list[torch.UntypedStorage] = []
        self._saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    @property
    def keeps_other_tensors(self) -> bool:
        return getattr(self._worker, "_discardable_parameters", None) is not None

    def note_loaded(self) -> None:
        """With a sleep backend that does not show its pool, any new tensor may be in it."""
        if self._is_walked and self._worker.model_config.enable_sleep_mode:
            new = (tensor for tensor in self._all_tensors() if address(tensor) not in self._earlier)
            self._walked = [tensor.untyped_storage() for tensor in new]

    def blocks(self) -> dict[int, int]:
        """Return the size of each live allocation by its address, or nothing if unknown."""
        allocator = self._allocator()
        pools = allocator.allocator_and_pools.get("weights", ()) if allocator else ()
        return {storage.data_ptr(): storage.nbytes() for storage in self._walked} | {
            block["address"]: block["size"]
            for pool, _ in pools
            for segment in pool.snapshot()
            for block in segment["blocks"]
            if block["state"] != "inactive"
        }

    def back_up(self) -> None:
        if self.keeps_other_tensors:
            return
        worker, blocks = self._worker, self.blocks()
        for model in filter(None, (worker.get_model(), worker.get_draft_model())):
            whole = (b for b in model.buffers() if b.nbytes == b.untyped_storage().nbytes())
            for tensor in chain(model.parameters(), whole):
                blocks.pop(address(tensor), None)
        worker.synchronize_device()
        at = torch._C._construct_storage_from_data_pointer
        live: list[Any] = [at(start, worker.device, nbytes) for start, nbytes in blocks.items()]
        self._saved = [(s, torch.UntypedStorage(s.nbytes(), device="cpu").copy_(s)) for s in live]

    def put_back(self) -> None:
        for storage, saved in self._saved:
            storage.copy_(saved)
        self._saved = []

    def _allocator(self) -> Any:
        worker = self._worker
        if not worker.model_config.enable_sleep_mode:
            return None
        backend = worker.sleep_mode_backend
        if hasattr(backend, "_get_allocator"):
            allocator = backend._get_allocator()
        else:
            allocator = isinstance(backend, CuMemBackend) and get_mem_allocator_instance()
        return allocator if hasattr(allocator, "allocator_and_pools") else None

    def _all_tensors(self) -> list[torch.Tensor]:
        # By its type, since `isinstance` would wake lazy proxies.
        found = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
        return [t for t in found if t.device == self._worker.device and torch._C._has_storage(t)]
