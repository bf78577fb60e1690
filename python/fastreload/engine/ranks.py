"""Keeps an engine's ranks in step. Every rank must make the same calls here, in order."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm.distributed import parallel_state
from vllm.logger import init_logger

from fastreload.errors import Error, sentence

logger = init_logger("vllm.fastreload")

T = TypeVar("T")


class Agreed(Error):
    """A failure that every rank knows of and raises at the same point."""


class Ranks:
    def __init__(self, vllm_config: Any) -> None:
        groups = (
            parallel_state.get_tp_group(),
            parallel_state.get_pcp_group(),
            parallel_state.get_pp_group(),
        )
        self._groups = [group for group in groups if group.world_size > 1]
        #: Only an MoE model's engines are in one. They pause and resume together.
        self._engines = parallel_state.get_dp_group()
        launcher = vllm_config.parallel_config.distributed_executor_backend
        #: vLLM stops reading replies at the first exception, so only the last rank may raise.
        #: Under an external launcher, each rank has a caller of its own.
        self.may_raise = launcher == "external_launcher" or all(g.is_last_rank for g in groups)

    def gather(self, value: T, across_engines: bool = False) -> list[T]:
        """Every rank's value, in the same order on all.

        `across_engines` takes in the data-parallel group, whose engines must all be paused.
        """
        values, is_wider = [value], across_engines and self._engines.world_size > 1
        for group in [*self._groups, self._engines] if is_wider else self._groups:
            lists: list[list[T]] = [[] for _ in range(group.world_size)]
            torch.distributed.all_gather_object(lists, values, group=group.cpu_group)
            values = [value for theirs in lists for value in theirs]
        return values

    def union(self, values: list[str]) -> set[str]:
        return set().union(*self.gather(values))

    def together(self, step: Callable[[], T], across_engines: bool = False) -> T:
        """Run `step`, and raise `Agreed` on every rank if it failed on any."""
        problem = None
        try:
            result = step()
        except Exception as error:
            problem = sentence(error)
            if not isinstance(error, Error):
                logger.exception("fastreload met an unexpected error.")
        problems = self.gather(problem, across_engines)
        for rank, first in enumerate(problems):
            if first:
                raise Agreed(first if len(set(problems)) == 1 else f"On rank {rank}: {first}")
        return result
