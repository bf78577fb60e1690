"""`start_from`: finds the images of one save, and writes them over the checkpoint's weights."""

import logging
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.errors import CheckpointError, some
from fastreload.options import LATEST
from fastreload.restore import cache, image
from fastreload.restore.image import Labels
from fastreload.restore.saved import Saved
from fastreload.worker.controller import Controller
from fastreload.worker.engine import Role
from fastreload.worker.model import Model
from fastreload.worker.write import Write

logger = logging.getLogger("vllm.fastreload")


class _Found(NamedTuple):
    """An image as one rank sees it. One that belongs to several saves is found once for each."""

    path: Path
    labels: Labels
    #: Whether it is of the model that has its role on that rank.
    is_ours: bool
    #: Whether its engine had this one's target when it saved, and either then or at start-up.
    has_our_target: bool
    is_of_our_run: bool


def from_images(controller: Controller) -> None:
    """Call it on every rank, once the engine has loaded. It raises if nothing fits."""
    if (wanted := controller.options.start_from) is None:
        return
    together = partial(controller.ranks.together, across_engines=True)
    together(controller.dummies.fill)
    own = together(lambda: _look(controller))
    found = [each for rank in controller.ranks.gather(own, across_engines=True) for each in rank]
    save = together(
        lambda: _latest(controller, found) if wanted == LATEST else _named(found, wanted)
    )
    chosen = together(lambda: _own_images(controller, save, own))
    together(lambda: _write(controller, chosen))


def _look(controller: Controller) -> list[_Found]:
    wanted = controller.options.start_from
    if isinstance(wanted, tuple):
        # On several hosts, each has only its own ranks' images.
        paths = [path for path in wanted if path.exists()]
        for path in paths:
            if path.is_dir():
                raise CheckpointError(
                    f'{str(path)!r} is a folder; make it cache_dir, with "latest".'
                )
            image.read(Catalog([Location(path)]))
        listed = list(map(cache.describe, paths))
    else:
        listed = cache.listing(controller.saves.store.folder)
        # Nobody can tell whose it is, so it may be of the very save that is wanted.
        for damaged in (each.damaged for each in listed if each.damaged and each.holds_updates):
            raise CheckpointError(
                f"{str(damaged)!r} is damaged, and may belong to the newest save; put it back, "
                "remove it, or name the images to start from."
            )
    return [
        _judged(controller.models, each.path, labels)
        for each in listed
        if each.path.suffix != cache.PARTIAL
        for labels in each.labels
    ]


def _judged(models: list[Model], path: Path, labels: Labels) -> _Found:
    is_ours = any(str(model.role) == labels.role and _is_of(labels, model) for model in models)
    theirs, name = labels.target, models[0].origin.full_name
    has_target = theirs.get("name") == name or theirs.get("base") == models[0].base
    return _Found(path, labels, is_ours, has_target, has_target or theirs.get("start") == name)


def _is_of(labels: Labels, model: Model) -> bool:
    if labels.model in (model.origin.full_name, model.origin.name[0]):
        return True
    if labels.run:
        # After a reload from another path, the digests tell whether the image needs those files.
        return labels.base == model.base or (
            model.role is Role.TARGET and labels.target.get("start") == model.origin.full_name
        )
    # Version 1 has only a name, which says nothing once the checkpoint has moved.
    path = Path(labels.model)
    if path.exists():
        return str(path.resolve()) == model.origin.full_name
    return path.is_absolute() or model.origin.full_name.endswith(f"/{path}")


def _saves(found: list[_Found]) -> list[list[_Found]]:
    """Group those with updates, the newest first. All of version 1 count as one save."""
    saves = defaultdict(list)
    for each in found:
        if each.labels.updates:
            saves[each.labels.saved_ns, each.labels.sequence, each.labels.run].append(each)
    return [saves[key] for key in sorted(saves, reverse=True)]


def _lacking(save: list[_Found]) -> list[str]:
    return sorted(set(save[0].labels.members) - {each.labels.place for each in save})


def _latest(controller: Controller, found: list[_Found]) -> list[_Found]:
    for save in _saves(found):
        if any(each.is_of_our_run for each in save) and not _lacking(save):
            labels = save[0].labels
            if not any(each.has_our_target or each.labels.role == "target" for each in save):
                raise CheckpointError(
                    f"The newest save, {str(save[0].path)!r}, goes with the checkpoint "
                    f"{labels.target.get('name')!r}, which was reloaded; start from that one."
                )
            return save
    others = sorted({each.labels.model for each in found if each.labels.updates})
    raise CheckpointError(
        f"{str(controller.saves.store.folder)!r} has no whole set of saved updates for "
        f"{controller.models[0].origin.full_name!r}"
        + (f" (it has images of {some(others)})" if others else "")
        + "; check cache_dir, name a version 1 image by its path, or leave start_from out."
    )


