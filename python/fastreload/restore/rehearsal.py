"""What loading a whole checkpoint would read and write, found with no byte moved."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fastreload import _core
from fastreload.catalog import Catalog
from fastreload.device.memory import Lazy
from fastreload.errors import CheckpointError
from fastreload.restore.effects import Load, Misfit, regions, watch


class Hint(NamedTuple):
    """Bytes that a load copies verbatim from a checkpoint's tensor to a parameter."""

    tensor: str
    tensor_start: int
    parameter: str
    parameter_start: int
    nbytes: int


@dataclass
class Rehearsal:
    #: The numbers of the checkpoint's tensors whose bytes the load reads.
    reads: set[int] = field(default_factory=set)
    #: For each parameter, how many of its bytes are written, and from which tensors.
    written: dict[str, int] = field(default_factory=dict)
    sources: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    hints: list[Hint] = field(default_factory=list)


def rehearse(
    load: Load, catalog: Catalog, stand_ins: Mapping[str, torch.Tensor], live: Collection[int]
) -> Rehearsal:
    """Takes what `watch` does. An error of `load` becomes one that names the tensor in hand."""
    lazy, entries = Lazy(_core.Reader(catalog.core, 1, False)), catalog.entries
    try:
        effects = watch(load, [(e.name, lazy.tensor(e)) for e in entries], stand_ins, live)
    except Misfit as misfit:
        entry = None if misfit.number is None else entries[misfit.number]
        where = f"Tensor {entry.name!r} of {catalog.path(entry)!r}" if entry else str(catalog)
        raise CheckpointError(
            f"{where} does not fit the model ({misfit}); use a checkpoint of the same model."
        ) from misfit
    found = Rehearsal({number for number, effect in enumerate(effects) if effect.is_read})
    for name, written in regions(effects).items():
        found.written[name] = min(sum(written.values()), stand_ins[name].nbytes)
    for entry, effect in zip(entries, effects, strict=True):
        for name, target, dtype, nbytes, _, start in effect.writes:
            found.sources[name].add(entry.name)
            if start is not None:
                at = target.offset * dtype.itemsize
                found.hints.append(Hint(entry.name, start, name, at, nbytes))
    return found
