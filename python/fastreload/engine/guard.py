"""Keeps the scheduler of an engine that opted in paused while its weights are not valid."""

from functools import wraps
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore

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


def install() -> None:
    stock_resume, stock_rpc = EngineCore.resume_scheduler, EngineCore.collective_rpc

    @wraps(stock_resume)
    def resume_scheduler(core: Any) -> None:
        if why := _refusal(core):
            raise WakeError(why)
        stock_resume(core)

    @wraps(stock_rpc)
    def collective_rpc(core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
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


def _refusal(core: Any) -> str | None:
    config = core.vllm_config
    if config.load_config.load_format != LOAD_FORMAT:
        extension = config.parallel_config.worker_extension_cls
        if not extension or not issubclass(resolve_obj_by_qualname(extension), WorkerExtension):
            return None
    return next(filter(None, core.model_executor.collective_rpc("_fastreload_refusal")), None)
