"""The ranks' agreement. Every rank must make the same calls here, in the same order."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from fastreload.errors import Error, on_rank, sentence
from fastreload.worker.engine import Engine

logger = logging.getLogger("vllm.fastreload")

T = TypeVar("T")


class Agreed(Error):
    """A failure that every rank knows of, and raises at the same point."""


class Ranks:
    """`across_engines` takes in an MoE model's data-parallel engines, which must be paused."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def gather(self, value: T, *, across_engines: bool = False) -> list[T]:
        return self._engine.gather(value, across_engines)

    def union(self, values: Iterable[T]) -> set[T]:
        return set().union(*self.gather(list(values)))

    def each(self, step: Callable[[T], object], items: Iterable[T]) -> None:
        """Run `step` on each of this rank's items, as one step of `together`."""
        self.together(lambda: list(map(step, items)))

    def with_engines(self, step: Callable[[], T], across_engines: bool = True) -> T:
        """Run a step on which this engine's ranks agree by themselves, and tell the others."""
        if across_engines and self._engine.layout["data"] > 1:
            return self.together(step, across_engines=True)
        return step()

    def together(
        self, step: Callable[[], T], *, call: object = None, across_engines: bool = False
    ) -> T:
        """Run `step`, raise `Agreed` on every rank if it failed on any, and return its result."""
        own: list[T] = []
        self.vote(lambda: own.append(step()), call=call, across_engines=across_engines)
        return own[0]

    def vote(
        self, step: Callable[[], T], *, call: object = None, across_engines: bool = False
    ) -> list[T]:
        """Do as `together`, but return every rank's result.

        Under an external launcher each rank has a caller of its own. So the ranks must also
        agree on `call`, and a Ctrl-C on one of them interrupts all.
        """
        result, problem, is_interrupted = None, None, False
        try:
            result = step()
        except (Exception, KeyboardInterrupt) as error:
            problem, is_interrupted = sentence(error), isinstance(error, KeyboardInterrupt)
            if not (is_interrupted or isinstance(error, Error)):
                logger.exception("fastreload met an unexpected error.")
        votes = self.gather((result, problem, is_interrupted, call), across_engines=across_engines)
        results, problems, interruptions, calls = zip(*votes, strict=True)
        if any(interruptions):
            raise KeyboardInterrupt
        for rank, first in enumerate(problems):
            if first is not None:
                raise Agreed(on_rank(rank, problems) + first)
        if any(other != call for other in calls):
            raise Agreed(f"The ranks were given different calls, {list(calls)}; give all the same.")
        return list(results)
