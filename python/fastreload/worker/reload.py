"""`fastreload_reload` and `reload_weights`: which checkpoint goes to which model, if any."""

import logging
import os
from collections.abc import Callable

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.names import is_draft_name
from fastreload.errors import WakeError
from fastreload.worker import load, transfer
from fastreload.worker.controller import Controller
from fastreload.worker.engine import Role
from fastreload.worker.model import Model
from fastreload.worker.recorder import Outcome
from fastreload.worker.state import Valid
from fastreload.worker.write import Write

logger = logging.getLogger("vllm.fastreload")

#: For each role to load, the path and revision to switch to, if any.
Paths = dict[Role, tuple[str, str | None] | None]


def reload(
    controller: Controller, models: object, path: object, draft_path: object, route: object
) -> None:
    """Do what `fastreload_reload` asks."""
    with controller.recorder.recording("reload") as outcome:
        controller.begin("reload", repr(models), repr(route), path is None, draft_path is None)
        paths = controller.ranks.together(lambda: _paths(controller, models, path, draft_path))
        controller.ranks.together(lambda: _check_route(route))
        outcome.add(_from_disk(controller, paths, is_auto=route == "auto"))


def reload_weights(controller: Controller, path: str | None) -> None:
    """Do what vLLM's `reload_weights` asks, for the drafter too unless only a target is new."""
    with controller.recorder.recording("reload") as outcome:
        controller.begin("reload_weights", path is None)
        outcome.add(_from_disk(controller, _following(controller, path), is_auto=True))


def check_reload_weights(controller: Controller) -> None:
    """Raise if `reload_weights` would refuse what is on disk now, and write nothing."""
    controller.begin("check_reload_weights")
    paths = _following(controller, None)
    controller.ranks.together(lambda: _jobs(controller, paths))


def reload_by_vllm(controller: Controller, path: str | None, stock: Callable[[], None]) -> None:
    """Let vLLM load tensors, or files that we cannot read. A discarded drafter comes back too."""
    transfer.reload(controller, stock)
    controller.models[0].origin.name = controller.engine.checkpoint()
    if _needs_drafter(controller):
        moved = (path, None) if path and controller.engine.is_mtp else None
        with controller.recorder.recording("reload") as outcome:
            outcome.add(_from_disk(controller, {Role.DRAFT: moved}, is_auto=True))


def _from_disk(controller: Controller, paths: Paths, *, is_auto: bool) -> Outcome:
    """Load the checkpoints as they are now. With the load format, skip what is already loaded."""
    ranks, engine = controller.ranks, controller.engine
    jobs = ranks.together(lambda: _jobs(controller, paths))
    may_skip = is_auto and controller.options.restore is not None
    stale = ranks.together(lambda: [j for j in jobs if not (may_skip and _has(controller, j))])
    outcome = Outcome(controller.recorder.last_route, verified=True)
    if roles := ranks.union(job.model.role for job in stale):
        chosen = [job for job in jobs if job.model.role in roles]
        outcome = load.run(chosen, Write(engine, controller.state), may_replay=is_auto)
    for model in controller.models:
        model.origin.name = paths.get(model.role) or model.origin.name
    if (moved := paths.get(Role.TARGET)) and moved != engine.checkpoint():
        engine.set_checkpoint(moved[0])
    controller.saves.prepare()
    return outcome


def _following(controller: Controller, path: str | None) -> Paths:
    """Choose what `reload_weights` loads."""
    moved = _moved(controller, path)
    paths: Paths = {Role.TARGET: moved}
    if controller.engine.is_mtp and _holds_drafter(controller, moved):
        target = controller.models[0].origin
        paths[Role.DRAFT] = moved or (target.name if _has_parted(controller) else None)
    elif not (moved or controller.engine.is_mtp) or _needs_drafter(controller):
        paths[Role.DRAFT] = None
    return paths


def _moved(controller: Controller, path: object) -> tuple[str, str | None] | None:
    """Return the target's new checkpoint: `path`, or one that its configuration has been given."""
    named = controller.engine.checkpoint()
    if path is not None:
        return str(path), None
    return None if named == controller.models[0].origin.name else named


def _paths(controller: Controller, models: object, path: object, draft_path: object) -> Paths:
    is_mtp = controller.engine.is_mtp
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
    paths = {Role.TARGET: target, Role.DRAFT: draft}
    return {role: moved for role, moved in paths.items() if models in (role.value, "all")}


def _check_route(route: object) -> None:
    if route not in ("auto", "stream"):
        raise WakeError(f'route must be "auto" or "stream", not {route!r}.')


def _needs_drafter(controller: Controller) -> bool:
    states = [controller.state[model] for model in controller.models[1:]]
    return any(controller.ranks.gather(not all(isinstance(s, Valid) for s in states)))


def _has_parted(controller: Controller) -> bool:
    """Whether the drafter has stayed with an earlier checkpoint than the target's."""
    return len({model.origin.name[0] for model in controller.models}) > 1


def _holds_drafter(controller: Controller, moved: tuple[str, str | None] | None) -> bool:
    """Whether the target's checkpoint has an MTP layer. Transformers saves none."""
    target, *drafters = controller.models

    def look(drafter: Model) -> bool:
        catalog = target.origin.on_disk(*(moved or ()))
        own = drafter.validator.read_names - target.validator.read_names
        if not own or any(e.name in own or is_draft_name(e.name, None) for e in catalog.entries):
            return True
        logger.warning("%s has no MTP layer, so the drafter stays as it is.", catalog)
        return False

    ranks = controller.ranks
    return all(ranks.gather(ranks.together(lambda: all(map(look, drafters)))))


def _jobs(controller: Controller, paths: Paths) -> list[load.Job]:
    controller.state.check_mapped()
    controller.state.check_idle()
    controller.engine.check_reload()
    jobs: list[load.Job] = []
    for model in controller.models:
        if model.role in paths:
            origin = model.origin
            catalog: Catalog = origin.on_disk(*(paths[model.role] or ()))
            if jobs and catalog.is_same(jobs[0].catalog):
                catalog = jobs[0].catalog
            is_same = origin.is_certain and catalog.is_same(origin.catalog)
            jobs.append(load.Job(model, catalog, must_match=is_same))
    return jobs


def _has(controller: Controller, job: load.Job) -> bool:
    """Whether the live weights are those that the job would load."""
    model = job.model
    if not (job.must_match and isinstance(controller.state[model], Valid)):
        return False
    model.record()
    return not (model.is_updated or model.layers.hides_weights)
