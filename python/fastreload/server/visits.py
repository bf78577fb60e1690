"""The kinds of HTTP call that a server's keeper must know of, and its answer when it says no."""

from collections.abc import Awaitable, Callable
from enum import Enum

from fastreload.errors import Error

#: Ends a visit, and takes whether the call succeeded.
Leave = Callable[[bool], Awaitable[None]]


class Visit(Enum):
    #: An inference request.
    REQUEST = "request"
    #: One without the key, on a route that vLLM leaves unguarded.
    KEYLESS = "keyless"
    # An operator's calls on vLLM's own routes:
    SLEEP = "sleep"
    ABORT_AND_SLEEP = "abort and sleep"
    WAKE = "wake"
    #: Any other that needs the weights or may pause the engine.
    CONTROL = "control"


class Reason(Enum):
    OPERATOR = "operator"
    TIMEOUT = "timeout"
    FAILED = "failed"
    FULL = "full"
    KEYLESS = "keyless"


class Refused(Error):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
