"""Which engines have opted in, and how their options travel from the caller to the workers.

The environment is read once, where the engine's configuration is made. The options then travel in
that configuration, which reaches the workers under every executor.
"""

import copy
import inspect
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from fastreload import options
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import on_disk
from fastreload.engine import sharing
from fastreload.errors import CheckpointError
from fastreload.options import KEYS, LOAD_FORMAT, SWITCH, Options
from fastreload.worker.extension import WorkerExtension

logger = logging.getLogger("vllm.fastreload")

#: Beside another load format, ours lie under this key of its options until a worker takes them.
_CARRIED = "fastreload"


def create_engine_config(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_switched_on = options.is_switched_on(os.environ)
    config = stock(*args, **kwargs)
    _take_environment(config, is_switched_on)
    if (chosen := options_of(config)).is_automatic:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if getattr(given.get("usage_context"), "name", None) == "OPENAI_API_SERVER":
            sharing.begin(config, chosen, is_headless=given.get("headless", False))
        else:
            logger.warning("idle_seconds and take_turns are for servers, and have no effect here.")
            _ours(config.load_config).update(idle_seconds=None, take_turns=False)
    return config


def create_executor(stock: Callable[..., None], executor: Any, vllm_config: Any) -> None:
    if options_of(vllm_config).take_turns:
        sharing.end_with_parent()
    stock(executor, vllm_config)


def options_of(vllm_config: Any) -> Options:
    """For the processes around the workers, where the configuration keeps the options."""
    return Options.parse(_ours(vllm_config.load_config))


def has_opted_in(vllm_config: Any) -> bool:
    load, extension = vllm_config.load_config, vllm_config.parallel_config.worker_extension_cls
    return (
        load.load_format == LOAD_FORMAT
        or _is_carrying(load)
        or (bool(extension) and issubclass(resolve_name(extension), WorkerExtension))
    )


def take_options(worker: Any) -> Options | None:
    """Return `None` unless the worker has opted in. Its loader would refuse keys of ours."""
    load = worker.load_config
    if load.load_format == LOAD_FORMAT:
        return Options.parse(load.model_loader_extra_config)
    if _is_carrying(load):
        theirs = load.model_loader_extra_config = dict(load.model_loader_extra_config)
        return Options.parse(theirs.pop(_CARRIED))
    return Options(restore=None) if isinstance(worker, WorkerExtension) else None


def _ours(load_config: Any) -> Any:
    given = load_config.model_loader_extra_config
    if load_config.load_format == LOAD_FORMAT:
        return given
    return given[_CARRIED] if _is_carrying(load_config) else {}


def _take_environment(config: Any, is_switched_on: bool) -> None:
    load = config.load_config
    given = load.model_loader_extra_config
    named = [name for name in os.environ if name.startswith(f"{SWITCH}_") and "_CPU" not in name]
    if load.load_format == LOAD_FORMAT:
        if isinstance(given, dict):
            load.model_loader_extra_config = options.from_environment(os.environ) | given
    elif is_switched_on and config.model_config.enable_sleep_mode:
        ours = options.from_environment(os.environ) | {k: given[k] for k in KEYS if k in given}
        Options.parse(ours)
        theirs = {key: value for key, value in given.items() if key not in KEYS}
        load.model_loader_extra_config = theirs | {_CARRIED: ours}
        if load.load_format == "dummy" and config.speculative_config:
            _load_drafter_for_real(config.speculative_config, config.model_config, load)
    else:
        if is_switched_on or named:
            text = "%s has no effect on this engine, which needs sleep mode and %s=1."
            logger.warning(text, SWITCH if is_switched_on else named[0], SWITCH)
        return
    for name in set(named).difference(map(options.variable, KEYS)):
        logger.warning("%s is none of fastreload's options, which are %s.", name, ", ".join(KEYS))


def _load_drafter_for_real(speculative: Any, target: Any, load_config: Any) -> None:
    """Only a real load tells vLLM that a separate drafter has a head or an embedding of its own.

    After a dummy one it gives the drafter the target's, and no later load can undo that.
    """
    draft = speculative.draft_model_config
    if speculative.draft_load_config or not draft or draft.model == target.model:
        return
    with suppress(CheckpointError):
        Catalog([on_disk(draft.model, draft.revision, load_config.download_dir)])
        real = speculative.draft_load_config = copy.copy(load_config)
        real.load_format, real.model_loader_extra_config = "auto", {}


def _is_carrying(load_config: Any) -> bool:
    given = load_config.model_loader_extra_config
    return isinstance(given, dict) and _CARRIED in given
