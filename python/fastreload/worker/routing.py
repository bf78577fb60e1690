"""Finds the model that each of an update's tensors is for, and refuses those that none takes."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cache
from math import prod

from fastreload.checkpoint.catalog import Entry
from fastreload.checkpoint.names import WRAPPERS, is_draft_name
from fastreload.device.memory import layout
from fastreload.errors import WakeError, some
from fastreload.restore import shared
from fastreload.restore.trace import Effect, Regions, View
from fastreload.worker.controller import Controller
from fastreload.worker.engine import Role
from fastreload.worker.model import Model
from fastreload.worker.opening import is_tied
from fastreload.worker.validator import is_castable

logger = logging.getLogger("vllm.fastreload")

#: Transformers has these where vLLM derives them, or has no use for a head.
_NEVER_LOADED = ("lm_head.weight", ".inv_freq")
#: A drafter may use the target's.
_BORROWED = ("embed_tokens.weight", "lm_head.weight")

#: For each model, the tensors that it uses, by their place in the list.
Uses = dict[Model, dict[int, Effect]]


def own_prefixes(controller: Controller) -> list[str]:
    """Return the wrappers' prefixes that some name in a checkpoint has, and so must keep."""
    names = [name for model in controller.models for name in model.validator.entries]
    return [prefix for prefix in WRAPPERS if any(name.startswith(prefix) for name in names)]


def takers(controller: Controller, role: Role) -> list[Model]:
    """Return this rank's models that may take the tensors which are given for `role`."""
    is_shared = role is Role.TARGET and controller.engine.is_mtp
    return [model for model in controller.models if is_shared or model.role is role]


def uses(controller: Controller, role: Role, entries: list[Entry]) -> Uses:
    """Return what this rank's models do with the tensors, or raise if one does not fit."""
    found = _uses(takers(controller, role), entries)
    for used in found.values() if role is Role.DRAFT else ():
        for number, entry in enumerate(entries):
            if entry.name.endswith(_BORROWED) and not (number in used and used[number].writes):
                _warn_of_borrowed(entry.name)
    return found


class Router:
    """Judges tensors whose names no checkpoint has, which takes all ranks. Make it on all."""

    def __init__(self, controller: Controller) -> None:
        self._controller, self._ranks = controller, controller.ranks
        #: The tensors that the ranks have judged, by name, type and shape.
        self._admitted: dict[Role, set[tuple[object, ...]]] = {role: set() for role in Role}
        keys = {role: shared.key(sorted(names)) for role in Role if (names := self._known(role))}
        own = [model.validator.sources_of(model.processed_anew) for model in controller.models]
        votes, needs = zip(*self._ranks.gather((keys, set().union(*own))), strict=True)
        #: The roles of which every rank has a model, from a checkpoint with the same names.
        self._alike = {role for role in keys if all(v.get(role) == keys[role] for v in votes)}
        #: The tensors that go, on some rank, to a layer whose processing needs room.
        self.needing_room: set[str] = set().union(*needs)

    def knows(self, role: Role, entries: list[Entry]) -> bool:
        """Whether each rank can judge these by itself. All ranks give the same answer."""
        known = (self._known(role) if role in self._alike else None) or ()
        return all(e.name in known or e[:3] in self._admitted[role] for e in entries)

    def admit(
        self, role: Role, given: list[Entry], is_put_off: Callable[[Entry], bool] = lambda _: False
    ) -> Uses:
        """Do as `uses` on every rank, and raise on all if the ranks leave some tensor unused."""
        controller, known, found = self._controller, self._known(role), Uses()
        # Only a name that the checkpoint lacks has nothing to be compared with.
        unknown: dict[int, Entry] = {}

        def count() -> tuple[Counter[str], set[str]]:
            entries = [entry for entry in given if not is_put_off(entry)]
            found.update(uses(controller, role, entries))
            if known is not None:
                unknown.update((n, e) for n, e in enumerate(entries) if e.name not in known)
            taken = Counter({entry.name: _taken(entry, n, found) for n, entry in unknown.items()})
            return taken, {entries[n].name for pair in found.items() for n in _processed(*pair)}

        counts, needs = zip(*self._ranks.vote(count), strict=True)
        taken: Counter[str] = sum(counts, Counter())
        self.needing_room.update(*needs)
        self._ranks.together(lambda: _check_unknown(controller, role, unknown.values(), taken))
        self._admitted[role].update(entry[:3] for entry in given)
        return found

    def _known(self, role: Role) -> Collection[str] | None:
        """Return the checkpoint's names for the role, or `None` if this rank has no such model."""
        if not (models := takers(self._controller, role)):
            return None
        is_shared = role is Role.DRAFT and self._controller.engine.is_mtp
        return models[0].validator.read_names if is_shared else models[0].validator.entries


