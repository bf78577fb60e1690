"""The JSON objects that callers get. `docs/reference.md` says what each key means."""

from typing import TypedDict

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

    name: str
    path: str
    digest: str


class ServerReport(TypedDict):
    model_name: str
    live: Live
    cause: str
    failure: str | None
    waiting: int
    in_flight: int | None
    turn: str | None
    devices: list[str]
    ahead: list[str]
    #: Counts by cause, or by reason.
    sleeps: dict[str, int]
    wakes: dict[str, int]
    refusals: dict[str, int]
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
    # Of a server's status:
    state: str
    server: "ServerReport"
    # Between the check of a roll-out and its load, and private:
    place: str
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
    #: Whether any request is running, and whether any, running or not, has part of its answer.
    has_requests: bool
    has_half_answers: bool
    #: Those of vLLM's tags that are asleep.
    tags: list[str]
    ranks: list[Report]
