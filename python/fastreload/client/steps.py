"""Drives an engine from the caller's side. One script of steps serves `LLM` and `AsyncLLM`."""

import asyncio
import inspect
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from fastreload.engine import caller, plugin
from fastreload.errors import WakeError, on_rank
from fastreload.reports import NOT_OPTED_IN, Report

#: Yields calls on the engine, and is sent what each returns or thrown what it raises.
Steps = Generator[Callable[[], Any], Any, Report]

#: The event loop keeps only weak references to its tasks.
_RUNNING: set[asyncio.Task[Report]] = set()


def wake(llm: Any) -> Report:
    """Wake an `LLM` with the weights that it had before it slept, and return the report.

    Raises `WakeError` if they cannot be restored. The engine then stays paused.
    """
    check_engine(llm, "wake")
    return run(wake_steps(llm))


async def wake_async(llm: Any) -> Report:
    """`wake` for an `AsyncLLM`."""
    check_engine(llm, "wake_async")
    return await run_async(wake_steps(llm))


def check_engine(llm: Any, function: str) -> None:
    """Raise unless the public function of this name can drive `llm`, and say which can."""
    plain, rpc = function.removesuffix("_async"), getattr(llm, "collective_rpc", None)
    cure = None
    if isinstance(llm, str):
        cure = (
            "run `fastreload wake URL` for a server"
            if plain == "wake"
            else "give a server new weights through vLLM's weight-transfer API or reload_weights"
        )
    elif hasattr(rpc, "remote"):
        cure = f"call fastreload.{function} inside the actor, on the engine that it holds"
    elif not callable(rpc):
        cure = "pass the vllm.LLM or AsyncLLM itself, as the first argument"
    elif function == plain and inspect.iscoroutinefunction(rpc):
        cure = f"await fastreload.{plain}_async for this one"
    elif function != plain and caller.is_offline(llm):
        cure = f"call fastreload.{plain} for this one"
    if cure:
        wanted = "an LLM" if function == plain else "an AsyncLLM"
        raise WakeError(f"fastreload.{function} takes {wanted}, not {type(llm).__name__}; {cure}.")


def wake_steps(llm: Any) -> Steps:
    report = yield from call(llm, "_fastreload_wake")
    yield from attempt(llm.wake_up)
    return report


def reset_caches(engine: Any) -> Steps:
    reset = partial(engine.reset_prefix_cache, reset_running_requests=True, reset_connector=True)
    if not (yield from attempt(reset)):
        raise WakeError(
            "The engine could not drop what it has cached from the old weights, so nothing was "
            "written; mend its KV connector, and try again."
        )
    yield from attempt(engine.reset_encoder_cache)
    return {}


def attempt(action: Callable[[], Any]) -> Generator[Callable[[], Any], Any, Any]:
    """Make one call on the engine. Whatever it raises becomes a `WakeError`."""
    try:
        return (yield action)
    except WakeError:
        raise
    except Exception as error:
        raise WakeError(str(error)) from error


def call(llm: Any, method: str, **kwargs: Any) -> Steps:
    """Call one of the extension's methods on every rank, and raise if it failed."""
    try:
        reports = yield from attempt(lambda: llm.collective_rpc(method, kwargs=kwargs))
    except WakeError as error:
        if method in str(error):
            raise WakeError(NOT_OPTED_IN) from error
        raise
    report = merged(reports)
    if not report["ok"]:
        # The ranks have not agreed on the failure of an update's batch.
        start = (
            on_rank(report["rank"], [r["error"] for r in reports]) if "is_open" in report else ""
        )
        raise WakeError(start + str(report["error"]), report)
    return report


def merged(reports: list[Report]) -> Report:
    """Return the first rank's report, or the first failure, with all of them under `ranks`."""
    # A data-parallel engine that was already awake has nothing to verify.
    busy = [report for report in reports if report.get("route")] or reports
    report = next((each for each in reports if not each["ok"]), busy[0]) | Report(ranks=reports)
    if "seconds" in report:
        report["seconds"] = max(rank.get("seconds", 0) for rank in busy)
        report["verified"] = all(rank.get("verified") for rank in busy)
    if "changed" in report:
        report["changed"] = any(rank.get("changed") for rank in reports)
    if "bytes_read" in report:
        report["bytes_read"] = sum(rank.get("bytes_read", 0) for rank in busy)
    return report


def run(steps: Steps) -> Report:
    try:
        step = next(steps)
        while True:
            try:
                result = step()
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as done:
        report: Report = done.value
        return report


async def run_async(steps: Steps) -> Report:
    """A cancellation takes effect between two calls, and waits while the steps tidy up.

    The engine would carry out a cancelled call all the same, and nobody would know its result.
    """
    plugin.hear_every_engine()
    cancellations: list[asyncio.CancelledError] = []
    task = asyncio.create_task(_drive(steps, cancellations))
    _RUNNING.add(task)
    task.add_done_callback(_RUNNING.discard)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError as cancellation:
        cancellations.append(cancellation)
        await asyncio.wait([task])
        raise


async def _drive(steps: Steps, cancellations: list[asyncio.CancelledError]) -> Report:
    try:
        step = next(steps)
        while True:
            try:
                result = await step()
                if cancellations:
                    raise cancellations.pop()
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as done:
        report: Report = done.value
        return report
