"""Parses and validates an index, which says which shard each tensor comes from."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from fastreload.errors import CheckpointError

#: The largest real checkpoints have 495,000 tensors, an index of 60 MB and hundreds of shards.
MAX_SHARDS = 10_000
_MAX_ENTRIES = 2_000_000
#: Room for the index's own structure and its metadata.
_MAX_VALUES = _MAX_ENTRIES + 100_000
_MAX_BYTES = 250_000_000
#: Linux's limit for a path.
_MAX_FILE_NAME = 4096
_SHOWN = 300
_TOO_MANY = f"is over the limit of {_MAX_ENTRIES:,} entries for an index"


@dataclass
class Shards:
    paths: list[Path]
    #: The index: which of `paths` each tensor comes from.
    owners: dict[str, int] = field(default_factory=dict)


class _Damaged(Exception):
    """Completes a sentence whose subject is the index."""


def read(index: Path) -> Shards:
    try:
        paths, owners = _shards(_contents(index))
    except _Damaged as problem:
        raise CheckpointError(f"{str(index)!r} {problem}; download or save it again.") from None
    return Shards([index.parent / path for path in paths], dict(owners))


@lru_cache(maxsize=1)
def _shards(data: bytes) -> tuple[list[PurePosixPath], dict[str, int]]:
    """A reload reads its index several times, and the saves of one trainer have the same."""
    weight_map = _weight_map(_parse(data))
    paths = _paths(set(weight_map.values()))
    numbers = {path: number for number, path in enumerate(sorted(set(paths.values())))}
    shard_of = {file: numbers[path] for file, path in paths.items()}
    return list(numbers), {name: shard_of[file] for name, file in weight_map.items()}


def _contents(index: Path) -> bytes:
    if index.is_symlink() and not index.exists():
        raise _Damaged("is a link to a missing file")
    if index.stat().st_size > _MAX_BYTES:
        raise _Damaged(f"is over the limit of {_MAX_BYTES:,} bytes for an index")
    if not index.is_file():
        raise _Damaged("is not a regular file")
    return index.read_bytes()


def _parse(data: bytes) -> object:
    # Every value follows a comma or a bracket, so their count bounds what the parser would build.
    if sum(map(data.count, b",[{")) > _MAX_VALUES:
        raise _Damaged(_TOO_MANY)
    try:
        return json.loads(data, object_pairs_hook=_unambiguous)
    except RecursionError:
        raise _Damaged("is nested deeper than Python's recursion limit") from None
    except ValueError as error:
        start = error.doc[:100].lstrip() if isinstance(error, json.JSONDecodeError) else ""
        if not data:
            raise _Damaged("is empty") from None
        if start.startswith("version https://git-lfs"):
            raise _Damaged("is a Git LFS pointer (`git lfs pull` fetches the index)") from None
        if start.startswith("<"):
            raise _Damaged("is an HTML or XML page, not the index") from None
        raise _Damaged(f"is cut off or not valid JSON ({error})") from None


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two shards for one tensor without a word."""
    content = dict(pairs)
    if len(content) < len(pairs):
        for key, value in pairs:
            if content[key] is not value and content[key] != value:
                raise _Damaged(f"lists {key[:_SHOWN]!r} twice, with different values")
    return content


def _weight_map(content: object) -> dict[str, str]:
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise _Damaged('has no "weight_map" of tensors')
    if len(weight_map) > _MAX_ENTRIES:
        raise _Damaged(_TOO_MANY)
    for name, file in weight_map.items():
        if not isinstance(file, str):
            raise _Damaged(f"gives tensor {name[:_SHOWN]!r} a value that is not a file name")
    try:
        "".join([*weight_map, *set(weight_map.values())]).encode()
    except UnicodeEncodeError:
        raise _Damaged("has a name that is not valid Unicode") from None
    return weight_map


def _paths(files: set[str]) -> dict[str, PurePosixPath]:
    """Judged as text, not resolved: the Hub cache's links do lead outside the folder."""
    if len(files) > MAX_SHARDS:
        raise _Damaged(f"is over the limit of {MAX_SHARDS:,} shards")
    paths = {}
    for file in sorted(files):
        if len(file) > _MAX_FILE_NAME:
            raise _Damaged(f"has a file name over the limit of {_MAX_FILE_NAME:,} characters")
        paths[file] = path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in file:
            raise _Damaged(f"names {file[:_SHOWN]!r}, which is not a file inside its folder")
    return paths
