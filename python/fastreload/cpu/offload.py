"""Stands in for the CUDA calls of vLLM's `SimpleCPUOffloadConnector`, whose own code then runs."""

import ctypes
from typing import Any

import torch

from fastreload.engine import internals


def install(kv_transfer_config: Any, device: int) -> None:
    """Call it in a worker, before the connector starts."""
    internals.cuda_mem_ops._batch_memcpy = _copy_all, 1
    internals.disk_backend.pin_tensor = lambda _: None
    stream: Any = torch.cuda.Stream
    stream.priority_range, stream.cuda_stream = staticmethod(lambda: (0, 0)), 0
    # Every copy is done when its call returns. vLLM 0.35's stand-in for an event cannot say so.
    event: Any = torch.Event
    event.query = lambda _: True
    # vLLM tells the ranks' files apart by their devices' indices, which a CPU lacks.
    if path := kv_transfer_config.kv_connector_extra_config.get("disk_path"):
        kv_transfer_config.kv_connector_extra_config["disk_path"] = f"{path}.cpu_{device}"


def _copy_all(destinations: int, sources: int, sizes: int, count: int, *_: object) -> int:
    """Do as `cuMemcpyBatchAsync`, which takes the addresses of three arrays."""
    arrays = [(ctypes.c_uint64 * count).from_address(at) for at in (destinations, sources, sizes)]
    for destination, source, size in zip(*arrays, strict=True):
        ctypes.memmove(destination, source, size)
    return 0
