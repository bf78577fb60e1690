"""What callers ask of a server, and why it may refuse."""

import uuid
from dataclasses import dataclass, field
from enum import Enum, auto


class Kind(Enum):
    """What a call asks for."""

    #: To run the model.
    REQUEST = auto()
    #: It keeps the place of a request that has timed out, whose client will probably try again.
    RETRY = auto()
    #: One of vLLM's routes that needs the weights, or that may pause or resume the engines.
    CONTROL = auto()
    #: To be told a model's settings, or the names of all. The desk answers these by itself.
    TEXT = auto()
    NAMES = auto()
    # An operator's orders, which are carried out one at a time.
    SLEEP = auto()
    WAKE = auto()
    RELOAD = auto()


class Reason(Enum):
    """Why a call was refused, as the metrics label it."""

    OPERATOR = "operator"
    TIMEOUT = "timeout"
    FAILED = "failed"
    FULL = "full"
    KEYLESS = "keyless"


@dataclass(frozen=True)
class Weights:
    """A checkpoint, as it was when a call asked for it."""

    #: The name that it is served under, and its folder with links followed.
    name: str
    place: str
    #: It changes with any of the checkpoint's files.
    stamp: str = ""
    #: As JSON, those of its settings that are not the ones that the server has started with.
    settings: str = field(default="{}", compare=False)


@dataclass(frozen=True)
class Call:
    """A request, or an operator's call."""

    kind: Kind
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: The name that its caller gave, and the weights that it needs. `None` takes any.
    model: str | None = None
    weights: Weights | None = None
    #: Whether requests in flight may finish ("wait"), are ended ("abort") or are frozen ("keep").
    mode: str = "wait"
    level: int = 2
    until_request: bool = False
    #: Whether vLLM's own route carries the order out, once the server lets it.
    is_vllms: bool = False
    arrived: float = 0.0

    @property
    def is_order(self) -> bool:
        return self.kind in (Kind.SLEEP, Kind.WAKE, Kind.RELOAD)
