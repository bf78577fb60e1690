"""What an image says about itself. `docs/formats.md` has the format."""

import base64
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, NamedTuple

from pydantic import Base64Bytes, BaseModel, Field, NonNegativeInt

from fastreload import stored
from fastreload._core import CHUNK

VERSION_KEY, VERSION = "fastreload_image", "2"
#: The versions that this release reads.
VERSIONS = ("1", VERSION)


@dataclass(frozen=True)
class Labels:
    """Whose weights an image holds, and which save they belong to."""

    model: str
    role: str
    rank: int
    #: Whether the weights came from somewhere other than a checkpoint.
    updates: bool
    #: The data-parallel engine, and how the model is divided among its ranks.
    engine: int = 0
    layout: Mapping[str, int] = field(default_factory=dict)
    #: One start of an engine, and a number that grows with each save of new weights in it.
    run: str = ""
    sequence: int = 0
    #: The `place` of each image of this save that holds updates.
    members: tuple[str, ...] | list[str] = ()
    #: When that save began, in nanoseconds since 1970.
    saved_ns: int = 0
    #: A hash of the weights that the checkpoint gave this rank, which outlasts a move of its files.
    base: str = ""
    #: The target's `name` and `base` at that time, and the name that it had at `start`-up.
    target: Mapping[str, str] = field(default_factory=dict)
    #: The fingerprint of each buffer, and of what kernels derive. No image holds those.
    buffers: Mapping[str, int] = field(default_factory=dict)
    #: The option `run_name`, and the `run` of the first engine in a line of restarts.
    run_name: str = ""
    lineage: str = ""
    #: For each role on this rank, a hash of the weights that its checkpoint gave, without padding.
    bases: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # So that labels are equal to themselves once they have been through a file.
        object.__setattr__(self, "layout", dict(self.layout))
        object.__setattr__(self, "members", tuple(sorted(self.members)))

    @property
    def place(self) -> str:
        return f"{self.engine}/{self.rank}/{self.role}"

    @property
    def run_key(self) -> str:
        """What all of a run's saves have in common, through its restarts."""
        return self.run_name or self.lineage or self.run

    def is_of_run(self, name: str) -> bool:
        return self.updates and name == self.run_key

    def encode(self) -> str:
        return json.dumps({k: v for k, v in asdict(self).items() if v or k in _REQUIRED})

    @classmethod
    def decode(cls, text: str | bytes) -> "Labels":
        """Raises `ValueError` if the text is damaged."""
        return stored.decode(cls, text, required=_REQUIRED)

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> "Labels":
        """Read the metadata of an image of either version. Raises `ValueError` if it is damaged."""
        if metadata.get(VERSION_KEY) == VERSION:
            return cls.decode(metadata.get("labels", ""))
        return stored.decode(cls, json.dumps(metadata))


#: Version 2 always has these labels. It has the others only where they have a value.
_REQUIRED = {"model", "role", "rank", "updates", "engine", "layout", "run", "sequence", "members"}


class Storage(NamedTuple):
    """One allocation of a model."""

    #: The parameters that lie in it. Its runs are named after the first.
    names: Annotated[list[str], Field(min_length=1)]
    nbytes: NonNegativeInt


@dataclass(frozen=True)
class Manifest:
    """All of one model on one rank, including what the image leaves to the checkpoint."""

    storages: list[Storage]
    #: One for each chunk of each storage, as signed numbers.
    digests: list[int]

    def encode(self) -> str:
        packed = base64.b64encode(struct.pack(f"<{len(self.digests)}q", *self.digests))
        return json.dumps({"storages": self.storages, "digests": packed.decode()})

    @classmethod
    def decode(cls, text: str) -> "Manifest":
        """Raises `ValueError` if the text is damaged."""
        found = stored.decode(_Packed, text)
        if len(found.digests) != 8 * sum(-(-storage.nbytes // CHUNK) for storage in found.storages):
            raise ValueError("the digests do not fit the storages")
        return cls(found.storages, [value for (value,) in struct.iter_unpack("<q", found.digests)])


class _Packed(BaseModel):
    """A manifest as an image holds it."""

    storages: list[Storage]
    digests: Base64Bytes


def metadata(labels: Labels, manifest: str, checkpoint: Sequence[str]) -> dict[str, str]:
    """Return an image's metadata."""
    return {
        VERSION_KEY: VERSION,
        "labels": labels.encode(),
        "checkpoint": json.dumps(list(checkpoint)),
        "manifest": manifest,
    }
