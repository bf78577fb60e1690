"""The JSON objects that callers get. `docs/reference.md` says what each key means."""

from typing import Any

# pydantic checks only this kind before Python 3.12.
from typing_extensions import TypedDict

NOT_OPTED_IN = (
    "This engine does not run fastreload; start it in sleep mode with FASTRELOAD=1, or with "
    "--load-format fastreload or --worker-extension-cls fastreload.WorkerExtension."
)


class ModelReport(TypedDict, total=False):
    tensors: int
    bytes: int
    checkpoint: str
    digest: str
    # Only in a status:
    valid: bool
    state: str
    updated: bool
    image: str | None
    image_bytes: int


class Sums(TypedDict):
    count: int
    seconds: float
    bytes: int


class Totals(TypedDict):
    #: By route, or for sleeps by level.
    done: dict[str, Sums]
    failures: int


class Live(TypedDict):
    """The weights that a server has, or will wake with."""

    name: str | None
    path: str
    digest: str


class Footprint(TypedDict):
    """The bytes that a server needs of one device."""

    #: What the device has for all the servers that share it.
    capacity: int
    #: What this one holds while it serves, with its peak of activations, and what it leaves asleep.
    awake: int
    asleep: int
    #: The part of that which it had before it loaded a model.
    context: int


class Served(TypedDict):
    """How an API server is to answer for some weights. It is private. See `engine/views.py`."""

    names: list[str]
    settings: str
    digest: str


class ServerReport(TypedDict):
    model_name: str
    live: Live
    cause: str
    healthy: bool
    failure: str | None
    until: str | None
    waiting: int
    waiting_for: dict[str, int]
    switches: int
    in_flight: int
    turn: str | None
    devices: list[str]
    ahead: list[str]
    #: Counts by cause, or by reason.
    sleeps: dict[str, int]
    wakes: dict[str, int]
    refusals: dict[str, int]
    refused_reloads: int
    #: The seconds that each request waited, by the upper bounds of a histogram, and their sum.
    waits: dict[str, int]
    wait_seconds: float
    turns: int
    turn_wait_seconds: float


class Report(TypedDict, total=False):
    ok: bool
    error: str | None
    engine: int
    rank: int
    models: dict[str, ModelReport]
    # Of a wake, a reload, an update or a comparison:
    route: str | None
    verified: bool
    changed: bool
    seconds: float
    bytes_read: int
    mismatched: list[str]
    # Of a status:
    asleep: bool
    level: int | None
    mapped: bool
    valid: bool
    refusal: str | None
    prefetching: bool
    preparing: bool
    last: "Report | None"
    totals: dict[str, Totals]
    partial: bool
    footprints: dict[str, Footprint]
    # Of a server's status:
    state: str
    server: "ServerReport"
    # From the desk to a route, and private: the HTTP status of a failure, if it has its own.
    code: int
    served: Served
    # Between the check of a roll-out and its load, and private:
    place: str
    settings: dict[str, Any]
    # Of a report that merges those of all ranks:
    ranks: list["Report"]
    # Between the steps of an update, and private:
    process: str
    staging_bytes: int
    tied_shape: list[int] | None
    prefixes: list[str]
    is_whole: bool
    spans: list[list[int]]
    can_split: bool
    is_open: bool
    reader: str
    has_opened: bool
    on_gpu: bool


class Sighting(TypedDict):
    """What an engine's core tells a server of itself. It is private."""

    is_paused: bool
    is_draining: bool
    #: Whether it has any request, and whether one is running.
    has_requests: bool
    is_running: bool
    pid: int
    #: Those of vLLM's tags that are asleep.
    tags: list[str]
    ranks: list[Report]
