"""Decides what a level-2 sleep saves of each model, and keeps the ranks' images in step."""

import logging
import secrets
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from fastreload._core import CHUNK
from fastreload.options import Options, Restore
from fastreload.restore import cache, runs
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


class _Vote(NamedTuple):
    """What one rank says of a sleep."""

    #: Whether anything differs from the last save, and whether all that must be saved can be.
    is_new: bool
    is_whole: bool
    #: Whether some model is of another checkpoint than at start-up.
    has_moved: bool
    #: The places that get an image with updates, and those that a restart would need one for.
    saved: list[str]
    trained: list[str]
    last: Labels
    now_ns: int


class Saves:
    """One rank's part in its run's saves."""

    def __init__(self, engine: Engine, options: Options, models: list[Model], state: State) -> None:
        self._engine, self._options, self._models, self._state = engine, options, models, state
        self._ranks = Ranks(engine)
        self.store = Store(options.cache_dir, models[0].device.limits.threads)
        #: The roles that are saved.
        self.roles = {Restore.DRAFT: {Role.DRAFT}, None: set()}.get(options.restore, set(Role))
        run = self._ranks.gather(secrets.token_hex(8), across_engines=True)[0]
        #: What all images of the last save have in common.
        self._common = Labels("", "", engine.rank, False, engine.number, engine.layout, run)
        self._common = replace(self._common, run_name=options.run_name or "", lineage=run)
        self._start_name = models[0].origin.full_name
        self._kept: list[cache.Hold] = []
        #: Whether a restart must know of every sleep, since the run has a name or has had a save.
        self._is_recording = bool(options.run_name)
        #: The last record that was written, and the hold which shows that this engine is alive.
        self._record: tuple[Labels, cache.Hold] | None = None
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
        chosen = _Chosen()

        def choose() -> _Vote:
            chosen.update(self._choose())
            return self._vote(chosen)

        votes = self._ranks.vote(choose, across_engines=across_engines)
        # An engine that sleeps alone has not heard from the others.
        own = f"{self._engine.number}/"
        unheard = {p for p in self._common.members if not (across_engines or p.startswith(own))}
        if any(vote.is_new for vote in votes):
            self._common = replace(
                self._common,
                sequence=max(vote.last.sequence for vote in votes) + 1,
                saved_ns=max(votes[0].now_ns, *(vote.last.saved_ns + 1 for vote in votes)),
                members=sorted(unheard.union(*(vote.saved for vote in votes))),
            )
        saved = together(lambda: {m: self._save(m, parts) for m, parts in chosen.items()})
        if all(vote.is_whole for vote in votes):
            self._is_recording |= any(vote.trained or vote.has_moved for vote in votes)
            if self._is_recording and self.roles:
                trained = unheard.union(*(vote.trained for vote in votes))
                together(lambda: self._write_record(sorted(trained)))
            # Only now, so that a crash at any moment leaves one whole set on the disk.
            for model in chosen:
                model.saver.retire_images()
        return saved

    def continue_run(self, labels: Labels) -> None:
        """Join the run of the save that the engine starts from."""
        name, lineage = self._common.run_name or labels.run_name, labels.lineage or labels.run
        self._common = replace(
            self._common,
            run_name=name,
            lineage=lineage or self._common.run,
            saved_ns=labels.saved_ns,
        )
        self._is_recording = True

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

    def _vote(self, chosen: _Chosen) -> "_Vote":
        whole = [model for model, parts in chosen.items() if parts is None]
        trained = list(filter(_needs_image, self._models))
        saved = [model for model in trained if model.role in self.roles]
        if self._options.restore is Restore.UNCHANGED:
            saved = [model for model in saved if model in whole]
        places = {model: self._place(model) for model in self._models}
        now, last = self._labels(self._models[0], updates=False), self._record and self._record[0]
        was_trained = {model for model in self._models if last and places[model] in last.members}
        has_moved = any(map(_has_moved, self._models))
        is_news = not last or (last.bases, was_trained) != (now.bases, set(trained))
        return _Vote(
            is_new=any(map(_is_new, whole))
            or (is_news and (self._is_recording or bool(trained) or has_moved)),
            is_whole=set(saved) <= set(whole),
            has_moved=has_moved,
            saved=[places[model] for model in saved],
            trained=[places[model] for model in trained],
            last=self._common,
            now_ns=time.time_ns(),
        )

    def _write_record(self, trained: list[str]) -> None:
        """Its members include models that `restore` left unsaved, so that a restart fails."""
        labels = replace(
            self._labels(self._models[0], updates=False), updates=True, members=trained
        )
        if not (self._record and self._record[0] == labels):
            self._record = labels, runs.write(self.store.folder, labels)

    def _place(self, model: Model) -> str:
        return replace(self._common, role=str(model.role)).place

    def _choose(self) -> _Chosen:
        state, chosen = self._state, _Chosen()
        for model in self._models if state.is_mapped else ():
            if isinstance(weights := state[model], Valid | Incomplete):
                parts = self._changed(model, weights)
                if parts is not None:
                    if isinstance(weights, Valid):
                        model.notice_writes()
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
            labels = self._labels(model, updates=_needs_image(model))
            whole |= labels.updates and not _has_files(model)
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
            bases={str(each.role): each.unpadded_base for each in self._models},
            target={
                "name": target.origin.full_name,
                "base": target.base,
                "start": self._start_name,
            },
            buffers=model.buffer_fingerprints() if updates and self._state.is_mapped else {},
        )


def _is_new(model: Model) -> bool:
    return not (model.saver.last and torch.equal(model.saver.last.digests, model.digests))


def _has_moved(model: Model) -> bool:
    return model.unpadded_base != model.first_base


def _has_files(model: Model) -> bool:
    return bool(model.origin.catalog and model.origin.catalog.is_in_place())


def _needs_image(model: Model) -> bool:
    """Whether a restart could find the weights in no checkpoint."""
    return model.is_updated or (_has_moved(model) and not _has_files(model))
