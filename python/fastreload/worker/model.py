"""What one rank knows of the target or the drafter. `state.py` says whether it may serve."""

import logging
from collections.abc import Collection

import torch

from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Device
from fastreload.errors import CheckpointError, some
from fastreload.restore import snapshot as snapshots
from fastreload.restore.image import Labels
from fastreload.restore.marks import Marks
from fastreload.restore.padding import Padding
from fastreload.restore.snapshot import Snapshot, Verbatim
from fastreload.restore.storages import Storages, address
from fastreload.restore.store import Store
from fastreload.worker.engine import Module
from fastreload.worker.saver import Saver, Take
from fastreload.worker.validator import Validator

logger = logging.getLogger("vllm.fastreload")


class Model:
    """Its methods read the model's tensors, so call them only while those are mapped."""

    def __init__(self, module: Module, device: Device, target: "Model | None") -> None:
        self.role, self.origin, self.device = module.role, module.origin, device
        self._module, self._target = module, target
        self._examine(self.find_storages())
        if self.origin.is_real and (lacking := self.validator.lacking()):
            # vLLM checks this only for a model that is not quantized.
            text = "%s does not fill %s tensor %s, so the model's output may be wrong."
            logger.warning(text, self.origin.catalog, self.role, some(lacking))
        #: The parameters that a kernel has rearranged, though it kept their shape.
        self.rearranged = self.validator.find_rearranged(self.origin)
        #: As last recorded, by a write or before a sleep; and as a checkpoint last left them.
        self.digests = self.loaded_digests = self.live_digests()
        self._has_hidden_update = False
        self.saver = Saver()

    @property
    def is_updated(self) -> bool:
        """Whether the recorded weights came from somewhere other than a checkpoint."""
        return self._has_hidden_update or not torch.equal(self.digests, self.loaded_digests)

    @property
    def processed_anew(self) -> set[str]:
        """The parameters that a load must give whole, and whose processing needs room."""
        return self.validator.repacked | self.rearranged

    @property
    def caution(self) -> str:
        """What an error must add when it offers a checkpoint as the cure."""
        return f" A checkpoint would undo the updates to the {self.role}." * self.is_updated

    def find_storages(self) -> Storages:
        return Storages(self._module.parameters().items(), self._borrowed())

    def follow_storages(self) -> None:
        """Notice that a parameter has been given new memory, as by `parameter.data = tensor`."""
        if not self.storages.is_same(found := self.find_storages()):
            self._examine(found)

    def live_digests(self) -> torch.Tensor:
        self.follow_storages()
        return self.device.digests(self.storages.data)

    def other_digests(self) -> torch.Tensor:
        """Digest all that a load may write and no replay would put back."""
        others = (("", tensor) for tensor in self._module.other_tensors())
        data = Storages(others, {*self.storages.numbers, *self._borrowed()}).data
        return self.device.digests([*data, *(self.storages.data[n] for n in sorted(self.spared))])

    def record(self) -> None:
        """Note the live weights, which must be valid, as those to keep."""
        self.digests = self.live_digests()
        self.padding.keep_optional()

    def record_write(self, digests: torch.Tensor, *, is_checkpoint: bool) -> None:
        self.digests = digests
        self._has_hidden_update = self.layers.hides_weights and not is_checkpoint
        if is_checkpoint:
            self.loaded_digests = digests
            saved = self.saver.last
            if not (
                saved and saved.verbatim and saved.verbatim.catalog.is_same(self.origin.catalog)
            ):
                self.saver.forget()

    def save(self, store: Store, labels: Labels, *, whole: bool) -> Snapshot:
        """Make sure that files hold every recorded byte that a sleep discards."""
        self.saver.wait()
        verbatim = None if whole else self._verbatim()
        return self.saver.save(self._take(verbatim, store, labels)).without(self.spared)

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

    def from_checkpoint(self, catalog: Catalog) -> Snapshot | None:
        """Return a snapshot of the loaded weights that reads nothing but these files, if any."""
        self.saver.wait()
        saved = self.saver.last
        if not saved or not saved.verbatim or saved.image or saved.storages is not self.storages:
            return None
        is_same = catalog.is_same(saved.verbatim.catalog)
        return saved if is_same and torch.equal(saved.digests, self.loaded_digests) else None

    def holding(self, names: Collection[str]) -> set[int]:
        """Return the numbers of the storages that these parameters lie in."""
        wanted = set(names)
        return {n for n, held in enumerate(self.storages.names) if not wanted.isdisjoint(held)}

    def mark(self, written: Collection[int]) -> Marks:
        """Put marks in the weights, but for the `written` storages, which stay as they are."""
        threads = self.device.limits.threads
        return Marks(self.storages, self._dtypes, self.padding, self.spared, written, threads)

    def _borrowed(self) -> Collection[int]:
        return self._target.storages.numbers if self._target else ()

    def _examine(self, storages: Storages) -> None:
        layers, parameters = self._module.layers(self._borrowed()), self._module.parameters()
        validator = Validator(layers, self.origin.catalog)
        padding = Padding(storages, parameters, validator.known_regions(), layers.optional)
        numbers = {name: storages.numbers.get(address(p), -1) for name, p in parameters.items()}
        spared = {numbers[name] for name in self._module.spared()} - {-1}
        self.storages, self.layers, self.validator = storages, layers, validator
        self.padding, self.spared = padding, spared
        self._dtypes = {numbers[name]: p.dtype for name, p in parameters.items()}

    def _take(self, verbatim: Verbatim | None, store: Store | None, labels: Labels) -> Take:
        storages, digests = self.storages, self.digests
        is_same = digests.shape == self.loaded_digests.shape
        changed = storages.holding(digests != self.loaded_digests) if is_same else ()
        skipped = self.spared.difference(changed)
        return lambda earlier, stop: snapshots.take(
            storages, digests, verbatim, store, labels, earlier, skipped=skipped, stop=stop
        )

    def _verbatim(self) -> Verbatim | None:
        saved = self.saver.last
        known = saved.verbatim if saved and saved.storages is self.storages else None
        if not self.origin.catalog:
            return None
        try:
            catalog = self.origin.as_loaded()
            if known and catalog.is_same(known.catalog):
                return known
            trace, parameters = self.validator.check(catalog), self._module.parameters()
            if trace:
                return Verbatim(catalog, trace.hints, parameters, self.storages, self.device)
        except CheckpointError as error:
            logger.warning("A wake cannot take the %s from its checkpoint. %s", self.role, error)
        return None
