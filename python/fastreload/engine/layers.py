"""A processed model's layers: how each can take a checkpoint's tensors again, and one such load."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module

from fastreload.engine import internals
from fastreload.engine.internals import (
    KVCacheScaleParameter,
    QuantizeMethodBase,
    finalize_model_weights,
    layerwise,
    lifecycle,
    restore_layer_refs,
)
from fastreload.restore.storages import address
from fastreload.restore.trace import Pair, Traceable, storage_key

#: What a weight loader reads off a parameter to place a shard. Processing may change them.
_SHARDING = ("input_dim", "output_dim", "packed_dim", "packed_factor", "pack_factor")
_KV_SCALE_PLACEHOLDER = -1.0


class Layers:
    """The `Layers` of `worker/engine.py`."""

    def __init__(
        self,
        model: Any,
        borrowed: Collection[int],
        has_freed: bool,
        context: Callable[[], AbstractContextManager[object]],
        config: Any,
        device: torch.device,
    ) -> None:
        """`has_freed` says that vLLM has emptied the layers of a drafter that it will never run."""
        internals.check(layerwise_info=layerwise.get_layerwise_info(model))
        self.model, self.context, self.config, self.device = model, context, config, device
        self.all: list[Module] = list(model.modules())
        #: Their weights go to sinks.
        self.shared = {
            layer
            for layer in self.all
            if any(address(p) in borrowed for p in _parameters(layer).values() if p.numel())
            or (has_freed and _is_emptied(layer))
        }
        self.own = [layer for layer in self.all if layer not in self.shared]
        self.repacked = {layer for layer in self.own if not _takes_checkpoint_bytes(layer)}
        self.hides_weights = any(map(_is_emptied, self.repacked))

        #: Where each parameter is, by its first name. A tied one is in several places.
        self.places: dict[str, list[tuple[Module, str]]] = defaultdict(list)
        self.in_place: dict[str, torch.Tensor] = {}
        self.grouped: list[list[str]] = []
        self.optional: set[str] = set()
        self.loadable: set[str] = set()
        first_names: dict[int, str] = {}
        for prefix, layer in model.named_modules():
            self.grouped.append([])
            found = {} if layer in self.shared else _as_created(layer) | _parameters(layer)
            for name, tensor in found.items():
                first = first_names.setdefault(id(tensor), f"{prefix}.{name}".lstrip("."))
                self.places[first].append((layer, name))
                if len(self.places[first]) == 1:
                    self._sort(first, layer, name, tensor)

    @contextmanager
    def tracing(self) -> Iterator[Traceable]:
        """Every parameter is a meta tensor in its checkpoint's layout meanwhile."""
        model = self.model
        held = [*(tensor for *_, tensor in held_tensors(model)), *model.parameters()]
        with self.context(), _stand_ins(self.all), _as_an_update():
            found = {first: at[0][0]._parameters.get(at[0][1]) for first, at in self.places.items()}
            own = {name: tensor for name, tensor in found.items() if tensor is not None}
            yield Traceable(model.load_weights, own, set(map(storage_key, held)))

    def loading(self, in_place: bool) -> "Loading":
        return Loading(self, self.repacked if in_place else set(self.own))

    def _sort(self, first: str, layer: Module, name: str, tensor: torch.Tensor) -> None:
        created = _as_created(layer).get(name)
        self.grouped[-1].append(first)
        if layer not in self.repacked:
            self.in_place[first] = tensor
        if _is_optional(tensor) or (created is not None and _is_optional(created)):
            self.optional.add(first)
        elif created is not None:
            self.loadable.add(first)


