"""Sizes, times and flags as people write them, such as `8GiB`, `5m` and `yes`."""

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

_MAX_SECONDS = 10**9
_ONE_SIZE = re.compile(r"[\d.]+ *[a-z]*", re.IGNORECASE)
_WITH_UNITS = re.compile(r"([\d.]+ ?[hms] ?)+", re.IGNORECASE)


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("pydantic would take a flag for the number 0 or 1.")
    return value


def _in_bytes(value: object) -> int:
    """The result is a plain `int`, since vLLM cannot send a `ByteSize` to another process."""
    if isinstance(value, str) and not _ONE_SIZE.fullmatch(value):
        raise ValueError("pydantic would read the first size, and pass over the rest.")
    return int(TypeAdapter(ByteSize).validate_python(value))


def _in_seconds(value: object) -> object:
    """A time with units, such as `1h30m`, is an ISO 8601 duration without its prefix."""
    if isinstance(value, str) and _WITH_UNITS.fullmatch(value):
        duration = f"PT0{value.upper().replace(' ', '')}"
        return TypeAdapter(timedelta).validate_python(duration).total_seconds()
    return value


# Each description completes the sentence "It must be ...".
Flag = Annotated[bool, Field(description="a flag, such as 1, 0, true, no or on")]
Count = Annotated[int, Field(ge=1, description="a whole number above 0"), BeforeValidator(_no_flag)]
Size = Annotated[
    int,
    Field(ge=4096, lt=1 << 48, description="a size of 4KiB or more, such as 256MiB or 8 GB"),
    BeforeValidator(_in_bytes),
    BeforeValidator(_no_flag),
]
Seconds = Annotated[
    float,
    Field(ge=0, le=_MAX_SECONDS, description="a time, such as 0.5, 90s, 5m or 2h"),
    BeforeValidator(_in_seconds),
    BeforeValidator(_no_flag),
]
SecondsAboveZero = Annotated[
    Seconds, Field(gt=0, description="a time above 0, such as 0.5, 90s, 5m or 2h")
]


def read(kind: Any, name: str, value: object) -> Any:
    """Return the value as one of these kinds, or raise a `ValueError` that blames `name`."""
    adapter = TypeAdapter(kind)
    try:
        return adapter.validate_python(value)
    except ValidationError:
        wanted = adapter.json_schema()["description"]
        raise ValueError(f"{name} must be {wanted}, not {value!r}.") from None
