"""The forms in which a trainer may hand over weights. They are made in the engine's process."""

import weakref

import torch
from safetensors.torch import load_file


def _chosen(file, parts):
    return {n: t for n, t in load_file(file).items() if any(part in n for part in parts)}


def mapping(file, parts=("",), **more):
    return _chosen(file, parts) | {name: torch.ones(shape) for name, shape in more.items()}


def generator(file, parts=("",), **more):
    """It reuses its memory, as one that gathers shards may."""
    for name, tensor in mapping(file, parts, **more).items():
        tensor = tensor.clone()
        yield name, tensor
        tensor.view(torch.uint8).fill_(0xFF)


def awkward(file, parts=("",)):
    """In float32, transposed in memory, and needing gradients."""

    def change(tensor):
        if tensor.dtype != torch.bfloat16:
            return tensor
        return tensor.float().t().contiguous().t().requires_grad_()

    return [(name, change(tensor)) for name, tensor in _chosen(file, parts).items()]


def never_held(file, limit):
    given = []
    for name, tensor in load_file(file).items():
        assert sum(held().nbytes() for held in given if held()) <= limit
        tensor = tensor.clone()
        given.append(weakref.ref(tensor.untyped_storage()))
        yield name, tensor
        del tensor


def breaking(file):
    yield from generator(file)
    raise ArithmeticError("the trainer broke")


def as_dtype(file, name, dtype):
    return {name: load_file(file)[name].to(dtype)}


def module(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def transformers(folder):
    return module(folder).state_dict()
