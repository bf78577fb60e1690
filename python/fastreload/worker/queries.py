"""The calls that change nothing: status, verify and prefetch."""

import copy
import time
from collections.abc import Sequence

from fastreload import _core
from fastreload.errors import RELOAD, WakeError, some
from fastreload.reports import ModelReport, Report
from fastreload.worker.controller import Controller
from fastreload.worker.engine import Role
from fastreload.worker.model import Model
from fastreload.worker.ranks import Agreed
from fastreload.worker.state import Discarded, Incomplete, Valid

_NAMES: dict[type, str] = {Valid: "valid", Discarded: "discarded", Incomplete: "discarded"}


def status(controller: Controller) -> Report:
    state, recorder = controller.state, controller.recorder
    names = {model: _NAMES.get(type(state.seen(model)), "failed") for model in controller.models}
    fields = Report(
        asleep=bool(state.memory.tags),
        mapped=state.is_mapped,
        level=state.memory.level,
        valid=set(names.values()) == {"valid"},
        refusal=state.refusal(),
        preparing=any(model.saver.is_busy for model in controller.models),
        prefetching=any(model.saver.is_compacting for model in controller.models)
        or not all(prefetch.is_done() for prefetch in recorder.prefetches),
        last=copy.deepcopy(recorder.last),
        totals=copy.deepcopy(recorder.totals),
        partial=state.memory.is_partial,
        footprints=controller.engine.footprints(),
    )
    report = recorder.report(None, fields)
    for model, name in names.items():
        image = (saved := model.saver.last) and saved.image
        report["models"][str(model.role)] |= ModelReport(
            valid=name == "valid",
            state=name,
            updated=model.is_updated,
            image=str(image.path) if image else None,
            image_bytes=image.plan.nbytes if image else 0,
        )
    return report


def verify(controller: Controller) -> Report:
    mismatched: list[str] = []

    def compare() -> None:
        controller.state.check_mapped()
        controller.state.check_idle()
        for model in controller.models:
            storages, prefix = model.find_storages(), "draft." * (model.role is Role.DRAFT)
            live = model.device.digests(storages.data)
            differing: Sequence[int] = range(len(storages.sizes))
            if live.shape == model.digests.shape:
                differing = storages.holding(live != model.digests)
            mismatched.extend(prefix + name for name in storages.names_in(differing))
        if mismatched:
            cautions = "".join(model.caution for model in controller.models)
            raise WakeError(
                f"The live bytes of {some(mismatched)} differ from those last recorded; "
                f"if no trainer wrote them, make {RELOAD}.{cautions}"
            )

    error, start = None, time.perf_counter()
    try:
        controller.ranks.together(compare, call="verify")
    except Agreed as agreed:
        error = str(agreed)
    seconds = round(time.perf_counter() - start, 6)
    fields = Report(verified=not error, mismatched=mismatched, seconds=seconds)
    return controller.recorder.report(error, fields)


def prefetch(controller: Controller) -> Report:
    def start_one(model: Model) -> _core.Prefetch:
        saved = model.saver.last
        is_whole = saved and not saved.lacking
        return (saved.plan if saved and is_whole else model.origin.as_loaded().core).prefetch()

    def start() -> None:
        controller.recorder.prefetches = list(map(start_one, controller.models))

    try:
        controller.ranks.together(start, call="prefetch")
    except Agreed as error:
        return controller.recorder.report(str(error))
    return controller.recorder.report()
