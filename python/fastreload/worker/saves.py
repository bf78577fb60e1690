"""Decides what a level-2 sleep saves of each model, and keeps the ranks' images in step."""

import logging
import secrets
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from fastreload._core import CHUNK
from fastreload.options import Options, Restore
from fastreload.restore import cache
from fastreload.restore.image import Labels
from fastreload.restore.parts import Changes, Part, chunks_of
from fastreload.restore.store import Store
from fastreload.worker.engine import Engine, Role
from fastreload.worker.model import Model
from fastreload.worker.ranks import Ranks
from fastreload.worker.state import Discarded, Incomplete, State, Valid

logger = logging.getLogger("vllm.fastreload")

#: The models to save. Under `restore="unchanged"` each has the parts to leave out, or else `None`.
_Chosen = dict[Model, set[Part] | None]
#: How many of the largest storages show whether an image has been overwritten.
_SAMPLES = 8


class Saves:
    def __init__(self, engine: Engine, options: Options, models: list[Model], state: State) -> None:
        self._engine, self._options, self._models, self._state = engine, options, models, state
        self._ranks = Ranks(engine)
        self.store = Store(options.cache_dir, models[0].device.limits.threads)
        #: The roles that are saved.
        self.roles = {Restore.DRAFT: {Role.DRAFT}, None: set()}.get(options.restore, set(Role))
        run = self._ranks.gather(secrets.token_hex(8), across_engines=True)[0]
        #: What all images of the last save have in common.
        self._common = Labels("", "", engine.rank, False, engine.number, engine.layout, run)
        self._start_name = models[0].origin.full_name
        self._kept: list[cache.Hold] = []
        self._has_warned = False

    def prepare(self, models: list[Model] | None = None) -> None:
        """Get ready for a sleep in the background. This call is not collective."""
        for model in self._models if models is None else models:
            if self._engine.can_sleep and self._state.is_mapped and self._state[model] == Valid():
                store = self.store if model.role in self.roles else None
                whole = self._options.whole_image and bool(store)
                try:
                    model.prepare(store, self._labels(model, updates=False), whole=whole)
                except Exception:
                    logger.exception("fastreload could not prepare a sleep.")

    def save(self, *, across_engines: bool) -> dict[Model, Discarded]:
        """Return what each model that was saved is to become. Call it on every rank."""
        together = partial(self._ranks.together, across_engines=across_engines)
        gather = partial(self._ranks.gather, across_engines=across_engines)
        chosen = together(self._choose)
        whole = [model for model, parts in chosen.items() if parts is None]
        updated = [m for m in self._models if m.is_updated and m.role in self.roles]
        if self._options.restore is Restore.UNCHANGED:
            updated = [model for model in updated if model in whole]
        places = [self._labels(model, updates=True).place for model in updated]
        vote = any(map(_is_new, whole)), set(updated) <= set(whole), places, self._common
        are_new, are_whole, everyones, commons = zip(*gather(vote), strict=True)
        now_ns = gather(time.time_ns())[0]
        if any(are_new):
            # An engine that sleeps alone has not heard from the others.
            own = f"{self._engine.number}/"
            unheard = [p for p in self._common.members if not (across_engines or p.startswith(own))]
            self._common = replace(
                self._common,
                sequence=max(common.sequence for common in commons) + 1,
                saved_ns=max(now_ns, *(common.saved_ns + 1 for common in commons)),
                members=sorted(set(unheard).union(*everyones)),
            )
        saved = together(lambda: {m: self._save(m, parts) for m, parts in chosen.items()})
        # Only now, so that a crash at any moment leaves one whole set on the disk.
        for model in chosen if all(are_whole) else ():
            model.saver.retire_images()
        return saved

    def keep(self, image: Path) -> None:
        """Keep an image that the engine starts from, which a later save would otherwise retire."""
        self._kept.append(cache.Hold(image))

    def warn_if_wasted(self) -> None:
        """Call it when serving resumes after a level-2 sleep."""
        model = self._models[0]
        saved = model.saver.last
        image = saved.image if saved and saved.storages is model.storages else None
        if self._has_warned or self._engine.rank or not (saved and image and image.labels.updates):
            return
        storages = model.storages
        largest = sorted(range(len(storages.sizes)), key=storages.sizes.__getitem__)[-_SAMPLES:]
        live = model.device.digests([storages.data[number][:CHUNK] for number in largest])
        differs = live != saved.digests[[storages.first_chunks[number] for number in largest]]
        if 2 * image.plan.nbytes > sum(storages.sizes) and 2 * differs.sum() > len(largest):
            self._has_warned = True
            logger.warning(
                "The last sleep wrote an image of %d bytes, and the weights were overwritten "
                'before they served. If every step does so, restore="unchanged" '
                "(FASTRELOAD_RESTORE=unchanged) saves that time and disk.",
                image.plan.nbytes,
            )

    def _choose(self) -> _Chosen:
        state, chosen = self._state, _Chosen()
        for model in self._models if state.is_mapped else ():
            if isinstance(weights := state[model], Valid | Incomplete):
                parts = self._changed(model, weights)
                if parts is not None:
                    model.record_changes(parts)
                    chosen[model] = parts
                elif isinstance(weights, Valid):
                    model.record()
                    if model.role in self.roles:
                        chosen[model] = None
                    else:
                        self.prepare([model])
                (model.saver.stop if model.is_updated else model.saver.wait)()
        return chosen

    def _changed(self, model: Model, weights: Valid | Incomplete) -> set[Part] | None:
        parts = model.changed_parts() if self._options.restore is Restore.UNCHANGED else None
        if parts is not None and model.baseline and isinstance(weights, Incomplete):
            gone, some = weights.changes
            parts |= some.union(part for part in model.baseline.parts if part.storage in gone)
        return parts

    def _save(self, model: Model, parts: set[Part] | None) -> Discarded:
        whole = self._options.whole_image
        if parts is None:
            labels = self._labels(model, updates=model.is_updated)
            return Discarded(model.save(self.store, labels, whole=whole))
        assert model.baseline
        storages, labels = model.storages, self._labels(model, updates=False)
        saved = model.save_loaded(self.store, labels, chunks_of(parts, storages), whole=whole)
        changes = Changes(frozenset(), frozenset(parts)).outside(model.spared)
        partly_kept = {part.storage for part in model.baseline.parts if part not in parts}
        changes = changes.with_whole({part.storage for part in changes.parts} - partly_kept)
        # A chunk that has both kinds comes back as it was loaded, if some file still has it so.
        unfound = ~(saved.wanted | changes.unwanted(storages) | storages.chunks_of(model.spared))
        changes = changes.with_whole(storages.holding(unfound))
        if not any(changes):
            return Discarded(saved)
        return Discarded(saved.without_chunks(changes.unwanted(storages)), changes=changes)

    def _labels(self, model: Model, *, updates: bool) -> Labels:
        target = self._models[0]
        return replace(
            self._common,
            model=model.origin.full_name,
            role=str(model.role),
            updates=updates,
            base=model.base,
            target={
                "name": target.origin.full_name,
                "base": target.base,
                "start": self._start_name,
            },
            buffers=model.changed_buffers() if updates and self._state.is_mapped else {},
        )


def _is_new(model: Model) -> bool:
    return not (model.saver.last and torch.equal(model.saver.last.digests, model.digests))
