"""`fastreload.update`: takes an engine through an update, from the trainer's side."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch

from fastreload.checkpoint.files import locate
from fastreload.client import transport
from fastreload.client.steps import Steps, attempt, call, run, run_async
from fastreload.errors import WakeError, sentence
from fastreload.reports import Report
from fastreload.restore import shared

Source = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]


def update(llm: Any, weights: Source) -> Report:
    """Give an `LLM` new weights, whether it is awake or asleep, and leave it serving.

    `weights` is a mapping, (name, tensor) pairs, or the path of a checkpoint. What it does not
    name stays as it was. After a `WakeError`, the engine holds the old weights or is paused.
    """
    # Nothing would step an `LLM`'s requests while it waited for them.
    return run(_steps(llm, llm.llm_engine, weights, "keep"))


async def update_async(llm: Any, weights: Source, *, mode: str = "wait") -> Report:
    """`update` for an `AsyncLLM`.

    Requests in flight finish first with `mode="wait"`, end with "abort", and with "keep" go on
    afterwards, from a cache that the new weights have computed anew.
    """
    if mode not in ("wait", "abort", "keep"):
        raise ValueError(f'mode must be "wait", "abort" or "keep", not {mode!r}')
    return await run_async(_steps(llm, llm, weights, mode))


def _steps(llm: Any, engine: Any, source: Source, mode: str) -> Steps:
    has_paused = False
    # Its address is the update's id. The workers see it vanish if this process does.
    with closing(shared.Shared(1)) as token:
        step = partial(_step, llm, token.address)
        try:
            # First of all, so that ranks with callers of their own hear of any error below.
            begun = yield from step("begin")
            tied = transport.Tied(begun["tied_shape"])
            path, entries, pairs = _open(source, tied)
            yield from step("check", entries=entries, path=path, tied=tied.fingerprints)
            # From here on, the open update keeps others from resuming the engine.
            if has_paused := not (yield from attempt(engine.is_sleeping)):
                yield from attempt(lambda: engine.sleep(0, mode))
            yield from _reset_caches(engine)
            if path is not None:
                yield from step("load_path")
            elif all(rank["process"] == shared.process() for rank in begun["ranks"]):
                yield from transport.hand_over(step, pairs, begun["staging_bytes"], bool(entries))
            else:
                yield from transport.share(step, pairs, begun["staging_bytes"])
            report = yield from step("finish", tied=tied.fingerprints)
        except GeneratorExit:
            raise
        except BaseException as error:
            # A step that fails ends the update, but only in the engine where it failed.
            failed = isinstance(error, WakeError) and error.report
            if not failed or any(rank["ok"] for rank in failed["ranks"]):
                with suppress(WakeError):
                    yield from step("abort", error=sentence(error))
            if has_paused:
                # Refused unless the weights are whole.
                with suppress(WakeError):
                    yield from attempt(llm.wake_up)
            raise
    yield from attempt(llm.wake_up)
    return report


def _open(
    source: Source, tied: transport.Tied
) -> tuple[str | None, list[list[Any]] | None, Iterator[transport.Described]]:
    """Return the path, or else the tensors and, unless they come from a generator, their list."""
    if isinstance(source, str | os.PathLike):
        path = str(locate(source).path) if os.path.lexists(source) else os.fspath(source)
        return path, None, iter(())
    if not isinstance(source, Iterable):
        kind = type(source).__name__
        raise WakeError(f"update takes a mapping, (name, tensor) pairs or a path, not {kind}.")
    pairs = transport.described(source.items() if isinstance(source, Mapping) else source)
    if not isinstance(source, Mapping | list | tuple):
        return None, None, tied.watch(pairs)
    listed = list(pairs)
    tied.note_all(listed)
    return None, [list(entry) for entry, _ in listed], iter(listed)


def _reset_caches(engine: Any) -> Steps:
    reset = partial(engine.reset_prefix_cache, reset_running_requests=True, reset_connector=True)
    if not (yield from attempt(reset)):
        raise WakeError(
            "The engine could not drop what it has cached from the old weights, so nothing was "
            "written; mend its KV connector, and repeat the update."
        )
    yield from attempt(engine.reset_encoder_cache)
    return {}


def _step(llm: Any, caller: list[str], step: str, **arguments: Any) -> Steps:
    return call(llm, "_fastreload_update", step=step, caller=caller, **arguments)
