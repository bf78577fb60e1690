"""The keys of `--model-loader-extra-config`."""

import os
from dataclasses import dataclass, fields
from enum import Enum
from pathlib import Path
from typing import Any

from fastreload.device import STAGING_BYTES, checked_staging_bytes

LOAD_FORMAT = "fastreload"
_MAX_THREADS = 1024


class Restore(Enum):
    ALL = "all"
    DRAFT = "draft"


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

    @classmethod
    def of(cls, load_config: Any) -> "Options":
        """Return the options of an engine that has opted in, given vLLM's `LoadConfig`."""
        if load_config.load_format != LOAD_FORMAT:
            return cls(restore=None)
        return cls.parse(load_config.model_loader_extra_config)

    @classmethod
    def parse(cls, given: object) -> "Options":
        known = [option.name for option in fields(cls)]
        if not isinstance(given, dict):
            raise ValueError(f"fastreload's options must be a JSON object, not {given!r}.")
        if unknown := [key for key in given if key not in known]:
            raise ValueError(
                f"fastreload has no option {unknown[0]!r}; its options are {', '.join(known)}."
            )
        values: dict[str, Any] = dict(given)
        if "cache_dir" in values:
            folder = values["cache_dir"]
            if not folder or not isinstance(folder, str | os.PathLike) or "\0" in str(folder):
                raise ValueError(f"cache_dir must be the path of a folder, not {folder!r}.")
            values["cache_dir"] = Path(folder).expanduser().absolute()
        if (restore := values.get("restore", "all")) not in ("all", "draft"):
            raise ValueError(f'restore must be "all" or "draft", not {restore!r}.')
        values["restore"] = Restore(restore)
        options = cls(**values)
        checked_staging_bytes(options.staging_bytes)
        if not isinstance(options.whole_image, bool):
            raise ValueError(f"whole_image must be true or false, not {options.whole_image!r}.")
        threads = options.threads
        if threads is not None and (type(threads) is not int or not 1 <= threads <= _MAX_THREADS):
            raise ValueError(
                f"threads must be a whole number from 1 to {_MAX_THREADS}, not {threads!r}."
            )
        return options
