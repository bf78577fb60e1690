"""What one rank knows of the target or the drafter. `state.py` says whether it may serve."""

import logging
import secrets
from collections.abc import Collection
from functools import partial

import torch

from fastreload._core import CHUNK
from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Device, fingerprint
from fastreload.device.host import Host
from fastreload.errors import CheckpointError, some
from fastreload.restore import shared
from fastreload.restore import snapshot as snapshots
from fastreload.restore.copies import Copies
from fastreload.restore.image import Labels
from fastreload.restore.marks import Marks
from fastreload.restore.padding import Padding
from fastreload.restore.parts import Baseline, Changes, Part, cut
from fastreload.restore.snapshot import Snapshot
from fastreload.restore.storages import Storages, address
from fastreload.restore.store import Store
from fastreload.restore.trace import Trace
from fastreload.restore.verbatim import Verbatim
from fastreload.worker.engine import Module
from fastreload.worker.saver import Saver, Take
from fastreload.worker.validator import Validator

logger = logging.getLogger("vllm.fastreload")

#: How many checkpoints a model remembers. Each costs eight bytes for each 256 KiB of weights.
_VERSIONS = 64


class Model:
    """Its methods read the model's tensors, so call them only while those are mapped."""

    def __init__(
        self, module: Module, device: Device, target: "Model | None", *, needs_baseline: bool
    ) -> None:
        self.role, self.origin, self.device = module.role, module.origin, device
        self.module, self._target = module, target
        #: Where the checkpoint that was loaded last seems to hold the storages' bytes.
        self._known: Verbatim | None = None
        #: Whether a trainer has written weights that have not been digested since.
        self._has_unread_update = False
        self._examine(self.find_storages())
        if not (self.origin.is_real or self.validator.is_fitting()):
            # A dummy start may have built another model than its files hold, as a quantized one.
            self.origin.catalog = None
            self._examine(self.storages)
        if self.origin.is_real and (lacking := self.validator.lacking()):
            # vLLM checks this only for a model that is not quantized.
            raise CheckpointError(
                f"{self.origin.catalog} does not fill {self.role} tensor {some(lacking)}; use a "
                "complete checkpoint."
            )
        #: The parameters that a kernel has rearranged, though it kept their shape.
        self.rearranged: set[str] = set()
        #: The digests that each of the last few checkpoints gave, by its files' time stamps.
        self._versions: dict[object, torch.Tensor] = {}
        #: A name for the weights, equal only where they are, and how often they may have changed.
        self.digest, self.generation = "", 0
        self._needs_baseline, self.saver = needs_baseline, Saver()
        self.rearranged |= self.validator.find_rearranged(self.origin)
        #: As last recorded, by a write or before a sleep; and as a checkpoint last left them.
        self.digests = self.loaded_digests = self.live_digests()
        self.record_write(self.digests, is_checkpoint=True)
        #: What the checkpoint gave at start-up.
        self.first_base = self.unpadded_base

    @property
    def is_updated(self) -> bool:
        """Whether the recorded weights came from somewhere other than a checkpoint."""
        is_flagged = self._has_hidden_update or self._has_unread_update
        return is_flagged or not torch.equal(self.digests, self.loaded_digests)

    @property
    def base(self) -> str:
        """A name for the weights that the checkpoint gave."""
        return f"{fingerprint(self.loaded_digests):016x}"

    @property
    def unpadded_base(self) -> str:
        """Like `base`, but equal in every engine that has loaded that checkpoint."""
        is_padded = self.storages.chunks_of(self.padding.padded)
        is_whole = is_padded.shape == self.loaded_digests.shape
        return f"{fingerprint(self.loaded_digests * ~is_padded):016x}" if is_whole else self.base

    @property
    def processed_anew(self) -> set[str]:
        """The parameters that a load must give whole, and whose processing needs room."""
        return self.validator.repacked | self.rearranged

    @property
    def caution(self) -> str:
        """What an error must add when it offers a checkpoint as the cure."""
        return f" A checkpoint would undo the updates to the {self.role}." * self.is_updated

    def note_start(self) -> None:
        """Take the checkpoint that has just replaced dummy weights for the one that it began on."""
        self.rearranged |= self.validator.find_rearranged(self.origin)
        self.record_write(self.digests, is_checkpoint=True)
        self.first_base = self.unpadded_base

    def is_from(self, catalog: Catalog) -> bool:
        """Whether the last load was of these files, as far as their time stamps show."""
        return self.origin.is_certain and catalog.is_same(self.origin.catalog)

    def known_digests(self, catalog: Catalog) -> torch.Tensor | None:
        """Return what these files gave when they were last loaded. They may have changed since."""
        return self._versions.get(_hint(catalog))

    def remember(self, catalog: Catalog, digests: torch.Tensor) -> None:
        """Note what these files have given, so that they replay from now on."""
        others = [pair for pair in self._versions.items() if pair[0] != _hint(catalog)]
        self._versions = dict([*others[1 - _VERSIONS :], (_hint(catalog), digests)])

    def find_storages(self) -> Storages:
        return Storages(self.module.parameters().items(), self._borrowed())

    def follow_storages(self) -> None:
        """Notice that a parameter has been given new memory, as by `parameter.data = tensor`."""
        tensors, borrowed = self.module.parameters().items(), self._borrowed()
        if not self.storages.are_of(tensors, borrowed):
            self._examine(Storages(tensors, borrowed))

    def live_digests(self) -> torch.Tensor:
        self.follow_storages()
        return self.device.digests(self.storages.data)

    def new_copies(self) -> Copies | None:
        """Return what makes a load's copies, if the weights are in host memory."""
        if not (isinstance(self.device, Host) and all(data.is_cpu for data in self.storages.data)):
            return None
        in_place = self.holding(self.layers.in_place) - self.holding(self.processed_anew)
        return Copies(self.storages, in_place, self.device.limits.threads)

    def other_digests(self) -> torch.Tensor:
        """Digest all that a load may write and no replay would put back."""
        others = (("", tensor) for tensor in self.module.other_tensors())
        data = Storages(others, {*self.storages.numbers, *self._borrowed()}).data
        return self.device.digests([*data, *(self.storages.data[n] for n in sorted(self.spared))])

    def record(self) -> None:
        """Note the live weights, which must be valid, as those to keep."""
        before, self.digests = self.digests, self.live_digests()
        is_new = self._has_unread_update or not torch.equal(before, self.digests)
        self._has_unread_update = False
        if is_new:
            self._name_weights(is_checkpoint=False)
        self.padding.keep_optional()

    def notice_writes(self, *, records: bool = False) -> None:
        """Look at each storage's first chunk, where a trainer's own writes show as a rule.

        Weights that have changed get a name of their own, or with `records` their true one.
        """
        storages = self.storages
        heads = self.device.digests([data[:CHUNK] for data in storages.data])
        recorded = self.digests[storages.first_chunks[:-1]] if storages.fit(self.digests) else None
        if recorded is None or not torch.equal(heads, recorded):
            self._has_unread_update = True
            self.digest, self.generation = secrets.token_hex(16), self.generation + 1
        if records and self._has_unread_update:
            self.record()

    def changed_parts(self) -> set[Part] | None:
        """Compare the live weights with a load's, or return `None` if that cannot be done."""
        self.follow_storages()
        if not (self.baseline and self.baseline.fits(self.storages)):
            return None
        return self.baseline.changed(self.storages)

    def record_changes(self, parts: Collection[Part]) -> None:
        """Do as `record` without reading those parts, whose digests stay as they were."""
        reached = {part.storage for part in parts}
        is_reached = self.storages.chunks_of(reached)
        self.digests = torch.where(is_reached, self.digests, self.loaded_digests)
        self._has_unread_update = bool(parts)
        self.padding.keep_optional(reached & self.padding.untouched)

    def buffer_fingerprints(self) -> dict[str, int]:
        return {name: fingerprint(buffer) for name, buffer in self.module.buffers().items()}

    def record_write(self, digests: torch.Tensor, *, is_checkpoint: bool) -> None:
        """Note the weights that a write has just left."""
        self.digests, self._has_unread_update = digests, False
        #: Whether a trainer has changed something that those digests do not show.
        self._has_hidden_update = self.layers.hides_weights and not is_checkpoint
        self._name_weights(is_checkpoint=is_checkpoint)
        # The same name proves nothing, since a trainer may have written what nobody has seen.
        self.generation += 1
        if is_checkpoint:
            self.loaded_digests = digests
            self._note_load()
            saved = self.saver.last
            if not (
                saved and saved.verbatim and saved.verbatim.catalog.is_same(self.origin.catalog)
            ):
                self.saver.forget()
            catalog = self.origin.catalog
            self._known = self._known_in(catalog) if catalog else None

    def save(self, store: Store, labels: Labels, *, whole: bool) -> Snapshot:
        """Make sure that files hold every recorded byte that a sleep discards."""
        self.saver.wait()
        verbatim = None if whole else self._verbatim()
        return self.saver.save(self._take(verbatim, store, labels)).without(self.spared)

    def save_loaded(
        self, store: Store, labels: Labels, stale: torch.Tensor, *, whole: bool
    ) -> Snapshot:
        """Do the same for what a load gave, as far as the `stale` chunks can still be found."""
        self.saver.wait()
        verbatim, digests = None if whole else self._verbatim(), self.loaded_digests
        take = partial(snapshots.take, self.storages, digests, verbatim, store, labels)
        saved = self.saver.save(lambda last, _: take(last, skipped=self.spared, stale=stale))
        return saved.without(self.spared)

    def prepare(self, store: Store | None, labels: Labels, *, whole: bool) -> None:
        """Start on what a sleep would save. With no `store`, only plan what the checkpoint has."""
        if self.saver.is_prepared or self.is_updated or not self.origin.is_real:
            return
        verbatim = None if whole else self._verbatim()
        nbytes = snapshots.estimate(verbatim, self.storages, skipped=self.spared)
        if store and nbytes and (problem := store.check(nbytes)):
            logger.warning("A level-2 sleep will fail to save the %s. %s", self.role, problem)
            store = None
        self.saver.prepare(self._take(verbatim, store, labels), str(self.role))

    def saved_from(self, catalog: Catalog) -> Snapshot | None:
        """Return a snapshot of the loaded weights that reads nothing but these files, if any."""
        self.saver.wait()
        saved = self.saver.last
        if not saved or not saved.verbatim or saved.image or saved.storages is not self.storages:
            return None
        is_same = catalog.is_same(saved.verbatim.catalog)
        return saved if is_same and torch.equal(saved.digests, self.loaded_digests) else None

    def verbatim_in(self, catalog: Catalog, trace: Trace) -> Verbatim:
        """Say where the checkpoint seems to hold the storages' bytes. This reads no file."""
        known = self._known and self._known.moved_to(catalog)
        parameters = self.module.parameters
        return known or Verbatim(catalog, trace.hints, parameters(), self.storages, self.device)

    def note_replay(self, snapshot: Snapshot) -> None:
        """Spare the next sleep a reading of files that a replay has just verified in full."""
        if snapshot.verbatim and snapshot.storages is self.storages and snapshot.wanted.all():
            snapshot.verbatim.note_replay(snapshot.plan, snapshot.digests)
            self._known = snapshot.verbatim

    def plain_layers(self) -> set[str]:
        """Name the parameters of each layer that can be processed again with no change to them."""
        anew = self.processed_anew | self.layers.optional
        return {name for names in self.layers.grouped if anew.isdisjoint(names) for name in names}

    def holding(self, names: Collection[str]) -> set[int]:
        """Return the numbers of the storages that these parameters lie in."""
        wanted = set(names)
        return {n for n, held in enumerate(self.storages.names) if not wanted.isdisjoint(held)}

    def mark(self, written: Collection[int]) -> Marks:
        """Put marks in the weights, but for the `written` storages, which stay as they are."""
        threads = self.device.limits.threads
        return Marks(self.storages, self._dtypes, self.padding, self.spared, written, threads)

    def mark_changes(self, changes: Changes) -> Marks:
        others = set(range(len(self.storages.sizes))) - changes.storages
        threads = self.device.limits.threads
        return Marks(self.storages, self._dtypes, self.padding, others, (), threads, changes.parts)

    def _name_weights(self, *, is_checkpoint: bool) -> None:
        catalog, hidden = self.origin.catalog, None
        if self.layers.hides_weights:
            # No digest covers such weights, so only the very same files give the same name.
            hidden = catalog.files if catalog and is_checkpoint else secrets.token_hex()
        digest = shared.key([fingerprint(self.digests), self.buffer_fingerprints(), hidden])
        self.digest, self.generation = digest, self.generation + (digest != self.digest)

    def _note_load(self) -> None:
        if self.origin.catalog and self.origin.is_certain:
            self.remember(self.origin.catalog, self.loaded_digests)
        #: It tells what a trainer has changed since, where anything needs to know.
        self.baseline: Baseline | None = None
        if self._needs_baseline or not self.origin.is_real:
            regions = self.validator.known_regions()
            regions = {name: regions[name] for name in regions.keys() - self.rearranged}
            found = cut(self.storages, self.module.parameters(), regions)
            self.baseline = Baseline(found, self.storages, self.device)

    def _borrowed(self) -> Collection[int]:
        return self._target.storages.numbers if self._target else ()

    def _examine(self, storages: Storages) -> None:
        layers, parameters = self.module.layers(self._borrowed()), self.module.parameters()
        validator = Validator(layers, self.origin.catalog)
        padding = Padding(storages, parameters, validator.known_regions(), layers.optional)
        if not self.origin.is_real:
            padding.distrust()
        numbers = {name: storages.numbers.get(address(p), -1) for name, p in parameters.items()}
        spared = {numbers[name] for name in self.module.spared()} - {-1}
        self.storages, self.layers, self.validator = storages, layers, validator
        self.padding, self.spared = padding, spared
        #: The storages that processing has been seen to leave as a load's copies wrote them.
        self.steady: set[int] = set()
        self._known = None
        self._dtypes = {numbers[name]: p.dtype for name, p in parameters.items()}

    def _take(self, verbatim: Verbatim | None, store: Store | None, labels: Labels) -> Take:
        storages, digests = self.storages, self.digests
        is_same = digests.shape == self.loaded_digests.shape
        changed = storages.holding(digests != self.loaded_digests) if is_same else ()
        skipped = self.spared.difference(changed)
        return lambda earlier, stop: snapshots.take(
            storages, digests, verbatim, store, labels, earlier, skipped=skipped, stop=stop
        )

    def _known_in(self, catalog: Catalog) -> Verbatim | None:
        if self._known is None or catalog.is_same(self._known.catalog):
            return self._known
        return self._known.moved_to(catalog)

    def _verbatim(self) -> Verbatim | None:
        if not self.origin.catalog:
            return None
        try:
            catalog = self.origin.as_loaded()
            self._known = self._known_in(catalog)
            if not self._known and (trace := self.validator.check(catalog)):
                self._known = self.verbatim_in(catalog, trace)
            return self._known
        except CheckpointError as error:
            logger.warning("A wake cannot take the %s from its checkpoint. %s", self.role, error)
        return None


def _hint(catalog: Catalog) -> object:
    """Return the files' paths and stamps, less the time that a new hard link moves."""
    return tuple((path, stamp[:-1]) for path, stamp in catalog.files)
