"""The Rust core. Calls that read files release the GIL and can be interrupted."""

from collections.abc import Callable, Sequence
from ctypes import Array, c_ubyte
from os import PathLike
from typing import ClassVar, final

from typing_extensions import CapsuleType, Self

__all__ = [
    "CHUNK",
    "DEBUG_BUILD",
    "Block",
    "Catalog",
    "Copier",
    "Lend",
    "Plan",
    "Prefetch",
    "Reader",
    "Ring",
    "Staging",
    "Stream",
    "cores",
    "digest_keys",
    "digest_memory",
    "replay",
]

#: A storage has one digest for each this many bytes.
CHUNK: int
DEBUG_BUILD: bool

def cores() -> int:
    """How many cores this process may use, given its affinity and its cgroup."""

def digest_keys() -> bytearray:
    """The digest's keys, of eight bytes each, for a kernel that computes it elsewhere."""

def digest_memory(storages: Sequence[CapsuleType], threads: int) -> bytearray:
    """Eight bytes for each chunk. A storage is the DLPack capsule of flat bytes in host memory."""

def replay(
    plans: Sequence[tuple[Plan, Sequence[CapsuleType]]], threads: int, direct: bool = True
) -> list[tuple[bytearray, int]]:
    """Write each plan to its storages, which are given as for `digest_memory`.

    Returns each plan's digests of what it wrote, and the bytes that it read past the page cache,
    which it does only with `direct`.
    """

@final
class Catalog:
    """Open, validated shards."""

    def __new__(cls, shards: Sequence[tuple[PathLike[str], str]], owners: dict[str, int]) -> Self:
        """Each shard has a prefix for its names. `owners` says which shard a name comes from."""
    def files(self) -> list[tuple[str, tuple[int, int, int, int, int]]]:
        """Each path, with its device, inode, size, mtime and ctime (ns) when opened."""
    def metadata(self) -> list[dict[str, str]]: ...
    def tensors(self) -> list[tuple[str, str, tuple[int, ...], int, int, int]]:
        """Name, dtype, shape, file, offset in the file and size, sorted by name."""
    def select(self, include: Sequence[str], exclude: Sequence[str]) -> list[int]:
        """The tensors that start with a prefix in `include` and with none in `exclude`."""
    def stamps(self) -> list[tuple[int, int, int, int, int]]:
        """What `files` gives for each open file, but as it is now."""
    def check(self) -> None:
        """Raise `CheckpointError` unless `is_intact`."""
    def is_like(self, other: Catalog) -> bool:
        """Whether both have the same tensors in the same places, in files of the same sizes."""
    def is_intact(self) -> bool:
        """Whether time stamps prove that nobody wrote to the open files, wherever they are now."""
    def may_be_intact(self) -> bool:
        """Whether the open files have their size and mtime, which a rename, link or chmod keeps."""
    def prefetch(self) -> Prefetch: ...

@final
class Staging:
    """A pool of page-aligned host memory in one range of addresses."""

    def __new__(cls, size: int) -> Self: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    def buffer(self) -> Array[c_ubyte]:
        """All of the pool, which lives for as long as the array does."""

@final
class Block:
    """Memory that keeps its bytes for as long as this object lives."""

    def buffer(self) -> Array[c_ubyte]:
        """Its bytes. The array keeps the block alive."""

@final
class Lend:
    """Which blocks of a stream are the file's own pages, and not a copy."""

    NEVER: ClassVar[Lend]
    #: Those that do not fit: they are too large, or the consumer is keeping all the staging.
    OVERFLOW: ClassVar[Lend]
    #: Those, and any that are in the page cache or would be read through it.
    CACHED: ClassVar[Lend]

