"""The rows' engines: which of them start, and what each does when its turn comes."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastreload.bench import machine
from fastreload.bench.child import Child, ChildError
from fastreload.bench.engine import Facts
from fastreload.bench.methods import Method, Row
from fastreload.engine import caller

#: Enough to run the target, the drafter and the check of its drafts.
_WARM_UP_TOKENS = 2


class Turn:
    """One row's engine. It is asleep between calls."""

    def __init__(self, method: Method, engine: Any, tokens: int, first: Row | None) -> None:
        self._engine, self._tokens = engine, tokens
        self.facts: Facts = engine.facts()
        self.row = Row(method.value, start_seconds=engine.start_seconds())
        if tokens and first:
            engine.decode(min(tokens, _WARM_UP_TOKENS))
            self.row.acceptance_before = first.acceptance_before
        elif tokens:
            _, self.row.acceptance_before = engine.decode(tokens)
        engine.settle()
        self.row.first_sleep_seconds = engine.sleep()
        self.row.image_bytes = sum(engine.images().values()) if method.has_load_format else None
        if method.is_direct:
            # vLLM may refuse direct mode only when it is asked to reload.
            engine.wake()
            engine.sleep()

    def cycle(self, mode: str, is_timed: bool) -> dict[str, float]:
        """Wake and sleep once. An untimed cycle is watched more closely than a timed one can be."""
        row, pids, engine = self.row, self.facts.worker_pids, self._engine
        engine.get_ready(is_timed)
        machine.set_cache([*self.facts.files, *map(Path, engine.images())], mode)
        if is_timed:
            if self.facts.device == "CPU":
                # For a page cache that the wake fills, and for its temporaries.
                machine.back_free_pages(sum(path.stat().st_size for path in self.facts.files))
            time.sleep(self.facts.spin_seconds)
            seconds = engine.wake()
            engine.settle()
        else:
            # Not every kernel counts reads, and only a cold wake needs the count.
            readers = pids if mode == "cold" else []
            before = list(map(machine.disk_bytes, readers))
            with machine.extra_memory(pids, self._note_extra):
                seconds = engine.wake()
                after = list(map(machine.disk_bytes, readers))
                engine.settle()
            if mode == "cold":
                amounts = zip(before, after, self.facts.worker_bytes, strict=True)
                row.cold_read_share = max((now - was) / share for was, now, share in amounts)
                row.cold_read_bytes = sum(after) - sum(before)
            self._compare()
        times = {"wake": seconds, "sleep": engine.sleep()}
        row.asleep_bytes = sum(map(machine.memory_bytes, pids))
        return times

    def finish(self) -> None:
        self._engine.get_ready(False)
        self._engine.wake()
        self._engine.settle()
        self._compare()
        if self._tokens:
            self.row.tokens_per_second, self.row.acceptance = self._engine.decode(self._tokens)
        self._engine.sleep()

    def _compare(self) -> None:
        so_far = 1.0 if self.row.matching is None else self.row.matching
        self.row.matching = min(so_far, self._engine.matching())

    def _note_extra(self, nbytes: int) -> None:
        self.row.extra_wake_bytes = max(self.row.extra_wake_bytes or 0, nbytes)


class Lineup:
    """An engine for each method that applies to the model."""

    def __init__(self, tokens: int, needs_direct: bool) -> None:
        self._tokens, self._needs_direct = tokens, needs_direct
        self._engines: list[Child] = []
        #: Those that have started, or are still expected to.
        self.methods = list(Method)
        if caller.is_direct_by_default() and not needs_direct:
            # The stock row is then the same.
            self.methods.remove(Method.DIRECT)
        self.turns: list[Turn] = []
        #: Why a method that applies has no row.
        self.skipped: dict[str, str] = {}

    def fill(self, start: Callable[[Method], Child]) -> None:
        while len(self.turns) < len(self.methods):
            method = self.methods[len(self.turns)]
            try:
                self._engines.append(start(method))
                first = self.turns[0].row if self.turns else None
                self.turns.append(Turn(method, self._engines[-1], self._tokens, first))
            except ChildError as error:
                if self._needs_direct or not method.is_direct:
                    raise
                self.skipped[method.value] = str(error)
                self.methods.remove(method)
                # It may be awake, and hold the device that the others need.
                if len(self._engines) > len(self.turns):
                    self._engines.pop().close()
            if method is Method.LEVEL_1 and not self.turns[0].facts.has_drafter:
                self.methods.remove(Method.DRAFT_KEPT)

    def close(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda engine: engine.close(), self._engines))
