"""Every method of vLLM that fastreload wraps, and why. A wrapper gets the stock method first."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NamedTuple

from fastreload.engine import adapter, guard, sharing, support, switch
from fastreload.errors import WakeError
from fastreload.worker.extension import METHODS, WorkerExtension
from fastreload.worker.ranks import Agreed

#: Patched on one worker that has opted in. The other owners are patched for all.
WORKER = "Worker"
_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
_WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_CORE = "vllm.v1.engine.core:EngineCore"
_CORE_PROCESS = "vllm.v1.engine.core:EngineCoreProc"
CLIENT = "vllm.v1.engine.core_client:DPLBAsyncMPClient"


class Patch(NamedTuple):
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
    support.check_config(worker.vllm_config)
    with sharing.among_sleepers(worker) if options.take_turns else nullcontext():
        stock(wrapper)
    support.check_release(worker)
    # vLLM stops reading replies at the first exception, so only the last rank may raise.
    # Under an external launcher, each rank has a caller of its own.
    is_launched = worker.parallel_config.distributed_executor_backend == "external_launcher"
    is_last = all(group.is_last_rank for group in adapter.groups())
    try:
        import_module("fastreload.engine.module")
        patch_worker(worker, may_raise=is_launched or is_last)
    except (ImportError, AttributeError) as error:
        raise support.unsupported_release(error) from error
    # vLLM warns that a reload will forget the drafter, which is no longer true.
    logger = logging.getLogger("vllm.v1.worker.gpu_worker")
    logger.addFilter(lambda record: "restores only the target" not in str(record.msg))


_TRANSFER = "A weight transfer is one write, and nothing serves until it has ended."
_ADAPTER = "An adapter that is written to sleeping memory would be lost."
_FOLLOW = "vLLM changes its tags only on success, so they follow the workers' instead."
_PAUSE = "A caller's pause is never ours to end, and no request may drain on bad weights."
_IN_ORDER = "A sleep that is still draining would free the memory of a serving engine."
# fmt: off
PATCHES = [
    Patch(_ARGUMENTS, "create_engine_config", switch.create_engine_config,
          "Reads the environment once, into the configuration that every worker gets."),
    Patch("vllm.plugins", "load_endpoint_plugins", sharing.load_endpoint_plugins,
          "A server that sleeps by itself needs the routes, with or without `VLLM_PLUGINS`."),
    Patch(_WRAPPER, "init_device", _init_device,
          "Checks the set-up and patches the worker, since an extension may override nothing."),
    Patch(WORKER, "load_model", adapter.load_model, "Examines the models once they are loaded."),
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
    Patch(_EXECUTOR, "__init__", switch.create_executor,
          "An engine that takes turns must not outlive its server."),
    Patch(_EXECUTOR, "sleep", guard.executor_sleep, _FOLLOW),
    Patch(_EXECUTOR, "wake_up", guard.executor_wake_up, _FOLLOW),
    Patch(_CORE, "pause_scheduler", guard.pause_scheduler, _PAUSE),
    Patch(_CORE, "resume_scheduler", guard.resume_scheduler, "Resumes only on valid weights."),
    Patch(_CORE, "collective_rpc", guard.collective_rpc,
          "A load waits for a drain, and one that fails pauses the engine until it is mended."),
    Patch(_CORE_PROCESS, "pause_scheduler", guard.pause_scheduler, _PAUSE),
    Patch(_CORE_PROCESS, "wake_up", guard.after_draining, _IN_ORDER),
    Patch(_CORE_PROCESS, "resume_scheduler", guard.after_draining, _IN_ORDER),
    Patch(CLIENT, "collective_rpc_async", guard.every_reply,
          "vLLM returns only the first data-parallel engine's reply."),
]
# fmt: on


def install() -> None:
    for owner in dict.fromkeys(patch.owner for patch in PATCHES if patch.owner != WORKER):
        install_on(owner)


@cache
def install_on(owner: str) -> None:
    for patch in PATCHES:
        if patch.owner == owner:
            patch_class(resolve_name(owner), patch)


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
