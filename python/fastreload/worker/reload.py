"""`fastreload_reload`, `reload_weights` and a roll-out: which checkpoint goes to which model."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.names import is_draft_name
from fastreload.errors import WakeError
from fastreload.reports import Report
from fastreload.worker import load, opening, transfer, version
from fastreload.worker.controller import Controller
from fastreload.worker.engine import Role
from fastreload.worker.model import Model
from fastreload.worker.opening import Purpose
from fastreload.worker.origin import Name
from fastreload.worker.recorder import Outcome
from fastreload.worker.state import Valid
from fastreload.worker.validator import Validator
from fastreload.worker.version import Version
from fastreload.worker.write import Write

logger = logging.getLogger("vllm.fastreload")

#: For each role to load, the name to switch to, if any.
Names = dict[Role, Name | None]
#: For each role to load, the open checkpoint. It is `None` on a rank that lacks that model.
Opened = dict[Role, Catalog | None]


def reload(
    controller: Controller, models: object, path: object, draft_path: object, route: object
) -> None:
    """Do what `fastreload_reload` asks."""
    with controller.recorder.recording("reload") as outcome:
        controller.begin("reload", repr(models), repr(route), path is None, draft_path is None)
        names = controller.ranks.together(
            lambda: _names(controller, models, path, draft_path, route)
        )
        if controller.engine.is_mtp and len(names) > 1 and names[Role.TARGET] and not draft_path:
            names, opened = _following(controller, None if path is None else str(path))
        else:
            opened = _open(controller, names)
        outcome.add(_load(controller, names, opened, may_replay=route == "auto"))


def reload_weights(controller: Controller, path: str | None) -> None:
    """Do what vLLM's `reload_weights` asks, for the drafter too unless only a target is new."""
    with controller.recorder.recording("reload") as outcome:
        controller.begin("reload_weights", path is None)
        outcome.add(_load(controller, *_following(controller, path)))


def check_roll_out(controller: Controller, given: str | None) -> Report:
    """Raise unless the place that is given, or else what the model's path holds now, fits.

    It writes nothing, and needs no memory: a sleeper leaves to the load what only a trace shows.
    """
    controller.begin("check_roll_out")
    engine, target, moved = controller.engine, controller.models[0], _moved(controller, given)
    place = opening.find(engine, target, moved, asks_hub=True)
    catalog, fitted = opening.open_checked(engine, target, place, Purpose.SERVE)
    _, opened = _with_drafter(controller, moved, catalog)
    check = Validator.check if controller.state.is_mapped else Validator.check_shapes
    pairs = controller.ranks.together(lambda: _checked(controller, opened))
    controller.ranks.each(lambda model: check(model.validator, pairs[model]), pairs)
    return Report(place=str(place), settings=fitted.settings if fitted else {})


def roll_out(controller: Controller, given: str, *, is_switch: bool) -> Report:
    """Load what `check_roll_out` found into a paused engine. Only a switch keeps the KV cache.

    Unless it is a switch, it checks again, and returns the settings of what it has really loaded.
    """
    controller.begin("roll_out")
    # A sleeper's target is about to be replaced, so only its drafter is worth restoring.
    controller.map_weights()
    controller.try_to_restore(controller.restored - {Role.TARGET})
    engine, target, place = controller.engine, controller.models[0], Path(given)
    with controller.recorder.recording("reload") as outcome:
        moved = _moved(controller, None)
        # An engine on another host may have the same checkpoint in another place.
        if not (controller.options.has_models or all(controller.ranks.gather(place.exists()))):
            place = opening.find(engine, target, moved)
        purpose = Purpose.SWITCH if is_switch else Purpose.SERVE
        catalog, fitted = opening.open_checked(engine, target, place, purpose)
        found = _with_drafter(controller, moved, catalog, is_other=is_switch)
        outcome.add(_load(controller, *found, is_cache_empty=not is_switch, prepares=not is_switch))
    if not fitted:
        return Report()
    fitted.put_in_force()
    return Report(settings=fitted.settings)


def reload_by_vllm(controller: Controller, path: str | None, stock: Callable[[], None]) -> None:
    """Let vLLM load tensors, or files that we cannot read. A discarded drafter comes back too."""
    if path is not None:
        controller.ranks.together(lambda: controller.models[0].module.check_fit(Path(path)))
    transfer.reload(controller, stock)
    controller.models[0].origin.name = controller.engine.checkpoint()
    if _needs_drafter(controller):
        names: Names = {Role.DRAFT: (path, None) if path and controller.engine.is_mtp else None}
        with controller.recorder.recording("reload") as outcome:
            outcome.add(_load(controller, names, _open(controller, names)))


def _load(
    controller: Controller,
    names: Names,
    opened: Opened,
    *,
    may_replay: bool = True,
    is_cache_empty: bool = False,
    prepares: bool = True,
) -> Outcome:
    """Unless it `prepares` a sleep, the sleep does that work. Few switches are followed by one."""
    engine, state = controller.engine, controller.state
    # Where no new weights may come, the same files may still be loaded again.
    of = partial(version.of_checkpoint, must_match=bool(engine.unsalted), may_replay=may_replay)

    def choose() -> list[Version]:
        state.check_mapped()
        return [of(m, catalog, state[m]) for m, catalog in _checked(controller, opened).items()]

    outcome = load.check_and_make_live(choose, Write(engine, state, is_cache_empty=is_cache_empty))
    for model in controller.models:
        model.origin.name = names.get(model.role) or model.origin.name
    if (moved := names.get(Role.TARGET)) and moved != engine.checkpoint():
        engine.set_checkpoint(moved[0])
    if prepares and not state.memory.tags:
        # Otherwise it would slow the wake that follows, which begins it too.
        controller.saves.prepare()
    return outcome


