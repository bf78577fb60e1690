"""Looks inside a worker without using any of the code that is being measured."""

import ctypes
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch


def _is_readable(address: int) -> bool:
    """A system call reports what would be a segmentation fault in the process itself."""
    ends = os.pipe()
    try:
        return os.write(ends[1], (ctypes.c_char * 1).from_address(address)) == 1
    except OSError:
        return False
    finally:
        for end in ends:
            os.close(end)


def fingerprint(tensor: torch.Tensor) -> tuple[str, int, int]:
    """The SHA-256, address and size. On the CPU platform, a sleeping tensor's hash is "asleep"."""
    if tensor.is_cpu and tensor.numel() and not _is_readable(tensor.data_ptr()):
        return "asleep", tensor.data_ptr(), tensor.nbytes
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().data).hexdigest(), tensor.data_ptr(), tensor.nbytes


class Probe:
    """A worker extension. An engine with only this one has not opted in to fastreload."""

    get_model: Any
    get_draft_model: Any
    device: torch.device

    def probe_tensors(self) -> dict[str, tuple[str, int, int]]:
        """The SHA-256, address and size of every parameter and buffer, by `role:name`."""
        tensors = {
            f"{role}:{name}": tensor
            for role, model in (("target", self.get_model()), ("draft", self.get_draft_model()))
            if model is not None
            for name, tensor in chain(model.named_parameters(), model.named_buffers())
        }
        with ThreadPoolExecutor() as pool:
            return dict(zip(tensors, pool.map(fingerprint, tensors.values()), strict=True))

    def probe_process(self) -> tuple[int, str, int]:
        """The worker's process id, the name of its device, and the bytes of its parameters."""
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        models = [m for m in (self.get_model(), self.get_draft_model()) if m is not None]
        storages = [p.untyped_storage() for model in models for p in model.parameters()]
        return os.getpid(), name, sum({s.data_ptr(): s.nbytes() for s in storages}.values())


def acceptance(llm: Any) -> tuple[int, int]:
    """Draft tokens accepted and proposed since the engine started."""
    metrics = llm.get_metrics()

    def total(name: str) -> int:
        return sum(m.value for m in metrics if m.name == f"vllm:spec_decode_{name}")

    return total("num_accepted_tokens"), total("num_draft_tokens")