class Names:
    """The names that an update has given. `check_whole` is collective."""

    def __init__(self, controller: Controller) -> None:
        self._controller, self._ranks = controller, controller.ranks
        self._given = {role: set[str]() for role in Role}
        #: Those that each model has taken from the target's source.
        self._used = {model: set[str]() for model in controller.models}

    def note(self, role: Role, entries: list[Entry], uses: Uses) -> None:
        self._given[role].update(entry.name for entry in entries)
        taken = {model: {entries[number].name for number in used} for model, used in uses.items()}
        if role is Role.TARGET:
            for model, names in taken.items():
                self._used[model] |= names
        elif twice := sorted(name for m in taken for name in taken[m] & self._used[m]):
            raise WakeError(f"Tensor {some(twice)} is in weights and in draft; give it once.")

    def check_whole(self, written: dict[Model, Regions], tied: Mapping[str, int]) -> None:
        """Raise if these writes would leave a layer, or the ranks, with a mixture."""
        controller, given = self._controller, self._given
        target = controller.models[0]
        is_loaded = bool(self._ranks.union(self._used[target] & tied.keys()))
        keys = [shared.key(sorted(names)) for names in given.values()]
        is_even = len(self._ranks.union([tuple(keys)])) == 1

        def check() -> None:
            if tied and not (is_loaded and len(set(tied.values())) == 1):
                raise WakeError(
                    f"The model's head is tied to its embedding, so {some(list(tied))} cannot be "
                    "given apart; give the embedding under the checkpoint's name, and a head "
                    "only if equal."
                )
            if not is_even and target.validator.unwritten(written.get(target, {})):
                raise WakeError("The ranks were given different tensors; give all the same.")
            for model, found in written.items():
                roles = [role for role in Role if model in takers(controller, role)]
                model.validator.check_derivable(set().union(*map(given.__getitem__, roles)), found)
                as_a_whole = model.processed_anew | model.layers.optional
                for layer in model.validator.partly_written(found):
                    if not as_a_whole.isdisjoint(layer):
                        raise partial_layer(model, layer)

        self._ranks.together(check)


def partial_layer(model: Model, names: list[str]) -> WakeError:
    return WakeError(
        f"The update gives only part of the layer that holds {model.role} tensor {some(names)}, "
        "which is processed as a whole; give all of its tensors together."
    )


@cache
def _warn_of_borrowed(name: str) -> None:
    logger.warning("The drafter has no %r of its own, so the one given for it is left out.", name)


def _uses(models: list[Model], entries: list[Entry]) -> Uses:
    uses = {model: _read(model, dict(enumerate(entries))) for model in models[:1]}
    for draft in models[1:]:
        # A drafter may have its own copy of the embedding.
        offered = {
            number: entry
            for number, entry in enumerate(entries)
            if entry.name in draft.validator.read_names
            or not (number in uses[models[0]] or entry.name in draft.validator.entries)
        }
        uses[draft] = _read(draft, offered)
    return uses


def _read(model: Model, entries: dict[int, Entry]) -> dict[int, Effect]:
    effects = model.validator.effects(list(entries.values()))
    return {n: e for n, e in zip(entries, effects, strict=True) if e.is_read or e.writes}


def _processed(model: Model, used: dict[int, Effect]) -> list[int]:
    anew = model.processed_anew
    return [n for n, effect in used.items() if any(w.parameter in anew for w in effect.writes)]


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


def _check_unknown(
    controller: Controller, role: Role, entries: Collection[Entry], taken: Counter[str]
) -> None:
    engine, is_draft = controller.engine, role is Role.DRAFT
    # Other engines may then hold the experts that this one does not.
    entries = [e for e in entries if engine.layout["data"] == 1 or "experts" not in e.name]
    unused = [
        entry.name
        for entry in entries
        if not (taken[entry.name] or entry.name.endswith(_NEVER_LOADED))
        and not is_tied(entry, engine.tied_shape)
        and (engine.is_mtp or is_draft or not is_draft_name(entry.name, None))
        and not (is_draft and entry.name.endswith(_BORROWED))
    ]
    if unused:
        raise WakeError(
            f"The {'drafter' if is_draft else 'model'} has no tensor {some(unused)}; use the names "
            "that its checkpoint has, or give update the module itself."
        )
    for entry in entries:
        if 0 < taken[entry.name] < prod(layout(entry)[1]):
            raise WakeError(
                f"Tensor {entry.name!r} has shape {list(entry.shape)}, which is more than the "
                "model takes; use the shapes that its checkpoint has."
            )
