"""The options, from `--model-loader-extra-config` and from the environment."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from fastreload.device import STAGING_BYTES, checked_staging_bytes

LOAD_FORMAT = "fastreload"
#: The variable that switches fastreload on, and the start of each option's own.
SWITCH = "FASTRELOAD"
LATEST = "latest"
_MAX_THREADS = 1024
_MAX_SECONDS = 10**9
_NUMBERS = {"staging_bytes", "threads", "max_waiting"}
_NUMBERS |= {"idle_seconds", "turn_seconds", "wait_seconds"}
_TRUTH = {"1": True, "true": True, "0": False, "false": False}


class Restore(Enum):
    ALL = "all"
    DRAFT = "draft"
    UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Options:
    #: `None` is the default folder, which is looked up only when an image is saved.
    cache_dir: Path | None = None
    staging_bytes: int = STAGING_BYTES
    #: What a sleep saves and vLLM's own wake restores. It is `None` with the extension alone.
    restore: Restore | None = Restore.ALL
    whole_image: bool = False
    #: Reading threads for each rank. `None` leaves that to the machine.
    threads: int | None = None
    always_level2: bool = False
    #: The images to begin with, or `LATEST`.
    start_from: tuple[Path, ...] | str | None = None
    idle_seconds: float | None = None
    take_turns: bool = False
    turn_seconds: float = 10.0
    wait_seconds: float = 300.0
    max_waiting: int = 1024

    @property
    def is_automatic(self) -> bool:
        """Whether a server sleeps by itself, and wakes for a request."""
        return self.take_turns or self.idle_seconds is not None

    @classmethod
    def parse(cls, given: object) -> "Options":
        if not isinstance(given, dict):
            raise ValueError(f"fastreload's options must be a JSON object, not {given!r}.")
        if unknown := [key for key in given if key not in KEYS]:
            raise ValueError(
                f"fastreload has no option {unknown[0]!r}; its options are {', '.join(KEYS)}."
            )
        return cls(**{key: _CHECKS[key](key, value) for key, value in given.items()})


def variable(key: str) -> str:
    return f"{SWITCH}_{key.upper()}"


def is_switched_on(environment: Mapping[str, str]) -> bool:
    text = environment.get(SWITCH, "").strip() or "0"
    return _flag(SWITCH, _TRUTH.get(text.lower(), text))


def from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that are set there, as JSON would give them. An empty one is not set."""
    found: dict[str, Any] = {}
    for key, check in _CHECKS.items():
        if text := environment.get(variable(key), "").strip():
            found[key] = text
            if check is _flag:
                found[key] = _TRUTH.get(text.lower(), text)
            elif key in _NUMBERS or (key, text[0]) == ("start_from", "["):
                with suppress(ValueError):  # The check names the variable.
                    found[key] = json.loads(text)
            check(variable(key), found[key])
    return found


def _path(name: str, value: object, kind: str = "the path of a folder") -> Path:
    if not value or not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError(f"{name} must be {kind}, not {value!r}.")
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 (pathlib's may raise)


def _staging_bytes(name: str, value: object) -> int:
    return checked_staging_bytes(value, name)


def _restore(name: str, value: object) -> Restore:
    if value not in [choice.value for choice in Restore]:
        raise ValueError(f'{name} must be "all", "unchanged" or "draft", not {value!r}.')
    return Restore(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        choices = "1, 0, true or false" if name.startswith(SWITCH) else "true or false"
        raise ValueError(f"{name} must be {choices}, not {value!r}.")
    return value


def _threads(name: str, value: object) -> int | None:
    if value is None or (type(value) is int and 1 <= value <= _MAX_THREADS):
        return value
    raise ValueError(f"{name} must be a whole number from 1 to {_MAX_THREADS}, not {value!r}.")


def _seconds(name: str, value: object) -> float:
    if (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and 0 <= value <= _MAX_SECONDS
    ):
        return float(value)
    raise ValueError(f"{name} must be a number of seconds from 0 to {_MAX_SECONDS}, not {value!r}.")


def _idle_seconds(name: str, value: object) -> float | None:
    if value is None:
        return None
    if not (seconds := _seconds(name, value)):
        raise ValueError(f"{name} must be above 0; leave it out for a server that never idles.")
    return seconds


def _count(name: str, value: object) -> int:
    if type(value) is int and value >= 1:
        return value
    raise ValueError(f"{name} must be a whole number above 0, not {value!r}.")


def _start_from(name: str, value: object) -> tuple[Path, ...] | str | None:
    if value is None or value == LATEST:
        return value and LATEST
    kind = f'"{LATEST}", the path of an image, or a JSON list of such paths'
    if isinstance(value, str) and value.startswith("["):
        raise ValueError(f"{name} must be {kind}, not {value!r}.")
    paths = value if isinstance(value, list | tuple) and value else [value]
    return tuple(_path(name, path, kind) for path in paths)


#: Each takes the name to blame and a value, and returns what `Options` holds.
_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "cache_dir": _path,
    "staging_bytes": _staging_bytes,
    "restore": _restore,
    "whole_image": _flag,
    "threads": _threads,
    "always_level2": _flag,
    "start_from": _start_from,
    "idle_seconds": _idle_seconds,
    "take_turns": _flag,
    "turn_seconds": _seconds,
    "wait_seconds": _seconds,
    "max_waiting": _count,
}
KEYS = list(_CHECKS)
