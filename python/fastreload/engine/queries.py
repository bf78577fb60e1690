"""The calls that change no weight: status, verify and prefetch."""

import time
from collections.abc import Sequence
from dataclasses import asdict

from fastreload.engine.model import State
from fastreload.engine.ranks import Agreed
from fastreload.engine.report import Report
from fastreload.engine.state import Weights
from fastreload.errors import WakeError, some


def status(weights: Weights) -> Report:
    refusal = weights.refusal()
    report = weights.reports.make(
        asleep=bool(weights.sleeping_tags),
        mapped=weights.is_mapped,
        level=weights.level if weights.sleeping_tags else None,
        valid=all(model.state is State.VALID for model in weights.models),
        refusal=refusal,
        prefetching=not all(prefetch.is_done() for prefetch in weights.reports.prefetches),
        last=weights.reports.last,
        totals={name: asdict(totals) for name, totals in weights.reports.totals.items()},
    )
    for model in weights.models:
        image = model.snapshot and model.snapshot.image
        report["models"][model.role] |= {
            "valid": model.state is State.VALID,
            "state": model.state.value,
            "updated": model.is_updated,
            "image": str(image.path) if image else None,
            "image_bytes": image.plan.nbytes if image else 0,
        }
    return report


def verify(weights: Weights) -> Report:
    mismatched: list[str] = []

    def compare() -> None:
        weights.check_mapped()
        weights.check_idle()
        for model in weights.models:
            live, prefix = model.live_digests(), "draft." if model.role == "draft" else ""
            storages = model.storages
            differing: Sequence[int] = range(len(storages.sizes))
            if live.shape == model.digests.shape:
                differing = storages.holding(live != model.digests)
            mismatched.extend(prefix + name for name in storages.names_in(differing))
        if mismatched:
            raise WakeError(
                f"The live bytes of {some(mismatched)} differ from those last recorded; "
                "if no trainer wrote them, call fastreload_reload."
            )

    error, start = None, time.perf_counter()
    try:
        weights.ranks.together(compare)
    except Agreed as agreed:
        error = str(agreed)
    seconds = round(time.perf_counter() - start, 6)
    return weights.reports.make(error, verified=not error, mismatched=mismatched, seconds=seconds)


def prefetch(weights: Weights) -> Report:
    def start() -> None:
        weights.reports.prefetches = [
            (m.snapshot.plan if m.snapshot else m.origin.as_loaded(m.module).core).prefetch()
            for m in weights.models
        ]

    try:
        weights.ranks.together(start)
    except Agreed as error:
        return weights.reports.make(str(error))
    return weights.reports.make()
