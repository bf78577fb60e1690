"""Keeps the scheduler of an engine that opted in paused while its weights are not valid."""

from functools import wraps
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import DPEngineCoreProc, EngineCore

from fastreload.engine.extension import WorkerExtension
from fastreload.engine.options import LOAD_FORMAT
from fastreload.errors import WakeError

#: Calls that can leave a serving engine with half its weights.
_WRITERS = (
    "fastreload_reload",
    "_fastreload_update",
    "reload_weights",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
)
_NOT_PAUSED = (
    "Data-parallel engines of an MoE model run each other's tokens, so their weights must not "
    "change while they serve; call sleep(level=0) first and wake_up() afterwards."
)


def install() -> None:
    stock_resume, stock_rpc = EngineCore.resume_scheduler, EngineCore.collective_rpc

    @wraps(stock_resume)
    def resume_scheduler(core: Any) -> None:
        if why := _refusal(core, in_step=True):
            raise WakeError(why)
        stock_resume(core)

    @wraps(stock_rpc)
    def collective_rpc(core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method in _WRITERS and _must_pause_first(core, method):
            if method == "fastreload_reload":
                return stock_rpc(core, "_fastreload_failure", args=(_NOT_PAUSED,))
            raise WakeError(_NOT_PAUSED)
        try:
            return stock_rpc(core, method, *args, **kwargs)
        finally:
            if method in _WRITERS:
                _follow_weights(core)

    EngineCore.resume_scheduler, EngineCore.collective_rpc = resume_scheduler, collective_rpc


def _follow_weights(core: Any) -> None:
    """Pauses after a failed load, and carries on by itself after a retry that works."""
    was_held = vars(core).pop("_fastreload_held", False)
    if core.model_executor.is_sleeping or (core.is_scheduler_paused() and not was_held):
        return
    if _refusal(core):
        core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        core._fastreload_held = True
    elif was_held:
        core.scheduler.set_pause_state(PauseState.UNPAUSED)


def _must_pause_first(core: Any, method: str) -> bool:
    """One such engine cannot stop alone after a failed load. An update pauses them by itself."""
    is_serving_in_step = isinstance(core, DPEngineCoreProc) and not core.ignore_start_dp_wave
    return is_serving_in_step and method != "_fastreload_update" and _has_opted_in(core)


def _refusal(core: Any, in_step: bool = False) -> str | None:
    if not _has_opted_in(core):
        return None
    why: str | None = core.model_executor.collective_rpc("_fastreload_refusal", args=(in_step,))[0]
    return why


def _has_opted_in(core: Any) -> bool:
    config = core.vllm_config
    extension = config.parallel_config.worker_extension_cls
    return config.load_config.load_format == LOAD_FORMAT or (
        bool(extension) and issubclass(resolve_obj_by_qualname(extension), WorkerExtension)
    )
