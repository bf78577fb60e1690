"""The rows of the benchmark, and what is measured for each."""

from dataclasses import dataclass, field
from enum import Enum


class Method(str, Enum):
    LEVEL_1 = "level 1"
    STOCK = "stock level 2"
    DIRECT = "stock, direct mode"
    #: The best that stock can do with a drafter: direct mode, and the drafter in host memory.
    DRAFT_KEPT = "stock, draft kept"
    #: The first visit to a checkpoint.
    STREAM = "fastreload stream"
    #: Stock's own calls, on an engine that has only the worker extension.
    EXTENSION = "fastreload extension"
    REPLAY = "fastreload replay"
    #: An engine that is awake goes back to a checkpoint that it has held before.
    RELOAD = "fastreload reload"

    @property
    def is_direct(self) -> bool:
        return self in (Method.DIRECT, Method.DRAFT_KEPT)

    @property
    def has_extension(self) -> bool:
        return self in (Method.STREAM, Method.EXTENSION)

    @property
    def has_load_format(self) -> bool:
        return self in (Method.REPLAY, Method.RELOAD)


@dataclass
class Row:
    method: str
    #: For "warm" and "cold", each run's time.
    wake_seconds: dict[str, list[float]] = field(default_factory=dict)
    #: The engine's whole start-up, after Python's imports.
    start_seconds: float | None = None
    first_sleep_seconds: float | None = None
    later_sleep_seconds: list[float] = field(default_factory=list)
    #: Resident memory of all workers.
    asleep_bytes: int | None = None
    #: The most memory that one worker held during a wake, above what it kept afterwards.
    extra_wake_bytes: int | None = None
    #: The most that one worker read from storage in a cold wake, as a multiple of its weights.
    cold_read_share: float | None = None
    #: What all workers together read from storage in that wake.
    cold_read_bytes: int | None = None
    image_bytes: int | None = None
    #: The lowest share of bytes that were as before the first sleep.
    matching: float | None = None
    #: The first row's engine gives it for every row, before any sleep.
    acceptance_before: float | None = None
    acceptance: float | None = None
    tokens_per_second: float | None = None
