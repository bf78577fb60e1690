"""The `vllm.general_plugins` entry point."""

_is_registered = False


def register() -> None:
    """Changes nothing for an engine that names neither the load format nor the extension."""
    global _is_registered
    # Set first: importing the extension comes back here.
    if _is_registered:
        return
    _is_registered = True

    from vllm.model_executor.model_loader import register_model_loader

    from fastreload.engine import guard, hooks
    from fastreload.engine.loader import Loader
    from fastreload.engine.options import LOAD_FORMAT

    register_model_loader(LOAD_FORMAT)(Loader)
    hooks.install()
    guard.install()
