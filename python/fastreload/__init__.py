"""Wake vLLM from level-2 sleep quickly, target and drafter, verified bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastreload.errors import CheckpointError, Error, WakeError

if TYPE_CHECKING:
    from fastreload.client.job import turn
    from fastreload.client.steps import wake, wake_async
    from fastreload.client.update import update, update_async
    from fastreload.reader import Checkpoint
    from fastreload.worker.extension import WorkerExtension

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Error",
    "WakeError",
    "WorkerExtension",
    "turn",
    "update",
    "update_async",
    "wake",
    "wake_async",
]

# Imported on first use: vLLM imports this package in every process, before it is ready itself.
_HOMES = {
    "Checkpoint": "reader",
    "WorkerExtension": "worker.extension",
    "turn": "client.job",
    "update": "client.update",
    "update_async": "client.update",
    "wake": "client.steps",
    "wake_async": "client.steps",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastreload' has no attribute {name!r}")
    if name == "WorkerExtension":
        import_module("fastreload.engine.plugin").require_in_worker()
    return getattr(import_module(f"fastreload.{_HOMES[name]}"), name)
