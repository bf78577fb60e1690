"""The trace: runs a model's loading code with no byte written, and notes what it would do."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastreload import _core
from fastreload.checkpoint.catalog import Catalog
from fastreload.device.memory import Lazy
from fastreload.errors import CheckpointError, sentence
from fastreload.restore.hints import Hint, Rows, rows_of

Pair = tuple[str, torch.Tensor]
Load = Callable[[Iterable[Pair]], object]


class Traceable(NamedTuple):
    """A model whose parameters are the meta tensors in `stand_ins` for now."""

    load: Load
    stand_ins: Mapping[str, torch.Tensor]
    #: The keys of its real storages. Writes to them are dropped.
    live: Collection[int]


class View(NamedTuple):
    """A place in a storage, in elements."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def within(self, tensor: torch.Tensor) -> torch.Tensor:
        """That place, counted from the tensor's first element."""
        return tensor.as_strided(self.shape, self.stride, self.offset + tensor.storage_offset())


class Write(NamedTuple):
    parameter: str
    target: View
    dtype: torch.dtype
    nbytes: int
    #: The part of the tensor that is copied there, the number that fills it, or `None`.
    source: View | float | None
    #: The tensor's bytes that arrive as they are.
    verbatim: tuple[Rows, ...]


@dataclass
class Effect:
    """What loading does with one tensor."""

    writes: list[Write] = field(default_factory=list)
    is_read: bool = False
    #: Whether anything but copies to parameters reads or edits it.
    is_computed: bool = False
    #: Whether some parameter is read while it is in hand.
    reads_weights: bool = False


class Misfit(Exception):
    """The loading code raised, while handling the tensor with this number, if any."""

    def __init__(self, number: int | None, cause: str) -> None:
        super().__init__(cause)
        self.number = number


#: For each parameter, the size of each region that is written. One written twice counts once.
Regions = dict[str, dict[View, int]]


def regions(effects: Iterable[Effect]) -> Regions:
    found: Regions = {}
    for write in (write for effect in effects for write in effect.writes):
        found.setdefault(write.parameter, {})[write.target] = write.nbytes
    return found


def merged(first: Regions | None, second: Regions | None) -> Regions | None:
    """Return the regions of both. `None` stands for regions that may be any."""
    if first is None or second is None:
        return None
    return first | {name: first.get(name, {}) | found for name, found in second.items()}


