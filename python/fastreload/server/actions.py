"""What a server can do. `policy.py` chooses among these, and `owner.py` carries them out."""

from dataclasses import dataclass
from enum import Enum

from fastreload.server.calls import Call, Kind, Reason, Weights


class Cause(Enum):
    """Why a server's state has changed, as the log and the metrics give it."""

    START = "start"
    OPERATOR = "operator"
    REQUEST = "request"
    IDLE = "idle"
    TURN = "turn"
    RELOAD = "reload"
    SWITCH = "switch"


def cause_of(order: Call) -> Cause:
    return Cause.RELOAD if order.kind is Kind.RELOAD else Cause.OPERATOR


# Answers to callers, which take no time.


@dataclass(frozen=True)
class Admit:
    """Let these calls go on to vLLM."""

    calls: tuple[Call, ...]


@dataclass(frozen=True)
class Refuse:
    """Give these calls an error."""

    calls: tuple[Call, ...]
    reason: Reason
    text: str


@dataclass(frozen=True)
class Reply:
    """Tell an operator what has come of an order."""

    order: Call


# Calls on the engines, of which one runs at a time. Each ends by asking them for their status.


@dataclass(frozen=True)
class Look:
    """Only ask. It `is_needed` after one of vLLM's routes may have changed them."""

    is_needed: bool = False


@dataclass(frozen=True)
class Prefetch:
    """Start reading weights into the page cache, which also shows that every worker answers."""

    weights: Weights | None


@dataclass(frozen=True)
class Abort:
    """Pause the engines, and end the requests that they have."""


@dataclass(frozen=True)
class Change:
    """A call that may move memory or weights. `order` is the one that it carries out, if any."""

    cause: Cause
    order: Call | None = None


@dataclass(frozen=True)
class Sleep(Change):
    """Free the device. With `may_fall_back`, level 1 will do if level 2 fails."""

    level: int = 2
    may_fall_back: bool = False


@dataclass(frozen=True)
class Wake(Change):
    """Bring back what is asleep, and resume."""


@dataclass(frozen=True)
class Load(Change):
    """Pause, and make other weights live."""

    weights: Weights | None = None


@dataclass(frozen=True)
class Forward(Change):
    """Let vLLM's own route carry out the order."""


# These two need no engine to answer.


@dataclass(frozen=True)
class Poll:
    """Take or give up the turn, and look at the queue and at the engines' processes."""

    wants_turn: bool


@dataclass(frozen=True)
class Kill:
    """End engines that cannot free the device."""


EngineAction = Look | Prefetch | Abort | Change
Action = Admit | Refuse | Reply | EngineAction | Poll | Kill
