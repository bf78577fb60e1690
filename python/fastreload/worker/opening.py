"""Opens a checkpoint once for all ranks, and checks that it is of the model that runs.

Every route by which files bring new weights comes through here, before anything is written.
"""

import re
import socket
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.checkpoint.names import is_in_a_layer
from fastreload.device.memory import Lazy, fingerprint
from fastreload.errors import CheckpointError, some
from fastreload.worker.engine import Engine, Fitted, Role
from fastreload.worker.model import Model
from fastreload.worker.origin import Name
from fastreload.worker.ranks import Agreed, Ranks

#: A table of positions, which has the embedding's shape if there are as many as tokens.
_POSITIONS = re.compile(r"position|\bwpe\b")


class Purpose(Enum):
    """Why a checkpoint is opened."""

    RELOAD = auto()
    #: A server applies its chat template, stop tokens and sampling defaults.
    SERVE = auto()
    #: A server has had it checked, and sees to it that the files have not changed since.
    SWITCH = auto()


class Checked(NamedTuple):
    """An open checkpoint. A rank that lacks the model has neither part, and a switch no check."""

    catalog: Catalog | None = None
    fitted: Fitted | None = None


def find(engine: Engine, model: Model | None, name: Name | None, *, asks_hub: bool = False) -> Path:
    """Follow a name, or the model's own, to one place for all ranks. This call is collective.

    The first rank's answer counts on every host that has that place, so a link that moves
    meanwhile changes nothing. `model` is `None` on a rank that lacks it.
    """
    ranks, origin = Ranks(engine), model.origin if model else None

    own: Path | None = None

    def look() -> Path | None:
        nonlocal own
        own = origin.find(name or origin.name, asks_hub=asks_hub) if origin else None
        return own

    first = next(place for place in ranks.vote(look) if place)
    return first if own is None or first.exists() else own


def open_checked(
    engine: Engine, model: Model | None, place: Path, purpose: Purpose = Purpose.RELOAD
) -> Checked:
    """Open the checkpoint for the model, if this rank has it. This call is collective."""
    ranks = Ranks(engine)

    def open_and_check(model: Model) -> Checked:
        catalog, fitted = model.origin.open(place), None
        if purpose is not Purpose.SWITCH:
            fitted = model.module.check_fit(place, purpose is Purpose.SERVE)
            if model.role is Role.TARGET:
                _check_tied(catalog, engine.tied_shape)
        if catalog.reopened() is not catalog:
            raise CheckpointError(_changed(place))
        return Checked(catalog, fitted)

    catalog, fitted = ranks.together(lambda: open_and_check(model) if model else Checked())
    # Ranks on one host must have the very same files, even if the folder itself is replaced.
    opened = ranks.union([(socket.gethostname(), tuple(catalog.files))] if catalog else [])
    if len(opened) > len({(host, files[0][0]) for host, files in opened}):
        raise Agreed(_changed(place))
    return Checked(catalog, fitted)


def is_tied(entry: Entry, tied_shape: Collection[int] | None) -> bool:
    """Whether this is the target's embedding or, under any name, the head that is tied to it."""
    has_shape = tied_shape is not None and entry.shape == tuple(tied_shape)
    return has_shape and not (is_in_a_layer(entry.name) or _POSITIONS.search(entry.name))


def _check_tied(catalog: Catalog, tied_shape: Collection[int] | None) -> None:
    tied, lazy = (
        [entry for entry in catalog.entries if is_tied(entry, tied_shape)],
        Lazy.of(catalog),
    )
    if len(tied) > 1 and len({fingerprint(lazy.tensor(entry)) for entry in tied}) > 1:
        raise CheckpointError(
            f"The model's head is tied to its embedding, and in {catalog} they differ "
            f"({some([entry.name for entry in tied])}); start an engine on that checkpoint."
        )


def _changed(place: Path) -> str:
    return f"{str(place)!r} changed while it was being opened; try again once it is whole."
