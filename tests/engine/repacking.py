"""A quantization method that rearranges its weights, since none of vLLM's runs on a CPU."""

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.utils import replace_parameter


class Transposed(UnquantizedLinearMethod):
    """Replaces the weight by one of another shape, and derives a second parameter."""

    def process_weights_after_loading(self, layer):
        scale = layer.weight.abs().amax(dim=1).float().log2().ceil().exp2().to(layer.weight.dtype)
        layer.weight = torch.nn.Parameter((layer.weight.t() / scale).contiguous(), False)
        layer.scale = torch.nn.Parameter(scale, False)

    def apply(self, layer, x, bias=None):
        return x @ (layer.weight * layer.scale)


class Flipped(UnquantizedLinearMethod):
    """Keeps the shape, so that nothing but the bytes shows a second processing."""

    def process_weights_after_loading(self, layer):
        layer.weight.data.copy_(layer.weight.flip(0))

    def apply(self, layer, x, bias=None):
        return x @ layer.weight.flip(0).t()


class Viewed(UnquantizedLinearMethod):
    """Transposes the weight as a view, which vLLM's direct mode undoes for as long as it loads."""

    def process_weights_after_loading(self, layer):
        replace_parameter(layer, "weight", layer.weight.data.t())

    def apply(self, layer, x, bias=None):
        return x @ layer.weight


@register_quantization_config("repacking")
class Repacking(QuantizationConfig):
    def get_name(self):
        return "repacking"

    def get_supported_act_dtypes(self):
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls):
        return 0

    @staticmethod
    def get_config_filenames():
        return []

    @classmethod
    def from_config(cls, config):
        return cls()

    def get_quant_method(self, layer, prefix):
        if isinstance(layer, LinearBase):
            return Transposed() if ".mlp." in prefix else Flipped()
        return None


@register_quantization_config("viewing")
class Viewing(Repacking):
    def get_name(self):
        return "viewing"

    def get_quant_method(self, layer, prefix):
        return Viewed() if isinstance(layer, LinearBase) else None
