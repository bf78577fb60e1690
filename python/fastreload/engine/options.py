"""The keys of `--model-loader-extra-config`."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fastreload.device import STAGING_BYTES, Limits, checked_staging_bytes
from fastreload.restore import cache

LOAD_FORMAT = "fastreload"


@dataclass(frozen=True)
class Options:
    cache_dir: Path = field(default_factory=cache.default_folder)
    staging_bytes: int = STAGING_BYTES
    restore: str = "all"
    whole_image: bool = False

    @classmethod
    def parse(cls, given: object) -> "Options":
        known = [option.name for option in fields(cls)]
        if not isinstance(given, dict):
            raise ValueError(f"fastreload's options must be a JSON object, not {given!r}.")
        if unknown := [key for key in given if key not in known]:
            raise ValueError(
                f"fastreload has no option {unknown[0]!r}; its options are {', '.join(known)}."
            )
        values = dict(given)
        if "cache_dir" in values:
            folder = values["cache_dir"]
            if not folder or not isinstance(folder, str | os.PathLike) or "\0" in str(folder):
                raise ValueError(f"cache_dir must be the path of a folder, not {folder!r}.")
            values["cache_dir"] = Path(folder).expanduser().absolute()
        options = cls(**values)
        checked_staging_bytes(options.staging_bytes)
        if options.restore not in ("all", "draft"):
            raise ValueError(f'restore must be "all" or "draft", not {options.restore!r}.')
        if not isinstance(options.whole_image, bool):
            raise ValueError(f"whole_image must be true or false, not {options.whole_image!r}.")
        return options

    def limits(self, vllm_config: Any) -> Limits:
        parallel = vllm_config.parallel_config
        engines = max(parallel.data_parallel_size_local, 1)
        return Limits(self.staging_bytes, parallel.local_world_size * engines)
