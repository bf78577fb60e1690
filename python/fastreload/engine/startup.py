"""What happens as each of an engine's processes starts: the checks, and the log of the options.

`patches.py` says which of vLLM's methods each public function wraps or is called from.
"""

import inspect
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from fastreload.engine import caches, frontend, internals, sharing, switch
from fastreload.errors import Error, WakeError
from fastreload.options import Options
from fastreload.restore.cache import default_folder

logger = logging.getLogger("vllm.fastreload")


def create_engine_config(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    vllm_config = stock(*args, **kwargs)
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    is_server = getattr(given.get("usage_context"), "name", None) == "OPENAI_API_SERVER"
    switch.choose_options(vllm_config, os.environ, is_server=is_server)
    # The workers check that a link still leads where the configuration was read.
    vllm_config.model_config._fastreload_place = os.path.realpath(vllm_config.model_config.model)
    vllm_config.model_config._fastreload_time = time.time()
    # vLLM keeps only the type that this resolves to for the first checkpoint.
    vllm_config.model_config._fastreload_dtype = given["self"].dtype
    frontend.remember(vllm_config)
    if (options := switch.options_of(vllm_config)).is_automatic:
        internals.check(vllm_config=vllm_config)
        sharing.begin(vllm_config, options, is_headless=given.get("headless", False))
    return vllm_config


def create_core(
    stock: Callable[..., None], core: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    # Asked first, since a worker in this process takes the options out of the configuration.
    has_opted_in, options = switch.has_opted_in(vllm_config), switch.options_of(vllm_config)
    if options.take_turns:
        sharing.end_with_parent()
    stock(core, vllm_config, *args, **kwargs)
    if has_opted_in:
        internals.check(core=core)
        if isinstance(core, internals.DPEngineCoreProc):
            internals.check(core_in_step=core)
        caches.begin(core, has_models=options.has_models)


def check_config(vllm_config: Any) -> None:
    """Refuse a set-up whose wakes could go wrong."""
    internals.check(vllm_config=vllm_config)
    parallel_config, offload_config = vllm_config.parallel_config, vllm_config.offload_config
    moves_experts = "moves experts away from where the checkpoint puts them"
    is_off_device = "keeps weights outside the memory that a wake restores"
    executor = str(parallel_config.distributed_executor_backend)
    for flag, is_set, why in (
        (
            "CUDACheckpointExecutor",
            "CUDACheckpointExecutor" in executor,
            "sleeps by freezing the workers, so that none can save or check its weights",
        ),
        ("--enable-eplb", parallel_config.enable_eplb, moves_experts),
        ("--enable-elastic-ep", parallel_config.enable_elastic_ep, moves_experts),
        ("--cpu-offload-gb", offload_config.uva.cpu_offload_gb, is_off_device),
        ("--offload-group-size", offload_config.prefetch.offload_group_size, is_off_device),
        (
            "--load-format ipc_cache",
            vllm_config.load_config.load_format == "ipc_cache",
            "shares the weights with other engines, so that a write would change theirs",
        ),
    ):
        if is_set:
            raise WakeError(
                f"fastreload does not support {flag}, which {why}; start the engine without it, "
                "or without fastreload."
            )


def announce(options: Options) -> None:
    """Log the options in force. One worker does it for the whole engine."""
    with suppress(Error):  # A user with no home folder needs none until an image is saved.
        options = options.model_copy(update={"cache_dir": options.cache_dir or default_folder()})
    shown = options.in_force() if options.restore else "the worker extension alone, and no options"
    logger.info("fastreload %s runs with %s.", version("fastreload"), shown)
    if ".".join(version("vllm").split(".")[:2]) not in internals.RELEASES:
        text = "fastreload finds all that it uses in vLLM %s, but was tested only with %s."
        logger.warning(text, version("vllm"), " and ".join(internals.RELEASES))
