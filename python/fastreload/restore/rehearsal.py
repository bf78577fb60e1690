"""Runs a model's loading code with no byte read or written, and notes what it would do."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastreload import _core
from fastreload.catalog import Catalog, Entry
from fastreload.device.memory import Lazy
from fastreload.errors import CheckpointError, sentence

Load = Callable[[Iterable[tuple[str, torch.Tensor]]], object]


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


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for views of one storage, even on the meta device."""
    return int(tensor.untyped_storage()._cdata)


def rehearse(
    load: Load, catalog: Catalog, stand_ins: Mapping[str, torch.Tensor], live: Collection[int]
) -> Rehearsal:
    """Calls `load`, whose parameters must be the meta tensors in `stand_ins` for now.

    Writes to the storages whose keys are in `live` are dropped. Whatever `load` raises
    becomes a `CheckpointError` that names the tensor it was handling.
    """
    watcher = _Watcher(catalog.entries, stand_ins, live)
    lazy = Lazy(_core.Reader(catalog.core, 1, False))
    # Held to the end, so that no storage's key is used twice.
    tensors = [lazy.tensor(entry) for entry in catalog.entries]
    watcher.tensors = {storage_key(tensor): number for number, tensor in enumerate(tensors)}

    def pairs() -> Iterator[tuple[str, torch.Tensor]]:
        for entry, tensor in zip(catalog.entries, tensors, strict=True):
            watcher.latest = entry
            yield entry.name, tensor

    try:
        with torch.no_grad(), watcher:
            load(pairs())
    except Exception as error:
        entry = _in_hand(error, watcher) or watcher.latest
        where = f"Tensor {entry.name!r} of {catalog.path(entry)!r}" if entry else str(catalog)
        cause = sentence(error)[:300]
        raise CheckpointError(
            f"{where} does not fit the model ({cause}); use a checkpoint of the same model."
        ) from error
    found = watcher.found
    for name, regions in watcher.regions.items():
        found.written[name] = min(sum(regions.values()), stand_ins[name].nbytes)
    return found


def _in_hand(error: Exception, watcher: "_Watcher") -> Entry | None:
    """The tensor that the innermost frame held. The last one given may be a later one."""
    entry, trace = None, error.__traceback__
    while trace:
        for value in trace.tb_frame.f_locals.values():
            if type(value) is torch.Tensor and storage_key(value) in watcher.tensors:
                entry = watcher.entries[watcher.tensors[storage_key(value)]]
        trace = trace.tb_next
    return entry


def _targets(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """The tensors that an operator writes. They need not come first, and may be in lists."""
    written = [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return tuple(leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor))


class _Watcher(TorchDispatchMode):
    def __init__(
        self, entries: list[Entry], stand_ins: Mapping[str, torch.Tensor], live: Collection[int]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.entries, self.live = entries, live
        self.parameters = {storage_key(tensor): name for name, tensor in stand_ins.items()}
        self.tensors: dict[int, int] = {}
        self.latest: Entry | None = None
        self.found = Rehearsal()
        #: For each parameter, the size of each region written. One written twice counts once.
        self.regions: dict[str, dict[object, int]] = defaultdict(dict)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        is_copy = func is torch.ops.aten.copy_.default
        leaves = args if is_copy else tree_leaves((args, kwargs))
        keys = [storage_key(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        read = [self.tensors[key] for key in keys if key in self.tensors]
        targets = args[:1] if is_copy else _targets(func, args, kwargs)
        # Such as `unsqueeze_`, which writes no byte, and which later copies rely on.
        reshapes = not is_copy and torch.Tag.inplace_view in func.tags
        if not any(storage_key(t) in self.live or (t.is_meta and not reshapes) for t in targets):
            self.found.reads.update(read)
            return func(*args, **kwargs)

        source = args[1] if is_copy and isinstance(args[1], torch.Tensor) else None
        for target in targets:
            self._note(target, source, read)
        returned = targets[: len(func._schema.returns)]
        return returned[0] if len(returned) == 1 else tuple(returned) or None

    def _note(self, target: torch.Tensor, source: torch.Tensor | None, read: list[int]) -> None:
        """A write that is dropped. `source` is given if it is a plain copy."""
        if source is not None and source.shape != target.shape:
            source.expand(target.shape)  # Raises what the real copy would.
        key = storage_key(target)
        if key in self.live or key in self.parameters:
            self.found.reads.update(read)
        if name := self.parameters.get(key):
            self.regions[name][target.storage_offset(), target.shape, target.stride()] = (
                target.nbytes
            )
            self.found.sources[name].update(self.entries[number].name for number in read)
            if source is not None and read:
                self._hint(self.entries[read[0]], source, name, target)

    def _hint(self, entry: Entry, source: torch.Tensor, name: str, target: torch.Tensor) -> None:
        verbatim = source.dtype == target.dtype and source.nbytes == target.nbytes
        if verbatim and source.is_contiguous() and target.is_contiguous():
            starts = [int(tensor.storage_offset()) * tensor.itemsize for tensor in (source, target)]
            self.found.hints.append(Hint(entry.name, starts[0], name, starts[1], source.nbytes))
