"""In the engine's core: puts calls in order, and lets only valid weights be scheduled.

`patches.py` says which of vLLM's methods each function wraps. None changes an engine that has
not opted in, and none imports vLLM, so that tests can give them a fake core.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from fastreload.engine import caches
from fastreload.engine.internals import NEED_ALL_MEMORY, NEED_WEIGHTS
from fastreload.engine.switch import has_opted_in
from fastreload.errors import WakeError
from fastreload.reports import NOT_OPTED_IN, Sighting
from fastreload.worker.engine import TAGS, WEIGHTS
from fastreload.worker.extension import METHODS

Stock = Callable[..., Any]

#: A method for `collective_rpc` that the core answers itself, with a `Sighting`.
OBSERVE = "_fastreload_observe"
#: Calls that can leave a serving engine with half its weights.
_WRITERS = (
    *("fastreload_reload", "_fastreload_update", "_fastreload_wake", "reload_weights"),
    *("start_weight_update", "start_draft_weight_update", "update_weights", "finish_weight_update"),
    *("_fastreload_roll_out", "_fastreload_switch", "_fastreload_batch"),
)
#: The memory that each of vLLM's own worker methods would touch. vLLM checks for none of it.
_TOUCHED = dict.fromkeys(NEED_WEIGHTS.split(), frozenset({WEIGHTS}))
_TOUCHED |= dict.fromkeys(NEED_ALL_MEMORY.split(), TAGS)
_NOT_PAUSED = (
    "Data-parallel engines of an MoE model run each other's tokens, so their weights must not "
    "change while they serve; call sleep(level=0) first and wake_up() afterwards."
)
#: Set on a core: whether the pause is ours to end, and the pauses that are still draining.
_HELD, _DRAINING = "_fastreload_held", "_fastreload_draining"
#: Set on an executor once a server observes it: each rank's status after the last change.
_STATUSES = "_fastreload_statuses"


def executor_sleep(stock: Stock, model_executor: Any, level: int = 1) -> None:
    if not _is_ours(model_executor):
        stock(model_executor, level)
        return
    with _following_memory(model_executor):
        # The workers know what is asleep. vLLM would skip them if it took the weights to be.
        model_executor.sleeping_tags.clear()
        stock(model_executor, level)


def executor_wake_up(stock: Stock, model_executor: Any, tags: list[str] | None = None) -> None:
    if not (TAGS.issuperset(tags or ()) and _is_ours(model_executor)):
        stock(model_executor, tags)
        return
    if not model_executor.is_sleeping:
        # vLLM would only log a warning, at the end of every switch between checkpoints.
        return
    with _following_memory(model_executor):
        # So that a call which failed half way reaches the workers when it is repeated.
        model_executor.sleeping_tags.update(tags or ())
        stock(model_executor, tags and sorted(set(tags)))


def pause_scheduler(stock: Stock, core: Any, mode: str = "abort", *args: Any, **kwargs: Any) -> Any:
    model_executor = core.model_executor
    if not _is_ours(model_executor):
        return stock(core, mode, *args, **kwargs)
    is_frozen = mode == "wait" and core.is_scheduler_paused() and core.scheduler.running
    if is_frozen and (why := _ask(model_executor, "_fastreload_refusal")):
        raise WakeError(f'Requests cannot finish now; use mode "abort". {why}')
    draining = stock(core, mode, *args, **kwargs)
    vars(core).pop(_HELD, None)
    if draining is not None:
        vars(core)[_DRAINING] = [*_draining(core), draining]
    return draining


def resume_scheduler(stock: Stock, core: Any) -> None:
    model_executor = core.model_executor
    if _is_ours(model_executor):
        why = _ask(model_executor, "_fastreload_resume")
        _follow_statuses(model_executor)
        if why:
            raise WakeError(why)
        if caches.is_salted(core):
            caches.follow_weights(core)
        if model_executor.is_sleeping and hasattr(core, "ignore_start_dp_wave"):
            raise WakeError("The KV cache is asleep; call wake_up() first.")
        if model_executor.is_sleeping:
            # A request would write to unmapped memory. Waking the KV cache resumes by itself.
            return
    stock(core)
    vars(core).pop(_HELD, None)


def after_draining(stock: Stock, core: Any, *args: Any, **kwargs: Any) -> Any:
    """Make the call once every pause, and the sleep that waits for it, has ended."""
    if not (draining := _draining(core)):
        return stock(core, *args, **kwargs)
    answer: Future[Any] = Future()

    def call(_: object) -> None:
        if still := _draining(core):
            still[0].add_done_callback(call)
            return
        try:
            answer.set_result(stock(core, *args, **kwargs))
        except Exception as error:
            answer.set_exception(error)

    draining[0].add_done_callback(call)
    return answer


def collective_rpc(stock: Stock, core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    def write(core: Any) -> Any:
        # One such engine cannot stop alone after a failed load. An update pauses them by itself.
        is_in_step = not getattr(core, "ignore_start_dp_wave", True)
        if is_in_step and method == "fastreload_reload":
            return stock(core, "_fastreload_failure", args=(_NOT_PAUSED,))
        if is_in_step and not method.startswith("_fastreload"):
            raise WakeError(_NOT_PAUSED)
        try:
            return stock(core, method, *args, **kwargs)
        finally:
            if not (method == "_fastreload_batch" and core.is_scheduler_paused()):
                caches.follow_weights(core, keeps_blocks=method == "_fastreload_switch")
                _follow_weights(core)
                _follow_statuses(core.model_executor)

    if method == OBSERVE:
        return [_observe(core, *args, **kwargs)]
    if method in _WRITERS and _is_ours(core.model_executor):
        return after_draining(write, core)
    # A method that the workers lack would leave the replies of all but one rank unread.
    if isinstance(method, str) and method in METHODS and not _is_ours(core.model_executor):
        raise WakeError(NOT_OPTED_IN)
    if isinstance(method, str) and method in _TOUCHED and _is_ours(core.model_executor):
        for tag in sorted(_TOUCHED[method] & core.model_executor.sleeping_tags):
            raise WakeError(f"{method} needs memory that is asleep ({tag}); wake the engine first.")
    return stock(core, method, *args, **kwargs)


async def every_reply(
    stock: Stock, client: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
) -> Any:
    if not (isinstance(method, str) and (method in METHODS or method == OBSERVE)):
        return await stock(client, method, timeout, args, kwargs)
    call = ("collective_rpc", method, timeout, args, kwargs)
    return [rank for engine in await client.call_utility_all_async(*call) for rank in engine]


@contextmanager
def _following_memory(model_executor: Any) -> Iterator[None]:
    """A failed call clears no tag, so that the next one reaches every data-parallel engine."""
    kept = set(model_executor.sleeping_tags)
    try:
        yield
        kept.clear()
    finally:
        model_executor.sleeping_tags = kept.union(_ask(model_executor, "_fastreload_asleep"))
        _follow_statuses(model_executor)


def _observe(core: Any, timeout: Any, args: tuple[bool], kwargs: Any = None) -> Sighting:
    """The one argument says whether to ask the workers. The first call always does."""
    model_executor = core.model_executor
    if args[0] or _STATUSES not in vars(model_executor):
        vars(model_executor)[_STATUSES] = model_executor.collective_rpc("fastreload_status")
    return Sighting(
        is_paused=core.is_scheduler_paused(),
        is_draining=bool(_draining(core)),
        has_requests=bool(core.scheduler.requests),
        is_running=bool(core.scheduler.running),
        pid=os.getpid(),
        tags=sorted(model_executor.sleeping_tags),
        ranks=vars(model_executor)[_STATUSES],
    )


def _follow_statuses(model_executor: Any) -> None:
    if _STATUSES in vars(model_executor):
        vars(model_executor)[_STATUSES] = model_executor.collective_rpc("fastreload_status")


def _follow_weights(core: Any) -> None:
    """Pause after a failed load, and carry on after a retry, unless someone else has paused."""
    is_held, pause_state = _HELD in vars(core), type(core.scheduler.pause_state)
    if core.is_scheduler_paused() and not is_held:
        return
    if _ask(core.model_executor, "_fastreload_refusal"):
        core.scheduler.set_pause_state(pause_state.PAUSED_ALL)
        vars(core)[_HELD] = True
    elif vars(core).pop(_HELD, False):
        core.scheduler.set_pause_state(pause_state.UNPAUSED)


def _draining(core: Any) -> list[Future[Any]]:
    return [pause for pause in vars(core).get(_DRAINING, ()) if not pause.done()]


def _ask(model_executor: Any, method: str) -> Any:
    return model_executor.collective_rpc(method)[0]


def _is_ours(model_executor: Any) -> bool:
    # A worker in this process can change the load format in the configuration that it shares.
    worker = getattr(model_executor, "driver_worker", None)
    return hasattr(worker, "_fastreload") or has_opted_in(model_executor.vllm_config)
