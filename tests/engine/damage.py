"""Ways to spoil a shard. Each returns what the error must name."""

import os

import torch
from safetensors.torch import load, save

TENSOR = "model.layers.1.self_attn.o_proj.weight"


def missing(shard):
    shard.rename(shard.with_suffix(".away"))
    shard.with_suffix(".away").write_bytes(b"")
    return shard.parent.name


def cut_off(shard):
    shard.write_bytes(shard.read_bytes()[:-100])
    return shard.name


def lacking_a_tensor(shard):
    _edit(shard, lambda tensors: tensors.pop(TENSOR))
    return TENSOR


def with_a_wrong_shape(shard):
    _edit(shard, lambda tensors: tensors.update({TENSOR: tensors[TENSOR].repeat(1, 2)}))
    return TENSOR


def with_a_flipped_bit(shard):
    """Still a sound checkpoint, but no longer the one that was loaded."""
    _edit(shard, lambda tensors: tensors[TENSOR].view(torch.uint8)[0, :1].bitwise_xor_(1))
    return shard.name


def with_the_same_size_and_time(shard):
    was = shard.stat()
    with shard.open("r+b") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        file.write(bytes(16))
    os.utime(shard, ns=(was.st_atime_ns, was.st_mtime_ns))


def _edit(shard, change):
    tensors = load(shard.read_bytes())
    change(tensors)
    shard.write_bytes(save(tensors))


UNLOADABLE = [missing, cut_off, lacking_a_tensor, with_a_wrong_shape]
