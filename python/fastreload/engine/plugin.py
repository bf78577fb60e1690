"""The `vllm.general_plugins` entry point."""

import os
from typing import Any

from fastreload.engine.support import unsupported_release
from fastreload.options import LOAD_FORMAT, is_switched_on

_is_registered = False
#: Why this vLLM could not be wrapped.
_problem: Exception | None = None


def register() -> None:
    """Changes nothing for an engine that has not opted in, and never fails one."""
    global _is_registered, _problem
    if _is_registered:
        return
    _is_registered = True

    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    try:
        from fastreload.engine import patches
        from fastreload.engine.loader import Loader

        patches.install()
    except (ImportError, AttributeError) as error:
        _problem = error
        refusing = type("Refusing", (BaseModelLoader,), {"__new__": require})
        register_model_loader(LOAD_FORMAT)(refusing)
        if is_switched_on(os.environ):
            require()
    else:
        register_model_loader(LOAD_FORMAT)(Loader)


def require(*_: Any) -> None:
    """For an engine that opted in."""
    register()
    if _problem:
        raise unsupported_release(_problem) from _problem