def _open(controller: Controller, names: Names) -> Opened:
    """Open each checkpoint once. An MTP drafter that goes with its target shares the target's."""
    engine, opened = controller.engine, Opened()
    for role in (role for role in names if role in controller.roles):
        name, model = names[role], controller.model_in(role)
        is_shared = engine.is_mtp and Role.TARGET in opened and name == names[Role.TARGET]
        if is_shared and (name or not _has_parted(controller)):
            opened[role] = opened[Role.TARGET]
        else:
            place = opening.find(engine, model, name)
            opened[role] = opening.open_checked(engine, model, place).catalog
    return opened


def _following(controller: Controller, path: str | None) -> tuple[Names, Opened]:
    """Choose and open what `reload_weights` loads."""
    engine, target, moved = controller.engine, controller.models[0], _moved(controller, path)
    checked = opening.open_checked(engine, target, opening.find(engine, target, moved))
    return _with_drafter(controller, moved, checked.catalog)


def _with_drafter(
    controller: Controller, moved: Name | None, catalog: Catalog | None, *, is_other: bool = False
) -> tuple[Names, Opened]:
    """Add the drafter to the target's open checkpoint, if it is to be loaded too.

    A separate drafter stays when the target has `moved`, or `is_other` under the same name.
    """
    names, opened = {Role.TARGET: moved}, {Role.TARGET: catalog}
    if controller.engine.is_mtp and holds_drafter(controller, catalog):
        names[Role.DRAFT], opened[Role.DRAFT] = moved or controller.models[0].origin.name, catalog
    elif not (moved or is_other or controller.engine.is_mtp) or _needs_drafter(controller):
        names[Role.DRAFT] = None
        opened |= _open(controller, {Role.DRAFT: None})
    return names, opened


def _moved(controller: Controller, path: object) -> Name | None:
    """Return the target's new checkpoint: `path`, or one that its configuration has been given."""
    named = controller.engine.checkpoint()
    if path is not None:
        return str(path), None
    return None if named == controller.models[0].origin.name else named


def _names(
    controller: Controller, models: object, path: object, draft_path: object, route: object
) -> Names:
    is_mtp = controller.engine.is_mtp
    if route not in ("auto", "stream"):
        raise WakeError(f'route must be "auto" or "stream", not {route!r}.')
    if models not in ("all", "target", "draft"):
        raise WakeError(f'models must be "all", "target" or "draft", not {models!r}.')
    if not all(isinstance(given, str | os.PathLike | None) for given in (path, draft_path)):
        raise WakeError("path and draft_path must each be a path or a Hub id.")
    if path is not None and models == "draft" and not is_mtp:
        raise WakeError("path names the target's checkpoint; give the drafter's as draft_path.")
    if draft_path is not None and (models == "target" or Role.DRAFT not in controller.roles):
        raise WakeError("draft_path was given, but no drafter is being loaded; leave it out.")
    target = _moved(controller, path)
    draft = (str(draft_path), None) if draft_path is not None else target if is_mtp else None
    names = {Role.TARGET: target, Role.DRAFT: draft}
    return {role: moved for role, moved in names.items() if models in (role.value, "all")}


def _needs_drafter(controller: Controller) -> bool:
    states = [controller.state[model] for model in controller.models[1:]]
    is_void = controller.state.is_mapped and not all(isinstance(s, Valid) for s in states)
    return any(controller.ranks.gather(is_void))


def _has_parted(controller: Controller) -> bool:
    """Whether the drafter has stayed with an earlier checkpoint than the target's."""
    names = {model.origin.name[0] for model in controller.models}
    return any(controller.ranks.gather(len(names) > 1))


def holds_drafter(controller: Controller, catalog: Catalog | None) -> bool:
    """Whether the target's checkpoint has an MTP layer. Transformers saves none."""
    target, *drafters = controller.models

    def look(drafter: Model) -> bool:
        own = drafter.validator.read_names - target.validator.read_names
        entries = catalog.entries if catalog else ()
        if not own or any(
            entry.name in own or is_draft_name(entry.name, None) for entry in entries
        ):
            return True
        logger.warning("%s has no MTP layer, so the drafter stays as it is.", catalog)
        return False

    return all(controller.ranks.gather(all(map(look, drafters))))


def _checked(controller: Controller, opened: Opened) -> dict[Model, Catalog]:
    """Return this rank's checkpoints, or raise if the engine may not load them now."""
    controller.state.check_idle()
    controller.engine.check_reload()
    found = {m: catalog for m in controller.models if (catalog := opened.get(m.role))}
    if controller.options.start_from or not all(map(Model.is_from, found, found.values())):
        controller.check_new_weights()
    return found
