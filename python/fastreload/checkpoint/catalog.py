"""An open checkpoint: where each tensor lies, and whether its files have changed."""

import resource
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fastreload import _core
from fastreload.checkpoint.files import Location
from fastreload.checkpoint.index import MAX_SHARDS
from fastreload.errors import CheckpointError

if _core.DEBUG_BUILD:
    warnings.warn("fastreload's core is a debug build, which is slow", stacklevel=2)


class Entry(NamedTuple):
    name: str
    #: As safetensors spells it.
    dtype: str
    shape: tuple[int, ...]
    file: int
    offset: int
    nbytes: int


#: Each shard with its prefix, and the index.
_Listing = tuple[list[tuple[Path, str]], dict[str, int]]


class Catalog:
    """Keeps its files open, so it reads the same bytes after they are replaced or deleted."""

    def __init__(self, locations: Sequence[Location], earlier: "Catalog | None" = None) -> None:
        """If its tensors lie as those of `earlier` do, the two share one list of `entries`."""
        self.locations = tuple(locations)
        self._listing = self._list()
        _allow_open_files(len(self._listing[0]))
        self.core = _core.Catalog(*self._listing)
        self.files = self.core.files()
        if earlier and self.core.is_like(earlier.core):
            vars(self)["entries"] = earlier.entries

    def __str__(self) -> str:
        return repr(str(self.locations[0].path))

    @cached_property
    def entries(self) -> list[Entry]:
        """Sorted by name. A tensor's place in this list is its number."""
        return list(map(Entry._make, self.core.tensors()))

    def path(self, entry: Entry) -> str:
        return self.files[entry.file][0]

    def reopened(self) -> "Catalog":
        """What is on disk now: this very object if nothing has changed."""
        unchanged = self._list() == self._listing and all(
            _stamp(Path(path)) == stamp for path, stamp in self.files
        )
        return self if unchanged else Catalog(self.locations, self)

    def is_same(self, other: "Catalog | None") -> bool:
        """Whether both were opened on the same versions of the same files."""
        return other is self or (
            other is not None and (self.files, self._listing) == (other.files, other._listing)
        )

    def is_in_place(self) -> bool:
        """Whether each path still leads to the file that was opened, with its size and time."""
        return all((_stamp(Path(path)) or ())[:4] == stamp[:4] for path, stamp in self.files)

    def last_changed_ns(self) -> int:
        return max(stamp[-1] for _, stamp in self.files)

    def _list(self) -> _Listing:
        shards: list[tuple[Path, str]] = []
        owners: dict[str, int] = {}
        for location in self.locations:
            found, prefix, first = location.shards(), location.prefix, len(shards)
            owners |= {prefix + name: first + shard for name, shard in found.owners.items()}
            shards += [(path, prefix) for path in found.paths]
        if len(shards) > MAX_SHARDS:
            raise CheckpointError(
                f"{self} is over the limit of {MAX_SHARDS:,} shards; save it in larger ones."
            )
        return shards, owners


def _allow_open_files(shards: int) -> None:
    """Raises the soft limit, often 1,024, only if the shards would leave the process too few."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # If this fails, opening the shards says what to do.
    with suppress(OSError, ValueError):
        in_use = sum(1 for _ in Path("/proc/self/fd").iterdir())
        # A shard has a second descriptor during direct reads.
        wanted = min(in_use + 2 * shards + 256, hard)
        if wanted > soft:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
