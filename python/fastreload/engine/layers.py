"""Sorts a processed model's layers by how they can take a checkpoint's tensors again."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module
from vllm.model_executor.layers.quantization.kv_cache import KVCacheScaleParameter
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

from fastreload.restore.storages import address

#: What a weight loader reads off a parameter to place a shard. Processing may change them.
_SHARDING = ("input_dim", "output_dim", "packed_dim", "packed_factor", "pack_factor")


class Layers:
    def __init__(self, model: Module, borrowed: Collection[int]) -> None:
        """`borrowed` has the addresses of another model's storages, which are never written."""
        self.model = model
        self._all = list(model.modules())
        #: Their weights go to sinks.
        self.shared = {
            layer
            for layer in self._all
            if any(address(p) in borrowed for p in parameters(layer).values() if p.numel())
            or _is_freed(layer)
        }
        self.own = [layer for layer in self._all if layer not in self.shared]
        self.repacked = {layer for layer in self.own if not _takes_checkpoint_bytes(layer)}

        #: Where each parameter is, by its first name. A tied one is in several places.
        self._places: dict[str, list[tuple[Module, str]]] = defaultdict(list)
        first_names: dict[int, str] = {}
        for prefix, layer in model.named_modules():
            found = {} if layer in self.shared else _as_created(layer) | parameters(layer)
            for name, tensor in found.items():
                first = first_names.setdefault(id(tensor), f"{prefix}.{name}".lstrip("."))
                self._places[first].append((layer, name))
        #: The live parameters that take a checkpoint's bytes as they are.
        self.in_place = {
            first: parameters(places[0][0])[places[0][1]]
            for first, places in self._places.items()
            if places[0][0] not in self.repacked
        }

    def repacked_addresses(self) -> set[int]:
        return {address(p) for layer in self.repacked for p in parameters(layer).values()}

    def owning(self, names: Iterable[str]) -> list[Module]:
        return [layer for name in names for layer, _ in self._places[name]]

    def partly(self, written: Collection[str], unwritten: Collection[str]) -> list[list[str]]:
        """For each layer with parameters of both kinds, their names. One may be of both."""
        layers: dict[Module, list[str]] = defaultdict(list)
        touched = set(self.owning(written)).intersection(self.owning(unwritten))
        for name in dict.fromkeys((*unwritten, *written)):
            if (layer := self._places[name][0][0]) in touched:
                layers[layer].append(name)
        return list(layers.values())

    def takes_parts(self, name: str) -> bool:
        """Whether a load of only part of this parameter's layer can leave the rest."""
        layer = self._places[name][0][0]
        return name in self.in_place and not any(map(is_optional, parameters(layer).values()))

    @contextmanager
    def stood_in(self) -> Iterator[dict[str, torch.Tensor]]:
        """Every parameter is a meta tensor in its checkpoint's layout. Gives the model's own."""
        with stand_ins(self._all):
            found = {
                first: parameters(at[0][0]).get(at[0][1]) for first, at in self._places.items()
            }
            yield {name: tensor for name, tensor in found.items() if tensor is not None}


def is_optional(parameter: torch.Tensor) -> bool:
    """Whether a checkpoint may lack it."""
    return isinstance(parameter, KVCacheScaleParameter)


def parameters(layer: Module) -> dict[str, torch.Tensor]:
    return {name: p for name, p in layer._parameters.items() if p is not None}


def _as_created(layer: Module) -> dict[str, torch.Tensor]:
    """Meta copies of the layer's parameters, from before they were loaded and processed."""
    created: dict[str, torch.Tensor] = layerwise.get_layerwise_info(layer).restore_metadata[0]
    return created


def _is_freed(layer: Module) -> bool:
    """vLLM empties the parameters of a drafter's layers that it will never run."""
    live = parameters(layer).values()
    return bool(live) and not any(p.numel() for p in live)


def _takes_checkpoint_bytes(layer: Module) -> bool:
    def layout(tensor: torch.Tensor) -> tuple[object, ...]:
        attributes = vars(tensor)
        sharding = [attributes.get(key, attributes.get(f"_{key}")) for key in _SHARDING]
        loader = layerwise._get_original_loader(tensor)
        loader = getattr(loader, "__func__", loader)
        return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, sharding, loader

    if getattr(getattr(layer, "quant_method", None), "uses_meta_device", False):
        return False
    live, created = parameters(layer), _as_created(layer)
    return all(name in live and layout(live[name]) == layout(was) for name, was in created.items())


@contextmanager
def stand_ins(layers: Iterable[Module]) -> Iterator[None]:
    tied: dict[int, Any] = {}
    with ExitStack() as stack:
        for layer in layers:
            before, live = dict(vars(layer)), parameters(layer)
            stack.callback(vars(layer).update, before)
            stack.callback(vars(layer).clear)
            layer._parameters = dict(layer._parameters)
            layer._buffers = dict(layer._buffers)
            for name, tensor in (live | _as_created(layer)).items():
                stand_in = _meta_copy(tensor, layer)
                vars(layer).pop(name, None)
                layer._parameters[name] = tied.setdefault(id(live.get(name, tensor)), stand_in)
        yield


def _meta_copy(tensor: torch.Tensor, layer: Module) -> torch.Tensor:
    """With a storage of its own, so that a write tells which parameter it is to."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    copy.__class__, copy.__dict__ = type(tensor), dict(vars(tensor))
    if hasattr(copy, "weight_loader"):
        copy.weight_loader = layerwise._get_original_loader(copy)
    restore_layer_refs(copy, layer)
    return copy
