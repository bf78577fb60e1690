"""The options, from `--model-loader-extra-config` and from the environment."""

import json
import os
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from fastreload import units
from fastreload.device import STAGING_BYTES

LOAD_FORMAT = "fastreload"
#: The variable that switches fastreload on, and the start of each option's own.
SWITCH = "FASTRELOAD"
LATEST = "latest"
_CPU_VARIABLES = (f"{SWITCH}_CPU", f"{SWITCH}_CPU_MEMORY", f"{SWITCH}_CPU_DISCARD")
#: What Kubernetes sets in every pod for a service named `fastreload` or `fastreload-something`.
_SERVICE_VARIABLE = re.compile(
    rf"{SWITCH}_(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)"
)
_SERVER_KEYS = {"idle_seconds", "take_turns", "turn_seconds", "wait_seconds", "max_waiting"}
_SERVER_KEYS |= {"models", "models_dir"}


class Restore(Enum):
    """What a level-2 sleep saves, and vLLM's own wake restores."""

    ALL = "all"
    DRAFT = "draft"
    UNCHANGED = "unchanged"


def _absolute(path: Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (pathlib's may raise)


def _usable(path: object) -> object:
    if path == "" or "\0" in str(path):
        raise ValueError("No file has such a name.")
    return path


def _listed(images: object) -> object:
    """A variable gives a list as JSON, and one path stands for a list of one."""
    if isinstance(images, str) and images.startswith("["):
        return json.loads(images)
    return [images] if isinstance(images, str | os.PathLike) and images != LATEST else images


_Path = Annotated[Path, BeforeValidator(_usable), AfterValidator(_absolute)]
_Name = Annotated[str, Field(min_length=1, pattern=r"^\P{Cc}*$")]
_Models = Annotated[
    dict[_Name, _Name], BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)
]
_Images = Annotated[
    Literal["latest"] | Annotated[tuple[_Path, ...], Field(min_length=1)], BeforeValidator(_listed)
]


class Options(BaseModel, frozen=True, extra="forbid"):
    """An engine's options. Each description completes the sentence "It must be ..."."""

    #: `None` is the default folder, which is looked up only when it is needed.
    cache_dir: _Path | None = Field(default=None, description="the path of a folder")
    staging_bytes: units.Size = STAGING_BYTES
    #: It is `None` with the worker extension alone, which saves nothing.
    restore: Restore | None = Field(
        default=Restore.ALL, description='"all", "unchanged" or "draft"'
    )
    whole_image: units.Flag = False
    #: Reading threads for each rank. `None` leaves that to the machine.
    threads: units.Count | None = Field(
        default=None, le=1024, description="a whole number from 1 to 1024"
    )
    always_level2: units.Flag = False
    start_from: _Images | None = Field(
        default=None, description=f'"{LATEST}", the path of an image, or a JSON list of such paths'
    )
    run_name: str | None = Field(
        default=None, min_length=1, max_length=200, description="a name of 1 to 200 characters"
    )
    idle_seconds: units.SecondsAboveZero | None = Field(
        default=None, description="a time above 0, such as 90s or 5m, or be left out"
    )
    take_turns: units.Flag = False
    turn_seconds: units.Seconds = 10.0
    wait_seconds: units.Seconds = 300.0
    max_waiting: units.Count = 1024
    models: _Models | None = Field(
        default=None,
        description='a JSON object of names and checkpoints, such as {"sft": "runs/sft"}',
    )
    models_dir: _Path | None = Field(default=None, description="the path of a folder")

    @property
    def patience(self) -> float:
        """For how long a fault may keep others waiting. A short `wait_seconds` ends no engine."""
        return max(self.wait_seconds, 60.0)

    @property
    def has_models(self) -> bool:
        """Whether a server has other checkpoints beside its own."""
        return bool(self.models or self.models_dir)

    @property
    def is_automatic(self) -> bool:
        """Whether a server sleeps or changes its weights by itself, as requests need."""
        return self.take_turns or self.idle_seconds is not None or self.has_models

    @classmethod
    def parse(cls, given: object, *, are_variables: bool = False) -> "Options":
        """Raise a `ValueError` that names the option at fault. A null leaves an option unset."""
        if not isinstance(given, dict):
            raise ValueError(f"fastreload's options must be a JSON object, not {given!r}.")
        for key in given.keys() - KEYS:
            raise misspelt(str(key), KEYS)
        try:
            return cls(**{key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            name, wanted = (
                variable(key) if are_variables else key,
                cls.model_fields[key].description,
            )
            raise ValueError(f"{name} must be {wanted}, not {given[key]!r}.") from None

    def in_force(self) -> str:
        """Return, as JSON, every option that has an effect on this engine."""
        values = {k: v for k, v in self if self.is_automatic or k not in _SERVER_KEYS}
        return json.dumps(values | {"restore": self.restore and self.restore.value}, default=str)


KEYS = list(Options.model_fields)


def variable(key: str) -> str:
    return f"{SWITCH}_{key.upper()}"


def misspelt(name: str, known: Collection[str]) -> ValueError:
    """Return the error for a name that is none of the `known` ones."""
    prefix = f"{SWITCH}_".casefold()
    folded = {each.casefold().removeprefix(prefix): each for each in known}
    close = get_close_matches(name.casefold().removeprefix(prefix), folded, n=1, cutoff=0.75)
    hint = f"did you mean {folded[close[0]]}?" if close else f"it has {', '.join(known)}."
    return ValueError(f"fastreload has no option {name!r}; {hint}")


def is_switched_on(environment: Mapping[str, str]) -> bool:
    return bool(units.read(units.Flag, SWITCH, environment.get(SWITCH, "").strip() or False))


def from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that are set there, as text. An empty variable is not set.

    Raises `ValueError` for a wrong value, and for any other variable that has our prefix.
    """
    keys, found = {variable(key): key for key in KEYS}, {}
    for name, text in environment.items():
        if not (name.upper().startswith(f"{SWITCH}_") and text.strip()):
            continue
        if name in keys:
            found[keys[name]] = text.strip()
        elif not (name in _CPU_VARIABLES or _SERVICE_VARIABLE.fullmatch(name)):
            raise misspelt(name, [*keys, *_CPU_VARIABLES])
    Options.parse(found, are_variables=True)
    return found
