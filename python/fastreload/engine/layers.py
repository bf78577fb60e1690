"""Makes a processed model ready for its own `load_weights` again, and finishes it afterwards."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import KVCacheScaleParameter
from vllm.model_executor.model_loader.reload import layerwise, lifecycle
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

from fastreload.restore.storages import address

#: What a weight loader reads off a parameter to place a shard. Processing may change them.
_SHARDING = ("input_dim", "output_dim", "packed_dim", "packed_factor", "pack_factor")
_KV_SCALE_PLACEHOLDER = -1.0


class _Selection(Module):
    """Shows vLLM's layerwise reload only some layers of a model."""

    def __init__(self, layers: list[Module]) -> None:
        super().__init__()
        self.layers = layers

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return iter(self.layers)


class Layers:
    def __init__(self, model: Module, borrowed: Collection[int]) -> None:
        """`borrowed` has the addresses of another model's storages, which are never written."""
        self.model = model
        self._named = list(model.named_modules())
        #: Their weights go to sinks.
        self._shared = [
            layer
            for _, layer in self._named
            if any(address(p) in borrowed for p in _parameters(layer).values() if p.numel())
            or _is_freed(layer)
        ]
        self._own = [layer for _, layer in self._named if layer not in self._shared]
        self._repacked = [layer for layer in self._own if not _takes_checkpoint_bytes(layer)]

    @property
    def is_plain(self) -> bool:
        """Whether every layer loads in place."""
        return not self._repacked

    def repacked_addresses(self) -> set[int]:
        return {address(p) for layer in self._repacked for p in _parameters(layer).values()}

    @contextmanager
    def stood_in(self) -> Iterator[dict[str, torch.Tensor]]:
        """Every parameter is a meta tensor in its checkpoint's layout. Gives the model's own."""
        own = set(self._own)
        with _stand_ins([layer for _, layer in self._named]):
            found: dict[int, tuple[str, torch.Tensor]] = {}
            for prefix, layer in self._named:
                for name, tensor in _parameters(layer).items() if layer in own else ():
                    found.setdefault(id(tensor), (f"{prefix}.{name}".lstrip("."), tensor))
            yield dict(found.values())

    @contextmanager
    def loading(self, model_config: Any, device: torch.device, in_place: bool) -> Iterator[None]:
        """Call `load_weights` inside. No tensor has moved afterwards, even after an error.

        A layer takes the bytes straight into its live tensors if processing left those as the
        checkpoint has them. Others go through vLLM's layerwise reload, as all do without
        `in_place`.
        """
        staged = _Selection(self._repacked if in_place else self._own)
        direct = set(self._own).difference(staged.layers)
        with torch.no_grad(), _pinned(self._own):
            for layer in self._own:
                for parameter in _parameters(layer).values():
                    if is_optional(parameter):
                        parameter.fill_(_KV_SCALE_PLACEHOLDER)
            try:
                with _stand_ins(self._shared):
                    lifecycle.start_reload(staged)
                    yield
                lifecycle.finish_reload(staged, model_config, device)
            except BaseException:
                abandon_layerwise(staged, model_config, device)
                raise
            for layer in filter(direct.__contains__, self._own):
                _process(layer)
            finalize_model_weights(self.model, device)


def is_optional(parameter: torch.Tensor) -> bool:
    """Whether a checkpoint may lack it."""
    return isinstance(parameter, KVCacheScaleParameter)


def abandon_layerwise(model: Module, model_config: Any, device: torch.device) -> None:
    """Takes layers off the meta device. A retry would otherwise count on from where they were."""
    layers = list(model.modules())
    for layer in layers:
        info = layerwise.get_layerwise_info(layer)
        info.loaded_weights.clear()
        info.load_numel = 0
    lifecycle.finish_reload(_Selection(layers), model_config, device)


def _parameters(layer: Module) -> dict[str, torch.Tensor]:
    return {name: p for name, p in layer._parameters.items() if p is not None}


def _as_created(layer: Module) -> dict[str, torch.Tensor]:
    """Meta copies of the layer's parameters, from before they were loaded and processed."""
    created: dict[str, torch.Tensor] = layerwise.get_layerwise_info(layer).restore_metadata[0]
    return created


def _is_freed(layer: Module) -> bool:
    """vLLM empties the parameters of a drafter's layers that it will never run."""
    live = _parameters(layer).values()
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
    live, created = _parameters(layer), _as_created(layer)
    return all(name in live and layout(live[name]) == layout(was) for name, was in created.items())


def _process(layer: Module) -> None:
    method = getattr(layer, "quant_method", None)
    if isinstance(method, QuantizeMethodBase):
        vars(layer).pop("_already_called_process_weights_after_loading", None)
        method.process_weights_after_loading(layer)
        if hasattr(layer, "update_param_tp_status"):
            layer.update_param_tp_status()  # type: ignore[operator]


@contextmanager
def _stand_ins(layers: list[Module]) -> Iterator[None]:
    tied: dict[int, Any] = {}
    with ExitStack() as stack:
        for layer in layers:
            before, live = dict(vars(layer)), _parameters(layer)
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


@contextmanager
def _pinned(layers: list[Module]) -> Iterator[None]:
    """Whatever replaces a tensor inside is copied into the old one, which CUDA graphs hold."""
    pins = [
        (layer, table, name, tensor, tensor.data)
        for layer in layers
        for table in ("_parameters", "_buffers")
        for name, tensor in getattr(layer, table).items()
        if tensor is not None
    ]
    try:
        yield
        for layer, table, name, _, data in pins:
            now = getattr(layer, table).get(name)
            if now is not None and (now.data_ptr(), now.stride()) != (
                data.data_ptr(),
                data.stride(),
            ):
                data.copy_(now)
    finally:
        for layer, table, name, tensor, data in pins:
            tensor.data = data
            getattr(layer, table)[name] = tensor
