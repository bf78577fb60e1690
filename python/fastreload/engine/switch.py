"""Which engines have opted in, and how their options travel from the caller to the workers.

The environment is read once, where the engine's configuration is made. The options then travel in
that configuration, which reaches the workers under every executor.
"""

import copy
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import Any

from fastreload import options
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import on_disk
from fastreload.errors import CheckpointError
from fastreload.options import KEYS, LOAD_FORMAT, SWITCH, Options
from fastreload.worker.extension import WorkerExtension

logger = logging.getLogger("vllm.fastreload")

#: Beside another load format, ours lie under this key of its options until a worker takes them.
_CARRIED = "fastreload"
#: To ignore one of these would serve other weights, or take a device that another server holds.
_BINDING = ("start_from", "take_turns", "models", "models_dir")


def choose_options(vllm_config: Any, environment: Mapping[str, str], *, is_server: bool) -> None:
    """Put the engine's options in its configuration.

    Raises `ValueError` for one that is wrong, or that would be ignored at the risk of a result.
    """
    load_config, speculative_config = vllm_config.load_config, vllm_config.speculative_config
    variables, given = options.from_environment(environment), load_config.model_loader_extra_config
    is_switched_on = options.is_switched_on(environment)
    if load_config.load_format != LOAD_FORMAT:
        _join_another_format(vllm_config, variables, is_switched_on, is_server)
    elif isinstance(given, dict):
        load_config.model_loader_extra_config = variables | given
    if speculative_config and (load_config := speculative_config.draft_load_config):
        for key in _among(load_config.model_loader_extra_config, _BINDING):
            raise ValueError(f"{key} has no effect in draft_load_config; give it to the engine.")
    chosen = options_of(vllm_config)
    if chosen.take_turns and not is_server:
        raise ValueError(
            "take_turns is for `vllm serve`, and this engine would take its devices out of turn; "
            f"leave the option out, or set {options.variable('take_turns')}=0 for this program."
        )
    if chosen.has_models and not is_server:
        raise ValueError("models and models_dir are for `vllm serve`; unset them for this program.")
    if chosen.idle_seconds and not is_server:
        logger.warning("idle_seconds is for `vllm serve`, so this engine will not idle.")
        _ours(vllm_config.load_config)["idle_seconds"] = None


def options_of(vllm_config: Any) -> Options:
    """Return the options in a process around the workers, where the configuration keeps them."""
    return Options.parse(_ours(vllm_config.load_config))


def has_opted_in(vllm_config: Any) -> bool:
    load_config = vllm_config.load_config
    extension = vllm_config.parallel_config.worker_extension_cls
    return (
        load_config.load_format == LOAD_FORMAT
        or _is_carrying(load_config)
        or (bool(extension) and issubclass(resolve_name(extension), WorkerExtension))
    )


def take_options(worker: Any) -> Options | None:
    """Return `None` unless the worker has opted in. Its loader would refuse keys of ours."""
    load_config = worker.load_config
    if load_config.load_format == LOAD_FORMAT:
        return Options.parse(load_config.model_loader_extra_config)
    if _is_carrying(load_config):
        theirs = load_config.model_loader_extra_config = dict(load_config.model_loader_extra_config)
        return Options.parse(theirs.pop(_CARRIED))
    return Options(restore=None) if isinstance(worker, WorkerExtension) else None


def _join_another_format(
    vllm_config: Any, variables: dict[str, Any], is_switched_on: bool, is_server: bool
) -> None:
    load_config, can_sleep = vllm_config.load_config, vllm_config.model_config.enable_sleep_mode
    given = load_config.model_loader_extra_config
    # Without the switch, a key such as `threads` may well be that loader's own.
    ours = variables | _among(given, KEYS if is_switched_on else _BINDING)
    chosen = Options.parse(ours)
    binding = [key for key in _BINDING if getattr(chosen, key)]
    # A server that is to idle is told that it needs sleep mode, as under the load format.
    if is_switched_on and (can_sleep or binding or (is_server and chosen.is_automatic)):
        theirs = {key: value for key, value in given.items() if key not in KEYS}
        # Some loaders pass over a key that they do not know.
        for key in filter(lambda key: get_close_matches(str(key), KEYS, cutoff=0.8), theirs):
            raise options.misspelt(key, KEYS)
        load_config.model_loader_extra_config = theirs | {_CARRIED: ours}
        if load_config.load_format == "dummy" and vllm_config.speculative_config:
            _load_drafter_for_real(vllm_config)
    # Whoever sets `restore` counts on a wake to bring weights back, which vLLM's does not.
    elif ignored := binding or (["restore"] if can_sleep and "restore" in ours else []):
        raise ValueError(
            f"{ignored[0]} would have no effect on this engine; set {SWITCH}=1, use "
            f"--load-format {LOAD_FORMAT}, or leave the option out."
        )
    elif is_switched_on or ours:
        names = ", ".join(map(options.variable, ours)) or SWITCH
        need = "sleep mode" if is_switched_on else f"{SWITCH}=1"
        logger.warning("%s has no effect on this engine, which lacks %s.", names, need)


def _load_drafter_for_real(vllm_config: Any) -> None:
    """Only a real load tells vLLM that a separate drafter has a head or an embedding of its own.

    After a dummy one it gives the drafter the target's, and no later load can undo that.
    """
    speculative_config = vllm_config.speculative_config
    model_config, target = speculative_config.draft_model_config, vllm_config.model_config.model
    if speculative_config.draft_load_config or not model_config or model_config.model == target:
        return
    load_config = copy.copy(vllm_config.load_config)
    load_config.load_format, load_config.model_loader_extra_config = "auto", {}
    with suppress(CheckpointError):
        Catalog([on_disk(model_config.model, model_config.revision, load_config.download_dir)])
        speculative_config.draft_load_config = load_config


def _ours(load_config: Any) -> Any:
    given = load_config.model_loader_extra_config
    if load_config.load_format == LOAD_FORMAT:
        return given
    return given[_CARRIED] if _is_carrying(load_config) else {}


def _among(given: object, keys: Collection[str]) -> dict[str, Any]:
    """Pick these keys from a loader's options, which need not be a `dict`."""
    return {key: given[key] for key in keys if key in given} if isinstance(given, dict) else {}


def _is_carrying(load_config: Any) -> bool:
    return bool(_among(load_config.model_loader_extra_config, [_CARRIED]))