def are_plain(effects: Collection[Effect]) -> bool:
    """Whether they only copy and fill, and no byte twice. Their order then does not matter."""
    spans = []
    for write in (write for effect in effects for write in effect.writes if write.nbytes):
        shape, stride, start = write.target
        end = start + 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        if write.source is None:
            return False
        spans.append((write.parameter, start, end))
    is_apart = all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(sorted(spans)))
    return is_apart and not any(each.is_computed or each.reads_weights for each in effects)


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for views of one storage, even on the meta device."""
    return int(tensor.untyped_storage()._cdata)


def watch(
    load: Load, pairs: Sequence[Pair], stand_ins: Mapping[str, torch.Tensor], live: Collection[int]
) -> list[Effect]:
    """Calls `load`, whose parameters must be the meta tensors in `stand_ins` for now.

    Each tensor needs a storage of its own. Writes to the storages whose keys are in `live` are
    dropped.
    """
    watcher = _Watcher(pairs, stand_ins, live)

    def offered() -> Iterator[Pair]:
        for number, pair in enumerate(pairs):
            watcher.current = number
            yield pair

    try:
        with torch.no_grad(), watcher:
            load(offered())
    except Exception as error:
        raise Misfit(_in_hand(error, watcher), sentence(error)[:300]) from error
    return watcher.effects


def unprompted(load: Load, stand_ins: Mapping[str, torch.Tensor], live: Collection[int]) -> Effect:
    """Return what `load` writes when given nothing, as one that derives a weight each time does."""
    watcher = _Watcher([], stand_ins, live)
    watcher.effects, watcher.current = [Effect()], 0
    # A loader that insists on some tensor says so again when an update lacks it.
    with suppress(Exception), torch.no_grad(), watcher:
        load(iter(()))
    return watcher.effects[0]


def _in_hand(error: Exception, watcher: "_Watcher") -> int | None:
    """The tensor that the innermost frame held. The last one given may be a later one."""
    number, frame = watcher.current, error.__traceback__
    while frame:
        for value in frame.tb_frame.f_locals.values():
            if type(value) is torch.Tensor:
                number = watcher.numbers.get(storage_key(value), number)
        frame = frame.tb_next
    return number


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
        self, pairs: Sequence[Pair], stand_ins: Mapping[str, torch.Tensor], live: Collection[int]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pairs, self._live = pairs, live
        self._parameters = {storage_key(tensor): name for name, tensor in stand_ins.items()}
        self.numbers = {storage_key(tensor): number for number, (_, tensor) in enumerate(pairs)}
        self.effects = [Effect() for _ in pairs]
        #: The last tensor given or read. A write of something derived counts as its own.
        self.current: int | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        is_copy = func is torch.ops.aten.copy_.default
        leaves = args if is_copy else tree_leaves((args, kwargs))
        keys = [storage_key(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        read = [self.numbers[key] for key in keys if key in self.numbers]
        self.current = read[0] if read else self.current
        is_write = is_copy or func in (torch.ops.aten.zero_.default, torch.ops.aten.fill_.Scalar)
        if self.current is not None and not self._parameters.keys().isdisjoint(keys[is_write:]):
            self.effects[self.current].reads_weights = True
        targets = args[:1] if is_copy else _targets(func, args, kwargs)
        # Such as `unsqueeze_`, which writes no byte, and which later copies rely on.
        reshapes = not is_copy and torch.Tag.inplace_view in func.tags
        if not any(storage_key(t) in self._live or (t.is_meta and not reshapes) for t in targets):
            self._note_read(read, is_computed=True)
            return func(*args, **kwargs)

        source = 0 if func is torch.ops.aten.zero_.default else None
        if is_copy or func is torch.ops.aten.fill_.Scalar:
            source = args[1]
        for target in targets:
            self._note_write(target, source, read)
        returned = targets[: len(func._schema.returns)]
        return returned[0] if len(returned) == 1 else tuple(returned) or None

    def _note_read(self, numbers: list[int], is_computed: bool) -> None:
        for number in numbers:
            self.effects[number].is_read = True
            self.effects[number].is_computed |= is_computed

    def _note_write(
        self, target: torch.Tensor, source: torch.Tensor | float | None, read: list[int]
    ) -> None:
        place: View | float | None = None if isinstance(source, torch.Tensor) else source
        verbatim: tuple[Rows, ...] = ()
        if isinstance(source, torch.Tensor):
            # Raises what the real copy would.
            source = source if source.shape == target.shape else source.expand(target.shape)
            if read and source.dtype == self._pairs[read[0]][1].dtype:
                place = View.of(source)
            if read and source.dtype == target.dtype:
                verbatim = tuple(rows_of(source, target))
        name = self._parameters.get(key := storage_key(target))
        if name or key in self._live:
            self._note_read(read, is_computed=not (name and isinstance(place, View)))
        if name and self.current is not None:
            write = Write(name, View.of(target), target.dtype, target.nbytes, place, verbatim)
            self.effects[self.current].writes.append(write)


@dataclass
class Trace:
    #: The numbers of the checkpoint's tensors whose bytes the load reads.
    reads: set[int] = field(default_factory=set)
    #: For each parameter, how many of its bytes are written, and from which tensors.
    written: dict[str, int] = field(default_factory=dict)
    sources: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    regions: Regions = field(default_factory=dict)
    hints: list[Hint] = field(default_factory=list)
    #: For each parameter, one plain copy into it, with the number of the tensor that it is from.
    samples: dict[str, tuple[int, Write]] = field(default_factory=dict)
    #: The tensors that are not just copied, those that are never copied, and whether any of
    #: them only serves the loading of another.
    computed: set[str] = field(default_factory=set)
    uncopied: set[str] = field(default_factory=set)
    combines: bool = False
    #: What `are_plain` says of the whole load.
    is_plain: bool = False


def trace(
    load: Load, catalog: Catalog, stand_ins: Mapping[str, torch.Tensor], live: Collection[int]
) -> Trace:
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
    found = Trace({number for number, effect in enumerate(effects) if effect.is_read})
    found.regions, found.is_plain = regions(effects), are_plain(effects)
    for name, written in found.regions.items():
        found.written[name] = min(sum(written.values()), stand_ins[name].nbytes)
    for number, (entry, effect) in enumerate(zip(entries, effects, strict=True)):
        if effect.is_computed:
            found.computed.add(entry.name)
            found.combines |= not effect.writes
            if not any(isinstance(write.source, View) for write in effect.writes):
                found.uncopied.add(entry.name)
        for write in effect.writes:
            name, _, _, nbytes, source, verbatim = write
            found.sources[name].add(entry.name)
            if isinstance(source, View) and nbytes and not effect.is_computed:
                found.samples[name] = number, write
            found.hints += [Hint(entry.name, rows[0], name, *rows[1:]) for rows in verbatim]
    return found


def rearranged(found: Trace, catalog: Catalog, live: Mapping[str, torch.Tensor]) -> set[str]:
    """Name the parameters in which a few values are not where loading `catalog` put them."""
    lazy, names = Lazy(_core.Reader(catalog.core, 1, False)), set()
    for name, (number, write) in found.samples.items():
        if name in live and live[name].dtype == write.dtype and isinstance(write.source, View):
            some = tuple(slice(None, None, max(size // 3, 1)) for size in write.target.shape)
            loaded = write.source.within(lazy.tensor(catalog.entries[number]))[some].to(write.dtype)
            now = write.target.within(live[name].data)[some].cpu()
            if not torch.equal(*(_bytes(t) for t in (loaded, now))):
                names.add(name)
    return names


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8)
