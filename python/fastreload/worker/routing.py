"""Finds the model that each of an update's tensors is for, and refuses those that none takes."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from math import prod

from fastreload.checkpoint.catalog import Entry
from fastreload.checkpoint.split import is_draft_name
from fastreload.device.memory import layout
from fastreload.errors import WakeError, some
from fastreload.restore.trace import Effect, View
from fastreload.worker.controller import Controller
from fastreload.worker.model import Model
from fastreload.worker.validator import is_castable

#: Transformers has these where vLLM derives them, or has no use for a head.
_NEVER_LOADED = ("lm_head.weight", ".inv_freq")
_IN_A_LAYER = re.compile(r"\.\d+\.")

#: For each model, the tensors that it uses, by their place in the list.
Uses = dict[Model, dict[int, Effect]]


def is_tied(entry: Entry, tied_shape: Collection[int] | None) -> bool:
    """Whether this is the target's embedding or, under any name, the head that is tied to it."""
    is_inner = _IN_A_LAYER.search(entry.name) or is_draft_name(entry.name, None)
    return tied_shape is not None and entry.shape == tuple(tied_shape) and not is_inner


def route(controller: Controller, entries: list[Entry]) -> Uses:
    """Call it on every rank."""
    ranks, known = controller.ranks, controller.models[0].validator.entries
    uses = ranks.together(lambda: _uses(controller, entries))
    # Only a name that the checkpoint lacks has nothing to be compared with.
    unknown = {n: entry for n, entry in enumerate(entries) if entry.name not in known}
    own = ranks.together(lambda: {e.name: _taken(e, n, uses) for n, e in unknown.items()})
    taken: Counter[str] = sum(map(Counter, ranks.gather(own)), Counter())
    ranks.together(lambda: _check_unknown(controller, unknown.values(), taken))
    return uses


def check_tied(controller: Controller, fingerprints: Mapping[str, int], used: set[str]) -> None:
    """Raise unless the tied tensors are all equal, and some rank loads one of them."""
    used, names = controller.ranks.union(used & fingerprints.keys()), list(fingerprints)

    def check() -> None:
        if names and not (used and len(set(fingerprints.values())) == 1):
            raise WakeError(
                f"The model's head is tied to its embedding, so {some(names)} cannot be given "
                "apart; give the embedding under the checkpoint's name, and a head only if equal."
            )

    controller.ranks.together(check)


def _uses(controller: Controller, entries: list[Entry]) -> Uses:
    target, *drafters = controller.models
    uses = {target: _read(target, dict(enumerate(entries)))}
    for draft in drafters if controller.engine.is_mtp else ():
        # A drafter may have its own copy of the embedding.
        offered = {
            number: entry
            for number, entry in enumerate(entries)
            if entry.name in draft.validator.read_names
            or not (number in uses[target] or entry.name in draft.validator.entries)
        }
        uses[draft] = _read(draft, offered)
    return uses


def _read(model: Model, entries: dict[int, Entry]) -> dict[int, Effect]:
    effects = model.validator.effects(list(entries.values()))
    return {n: e for n, e in zip(entries, effects, strict=True) if e.is_read or e.writes}


def _taken(entry: Entry, number: int, uses: Uses) -> int:
    """Count the elements of an unknown tensor that this rank uses. Raise if its dtype is wrong."""
    effects = [used[number] for used in uses.values() if number in used]
    copies = [(w.source, w.dtype) for e in effects for w in e.writes if isinstance(w.source, View)]
    for _, dtype in copies:
        if not is_castable(layout(entry)[0], dtype):
            raise WakeError(
                f"Tensor {entry.name!r} is {entry.dtype}, but the model needs {dtype}; "
                "use the dtypes that its checkpoint has."
            )
    is_computed = any(effect.is_computed for effect in effects)
    return prod(entry.shape) if is_computed else sum(prod(view.shape) for view, _ in copies)


def _check_unknown(controller: Controller, entries: Collection[Entry], taken: Counter[str]) -> None:
    engine = controller.engine
    # Other engines may then hold the experts that this one does not.
    entries = [e for e in entries if engine.layout["data"] == 1 or "experts" not in e.name]
    unused = [
        entry.name
        for entry in entries
        if not (taken[entry.name] or entry.name.endswith(_NEVER_LOADED))
        and not is_tied(entry, engine.tied_shape)
        and (engine.is_mtp or not is_draft_name(entry.name, None))
    ]
    if unused:
        raise WakeError(
            f"The model has no tensor {some(unused)}; use the names that its checkpoint has."
        )
    for entry in entries:
        if 0 < taken[entry.name] < prod(layout(entry)[1]):
            raise WakeError(
                f"Tensor {entry.name!r} has shape {list(entry.shape)}, which is more than the "
                "model takes; use the shapes that its checkpoint has."
            )
