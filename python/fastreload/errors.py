"""The exceptions that users catch."""

from collections.abc import Sequence

from fastreload.reports import Report

#: How a message names a reload, which an operator and a program each make in their own way.
RELOAD = "a reload (`fastreload reload URL`, or the worker method fastreload_reload)"


class Error(Exception):
    """The base of everything that fastreload raises."""


class CheckpointError(Error):
    """The files are missing, damaged, or not what the model needs."""


class WakeError(Error):
    """The engine's weights could not be restored, saved or updated."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        #: The workers' report, if they gave one.
        self.report = report


def sentence(error: BaseException) -> str:
    """One line for a report. Other people's exceptions keep their type's name."""
    text = " ".join(str(error).split("\n"))
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


def on_rank(rank: int, problems: Sequence[str | None]) -> str:
    """Return the start of one rank's error, which names the rank unless all have said the same."""
    return f"On rank {rank}: " * (len(set(problems)) > 1)


def some(names: list[str]) -> str:
    """Names one of many, quoted so that it stays text."""
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
