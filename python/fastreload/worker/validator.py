"""Judges a checkpoint or an update for one model, by tracing what loading it would do."""

import logging
import re
from collections.abc import Collection, Iterable
from functools import cached_property

import torch

from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.device.memory import DTYPES
from fastreload.errors import CheckpointError, WakeError, some
from fastreload.restore import shared, trace
from fastreload.restore.trace import Effect, Regions, Trace
from fastreload.worker.engine import Layers
from fastreload.worker.origin import Origin

logger = logging.getLogger("vllm.fastreload")

#: Between any others, a cast would read quantized values as plain ones.
_CASTABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def is_castable(given: torch.dtype | None, needed: torch.dtype | None) -> bool:
    return given == needed or {given, needed} <= _CASTABLE


class Validator:
    """It learns what the model needs from a trace of the checkpoint that it was loaded from."""

    def __init__(self, layers: Layers, catalog: Catalog | None) -> None:
        self._layers = layers
        self.repacked = {
            name for names in layers.grouped for name in names
        } - layers.in_place.keys()
        #: That checkpoint's tensors. The catalog itself would keep its files open.
        self.entries = {entry.name: entry for entry in catalog.entries} if catalog else {}
        self._first: Trace | None = None
        with layers.tracing() as model:
            self._sizes = {
                n: t.nbytes for n, t in model.stand_ins.items() if n not in layers.optional
            }
            self._matrices = {name for name, tensor in model.stand_ins.items() if tensor.dim() > 1}
            try:
                if catalog:
                    self._first = trace.trace(model.load, catalog, *model[1:])
            except CheckpointError as error:
                logger.warning("fastreload is slower for this model's loading code: %s", error)
        reads = self._first.reads if self._first else ()
        self.read_names = {name for number, name in enumerate(self.entries) if number in reads}
        #: The tensors that were last checked, and their trace.
        self._last = catalog.entries if catalog else [], self._first
        self._effects: dict[tuple[object, ...], Effect] = {}

    def known_regions(self) -> Regions:
        """Return what a load writes of the parameters that it leaves as it wrote them."""
        if not self._first:
            return {}
        return {name: self._first.regions.get(name, {}) for name in self._layers.in_place}

    def sources_of(self, parameters: Collection[str]) -> set[str]:
        """Name the first checkpoint's tensors that may go to these parameters."""
        if not self._first:
            return set(self.entries if parameters else ())
        return {name for each in parameters for name in self._first.sources.get(each, ())}

    def find_rearranged(self, origin: Origin) -> set[str]:
        """Call it just after the model has loaded."""
        if not (self._first and origin.catalog and origin.is_certain):
            return set()
        return trace.rearranged(self._first, origin.catalog, self._layers.in_place)

    def lacking(self) -> list[str]:
        """Name the parameters that the first checkpoint fills less than their like, if at all."""
        written = self._first.written if self._first else self._sizes
        kinds = {n: (re.sub(r"\d+", "", n), size) for n, size in self._sizes.items() if size}
        most: dict[object, int] = {}
        for name, kind in kinds.items():
            most[kind] = max(most.get(kind, name in self._matrices), written.get(name, 0))
        loadable = self._layers.loadable
        return [n for n, kind in kinds.items() if n in loadable and written.get(n, 0) < most[kind]]

    def is_fitting(self) -> bool:
        """Whether the first checkpoint fills the model, and with values of the right kind."""
        entries = list(self.entries.values())
        copies = self._first.samples.values() if self._first else ()
        is_castable_all = all(is_castable(DTYPES.get(entries[n].dtype), w.dtype) for n, w in copies)
        return not entries or (bool(self._first) and is_castable_all and not self.lacking())

    def check(self, catalog: Catalog) -> Trace | None:
        """Raise unless `catalog` fills the model. Return `None` if the model cannot be traced."""
        entries, found = self._last
        if catalog.entries is not entries and _layout(catalog.entries) != _layout(entries):
            found = None
            self.check_shapes(catalog)
            if self._first or not self.entries:
                with self._layers.tracing() as model:
                    found = trace.trace(model.load, catalog, *model[1:])
                self._check_coverage(found, catalog)
        self._last = catalog.entries, found
        return found

    def unwritten(self, written: Regions, *, with_optional: bool = False) -> list[str]:
        """Name the parameters that a whole load would write more of."""
        needed = self._first.written if self._first else self._sizes
        return [
            name
            for name, size in needed.items()
            if (with_optional or name in self._sizes) and sum(written.get(name, {}).values()) < size
        ]

    def partly_written(self, written: Regions) -> list[list[str]]:
        """List the parameters of each layer that `written` reaches but does not fill."""
        unwritten = set(self.unwritten(written, with_optional=True))
        return [
            sorted(names, key=lambda name: name not in unwritten)
            for names in self._layers.grouped
            if not (written.keys().isdisjoint(names) or unwritten.isdisjoint(names))
        ]

    @cached_property
    def derived(self) -> Effect:
        """What each `load_weights` call writes, whatever it is given."""
        with self._layers.tracing() as model:
            return trace.unprompted(*model)

    def is_joint(self, name: str) -> bool:
        """Whether the loader may need this tensor in one call with others."""
        if not self._first:
            return bool(self.derived.writes)
        return name in self._first.computed and (self._first.combines or bool(self.derived.writes))

    def check_derivable(self, names: Iterable[str], written: Regions) -> None:
        """Raise if the loader would derive a weight from tensors that it was not given."""
        if not self.derived.writes:
            return
        first = self._first
        if lacking := sorted(
            first.uncopied.difference(names) if first else self.unwritten(written)
        ):
            raise WakeError(
                f"The model derives {self.derived.writes[0].parameter!r} anew in every load, and "
                f"the update leaves out {some(lacking)}; include it."
            )

    def effects(self, entries: list[Entry]) -> list[Effect]:
        """Return what one `load_weights` call would do with these. Raise if one does not fit."""
        new = [e for e in entries if e[:3] not in self._effects or self.is_joint(e.name)]
        for entry in new:
            if problem := _difference(entry, self.entries.get(entry.name, entry)):
                raise WakeError(f"Tensor {entry.name!r} {problem}; give it as the checkpoint does.")
        if new:
            self._effects.update(zip(_layout(new), self._watch(new), strict=True))
        return [self._effects[entry[:3]] for entry in entries]

    def _watch(self, entries: list[Entry]) -> list[Effect]:
        try:
            with self._layers.tracing() as model:
                found = trace.watch(model.load, shared.blanks(entries), *model[1:])
        except trace.Misfit as misfit:
            raise WakeError(
                f"Tensor {entries[misfit.number or 0].name!r} does not fit the model ({misfit}); "
                "use the names and shapes that its checkpoint has."
            ) from misfit
        for entry, effect in zip(entries, found, strict=True):
            if entry.name in self.read_names and not effect.is_read:
                raise WakeError(
                    f"Tensor {entry.name!r} is loaded only together with others; give all the "
                    "tensors of its layer."
                )
        return found

    def check_shapes(self, catalog: Catalog) -> None:
        """Make the part of `check` that needs no trace, and so none of the model's memory."""
        entries = {entry.name: entry for entry in catalog.entries}
        for name, was in self.entries.items():
            if name not in entries and not self._first:
                raise _lacks(catalog, f"tensor {name!r}")
            is_read = name in self.read_names or not self._first
            if is_read and name in entries and (problem := _difference(entries[name], was)):
                raise CheckpointError(
                    f"Tensor {name!r} of {catalog.path(entries[name])!r} {problem}; "
                    "use a checkpoint of the same model."
                )

    def _check_coverage(self, found: Trace, catalog: Catalog) -> None:
        first, names = self._first, {entry.name for entry in catalog.entries}
        if first and self.derived.writes and (gone := sorted(first.uncopied - names)):
            raise _lacks(catalog, f"tensor {some(gone)}")
        for name, size in self._sizes.items():
            if found.written.get(name, 0) < (first.written.get(name, 0) if first else min(size, 1)):
                gone = sorted(first.sources[name] - names) if first else []
                raise _lacks(catalog, f"tensor {some(gone)}" if gone else f"weights for {name!r}")


def _difference(now: Entry, was: Entry) -> str | None:
    """A loader takes its slice of a tensor that is too large, and says nothing."""
    if now.shape != was.shape and {now.shape, was.shape} != {(), (1,)}:
        return f"has shape {list(now.shape)}, but the model needs {list(was.shape)}"
    if not is_castable(DTYPES.get(now.dtype), DTYPES.get(was.dtype)):
        return f"is {now.dtype}, but the model needs {was.dtype}"
    return None


def _layout(entries: Iterable[Entry]) -> list[tuple[object, ...]]:
    return [entry[:3] for entry in entries]


def _lacks(catalog: Catalog, what: str) -> CheckpointError:
    return CheckpointError(f"{catalog} lacks {what}; use a complete checkpoint of this model.")