class Loading:
    """The `Loading` of `worker/engine.py`. No tensor has moved once it has ended.

    The `staged` layers go through vLLM's layerwise reload. The others take the bytes straight
    into their live tensors.
    """

    def __init__(self, layers: Layers, staged: set[Module]) -> None:
        self._layers, self._staged = layers, staged
        self._open: set[Module] = set()
        #: Whatever replaces one of these tensors is copied into it, since CUDA graphs hold it.
        self._pins: list[tuple[Module, str, str, torch.Tensor, torch.Tensor]] = []
        self._attributes: list[tuple[torch.Tensor, dict[str, Any]]] = []

    def open(self, names: Iterable[str] | None) -> None:
        layers = self._layers
        wanted = layers.own if names is None else [at for n in names for at, _ in layers.places[n]]
        new = [layer for layer in dict.fromkeys(wanted) if layer not in self._open]
        self._open.update(new)
        self._pin(new)
        with layers.context():
            for parameter in (p for layer in new for p in _parameters(layer).values()):
                if _is_optional(parameter):
                    parameter.fill_(_KV_SCALE_PLACEHOLDER)
            lifecycle.start_reload(_Selection([layer for layer in new if layer in self._staged]))

    def pin(self) -> None:
        self._pin(self._layers.own)
        # vLLM's direct mode gives each tensor its checkpoint's shape and loader while it loads.
        self._attributes = [(tensor, dict(vars(tensor))) for *_, tensor, _ in self._pins]

    def feed(self, pairs: Iterable[Pair]) -> None:
        with self._layers.context(), _stand_ins(self._layers.shared):
            self._layers.model.load_weights(pairs)

    def finish(self) -> None:
        opened = [layer for layer in self._layers.own if layer in self._open]
        with self._layers.context():
            self._finish_staged([layer for layer in opened if layer in self._staged])
            for layer in opened:
                if layer not in self._staged:
                    _process(layer)
            # These hooks derive state from the weights.
            finalize_model_weights(self._layers.model, self._layers.device)
            for layer, table, name, _, data in self._pins:
                now = getattr(layer, table).get(name)
                if now is not None and _place(now) != _place(data):
                    data.copy_(now)
        self._unpin()

    def abandon(self) -> None:
        """Take layers off the meta device, also those that a load of vLLM's own has left there.

        A retry would otherwise count on from where they were.
        """
        for layerwise_info in map(layerwise.get_layerwise_info, self._layers.all):
            layerwise_info.loaded_weights.clear()
            layerwise_info.load_numel = 0
        try:
            with self._layers.context():
                self._finish_staged(self._layers.all)
        finally:
            self._unpin()
            vars(self._layers.model).pop(internals.DIRECT_RELOAD_FLAG, None)
            for tensor, attributes in self._attributes:
                tensor.__dict__ = attributes

    def _pin(self, layers: list[Module]) -> None:
        self._pins += [
            (layer, table, name, tensor, tensor.data)
            for layer in layers
            for table in ("_parameters", "_buffers")
            for name, tensor in getattr(layer, table).items()
            if tensor is not None
        ]

    def _finish_staged(self, staged: list[Module]) -> None:
        lifecycle.finish_reload(_Selection(staged), self._layers.config, self._layers.device)

    def _unpin(self) -> None:
        while self._pins:
            layer, table, name, tensor, data = self._pins.pop()
            tensor.data = data
            getattr(layer, table)[name] = tensor


class _Selection(Module):
    """Shows vLLM's layerwise reload only some layers of a model."""

    def __init__(self, layers: list[Module]) -> None:
        super().__init__()
        self.layers = layers

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return iter(self.layers)


def held_tensors(model: Module) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    """Yield each buffer and tensor attribute, after the table and the name that it is under."""
    for table in (table for layer in model.modules() for table in (layer._buffers, vars(layer))):
        yield from ((table, n, held) for n, held in table.items() if isinstance(held, torch.Tensor))


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.stride()


def _process(layer: Any) -> None:
    method = getattr(layer, "quant_method", None)
    if isinstance(method, QuantizeMethodBase):
        vars(layer).pop("_already_called_process_weights_after_loading", None)
        method.process_weights_after_loading(layer)
        if hasattr(layer, "update_param_tp_status"):
            layer.update_param_tp_status()


def _is_optional(parameter: torch.Tensor) -> bool:
    """Whether a checkpoint may lack it."""
    return isinstance(parameter, KVCacheScaleParameter)


def _parameters(layer: Module) -> dict[str, torch.Tensor]:
    return {name: p for name, p in layer._parameters.items() if p is not None}


def _as_created(layer: Module) -> dict[str, torch.Tensor]:
    """Meta copies of the layer's parameters, from before they were loaded and processed."""
    layerwise_info = layerwise.get_layerwise_info(layer)
    created: dict[str, torch.Tensor] = layerwise_info.restore_metadata[0]
    return created


def _is_emptied(layer: Module) -> bool:
    """Whether its weights have left its parameters, for a kernel's own object or for good."""
    created, live = (
        sum(tensor.nbytes for tensor in found.values() if not _is_optional(tensor))
        for found in (_as_created(layer), _parameters(layer))
    )
    # A bias may stay, and no quantization shrinks a weight this much.
    return 16 * live < created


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


@contextmanager
def _as_an_update() -> Iterator[None]:
    """Some models accept a part of their tensors only while vLLM says that an update runs."""
    was, lifecycle._weight_update_active = lifecycle._weight_update_active, True
    try:
        yield
    finally:
        lifecycle._weight_update_active = was


@contextmanager
def _stand_ins(layers: Iterable[Module]) -> Iterator[None]:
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
