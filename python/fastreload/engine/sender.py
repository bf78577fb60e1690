"""`fastreload.update`: takes an engine through an update, from the trainer's side."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from fastreload.checkpoint.files import locate
from fastreload.engine import client, tensors
from fastreload.engine.client import Report, Steps
from fastreload.errors import WakeError, sentence
from fastreload.restore import shared

Source = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]


def update(llm: Any, weights: Source) -> Report:
    """Give an `LLM` new weights, whether it is awake or asleep, and leave it serving.

    `weights` is a mapping, (name, tensor) pairs, or the path of a checkpoint. What it does not
    name stays as it was. After a `WakeError`, the engine holds the old weights or is paused.
    """
    # Nothing would step an `LLM`'s requests while it waited for them.
    return client.run(_steps(llm, llm.llm_engine, weights, "keep"))


async def update_async(llm: Any, weights: Source, *, mode: str = "wait") -> Report:
    """`update` for an `AsyncLLM`.

    Requests in flight finish first with `mode="wait"`, end with "abort", and with "keep" go on
    afterwards, from a cache that the new weights have computed anew.
    """
    if mode not in ("wait", "abort", "keep"):
        raise ValueError(f'mode must be "wait", "abort" or "keep", not {mode!r}')
    return await client.run_async(_steps(llm, llm, weights, mode))


def _steps(llm: Any, engine: Any, source: Source, mode: str) -> Steps:
    step = partial(_step, llm)
    pairs: Iterator[tensors.Described] = iter(())
    path, entries = None, None
    if isinstance(source, str | os.PathLike):
        path = str(locate(source).path) if os.path.lexists(source) else os.fspath(source)
    elif isinstance(source, Mapping | list | tuple):
        described = list(
            tensors.described(source.items() if isinstance(source, Mapping) else source)
        )
        pairs, entries = iter(described), [list(entry) for entry, _ in described]
    else:
        pairs = tensors.described(source)

    status = yield from client.call(llm, "fastreload_status")
    was_serving = not (yield engine.is_sleeping)
    if status["level"] == 1 and not status["mapped"]:
        # The checks may need to see the weights.
        yield lambda: llm.wake_up(["weights"])
    begun = yield from _begin(llm, entries, path)
    try:
        is_here = all(rank["process"] == shared.process() for rank in begun["ranks"])
        if was_serving:
            yield lambda: engine.sleep(0, mode)
        yield lambda: engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        yield engine.reset_encoder_cache
        if not (yield from client.call(llm, "fastreload_status"))["mapped"]:
            yield lambda: llm.wake_up(["weights"])
        if path is not None:
            yield from step("load_path")
        elif is_here:
            yield from tensors.hand_over(step, pairs, begun["staging_bytes"], entries is not None)
        else:
            yield from tensors.share(step, pairs, begun["staging_bytes"])
        report = yield from step("finish")
    except GeneratorExit:
        raise
    except BaseException as error:
        with suppress(WakeError):
            yield from step("abort", error=sentence(error))
        if was_serving:
            # Refused unless the old weights are whole.
            with suppress(Exception):
                yield llm.wake_up
        raise
    yield from client.resume(llm)
    return report


def _begin(llm: Any, entries: object, path: str | None) -> Steps:
    try:
        return (yield from _step(llm, "begin", entries=entries, path=path))
    except WakeError as error:
        # Another data-parallel engine may have begun. If none has, the open update is not ours.
        if error.report and any(rank["ok"] for rank in error.report["ranks"]):
            with suppress(WakeError):
                yield from _step(llm, "abort", error=sentence(error))
        raise


def _step(llm: Any, step: str, **arguments: Any) -> Steps:
    return client.call(llm, "_fastreload_update", step=step, **arguments)