def _named(found: list[_Found], wanted: object) -> list[_Found]:
    assert isinstance(wanted, tuple)
    if missing := sorted(map(str, set(wanted) - {each.path for each in found})):
        raise CheckpointError(f"{some(missing)} does not exist; check start_from.")
    paths = {each.path for each in found if each.labels.updates}
    if not paths:
        raise CheckpointError(f"{str(wanted[0])!r} holds no updates; name an updates-* image.")
    for save in _saves(found):
        if {each.path for each in save} == paths:
            roles = tuple(each.labels.role for each in save)
            if lacking := [place for place in _lacking(save) if place.endswith(roles)]:
                raise CheckpointError(
                    f"{str(save[0].path)!r} was saved with an image for engine/rank/role "
                    f'{some(lacking)}; name that too, or use "latest".'
                )
            return save
    raise CheckpointError(
        f"{some(sorted(map(str, paths)))} are not from one save; name those that `fastreload "
        "cache` shows together, with any .labels files beside them."
    )


def _own_images(
    controller: Controller, save: list[_Found], own: list[_Found]
) -> dict[Model, _Found]:
    engine, first = controller.engine, save[0]
    if first.labels.run and first.labels.layout != engine.layout:
        raise CheckpointError(
            f"{str(first.path)!r} is of another layout, {first.labels.layout}, and this engine "
            f"has {dict(engine.layout)}; start it as the one that saved the image was started."
        )
    ranks = engine.layout["tensor"] * engine.layout.get("pipeline", 1)
    for path, labels, *_ in save:
        if labels.role not in map(str, controller.roles):
            raise CheckpointError(f"{str(path)!r} is a drafter's, and this engine has none.")
        if not labels.run and labels.rank >= ranks:
            raise CheckpointError(f"{str(path)!r} is of another layout, with more ranks.")
    chosen = {}
    for model in controller.models:
        of_role = [each for each in save if each.labels.role == str(model.role)]
        # Replicas that do not share experts can take each other's images.
        is_apart = engine.layout["data"] == 1 or not first.labels.run
        here = [
            each
            for each in of_role
            if each.labels.rank == engine.rank and (is_apart or each.labels.engine == engine.number)
        ]
        if here or (of_role and not first.labels.run):
            chosen[model] = _one_of(here, own, of_role[0].path, model)
    return chosen


def _one_of(here: list[_Found], own: list[_Found], other: Path, model: Model) -> _Found:
    visible = [each for each in own if any(each[:2] == wanted[:2] for wanted in here)]
    if len({each.path for each in visible}) != 1:
        raise CheckpointError(
            f"This rank needs one image of the {model.role} to go with {str(other)!r}, and finds "
            f"{len(visible)}; name one for each rank, in the layout that saved them."
        )
    if not (found := visible[0]).is_ours:
        raise CheckpointError(
            f"{str(found.path)!r} is an image of another model, {found.labels.model!r}, not of "
            f"{model.origin.full_name!r}; start that one, or name another image."
        )
    if model.layers.hides_weights:
        raise CheckpointError(
            f"A kernel keeps some of the {model.role}'s weights where no image has them, so "
            f"{str(found.path)!r} would give a mixture; start from a checkpoint of the trainer's."
        )
    return found


def _write(controller: Controller, chosen: dict[Model, _Found]) -> None:
    ranks, device = controller.ranks, controller.device
    write = Write(controller.engine, controller.state)
    ranks.each(controller.saves.keep, [found.path for found in chosen.values()])
    images = ranks.together(lambda: {m: Saved(f.path, m.storages) for m, f in chosen.items()})
    expected = ranks.together(lambda: {m: s.expected(m.digests, device) for m, s in images.items()})

    def replay() -> None:
        for model in images:
            write.open(model, None)
        if images:
            device.replay([(saved.plan, model.storages.data) for model, saved in images.items()])

    def derive() -> None:
        for model in images:
            write.derive(model)
            _check_buffers(model, chosen[model])
        controller.engine.refresh()

    with write.or_abort():
        write.step(replay)
        replayed = write.digests()
        ranks.each(lambda m: images[m].check(replayed[m] != expected[m]), images)
        write.step(derive)
        digests = write.digests()
        write.commit()
    for model, found in chosen.items():
        model.record_write(digests[model], is_checkpoint=False)
        logger.info("fastreload has started the %s from %s, verified.", model.role, found.path)


def _check_buffers(model: Model, found: _Found) -> None:
    if lost := sorted(dict(found.labels.buffers.items() - model.buffer_fingerprints().items())):
        raise CheckpointError(
            f"The trainer had also changed buffer {some(lost)}, which {str(found.path)!r} does "
            "not hold; start from a checkpoint of the trainer's."
        )
