"""Moves bytes to host memory or to a GPU, behind one interface."""

import torch

from fastreload.device.base import STAGING_BYTES, Delivery, Device, Limits, Use
from fastreload.device.cuda import Cuda
from fastreload.device.host import Host
from fastreload.device.memory import fingerprint
from fastreload.device.runtime import Runtime

__all__ = [
    "STAGING_BYTES",
    "Delivery",
    "Device",
    "Limits",
    "Use",
    "choose",
    "fingerprint",
]


def choose(device: torch.device, limits: Limits) -> Device:
    if device.type == "cpu":
        return Host(limits)
    if device.type == "cuda":
        return Cuda(limits, Runtime(device))
    raise ValueError(f"fastreload works with cpu and cuda devices, not {device.type!r}")
