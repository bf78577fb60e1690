"""`start_from`: finds the one save that an engine begins with, and each rank's images in it."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.errors import CheckpointError, some
from fastreload.options import LATEST
from fastreload.restore import cache, image, runs
from fastreload.restore.image import Labels
from fastreload.worker.controller import Controller
from fastreload.worker.model import Model


class Found(NamedTuple):
    """An image as one rank sees it. One that belongs to several saves is found once for each."""

    path: Path
    labels: Labels
    #: Whether it is of the model that has its role on that rank.
    is_ours: bool
    #: Whether its engine had this one's target when it saved, and either then or at start-up.
    has_our_target: bool
    is_of_our_run: bool
    #: Whether it is a run's record and no image, and whether the engine that wrote that is alive.
    is_record: bool = False
    is_alive: bool = False


def choose(controller: Controller) -> tuple[Labels, dict[Model, Found]]:
    """Return the save's labels and this rank's images. Call it on every rank."""
    wanted = controller.options.start_from
    together = partial(controller.ranks.together, across_engines=True)
    own = together(lambda: _look(controller))
    found = [each for rank in controller.ranks.gather(own, across_engines=True) for each in rank]
    save = together(
        lambda: _latest(controller, found) if wanted == LATEST else _named(found, wanted)
    )
    return save[0].labels, together(lambda: _own_images(controller, save, own))


def _look(controller: Controller) -> list[Found]:
    wanted, records = controller.options.start_from, list[runs.Record]()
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
        folder = controller.saves.store.folder
        listed, records = cache.listing(folder), runs.read(folder)
        # Nobody can tell whose it is, so it may be of the very save that is wanted.
        for damaged in (each.damaged for each in listed if each.damaged and each.holds_updates):
            raise CheckpointError(
                f"{str(damaged)!r} is damaged, and may belong to the newest save; put it back, "
                "remove it, or name the images to start from."
            )
    found = [
        _judged(controller.models, each.path, labels)
        for each in listed
        if each.path.suffix != cache.PARTIAL
        for labels in each.labels
    ]
    return found + [
        _judged(controller.models, each.path, each.labels)._replace(
            is_record=True, is_alive=each.is_alive
        )
        for each in records
    ]


def _judged(models: list[Model], path: Path, labels: Labels) -> Found:
    is_ours = any(str(model.role) == labels.role and _is_of(labels, model) for model in models)
    theirs, name = labels.target, models[0].origin.full_name
    has_target = theirs.get("name") == name or theirs.get("base") == models[0].base
    return Found(path, labels, is_ours, has_target, has_target or theirs.get("start") == name)


def _is_of(labels: Labels, model: Model) -> bool:
    if labels.model in (model.origin.full_name, model.origin.name[0]):
        return True
    if labels.run:
        # After a reload from another path, the digests tell whether the image needs those files.
        return labels.base == model.base or labels.target.get("start") == model.origin.full_name
    # Version 1 has only a name, which says nothing once the checkpoint has moved.
    path = Path(labels.model)
    if path.exists():
        return str(path.resolve()) == model.origin.full_name
    return path.is_absolute() or model.origin.full_name.endswith(f"/{path}")


def _saves(found: list[Found]) -> list[list[Found]]:
    """Group those with updates, the newest first. All of version 1 count as one save."""
    saves = defaultdict(list)
    for each in found:
        if each.labels.updates:
            saves[each.labels.saved_ns, each.labels.sequence, each.labels.run].append(each)
    return [saves[key] for key in sorted(saves, reverse=True)]


def _images(save: list[Found]) -> list[Found]:
    return [each for each in save if not each.is_record]


def _lacking(save: list[Found]) -> list[str]:
    members = {place for each in save for place in each.labels.members}
    return sorted(members - {each.labels.place for each in _images(save)})


def _latest(controller: Controller, found: list[Found]) -> list[Found]:
    """Return the last finished save of the one run that fits. It never steps back from that."""
    name, newest = controller.options.run_name, dict[str, list[Found]]()
    ours = {each.labels.run_key for each in found if each.is_of_our_run and each.labels.updates}
    for save in _saves(found):
        run = save[0].labels.run_key
        is_finished = any(each.is_record for each in save) or not _lacking(save)
        if is_finished and run in ours and name in (None, run):
            newest.setdefault(run, save)
    # Data-parallel replicas are runs of their own, which save the very same images.
    if len({_identity(save) for save in newest.values()}) > 1:
        raise CheckpointError(
            f"Several runs fit: {', '.join(map(repr, newest))}, the newest first; give one as "
            "run_name, or remove the others with `fastreload cache prune --run NAME`."
        )
    alive = {each.labels.run for each in found if each.is_alive}
    ended = [save for save in newest.values() if save[0].labels.run not in alive]
    if not ended:
        raise _no_run(controller, found, list(newest))
    save = ended[0]
    if lacking := _lacking(save):
        raise CheckpointError(
            f"The last sleep, which {str(save[-1].path)!r} records, has no image for "
            f'engine/rank/role {some(lacking)}. Either that is gone, or `restore` was not "all"; '
            "put it back, or name the images to start from."
        )
    if not any(
        each.has_our_target or each.labels.role == "target" for each in _images(save) or save
    ):
        raise CheckpointError(
            f"The newest save, {str(save[0].path)!r}, goes with the checkpoint "
            f"{save[0].labels.target.get('name')!r}, which was reloaded; start from that one."
        )
    return save


def _identity(save: list[Found]) -> object:
    return frozenset(each.path for each in _images(save)), save[0].labels.target.get("name")


def _no_run(controller: Controller, found: list[Found], alive: list[str]) -> CheckpointError:
    if alive:
        return CheckpointError(
            f"The last save of run {some(alive)} is from an engine that is still alive; end that "
            "engine, or name the images to start from."
        )
    others = sorted({each.labels.model for each in found if each.labels.updates})
    name = controller.options.run_name
    return CheckpointError(
        f"{str(controller.saves.store.folder)!r} has no whole set of saved updates for "
        f"{controller.models[0].origin.full_name!r}"
        + (f" in run {name!r}" if name else "")
        + (f" (it has images of {some(others)})" if others else "")
        + "; check cache_dir, name a version 1 image by its path, or leave start_from out."
    )


def _named(found: list[Found], wanted: object) -> list[Found]:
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


def _own_images(controller: Controller, save: list[Found], own: list[Found]) -> dict[Model, Found]:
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
        of_role = [each for each in _images(save) if each.labels.role == str(model.role)]
        # Replicas that do not share experts can take each other's images.
        is_apart = engine.layout["data"] == 1 or not first.labels.run
        here = [
            each
            for each in of_role
            if each.labels.rank == engine.rank and (is_apart or each.labels.engine == engine.number)
        ]
        if here or (of_role and not first.labels.run):
            chosen[model] = _one_of(here, own, of_role[0].path, model)
        else:
            _check_checkpoint(save, model, engine.rank, None if is_apart else engine.number)
    return chosen


def _check_checkpoint(save: list[Found], model: Model, rank: int, engine: int | None) -> None:
    """A model that has no image in a save had its checkpoint's weights, which must be these."""
    for path, labels, *_ in save:
        is_here = labels.rank == rank and engine in (None, labels.engine)
        if is_here and labels.bases.get(str(model.role)) not in (None, model.unpadded_base):
            raise CheckpointError(
                f"{str(path)!r} goes with another checkpoint for the {model.role} than "
                f"{model.origin.full_name!r}. Its target was {labels.target.get('name')!r}; start "
                "from that one."
            )


def _one_of(here: list[Found], own: list[Found], other: Path, model: Model) -> Found:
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
