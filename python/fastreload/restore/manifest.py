"""What an image says about itself. `docs/formats.md` has the format."""

import base64
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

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
    members: Sequence[str] = ()
    #: When that save began, in nanoseconds since 1970.
    saved_ns: int = 0
    #: A hash of the weights that the checkpoint gave this rank, which outlasts a move of its files.
    base: str = ""
    #: The target's `name` and `base` at that time, and the name that it had at `start`-up.
    target: Mapping[str, str] = field(default_factory=dict)
    #: The fingerprint of each buffer that differed from the checkpoint's. No image holds those.
    buffers: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # So that labels are equal to themselves once they have been through a file.
        object.__setattr__(self, "layout", dict(self.layout))
        object.__setattr__(self, "members", tuple(sorted(self.members)))

    @property
    def place(self) -> str:
        return f"{self.engine}/{self.rank}/{self.role}"

    def encode(self) -> str:
        return json.dumps({k: v for k, v in asdict(self).items() if v or k in _LABEL_TYPES})

    @classmethod
    def decode(cls, text: str | bytes) -> "Labels":
        """Raises `ValueError` if the text is damaged."""
        fields = _checked(text, _LABEL_TYPES, _OPTIONAL_TYPES)
        if not all(isinstance(member, str) for member in fields["members"]):
            raise ValueError("a member is not a string")
        return cls(**fields)

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> "Labels":
        """Read the metadata of an image of either version. Raises `ValueError` if it is damaged."""
        try:
            if metadata.get(VERSION_KEY) == VERSION:
                return cls.decode(metadata["labels"])
            has_updates = metadata["updates"] == "true"
            return cls(metadata["model"], metadata["role"], int(metadata["rank"]), has_updates)
        except KeyError as error:
            raise ValueError(f"{error} is missing") from None


_LABEL_TYPES: dict[str, type] = {
    **dict.fromkeys(("model", "role", "run"), str),
    **dict.fromkeys(("rank", "engine", "sequence"), int),
    **{"updates": bool, "layout": dict, "members": list},
}
_OPTIONAL_TYPES: dict[str, type] = {"saved_ns": int, "base": str, "target": dict, "buffers": dict}


class Storage(NamedTuple):
    #: The parameters that lie in it. Its runs are named after the first.
    names: list[str]
    nbytes: int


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
        fields = _checked(text, {"storages": list, "digests": str})
        try:
            storages = [Storage(list(names), int(nbytes)) for names, nbytes in fields["storages"]]
            count = sum(-(-storage.nbytes // CHUNK) for storage in storages)
            digests = struct.unpack(f"<{count}q", base64.b64decode(fields["digests"]))
        except (TypeError, OverflowError, struct.error):
            raise ValueError("the digests do not fit the storages") from None
        return cls(storages, list(digests))


def metadata(labels: Labels, manifest: str, checkpoint: Sequence[str]) -> dict[str, str]:
    """Return an image's metadata. The keys of version 1 stay, so that its readers can list it."""
    return {
        VERSION_KEY: VERSION,
        # A path may hold bytes that are not text, which a header may not.
        "model": labels.model.encode(errors="backslashreplace").decode(),
        "role": labels.role,
        "rank": str(labels.rank),
        "updates": str(labels.updates).lower(),
        "labels": labels.encode(),
        "checkpoint": json.dumps(list(checkpoint)),
        "manifest": manifest,
    }


def _checked(
    text: str | bytes, types: Mapping[str, type], optional: Mapping[str, type] | None = None
) -> dict[str, Any]:
    """Parse an object with these keys. Any others are left for the release that knows them."""
    try:
        found = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if optional and isinstance(found, dict):
        types = {**types, **{name: kind for name, kind in optional.items() if name in found}}
    for name, kind in types.items():
        if not (isinstance(found, dict) and isinstance(found.get(name), kind)):
            raise ValueError(f"{name!r} is missing or of the wrong type")
    return {name: found[name] for name in types}
