"""Looks inside a worker without using any of the code that is being measured."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch


def _fingerprint(tensor: torch.Tensor) -> tuple[str, int]:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().data).hexdigest(), tensor.data_ptr()


class Probe:
    """A worker extension. An engine with only this one has not opted in to fastreload."""

    get_model: Any
    get_draft_model: Any

    def probe_tensors(self) -> dict[str, tuple[str, int, int]]:
        """The SHA-256, address and size of every parameter and buffer, by `role:name`."""
        tensors = {
            f"{role}:{name}": tensor
            for role, model in (("target", self.get_model()), ("draft", self.get_draft_model()))
            if model is not None
            for name, tensor in chain(model.named_parameters(), model.named_buffers())
        }
        with ThreadPoolExecutor() as pool:
            found = pool.map(_fingerprint, tensors.values())
            return {n: (*f, t.nbytes) for (n, t), f in zip(tensors.items(), found, strict=True)}
