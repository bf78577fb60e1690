"""What a server's keeper answers to a call that it lets in, and to one that it does not."""

from collections.abc import Awaitable, Callable
from enum import Enum

from fastreload.errors import Error

#: Ends a call that was let in, and takes whether it succeeded.
Leave = Callable[[bool], Awaitable[None]]


class Reason(Enum):
    """Why a call was refused, as the metrics label it."""

    OPERATOR = "operator"
    TIMEOUT = "timeout"
    FAILED = "failed"
    FULL = "full"
    KEYLESS = "keyless"


class Refused(Error):
    """The server cannot take the call now."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
