"""Wake vLLM from level-2 sleep at level-1 speed, target and drafter, verified bit for bit."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastreload.errors import CheckpointError, Error, WakeError

if TYPE_CHECKING:
    from fastreload.engine.client import wake, wake_async
    from fastreload.engine.extension import WorkerExtension
    from fastreload.engine.sender import update, update_async
    from fastreload.reader import Checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Error",
    "WakeError",
    "WorkerExtension",
    "update",
    "update_async",
    "wake",
    "wake_async",
]

# Imported on first use: vLLM imports this package in every process, before it is ready itself.
_HOMES = {
    "Checkpoint": "reader",
    "WorkerExtension": "engine.extension",
    "update": "engine.sender",
    "update_async": "engine.sender",
    "wake": "engine.client",
    "wake_async": "engine.client",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastreload' has no attribute {name!r}")
    if name == "WorkerExtension" and "vllm.v1.worker.worker_base" in sys.modules:
        # `VLLM_PLUGINS` may leave our plugin out, but a worker still looks up its extension.
        import_module("fastreload.engine.plugin").require()
    return getattr(import_module(f"fastreload.{_HOMES[name]}"), name)
