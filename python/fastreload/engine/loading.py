"""Makes layers ready for the model's own `load_weights` again, and finishes them afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import Module
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.reload import layerwise

from fastreload.engine import releases
from fastreload.engine.layers import Layers, is_optional, parameters, stand_ins
from fastreload.restore.trace import Pair

_KV_SCALE_PLACEHOLDER = -1.0


class _Selection(Module):
    """Shows vLLM's layerwise reload only some layers of a model."""

    def __init__(self, layers: list[Module]) -> None:
        super().__init__()
        self.layers = layers

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return iter(self.layers)


class Loading:
    """Open layers, feed them, and then finish or abandon. No tensor has moved afterwards.

    A layer takes the bytes straight into its live tensors if processing left those as the
    checkpoint has them. Others go through vLLM's layerwise reload, as all do without `in_place`.
    """

    def __init__(
        self,
        layers: Layers,
        context: Callable[[], AbstractContextManager[object]],
        model_config: Any,
        device: torch.device,
        in_place: bool,
    ) -> None:
        self._layers, self._context, self._config = layers, context, model_config
        self._device = device
        self._staged = layers.repacked if in_place else set(layers.own)
        self._open: set[Module] = set()
        #: Whatever replaces one of these tensors is copied into it, since CUDA graphs hold it.
        self._pins: list[tuple[Module, str, str, torch.Tensor, torch.Tensor]] = []

    def open(self, layers: Iterable[Module]) -> None:
        new = [layer for layer in dict.fromkeys(layers) if layer not in self._open]
        self._open.update(new)
        self._pins += [
            (layer, table, name, tensor, tensor.data)
            for layer in new
            for table in ("_parameters", "_buffers")
            for name, tensor in getattr(layer, table).items()
            if tensor is not None
        ]
        with self._context():
            for parameter in (p for layer in new for p in parameters(layer).values()):
                if is_optional(parameter):
                    parameter.fill_(_KV_SCALE_PLACEHOLDER)
            releases.start_reload(_Selection([layer for layer in new if layer in self._staged]))

    def feed(self, pairs: Iterable[Pair]) -> None:
        with self._context(), stand_ins(self._layers.shared):
            self._layers.model.load_weights(pairs)  # type: ignore[operator]

    def finish(self) -> None:
        opened = [layer for layer in self._layers.own if layer in self._open]
        with self._context():
            staged = _Selection([layer for layer in opened if layer in self._staged])
            releases.finish_reload(staged, self._config, self._device)
            for layer in opened:
                if layer not in self._staged:
                    _process(layer)
            releases.finalize(self._layers.model, self._config, self._device)
            for layer, table, name, _, data in self._pins:
                now = getattr(layer, table).get(name)
                if now is not None and _place(now) != _place(data):
                    data.copy_(now)
        self._unpin()

    def abandon(self) -> None:
        """Takes layers off the meta device. A retry would otherwise count on from where they were.

        That includes those which a load of vLLM's own has left there.
        """
        layers = [*self._layers.own, *self._layers.shared]
        for layer in layers:
            info = layerwise.get_layerwise_info(layer)
            info.loaded_weights.clear()
            info.load_numel = 0
        try:
            with self._context():
                releases.finish_reload(_Selection(layers), self._config, self._device)
        finally:
            self._unpin()

    def _unpin(self) -> None:
        while self._pins:
            layer, table, name, tensor, data = self._pins.pop()
            tensor.data = data
            getattr(layer, table)[name] = tensor


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.stride()


def _process(layer: Module) -> None:
    method = getattr(layer, "quant_method", None)
    if isinstance(method, QuantizeMethodBase):
        vars(layer).pop("_already_called_process_weights_after_loading", None)
        method.process_weights_after_loading(layer)
        if hasattr(layer, "update_param_tp_status"):
            layer.update_param_tp_status()  # type: ignore[operator]