@final
class Reader:
    """A catalog's files, mapped for one operation. It takes any that `may_be_intact`."""

    def __new__(cls, catalog: Catalog, threads: int, direct: bool) -> Self:
        """With `direct`, uncached bytes bypass the page cache."""
    def lend(self, file: int) -> Block:
        """The file's own pages, read when touched. Writes to them stay private."""
    def stream(self, order: Sequence[int], staging: Staging, *, lend: Lend, split: bool) -> Stream:
        """Start reading. With `split`, large tensors arrive in parts."""
    def check(self) -> None:
        """Raise `CheckpointError` if what was read or lent may have changed meanwhile."""

@final
class Stream:
    def next(self) -> tuple[Block, list[tuple[int, int, int, int]]] | None:
        """A block, and its items: tensor or storage, start in it, place in the block, size."""
    def is_starved(self) -> bool:
        """Whether the next block would be pageable memory unless one is released first."""
    def close(self) -> int:
        """Stop reading. Returns the bytes that were read past the page cache."""

@final
class Plan:
    """File ranges that fill whole chunks of storages. Chunks count through all storages."""

    def __new__(
        cls,
        catalog: Catalog | None,
        sizes: Sequence[int],
        pieces: Sequence[tuple[int, int, int, int, int, int, int, int]],
    ) -> Self:
        """Only exactly tiled chunks stay.

        A piece is file, offset, storage, start, the size of a row, the number of rows, and the
        step from row to row in the file and in the storage.
        """
    @property
    def piece_count(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def covered(self) -> list[bool]: ...
    def only(self, keep: Sequence[bool]) -> Plan: ...
    def join(self, other: Plan) -> Plan: ...
    def moved(self, old: Catalog, new: Catalog) -> Plan:
        """The same plan, reading `new` in place of `old`, which it must be like."""
    def source(self, chunk: int) -> str | None:
        """The path that the chunk's first byte comes from."""
    def digests(self, threads: int, poll: Callable[[], object] | None = None) -> bytearray:
        """What a replay would give, with nothing written. Zero where not covered.

        `poll` is called every 20 ms, and an exception from it ends the work.
        """
    def stream(self, staging: Staging, threads: int, direct: bool = True) -> Stream:
        """Gather the pieces into staging, in storage order."""
    def prefetch(self) -> Prefetch: ...
    def compact(self) -> Prefetch:
        """Move what the page cache has of its ranges into huge pages, which replay faster."""

@final
class Copier:
    """Copies to host storages on other threads, and digests the bytes as it writes them."""

    def __new__(cls, storages: Sequence[CapsuleType], open: Sequence[int], threads: int) -> Self:
        """Only the storages numbered in `open` take copies. The caller is one of the threads."""
    def start(self, target: CapsuleType, source: CapsuleType) -> bool:
        """Start to copy a tensor's bytes, which must not change until `wait`, if it can.

        It takes evenly spaced rows to contiguous bytes of an open storage, and no byte twice.
        """
    def spoil(self, address: int) -> None:
        """Note that someone else writes to the storage that has this address."""
    def wait(self) -> None: ...
    def written(self) -> list[int]:
        """Number the storages that have taken copies, and are not spoiled."""
    def digests(self, trusted: Sequence[int]) -> bytearray:
        """As `digest_memory`, but the whole chunks that it wrote in `trusted` are not read."""

@final
class Ring:
    """Host memory that stays pinned, from which reading threads start copies to one GPU."""

    def __new__(cls, driver: str, device: int, limit: int, threads: int) -> Self:
        """Load the library `driver`, and pin what `threads` can use, up to `limit` bytes."""
    @property
    def size(self) -> int: ...
    def replay(
        self,
        plans: Sequence[tuple[Plan, Sequence[tuple[int, int] | CapsuleType]]],
        threads: int,
        direct: bool = True,
    ) -> list[int]:
        """Write each plan to its storages, after the device's earlier work, and wait for that.

        A storage is its address and size on the device, or a capsule as for `digest_memory`.
        Returns the bytes that each plan read past the page cache.
        """

@final
class Prefetch:
    """Fills the page cache in the background, until done or dropped."""

    def is_done(self) -> bool: ...
