"""The `vllm.general_plugins` entry point, and what a process does if vLLM did not load it."""

import os
from typing import Any

from fastreload import options
from fastreload.engine import internals

_is_registered = False
#: Why this vLLM could not be wrapped.
_problem: internals.UnsupportedRelease | None = None


def register() -> None:
    """Wrap vLLM. A release that cannot be wrapped fails only an engine that asks for fastreload."""
    global _is_registered, _problem
    if _is_registered:
        return
    _is_registered = True
    try:
        from fastreload.engine import patches
        from fastreload.engine.loader import Loader

        patches.install()
        internals.register_model_loader(options.LOAD_FORMAT)(Loader)
    except internals.UnsupportedRelease as error:
        _problem = error
        if options.is_switched_on(os.environ) or options.from_environment(os.environ):
            raise
        refusing = type("Refusing", (internals.BaseModelLoader,), {"__new__": require})
        internals.register_model_loader(options.LOAD_FORMAT)(refusing)


def require(*_: Any) -> None:
    """Wrap vLLM for an engine that has opted in, or raise."""
    register()
    if _problem:
        raise _problem


def require_in_worker() -> None:
    """`VLLM_PLUGINS` may leave the plugin out, but a worker still looks up its extension."""
    if internals.is_imported("WorkerWrapperBase"):
        require()


def hear_every_engine() -> None:
    """Get every data-parallel engine's reply, even if `VLLM_PLUGINS` has left the plugin out."""
    if internals.is_imported("DPLBAsyncMPClient"):
        from fastreload.engine import patches

        patches.install_on("DPLBAsyncMPClient")
