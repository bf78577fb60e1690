"""Kernels that keep their weights as a GPU's do. Each computes what the plain one would."""

from dataclasses import dataclass
from functools import wraps
from types import SimpleNamespace

import torch
from torch.nn.functional import linear

_INTERLEAVED_ROWS = 32


@dataclass
class Packed:
    values: torch.Tensor


class Opaque:
    """Holds a tensor as another library's object might: in a closure, with no `__dict__`."""

    __slots__ = ("get",)

    def __init__(self, tensor):
        self.get = lambda: tensor


def unregistered(model):
    """The name and value of each tensor that these kernels hold."""
    for prefix, module in model.named_modules():
        if packed := getattr(module, "packed", None):
            yield f"{prefix}.packed", packed.values
        if opaque := getattr(getattr(module, "quant_method", None), "opaque", None):
            yield f"{prefix}.opaque", opaque.get()
        if (slopes := getattr(getattr(module, "impl", None), "slopes", None)) is not None:
            yield f"{prefix}.slopes", slopes


def interleave_experts():
    """The gate and up rows of each expert are interleaved, as on an H100."""
    from fastreload.cpu import kernels
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
        UnquantizedFusedMoEMethod as Method,
    )
    from vllm.model_executor.layers.quantization.utils.flashinfer_utils import (
        interleave_w13_up_gate_for_flashinfer_cutedsl_sm90 as interleave,
    )
    from vllm.model_executor.utils import replace_parameter

    kernels.install()
    stock_forward = Method.forward_native

    def forward_native(method, layer, *args, **kwargs):
        blocks = layer.w13_weight.unflatten(1, (-1, 2, _INTERLEAVED_ROWS))
        up, gate = (half.flatten(1, 2) for half in blocks.unbind(2))
        w13 = torch.cat((gate, up), dim=1)
        plain = SimpleNamespace(
            w13_weight=w13, w2_weight=layer.w2_weight, expert_map=layer.expert_map
        )
        plain.apply_router_weight_on_input = layer.apply_router_weight_on_input
        return stock_forward(method, plain, *args, **kwargs)

    @_after(Method, "process_weights_after_loading")
    def _(method, layer):
        replace_parameter(layer, "w13_weight", interleave(layer.w13_weight.data))

    Method.forward_native = forward_native


def empty_down_proj():
    """Each `down_proj` packs its weight into an attribute, and leaves an empty parameter."""
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.utils import replace_parameter

    class Emptying(UnquantizedLinearMethod):
        def process_weights_after_loading(self, layer):
            values = layer.weight.data.flip(0)
            if hasattr(layer, "packed"):
                layer.packed.values.copy_(values)
            else:
                layer.packed = Packed(values)
            replace_parameter(layer, "weight", values.new_empty(0))

        def apply(self, layer, x, bias=None):
            return linear(x, layer.packed.values.flip(0), bias)

    _use_for("down_proj", Emptying)


def hide_o_proj_and_slopes():
    """Each `o_proj` gives its weight to a foreign object, and attention gets ALiBi-like slopes."""
    from fastreload.cpu.attention import TorchAttention
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    class Hiding(UnquantizedLinearMethod):
        opaque = None

        def process_weights_after_loading(self, layer):
            if self.opaque:
                self.opaque.get().copy_(layer.weight.data)
            else:
                self.opaque = Opaque(layer.weight.data.clone())
            del layer.weight

        def apply(self, layer, x, bias=None):
            return linear(x, self.opaque.get(), bias)

    def powers(attention):
        return torch.tensor([2.0**head for head in range(attention.num_heads)], dtype=torch.float32)

    @_after(TorchAttention, "__init__")
    def _(attention, *args, **kwargs):
        attention.slopes = 1 / powers(attention)

    stock_forward = TorchAttention.forward

    def forward(attention, *args, **kwargs):
        # The factors are exactly 1 for as long as the slopes are whole.
        factors = attention.slopes * powers(attention)
        return stock_forward(attention, *args, **kwargs).mul_(factors[:, None])

    TorchAttention.forward = forward
    _use_for("o_proj", Hiding)


def keep_embedding_on_host():
    """Each `embed_tokens.weight` lies in host memory, which no sleep touches."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    @_after(VocabParallelEmbedding, "__init__")
    def _(layer, *args, **kwargs):
        weight = getattr(layer, "weight", None)
        if type(layer) is VocabParallelEmbedding and not weight.is_meta:
            table = torch.frombuffer(bytearray(weight.nbytes), dtype=weight.dtype)
            weight.data = table.view(weight.shape)


def _use_for(name, method):
    """Unquantized linear layers of this name get the method."""
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

    @_after(LinearBase, "__init__")
    def _(layer, *args, **kwargs):
        if (
            layer.prefix.endswith(f".{name}")
            and type(layer.quant_method) is UnquantizedLinearMethod
        ):
            layer.quant_method = method()


def _after(cls, name):
    """The decorated function runs after each call of the method, with the same arguments."""
    stock = getattr(cls, name)

    def install(then):
        @wraps(stock)
        def method(*args, **kwargs):
            stock(*args, **kwargs)
            then(*args, **kwargs)

        setattr(cls, name, method)

    return install
