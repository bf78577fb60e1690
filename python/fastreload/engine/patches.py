"""Every method of vLLM that fastreload wraps, and why. A wrapper gets the stock method first.

vLLM's own hooks do not reach far enough. A loader's `on_sleep`, `on_wake_up` and `reload_model`
run only under that loader's format, see no drafter, and cannot put vLLM's own step under the ranks'
agreement. `init_worker_extension` needs the extension's one slot, which a trainer often holds.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from importlib import import_module
from typing import Any, NamedTuple

from fastreload.engine import (
    adapter,
    caches,
    frontend,
    gathering,
    guard,
    internals,
    sharing,
    startup,
    switch,
)
from fastreload.engine.sizing import Sizing
from fastreload.errors import WakeError
from fastreload.worker.extension import METHODS, WorkerExtension
from fastreload.worker.ranks import Agreed

#: Patched on one worker that has opted in. The other owners are patched for all.
WORKER = "Worker"


class Patch(NamedTuple):
    """One wrapped method. Its owner goes by the name that `internals.py` gives it."""

    owner: str
    method: str
    wrapper: Callable[..., Any]
    reason: str


def _init_device(stock: adapter.Stock, wrapper: Any) -> None:
    worker = wrapper.worker
    if not (options := switch.take_options(worker)):
        stock(wrapper)
        return
    worker._fastreload_options = options
    startup.check_config(worker.vllm_config)
    sizing = Sizing(worker, *sharing.wait_for_device(worker)) if options.take_turns else None
    worker._fastreload_sizing = sizing
    with sizing.starting() if sizing else nullcontext():
        stock(wrapper)
    internals.check(worker=worker)
    _check_signatures(WORKER)
    # It imports the rest of what a worker uses, so a lack shows before the model loads.
    import_module("fastreload.engine.module")
    # vLLM stops reading replies at the first exception, so only the last rank may raise.
    # Under an external launcher, each rank has a caller of its own.
    is_launched = worker.parallel_config.distributed_executor_backend == "external_launcher"
    is_last = all(group.is_last_rank for group in gathering.groups())
    patch_worker(worker, may_raise=is_launched or is_last)
    # vLLM warns that a reload will forget the drafter, which is not true of this engine.
    internals.gpu_worker.logger.addFilter(
        lambda record: not str(record.msg).startswith(internals.DRAFTER_WARNING)
    )
    if not (worker.rank or worker.parallel_config.data_parallel_index):
        startup.announce(options)


_TRANSFER = "A weight transfer is one write, and nothing serves until it has ended."
_ADAPTER = "An adapter that is written to sleeping memory would be lost."
_FOLLOW = "vLLM changes its tags only on success, so they follow the workers' instead."
_PAUSE = "A caller's pause is never ours to end, and no request may drain on bad weights."
_IN_ORDER = "A sleep that is still draining would free the memory of a serving engine."
# fmt: off
PATCHES = [
    Patch("EngineArgs", "create_engine_config", startup.create_engine_config,
          "Reads the environment once, into the configuration that every worker gets."),
    Patch("plugins", "load_endpoint_plugins", frontend.load_endpoint_plugins,
          "A server needs the guard of its routes, with or without `VLLM_PLUGINS`."),
    Patch("WorkerWrapperBase", "init_device", _init_device,
          "Checks the set-up, waits for the first turn, and patches the worker."),
    Patch(WORKER, "load_model", adapter.load_model, "Examines the models once they are loaded."),
    Patch(WORKER, "determine_available_memory", adapter.determine_available_memory,
          "Keeps room on the device for what later servers leave there asleep."),
    Patch(WORKER, "disable_extensible_kv_cache", adapter.disable_extensible_kv_cache,
          "vLLM would refuse a model with no KV cache once sleepers hold part of the device."),
    Patch(WORKER, "compile_or_warm_up_model", adapter.compile_or_warm_up_model,
          "Takes `start_from`, and prepares the first sleep once no graph is being captured."),
    Patch(WORKER, "sleep", adapter.sleep, "Saves what the checkpoint lacks."),
    Patch(WORKER, "wake_up", adapter.wake_up, "Restores and verifies before serving resumes."),
    Patch(WORKER, "discard", adapter.discard, "Notes that the KV cache is asleep."),
    Patch(WORKER, "reload_weights", adapter.reload_weights, "Covers the drafter, and verifies."),
    Patch(WORKER, "start_weight_update", adapter.start_weight_update, _TRANSFER),
    Patch(WORKER, "start_draft_weight_update", adapter.start_draft_weight_update, _TRANSFER),
    Patch(WORKER, "update_weights", adapter.update_weights, _TRANSFER),
    Patch(WORKER, "finish_weight_update", adapter.finish_weight_update, _TRANSFER),
    Patch(WORKER, "add_lora", adapter.write_adapter, _ADAPTER),
    Patch(WORKER, "pin_lora", adapter.write_adapter, _ADAPTER),
    Patch(WORKER, "execute_model", adapter.execute_model,
          "The last guard, for a scheduler that was resumed behind the back of every other."),
    Patch("Executor", "sleep", guard.executor_sleep, _FOLLOW),
    Patch("Executor", "wake_up", guard.executor_wake_up, _FOLLOW),
    Patch("EngineCore", "__init__", startup.create_core,
          "Checks the core, and ends one that takes turns when its server is killed."),
    Patch("EngineCore", "add_request", caches.add_request,
          "Salts a request's blocks with the digest of the weights."),
    Patch("EngineCore", "pause_scheduler", guard.pause_scheduler, _PAUSE),
    Patch("EngineCore", "resume_scheduler", guard.resume_scheduler, "Needs valid weights."),
    Patch("EngineCore", "collective_rpc", guard.collective_rpc,
          "A load waits for a drain, one that fails pauses, and no call meets sleeping memory."),
    Patch("EngineCoreProc", "pause_scheduler", guard.pause_scheduler, _PAUSE),
    Patch("EngineCoreProc", "wake_up", guard.after_draining, _IN_ORDER),
    Patch("EngineCoreProc", "resume_scheduler", guard.after_draining, _IN_ORDER),
    Patch("DPLBAsyncMPClient", "collective_rpc_async", guard.every_reply,
          "vLLM returns only the first data-parallel engine's reply."),
]
# fmt: on


def install() -> None:
    """Wrap all but the worker, or raise `UnsupportedRelease` and wrap nothing."""
    owners = dict.fromkeys(patch.owner for patch in PATCHES if patch.owner != WORKER)
    for owner in owners:
        _check_signatures(owner)
    for owner in owners:
        install_on(owner)


@cache
def install_on(owner: str) -> None:
    for patch in PATCHES:
        if patch.owner == owner:
            patch_class(getattr(internals, owner), patch)


def patch_class(owner: type, patch: Patch) -> None:
    stock = getattr(owner, patch.method)

    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return patch.wrapper(stock, *args, **kwargs)

    setattr(owner, patch.method, method)


def patch_worker(worker: Any, *, may_raise: bool) -> None:
    def wrapped(patch: Patch, stock: adapter.Stock) -> adapter.Stock:
        @wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return patch.wrapper(stock, worker, *args, **kwargs)
            except Agreed as error:
                if may_raise:
                    raise WakeError(str(error)) from None
                return None

        return method

    for patch in PATCHES:
        if patch.owner == WORKER:
            setattr(worker, patch.method, wrapped(patch, getattr(worker, patch.method)))
    # Without the extension, the worker has not inherited these.
    for name in METHODS.difference(dir(worker)):
        setattr(worker, name, getattr(WorkerExtension, name).__get__(worker))


def _check_signatures(owner: str) -> None:
    """A parameter that a release has added would otherwise fail only at the first such call."""
    for patch in PATCHES:
        if patch.owner == owner:
            stock = inspect.signature(getattr(getattr(internals, owner), patch.method))
            kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
            _, *names = (name for name, each in stock.parameters.items() if each.kind in kinds)
            try:
                inspect.signature(patch.wrapper).bind("stock", "self", **dict.fromkeys(names))
            except TypeError:
                cause = f"{owner}.{patch.method} now takes {', '.join(names)}"
                raise internals.UnsupportedRelease(cause) from None
