"""Judges an update's tensors by name, dtype and shape, and finds the model that each is for."""

from math import prod

from fastreload.checkpoint.catalog import Entry
from fastreload.checkpoint.split import is_draft_name
from fastreload.device.memory import layout
from fastreload.engine.model import Model
from fastreload.engine.state import Weights
from fastreload.engine.survey import is_castable
from fastreload.errors import WakeError, some
from fastreload.restore.trace import Effect, View

#: Transformers has these where vLLM ties or derives them.
_NEVER_LOADED = ("lm_head.weight", ".inv_freq")

#: For each model, the tensors that it uses, by their place in the list.
Uses = dict[Model, dict[int, Effect]]


def uses(weights: Weights, entries: list[Entry]) -> Uses:
    """Call it on every rank. Raises `Agreed`."""
    ranks = weights.ranks
    found = ranks.together(lambda: _uses(weights, entries))
    known = weights.models[0].survey.entries
    # Only a name that the checkpoint lacks has nothing to be compared with.
    strangers = {n: entry for n, entry in enumerate(entries) if entry.name not in known}
    taken = {n: _taken(entry, n, found) for n, entry in strangers.items()}
    everywhere = ranks.gather(taken)
    totals = {entry: sum(t.get(n, 0) for t in everywhere) for n, entry in strangers.items()}
    ranks.together(lambda: _check_strangers(weights, totals, strangers, found))
    return found


def _uses(weights: Weights, entries: list[Entry]) -> Uses:
    target, found = weights.models[0], Uses()
    found[target] = _read(target, dict(enumerate(entries)))
    for draft in weights.models[1:] if weights.is_mtp else ():
        # A drafter may have its own copy of the embedding.
        offered = {
            number: entry
            for number, entry in enumerate(entries)
            if entry.name in draft.survey.read_names
            or not (number in found[target] or entry.name in draft.survey.entries)
        }
        found[draft] = _read(draft, offered)
    return found


def _read(model: Model, entries: dict[int, Entry]) -> dict[int, Effect]:
    effects = model.survey.effects(list(entries.values()))
    return {n: e for n, e in zip(entries, effects, strict=True) if e.is_read or e.writes}


def _taken(entry: Entry, number: int, found: Uses) -> int:
    """How many of its elements this rank uses."""
    effects = [used[number] for used in found.values() if number in used]
    if any(effect.is_computed for effect in effects):
        return prod(entry.shape)
    sources = (write.source for effect in effects for write in effect.writes)
    return sum(prod(source.shape) for source in sources if isinstance(source, View))


def _check_strangers(
    weights: Weights, taken: dict[Entry, int], strangers: dict[int, Entry], found: Uses
) -> None:
    config = weights.worker.vllm_config
    # Other engines may then hold the experts that this one does not.
    if config.parallel_config.data_parallel_size > 1:
        taken = {e: count for e, count in taken.items() if "experts" not in e.name}
    unknown = [
        entry.name
        for entry, count in taken.items()
        if not count
        and not entry.name.endswith(_NEVER_LOADED)
        and (weights.is_mtp or not is_draft_name(entry.name, None))
    ]
    if unknown:
        raise WakeError(
            f"The model has no tensor {some(unknown)}; use the names that its checkpoint has."
        )
    for entry, count in taken.items():
        if 0 < count < prod(layout(entry)[1]):
            raise WakeError(
                f"Tensor {entry.name!r} has shape {list(entry.shape)}, which is more than the "
                "model takes; use the shapes that its checkpoint has."
            )
    for number, entry in strangers.items():
        writes = [w for used in found.values() if number in used for w in used[number].writes]
        for write in writes:
            if isinstance(write.source, View) and not is_castable(layout(entry)[0], write.dtype):
                raise WakeError(
                    f"Tensor {entry.name!r} is {entry.dtype}, but the model needs {write.dtype}; "
                    "use the dtypes that its checkpoint has."
                )
