"""A version of a model's weights, as a value. `load.py` makes one live.

A checkpoint is streamed through the model's own code the first time, which gives its digests. From
then on it replays. Its time stamps only say which digests to expect: the bytes are always read, and
if they differ, the checkpoint is streamed as a new version.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from fastreload.checkpoint.catalog import Catalog
from fastreload.restore import snapshot as snapshots
from fastreload.restore.snapshot import Snapshot
from fastreload.restore.trace import Trace
from fastreload.worker.model import Model
from fastreload.worker.state import Discarded, Valid, Weights


class Kind(Enum):
    """What a version is to the model that takes it."""

    #: The weights that it fell asleep with. Nothing of worth is overwritten, and nothing is new.
    SLEPT = auto()
    #: A checkpoint, which later wakes and reloads then read.
    CHECKPOINT = auto()
    #: A trainer's weights, which a sleep must save.
    TRAINED = auto()


@dataclass(frozen=True)
class Version:
    """One set of a model's weights: what their digests must be, and where their bytes are."""

    model: Model
    kind: Kind
    #: How to replay them, and what that must give. `None` if they have never been loaded.
    snapshot: Snapshot | None
    digests: torch.Tensor | None
    #: The checkpoint that can give them through the model's own code, and a trace of that load.
    catalog: Catalog | None = None
    trace: Trace | None = None
    #: Whether other digests are a failure, and not a new version.
    must_match: bool = False
    #: Whether all that the model derives from its weights is already of this version.
    is_derived: bool = False
    #: The parameters that the snapshot does not give. An empty name stands for buffers.
    lacking: frozenset[str] = frozenset()

    @property
    def needs_room(self) -> bool:
        """Whether some layer is sure to be processed anew."""
        anew = self.model.processed_anew
        return bool(anew & self.layers_of(self.lacking) if self.snapshot else anew)

    def layers_of(self, names: frozenset[str]) -> set[str]:
        """Name all that is loaded along with these parameters."""
        if not names:
            return set()
        names |= {write.parameter for write in self.model.validator.derived.writes}
        layers = [layer for layer in self.model.layers.grouped if names.intersection(layer)]
        return {name for layer in layers for name in layer}


def of_sleep(model: Model, weights: Discarded) -> Version:
    """Return what a sleep has discarded, less what someone has written since."""
    unwritten, _ = weights.marks.check() if weights.marks else ((), ())
    # A storage that is half written can be neither kept nor put back.
    snapshot = weights.snapshot if weights.written.isdisjoint(unwritten) else None
    return Version(model, Kind.SLEPT, snapshot and snapshot.without(weights.written), None)


def of_checkpoint(
    model: Model,
    catalog: Catalog,
    weights: Weights,
    *,
    kind: Kind = Kind.CHECKPOINT,
    must_match: bool = False,
    may_replay: bool = True,
) -> Version:
    """Return the weights in these files. It raises if the tensors do not fit, and writes nothing.

    `weights` is the model's state. With `must_match`, the files must give what the last load did.
    """
    model.follow_storages()
    trace, is_same_files = model.validator.check(catalog), model.is_from(catalog)
    if is_same_files and isinstance(weights, Valid):
        # A trainer may have written to the weights since they were last recorded.
        model.record()
    digests = model.loaded_digests if must_match else model.known_digests(catalog)
    version = Version(model, kind, None, digests, catalog, trace, must_match)
    if not (may_replay and trace and digests is not None and model.storages.fit(digests)):
        return version
    is_untouched = isinstance(weights, Valid) and not model.layers.hides_weights
    is_untouched |= isinstance(weights, Discarded) and not (weights.written or weights.error)
    is_live = is_untouched and is_same_files and not model.is_updated
    saved = model.saved_from(catalog) if is_live else None
    snapshot = saved or snapshots.expect(model.storages, digests, model.verbatim_in(catalog, trace))
    lacking = set(model.storages.names_in(snapshot.lacking | model.spared))
    if trace.computed:
        lacking |= {"", *(name for name, each in trace.sources.items() if each & trace.computed)}
    if not saved:
        # Layers that cannot be derived again from their bytes must be loaded.
        lacking |= {name for layer in model.layers.grouped for name in layer} - model.plain_layers()
    version = replace(version, is_derived=bool(saved), lacking=frozenset(lacking))
    streamed = model.holding(version.layers_of(version.lacking))
    return replace(version, snapshot=snapshot.without(streamed))
