"""The tensors that a model holds besides its parameters and buffers, such as LoRA slots."""

import weakref
from collections.abc import Iterable, Iterator
from itertools import chain

import torch
from torch.nn import Module


def reachable(model: Module) -> Iterator[torch.Tensor]:
    """Every tensor in the model's attributes, however deep in containers and helper objects."""
    seen: set[int] = set()
    pending: list[object] = [model]
    while pending:
        if id(found := pending.pop()) in seen:
            continue
        seen.add(id(found))
        if isinstance(found, torch.Tensor):
            yield found
        elif isinstance(found, dict):
            pending += found.values()
        elif isinstance(found, list | tuple):
            pending += found
        elif isinstance(found, Module) or type(found).__module__.startswith("vllm.model_executor"):
            pending += getattr(found, "__dict__", {}).values()


class Attributes:
    """Keeps them in host memory through a sleep that would lose them.

    Make it just after loading. What comes later, as the KV cache does, wakes under another tag.
    """

    def __init__(self, models: Iterable[Module], device: torch.device) -> None:
        found: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        models = list(models)
        for tensor in chain.from_iterable(map(reachable, models)):
            if tensor.device.type == device.type and tensor.numel():
                found.add(tensor.untyped_storage())
        for model in models:
            whole = (b for b in model.buffers() if b.nbytes == b.untyped_storage().nbytes())
            found -= [tensor.untyped_storage() for tensor in chain(model.parameters(), whole)]
        self._storages = found
        self._saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def save(self) -> None:
        self._saved = [
            (storage, torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage))
            for storage in self._storages
        ]

    def put_back(self) -> None:
        while self._saved:
            storage, saved = self._saved.pop()
            storage.copy_(saved)
