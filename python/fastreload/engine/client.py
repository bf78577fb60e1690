"""Drives an engine from the caller's side. One script of steps serves `LLM` and `AsyncLLM`."""

from collections.abc import Callable, Generator
from typing import Any

from fastreload.errors import WakeError

Report = dict[str, Any]
#: Yields calls on the engine, and is sent what each returns or thrown what it raises.
Steps = Generator[Callable[[], Any], Any, Report]


def wake(llm: Any) -> Report:
    """Wake an `LLM` with the weights that it had before it slept, and return the report.

    Raises `WakeError` if they cannot be restored. The engine then stays paused.
    """
    return run(wake_steps(llm))


async def wake_async(llm: Any) -> Report:
    """`wake` for an `AsyncLLM`."""
    return await run_async(wake_steps(llm))


def wake_steps(llm: Any) -> Steps:
    first = yield from call(llm, "_fastreload_restore")
    if any("weights" in rank["sleeping_tags"] for rank in first["ranks"]):
        yield from _waking(lambda: llm.wake_up(["weights"]))
    status = yield from call(llm, "fastreload_status")
    # After level 1, or on an engine that was awake, the last report is of some earlier wake.
    ranks = zip(first["ranks"], status["ranks"], strict=True)
    report = merged([now["last"] if was["restores"] else _idle(now) for was, now in ranks])
    if refusal := next(filter(None, (rank["refusal"] for rank in status["ranks"])), None):
        raise WakeError(refusal, report | {"ok": False, "error": refusal})
    yield from resume(llm)
    return report


def resume(llm: Any) -> Steps:
    return _waking(llm.wake_up)


def _waking(wake_up: Callable[[], Any]) -> Steps:
    try:
        yield wake_up
    except WakeError:
        raise
    except Exception as error:
        raise WakeError(str(error)) from error
    return {}


def call(llm: Any, method: str, **kwargs: Any) -> Steps:
    """One of the extension's methods, on every rank. Raises if it failed."""
    try:
        reports = yield lambda: llm.collective_rpc(method, kwargs=kwargs)
    except Exception as error:
        if method in str(error):
            raise WakeError(
                "This engine does not run fastreload; start it with --load-format fastreload "
                "or --worker-extension-cls fastreload.WorkerExtension."
            ) from error
        raise WakeError(str(error)) from error
    report = merged(reports)
    if not report["ok"]:
        raise WakeError(report["error"], report)
    return report


def merged(reports: list[Report]) -> Report:
    """The first rank's report, or the first failure, with all of them under `ranks`."""
    # A data-parallel engine that was already awake has nothing to verify.
    busy = [report for report in reports if report.get("route")] or reports
    report = {**next((r for r in reports if not r["ok"]), busy[0]), "ranks": reports}
    for key, combine in (("seconds", max), ("bytes_read", sum), ("verified", all)):
        if key in report:
            report[key] = combine(rank.get(key, 0) for rank in busy)
    return report


def _idle(status: Report) -> Report:
    """The report of a wake that had nothing to restore."""
    nothing = {"route": None, "verified": False, "seconds": 0.0, "bytes_read": 0}
    return {key: status[key] for key in ("ok", "error", "engine", "rank", "models")} | nothing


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
        return dict(done.value)


async def run_async(steps: Steps) -> Report:
    from fastreload.engine import data_parallel

    # `VLLM_PLUGINS` may have left our plugin out of this process.
    data_parallel.install()
    try:
        step = next(steps)
        while True:
            try:
                result = await step()
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as done:
        return dict(done.value)
