"""Gives a trainer's module as the checkpoint that it would save, a few tensors at a time.

PEFT and Transformers are used only if the trainer has imported them.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fastreload.checkpoint.names import is_in_a_layer, unwrapped
from fastreload.errors import WakeError, some

Pair = tuple[str, torch.Tensor]
Tensors = dict[str, torch.Tensor]


class Deferred(NamedTuple):
    #: The names, with tensors of the right shapes and dtypes, if those are known beforehand.
    outline: list[Pair] | None
    pairs: Iterator[Pair]
    #: Whether `pairs` only hands out what exists already.
    is_held: bool


class _Group(NamedTuple):
    """Tensors that are made together."""

    outline: Tensors
    make: Callable[[], Tensors]


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Any) -> Any:
    """Return a DTensor whole, which all of its ranks must ask for together."""
    if not is_sharded(tensor):
        return tensor
    # An offloaded shard cannot be gathered where it lies.
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def tensors_of(module: Module) -> Deferred:
    model = _inside_wrappers(module)
    adapted = _adapted_layers(model)
    state = {
        name: tensor
        for full_name, tensor in model.state_dict().items()
        if isinstance(tensor, torch.Tensor)
        and not (name := unwrapped(full_name)).startswith(tuple(adapted))
    }
    if hollow := [name for name, tensor in state.items() if tensor.is_meta]:
        raise WakeError(f"Tensor {some(hollow)} is on the meta device; give its values.")
    groups = [_Group(_blank({n: t}), partial(_gather_one, n, t)) for n, t in state.items()]
    for prefix, layer in adapted.items():
        outline = _blank(_base_of(layer).state_dict(prefix=prefix))
        groups.append(_Group(outline, partial(_merge, prefix, layer)))
    groups, is_converted = _as_saved(model, groups)
    # The embedding and the head come first, so that they can be compared before any write.
    groups.sort(key=lambda group: all(map(is_in_a_layer, group.outline)))
    pairs = (pair for group in groups for pair in group.make().items())
    is_held = not (adapted or is_converted or any(map(is_sharded, state.values())))
    return Deferred([pair for group in groups for pair in group.outline.items()], pairs, is_held)


def _inside_wrappers(module: Any) -> Any:
    peft = sys.modules.get("peft")
    while True:
        if "_orig_mod" in module._modules:
            module = module._orig_mod
        elif isinstance(module, DistributedDataParallel | DataParallel):
            module = module.module
        elif peft and isinstance(module, peft.PeftModel | peft.PeftMixedModel):
            if any(config.is_prompt_learning for config in module.peft_config.values()):
                raise WakeError("A learned prompt is no weight of the model; give only the model.")
            module = module.base_model.model
        else:
            return module


def _blank(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}


def _gather_one(name: str, tensor: torch.Tensor) -> Tensors:
    return {name: gathered(tensor)}


def _adapted_layers(model: Module) -> dict[str, Module]:
    """Return PEFT's outermost layers, by the prefix of their tensors' names."""
    if "peft" not in sys.modules:
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    found: dict[str, Module] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        is_peft = isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)
        if is_peft and not (prefix := f"{unwrapped(name)}.").startswith(tuple(found)):
            found[prefix] = layer
    return found


def _base_of(layer: Any) -> Module:
    is_tuner = hasattr(type(layer), "get_base_layer")
    base: Module = layer.get_base_layer() if is_tuner else layer.original_module
    return base


def _merge(prefix: str, layer: Module) -> Tensors:
    """PEFT merges in place, and its unmerge rounds, so it is given a copy of the layer."""
    with torch.no_grad():
        copied = _gathered_copy(layer)
        if copied.disable_adapters and getattr(copied, "merged", False):
            # PEFT does the same at the model's next forward pass.
            copied.unmerge()
        if copied.disable_adapters or getattr(copied, "merged", False):
            merged = _base_of(copied)
        elif hasattr(copied, "unload_and_optionally_merge_module"):
            merged = copied.unload_and_optionally_merge_module(True, False, None)
        else:
            copied.merge()
            merged = _base_of(copied)
    return dict(merged.state_dict(prefix=prefix))


def _gathered_copy(layer: Module) -> Any:
    """FSDP refuses `deepcopy`, and its hooks must not run on the copy."""
    copied = object.__new__(type(layer))
    for key, value in vars(layer).items():
        is_table = isinstance(value, dict | list | set)
        vars(copied)[key] = copy.copy(value) if is_table else value
        if key.endswith("_hooks") and is_table:
            vars(copied)[key].clear()
    for name, child in layer._modules.items():
        copied._modules[name] = None if child is None else _gathered_copy(child)
    for name, tensor in layer._parameters.items():
        if tensor is not None:
            data = gathered(tensor.detach()).clone()
            copied._parameters[name] = torch.nn.Parameter(data, requires_grad=False)
    return copied


def _as_saved(model: Module, groups: list[_Group]) -> tuple[list[_Group], bool]:
    """Undo what Transformers does on loading. Also return whether that is more than renaming."""
    loading = sys.modules.get("transformers.core_model_loading")
    if not (loading and hasattr(model, "save_pretrained")):
        return groups, False
    revert = partial(loading.revert_weight_conversion, model)
    outline = {name: blank for group in groups for name, blank in group.outline.items()}
    # A tensor that is only renamed comes back as the same object.
    new_names = {id(blank): name for name, blank in revert(outline).items()}
    renamed, converted = [], []
    for group in groups:
        if all(id(blank) in new_names for blank in group.outline.values()):
            names = {name: new_names[id(blank)] for name, blank in group.outline.items()}
            renamed.append(_then(group, partial(_rename, names)))
        else:
            converted.append(group)
    return renamed + [_then(each, revert) for each in _join(converted, revert)], bool(converted)


def _join(groups: list[_Group], revert: Callable[[Tensors], Tensors]) -> list[_Group]:
    """Join the groups that are saved in one tensor."""
    joined: dict[object, list[_Group]] = {}
    for group in groups:
        try:
            key: object = min(revert(group.outline))
        except Exception:
            # Its conversion needs the others of its block.
            key = tuple(next(iter(group.outline)).split(".")[:-2])
        joined.setdefault(key, []).append(group)

    def make(members: list[_Group]) -> Tensors:
        return {name: tensor for group in members for name, tensor in group.make().items()}

    return [
        _Group({n: t for g in members for n, t in g.outline.items()}, partial(make, members))
        for members in joined.values()
    ]


def _rename(names: Mapping[str, str], tensors: Tensors) -> Tensors:
    return {names[name]: tensor for name, tensor in tensors.items()}


def _then(group: _Group, change: Callable[[Tensors], Tensors]) -> _Group:
    return _Group(change(group.outline), lambda: change(group.make()))
