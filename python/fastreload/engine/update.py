"""The worker's side of `fastreload.update`. `sender.py` has the order of its steps."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from fastreload.checkpoint.catalog import Catalog, Entry
from fastreload.device import memory
from fastreload.engine import fit, releases, stream
from fastreload.engine.model import Model, State
from fastreload.engine.ranks import Agreed
from fastreload.engine.report import Report
from fastreload.engine.rewrite import Rewrite
from fastreload.engine.state import Weights
from fastreload.errors import WakeError
from fastreload.restore import shared
from fastreload.restore.stream import Feed
from fastreload.restore.stream import stream as streamed
from fastreload.restore.trace import Effect, Pair, regions

#: An `Entry` as a list, which is how it crosses a process boundary.
Listed = Sequence[Any]


def step(weights: Weights, name: str, **arguments: Any) -> Report:
    """A step that fails ends the update."""
    if (weights.update is None) != (name == "begin"):
        problem = "Another update is running" if name == "begin" else "No update is running"
        return weights.reports.make(f"{problem}; make one update at a time.")
    update = weights.update = weights.update or Update(weights)
    try:
        return getattr(update, name)(**arguments) or weights.reports.make()
    except Agreed as error:
        return update.abort(str(error))


class Update:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._together = weights, weights.ranks.together
        self._start, self._bytes = time.perf_counter(), 0
        self._rewrites = {model: Rewrite(model) for model in weights.models}
        self._catalog: Catalog | None = None
        self._shared: memory.Window | None = None

    def begin(self, entries: list[Listed] | None, path: str | None) -> Report:
        """Checks all that can be known beforehand, and chooses what the wake must restore."""
        weights, target = self._weights, self._weights.models[0]
        known = None if entries is None else _entries(entries)
        if path is not None:
            self._catalog = self._together(lambda: target.origin.on_disk(target.module, path))
            known = self._catalog.entries
        self._together(self._look)
        if known is None:
            is_wanted = weights.options.restore == "all" and target.origin.is_real
            skipped = set() if is_wanted else {"target"}
        else:
            skipped = self._check(known)
        weights.restore_all(skipped | weights.ranks.union(weights.lost()))
        return weights.reports.make(
            process=shared.process(), staging_bytes=weights.options.staging_bytes
        )

    def _look(self) -> None:
        weights = self._weights
        if weights.worker._weight_update_active:
            weights.check_idle()
        weights.look()
        for model in weights.models if weights.is_mapped else ():
            model.follow_storages()

    def _check(self, entries: list[Entry]) -> set[str]:
        """Returns the roles that the update rewrites wholly."""
        weights = self._weights
        written = {m: regions(used.values()) for m, used in fit.uses(weights, entries).items()}

        def check() -> None:
            for model, found in written.items():
                will_be_valid = model.state is not State.FAILED and model.role not in weights.lost()
                self._rewrites[model].check(found, will_be_valid)

        self._together(check)
        partial = [m.role for m, r in self._rewrites.items() if r.unwritten(written.get(m, {}))]
        return {"target", "draft"} - weights.ranks.union(partial)

    def attach(self, address: list[str]) -> None:
        self._shared = self._together(lambda: shared.attach(*address))

    def load(self, entries: list[Listed], tensors: list[torch.Tensor] | None = None) -> None:
        """The tensors themselves from this process, or else from the shared memory."""
        known = _entries(entries)

        def pairs(model: Model, used: dict[int, Effect]) -> Iterator[Pair]:
            for number, effect in used.items():
                tensor = tensors[number] if tensors else self._in_shared(known[number])
                # A loader may edit it, and a repacked layer keeps it until it is complete.
                is_kept = any(w.parameter not in model.layers.in_place for w in effect.writes)
                yield (
                    known[number].name,
                    tensor.clone() if effect.is_computed or is_kept else tensor,
                )

        self._write(known, lambda r, used: r.load(pairs(r.model, used), list(used.values())))
        self._bytes += sum(entry.nbytes for entry in known)

    def can_split(self, entry: Listed) -> Report:
        [known] = _entries([entry])
        uses = fit.uses(self._weights, [known]).items()
        can = all(self._rewrites[model].can_split(known, used[0]) for model, used in uses if used)
        return self._weights.reports.make(can_split=can)

    def load_rows(self, entry: Listed, part: Listed, first: int) -> None:
        """`part` is the rows of `entry` from `first` on."""
        known, rows = _entries([entry, part])
        self._write([known], lambda r, used: r.load_rows(self._in_shared(rows), first, used[0]))
        self._bytes += rows.nbytes

    def load_path(self) -> None:
        catalog, device = self._catalog, self._weights.device
        assert catalog

        def load(rewrite: Rewrite, used: dict[int, Effect]) -> None:
            feed = Feed(catalog, used.keys())
            with streamed([feed], device) as [pairs]:
                rewrite.load((p for n, p in enumerate(pairs) if n in used), list(used.values()))
            self._bytes += feed.bytes_read

        self._write(catalog.entries, load)

    def finish(self) -> Report:
        weights = self._weights

        def finish() -> None:
            with stream.loading(weights.worker, weights.device):
                for rewrite in self._rewrites.values():
                    rewrite.finish()
            releases.refresh(weights.worker)

        self._together(finish)
        for rewrite in self._rewrites.values():
            rewrite.commit()
        return self._end(None)

    def abort(self, error: str) -> Report:
        def abort() -> None:
            for rewrite in self._rewrites.values():
                rewrite.abort(error)

        with suppress(Agreed):
            self._together(abort)
        return self._end(error)

    def _write(
        self, entries: list[Entry], write: Callable[[Rewrite, dict[int, Effect]], None]
    ) -> None:
        weights = self._weights
        uses = fit.uses(weights, entries)

        def write_all() -> None:
            weights.check_mapped()
            with stream.loading(weights.worker, weights.device):
                for model, used in uses.items():
                    if used:
                        write(self._rewrites[model], used)
            # The sender reuses its memory as soon as this call returns.
            weights.worker.synchronize_device()

        self._together(write_all)

    def _in_shared(self, entry: Entry) -> torch.Tensor:
        assert self._shared
        return memory.tensor(self._shared, entry.offset, entry)

    def _end(self, error: str | None) -> Report:
        weights = self._weights
        weights.update, weights.skipped = None, ()
        with suppress(WakeError), weights.reports.recording("update", self._start) as outcome:
            if error:
                raise WakeError(error)
            outcome.route, outcome.bytes_read = "stream", self._bytes
        return dict(weights.reports.last or {})


def _entries(listed: list[Listed]) -> list[Entry]:
    return [Entry(name, dtype, tuple(shape), *rest) for name, dtype, shape, *rest in listed]
