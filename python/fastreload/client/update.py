"""`fastreload.update`: takes an engine through an update, from the trainer's side."""

import math
from bisect import bisect
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any

from fastreload.checkpoint.names import WRAPPERS
from fastreload.client import transport
from fastreload.client.sources import Described, Opened, Source, Weights
from fastreload.client.steps import Steps, attempt, call, check_engine, reset_caches, run, run_async
from fastreload.engine.caller import offline_engine
from fastreload.errors import WakeError, sentence
from fastreload.reports import Report
from fastreload.restore import shared
from fastreload.worker.update import BATCHES, Step


def update(llm: Any, weights: Weights | None = None, *, draft: Weights | None = None) -> Report:
    """Give an `LLM` new weights, whether it is awake or asleep, and leave it serving.

    `weights` and `draft` are each a module, a mapping, (name, tensor) pairs, or the path of a
    checkpoint. What they do not name stays as it was. After a `WakeError`, the engine holds the
    old weights or is paused. A rank of a sharded trainer that has no engine passes `None`.
    """
    with _sources(llm, weights, draft) as sources:
        if llm is None:
            return Report(ok=True, error=None)
        check_engine(llm, "update")
        # Nothing would step an `LLM`'s requests while it waited for them.
        return run(_steps(llm, offline_engine(llm), sources, "keep"))


async def update_async(
    llm: Any, weights: Weights | None = None, *, draft: Weights | None = None, mode: str = "wait"
) -> Report:
    """`update` for an `AsyncLLM`.

    Requests in flight finish first with `mode="wait"`, end with "abort", and with "keep" go on
    afterwards, from a cache that the new weights have computed anew.
    """
    if mode not in ("wait", "abort", "keep"):
        raise ValueError(f'mode must be "wait", "abort" or "keep", not {mode!r}')
    with _sources(llm, weights, draft) as sources:
        if llm is None:
            return Report(ok=True, error=None)
        check_engine(llm, "update_async")
        return await run_async(_steps(llm, llm, sources, mode))


@contextmanager
def _sources(llm: Any, weights: Weights | None, draft: Weights | None) -> Iterator[list[Source]]:
    given = {"target": weights, "draft": draft}
    sources = [Source(role, each) for role, each in given.items() if each is not None]
    if llm is None and not any(source.may_gather() for source in sources):
        raise WakeError("update takes None for an engine only on a rank that holds shards.")
    try:
        yield sources
    finally:
        # The trainer's other ranks would wait for this one for ever.
        for source in sources:
            source.finish_gathering()


def _steps(llm: Any, engine: Any, sources: list[Source], mode: str) -> Steps:
    has_paused = False
    # Its address is the update's id. The workers see it vanish if this process does.
    with closing(shared.Shared(1)) as token:
        step = partial(_step, llm, token.address)
        try:
            # First of all, so that ranks with callers of their own hear of any error below.
            begun = yield from step("begin")
            if not sources:
                raise WakeError("update needs weights, draft or both.")
            own = {prefix for rank in begun["ranks"] for prefix in rank["prefixes"]}
            opened = [_apart(source.open(set(WRAPPERS) - own), begun) for source in sources]
            tied = transport.Tied(begun["tied_shape"])
            opened = [_watched(each, tied) if each.role == "target" else each for each in opened]
            yield from step("check", sources=list(map(_summary, opened)), tied=tied.fingerprints)
            # From here on, the open update keeps others from resuming the engine.
            has_paused = not (yield from attempt(engine.is_sleeping))
            # Someone else's pause may have frozen requests, to which `mode` applies too.
            can_drain = mode == "wait" and all(rank["valid"] for rank in begun["ranks"])
            if has_paused or can_drain or mode == "abort":
                yield from attempt(lambda: engine.sleep(0, mode))
            yield from reset_caches(engine)
            for number, each in enumerate(opened):
                if number:
                    yield from step("next")
                yield from _send(step, each, begun)
            report = yield from step("finish", tied=tied.fingerprints)
        except GeneratorExit:
            raise
        except BaseException as error:
            # A step that fails ends the update only in its own engine, and a batch ends it in none.
            failed = isinstance(error, WakeError) and error.report
            if not failed or any(rank["ok"] or "is_open" in rank for rank in failed["ranks"]):
                with suppress(WakeError):
                    yield from step("abort", error=sentence(error))
            if has_paused:
                # Refused unless the weights are whole.
                with suppress(WakeError):
                    yield from attempt(llm.wake_up)
            raise
        yield from attempt(llm.wake_up)
    return report


def _apart(source: Opened, begun: Report) -> Opened:
    """Replace with a copy each tensor that lies in the weights, which the update overwrites."""
    here = [rank for rank in begun["ranks"] if rank["process"] == shared.process()]
    spans = sorted(span for rank in here for span in rank["spans"])
    starts, ends = [start for start, _ in spans], [0, *accumulate((end for _, end in spans), max)]

    def apart(pair: Described) -> Described:
        entry, tensor = pair
        if tensor.data_ptr() >= ends[bisect(starts, tensor.data_ptr())]:
            return pair
        if not all(rank["is_whole"] for rank in here):
            raise WakeError(
                f"Tensor {entry.name!r} lies in the engine's own weights, which are asleep or not "
                "whole; leave it out, or give a copy that was made while they were."
            )
        return entry, tensor.to("cpu", copy=True)

    pairs = map(apart, source.pairs)
    return source._replace(pairs=iter(list(pairs)) if source.is_held else pairs)


def _watched(source: Opened, tied: transport.Tied) -> Opened:
    if not source.is_held:
        # Where the names are known, the tied tensors are made now, and compared before any write.
        pairs = tied.watch(source.pairs)
        firsts = list(islice(pairs, tied.reach(source.entries or [])))
        return source._replace(pairs=chain(_emptying(firsts), pairs))
    listed = list(source.pairs)
    tied.note_all(listed)
    return source._replace(pairs=iter(listed))


def _emptying(held: list[Described]) -> Iterator[Described]:
    while held:
        yield held.pop(0)


def _summary(source: Opened) -> dict[str, Any]:
    entries = None if source.entries is None else list(map(list, source.entries))
    return {"role": source.role, "entries": entries, "path": source.path}


def _send(step: transport.Step, source: Opened, begun: Report) -> Steps:
    if source.path is not None:
        return step("load_path")
    may_change = source.entries is None
    if any(rank["process"] != shared.process() for rank in begun["ranks"]):
        return transport.share(step, source.pairs, begun["staging_bytes"], may_change)
    limit = math.inf if source.is_held else begun["staging_bytes"]
    return transport.hand_over(step, source.pairs, limit, may_change=may_change)


def _step(llm: Any, caller: list[str], step: str, **arguments: Any) -> Steps:
    method = "_fastreload_batch" if Step(step) in BATCHES else "_fastreload_update"
    return call(llm, method, step=step, caller=caller, **arguments)
