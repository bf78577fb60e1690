"""`start_from`: writes the images of one save over the checkpoint's weights."""

import logging

from fastreload.errors import CheckpointError, some
from fastreload.restore.saved import Saved
from fastreload.worker import load
from fastreload.worker.choosing import Found, choose
from fastreload.worker.controller import Controller
from fastreload.worker.model import Model
from fastreload.worker.version import Kind, Version
from fastreload.worker.write import Write

logger = logging.getLogger("vllm.fastreload")


def from_images(controller: Controller) -> None:
    """Call it on every rank, once the engine has loaded. It raises if nothing fits."""
    if controller.options.start_from is None:
        return
    labels, chosen = choose(controller)

    def version(model: Model, found: Found) -> Version:
        controller.saves.keep(found.path)
        snapshot = Saved(found.path, model.storages).snapshot(model.digests, model.device)
        return Version(model, Kind.TRAINED, snapshot, snapshot.digests)

    def start() -> None:
        write = Write(controller.engine, controller.state)
        load.check_and_make_live(lambda: [version(*each) for each in chosen.items()], write)
        controller.ranks.each(lambda model: _check_buffers(model, chosen[model]), chosen)

    controller.ranks.together(start, across_engines=True)
    controller.saves.continue_run(labels)


def _check_buffers(model: Model, found: Found) -> None:
    if lost := sorted(dict(found.labels.buffers.items() - model.buffer_fingerprints().items())):
        raise CheckpointError(
            f"The saved weights went with other values in buffer {some(lost)}, which "
            f"{str(found.path)!r} does not hold; start from a checkpoint of the trainer's."
        )
    logger.info("fastreload has started the %s from %s, verified.", model.role, found.path)
