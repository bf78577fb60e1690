"""What a model needs of a checkpoint, learnt by rehearsing the one that it started with."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import torch
from vllm.logger import init_logger

from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.device import memory
from fastreload.engine.layers import Layers, is_optional
from fastreload.errors import CheckpointError, WakeError, some
from fastreload.restore import shared
from fastreload.restore.storages import Storages, address
from fastreload.restore.trace import Effect, Misfit, Trace, storage_key, trace, watch

logger = init_logger("vllm.fastreload")

#: A storage with padding is kept in host memory up to this size, and zeroed above it.
_KEEP_BYTES = 1 << 20
#: Between any others, a cast would read quantized values as plain ones.
_CASTABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def is_castable(given: torch.dtype | None, needed: torch.dtype | None) -> bool:
    return given == needed or {given, needed} <= _CASTABLE


def _difference(now: Entry, was: Entry) -> str | None:
    """A loader takes its slice of a tensor that is too large, and says nothing."""
    if now.shape != was.shape and {now.shape, was.shape} != {(), (1,)}:
        return f"has shape {list(now.shape)}, but the model needs {list(was.shape)}"
    if not is_castable(memory.DTYPES.get(now.dtype), memory.DTYPES.get(was.dtype)):
        return f"is {now.dtype}, but the model needs {was.dtype}"
    return None


def _layout(entries: list[Entry]) -> list[tuple[object, ...]]:
    return [entry[:3] for entry in entries]


class Survey:
    """Make it while the weights are valid, since it keeps the bytes that no load writes."""

    def __init__(
        self,
        layers: Layers,
        storages: Storages,
        catalog: Catalog | None,
        context: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._layers, self._storages, self._context = layers, storages, context
        self._catalog = catalog
        self._reference: Trace | None = None
        self._required: dict[str, int] = {}
        self._effects: dict[tuple[object, ...], Effect] = {}
        if catalog:
            try:
                self._reference = self._rehearse(catalog)
            except CheckpointError as error:
                logger.warning("fastreload is slower for this model's loading code: %s", error)
        self._last = (catalog, self._reference)
        #: Storages that a load writes none of, and those that it writes only part of.
        self.untouched, self.padded = self._loose()
        self._kept = {
            number: storages.data[number].to("cpu", copy=True)
            for number in self.untouched | self.padded
            if number in self.untouched or storages.sizes[number] <= _KEEP_BYTES
        }
        optional = map(address, filter(is_optional, layers.model.parameters()))
        self._optional = {storages.numbers[at] for at in optional if at in storages.numbers}
        #: Their padding may have held anything at start-up, so its digests prove nothing.
        self.zeroed = self.padded - self._kept.keys()

    def keep_optional(self) -> None:
        """An update that leaves these out must find them as they are now."""
        for number in self._optional & self._kept.keys():
            self._kept[number].copy_(self._storages.data[number])

    def reset(self, skip: Collection[int] = ()) -> None:
        """Gives defined contents to the bytes that a load will not write."""
        for number in self._kept.keys() - skip:
            self._storages.data[number].copy_(self._kept[number])
        for number in self.zeroed.difference(skip):
            self._storages.data[number].zero_()

    def check(self, catalog: Catalog) -> Trace | None:
        """Raises unless `catalog` fills the model. `None` if the model cannot be rehearsed."""
        known, rehearsal = self._last
        if known is catalog or (known and _layout(known.entries) == _layout(catalog.entries)):
            self._last = (catalog, rehearsal)
            return rehearsal
        if self._catalog:
            self._check_shapes(self._catalog, catalog)
        if self._reference or not self._catalog:
            rehearsal = self._rehearse(catalog)
            self._check_coverage(rehearsal, catalog)
        self._last = (catalog, rehearsal)
        return rehearsal

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The tensors of the checkpoint that the model started with, by name."""
        return {entry.name: entry for entry in self._catalog.entries} if self._catalog else {}

    @cached_property
    def read_names(self) -> set[str]:
        """Those of them that it reads."""
        reads = self._reference.reads if self._reference else ()
        return {name for number, name in enumerate(self.entries) if number in reads}

    def needed(self, with_optional: bool) -> dict[str, int]:
        """How many bytes of each parameter a whole load writes."""
        if not self._reference:
            return self._required
        written = self._reference.written
        return written if with_optional else {n: written.get(n, 0) for n in self._required}

    def effects(self, entries: list[Entry]) -> list[Effect]:
        """What loading would do with such tensors. Raises if one does not fit."""
        new = [entry for entry in entries if entry[:3] not in self._effects]
        for entry in new:
            if problem := _difference(entry, self.entries.get(entry.name, entry)):
                raise WakeError(f"Tensor {entry.name!r} {problem}; give it as the checkpoint does.")
        if new or not self._required:
            with self._rehearsing() as (load, stand_ins, live):
                try:
                    found = watch(load, shared.blanks(new), stand_ins, live) if new else []
                except Misfit as misfit:
                    what = f"Tensor {new[misfit.number or 0].name!r}"
                    raise WakeError(
                        f"{what} does not fit the model ({misfit}); use the names and shapes "
                        "that its checkpoint has."
                    ) from misfit
            self._effects.update(zip(_layout(new), found, strict=True))
        return [self._effects[entry[:3]] for entry in entries]

    def _rehearse(self, catalog: Catalog) -> Trace:
        with self._rehearsing() as (load, stand_ins, live):
            return trace(load, catalog, stand_ins, live)

    @contextmanager
    def _rehearsing(self) -> Iterator[tuple[Any, dict[str, torch.Tensor], set[int]]]:
        model = self._layers.model
        held = [v for m in model.modules() for v in (*m._buffers.values(), *vars(m).values())]
        live = {storage_key(v) for v in (*held, *model.parameters()) if isinstance(v, torch.Tensor)}
        with self._context(), self._layers.stood_in() as stand_ins:
            self._required = {n: t.nbytes for n, t in stand_ins.items() if not is_optional(t)}
            yield model.load_weights, stand_ins, live

    def _check_shapes(self, first: Catalog, catalog: Catalog) -> None:
        entries = {entry.name: entry for entry in catalog.entries}
        for number, was in enumerate(first.entries):
            if self._reference and number not in self._reference.reads:
                continue
            now = entries.get(was.name)
            if now is None and not self._reference:
                raise _lacks(catalog, f"tensor {was.name!r}")
            if now and (problem := _difference(now, was)):
                raise CheckpointError(
                    f"Tensor {now.name!r} of {catalog.path(now)!r} {problem}; "
                    "use a checkpoint of the same model."
                )

    def _check_coverage(self, rehearsal: Trace, catalog: Catalog) -> None:
        reference = self._reference
        for name, size in self._required.items():
            needed = reference.written.get(name, 0) if reference else min(size, 1)
            if rehearsal.written.get(name, 0) < needed:
                names = {entry.name for entry in catalog.entries}
                gone = sorted(reference.sources[name] - names) if reference else []
                raise _lacks(catalog, f"tensor {some(gone)}" if gone else f"weights for {name!r}")

    def _loose(self) -> tuple[set[int], set[int]]:
        storages, repacked = self._storages, self._layers.repacked_addresses()
        # For each storage, the most that a load writes of any one parameter in it.
        written = [0] * len(storages.sizes)
        for name, parameter in self._layers.model.named_parameters(remove_duplicate=False):
            if (number := storages.numbers.get(address(parameter))) is None:
                continue
            loaded = parameter.nbytes
            if is_optional(parameter):
                loaded = 0
            elif self._reference and address(parameter) not in repacked:
                loaded = self._reference.written.get(name, 0)
            written[number] = max(written[number], loaded)
        untouched = {number for number, nbytes in enumerate(written) if not nbytes}
        padded = {n for n, nbytes in enumerate(written) if 0 < nbytes < storages.sizes[n]}
        return untouched, padded


def _lacks(catalog: Catalog, what: str) -> CheckpointError:
    return CheckpointError(f"{catalog} lacks {what}; use a complete checkpoint of this model.")
