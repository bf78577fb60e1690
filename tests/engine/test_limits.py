"""Only the ranks on this host share its cores and its page cache."""

from types import SimpleNamespace

import pytest
from fastreload import machine
from fastreload.engine.loader import limits_of
from fastreload.options import Options
from vllm.config import ParallelConfig


def local_ranks(parallel):
    return limits_of(Options(), SimpleNamespace(parallel_config=parallel)).local_ranks


@pytest.mark.parametrize(("gpus", "expected"), [(0, 6), (8, 6), (4, 4)])
def test_replicas_count_up_to_the_hosts_gpus_even_once_they_are_independent(
    monkeypatch, gpus, expected
):
    monkeypatch.setattr(machine, "gpus", lambda: gpus)
    parallel = ParallelConfig(
        tensor_parallel_size=2,
        data_parallel_size=3,
        data_parallel_size_local=3,
        distributed_executor_backend="mp",
    )
    assert local_ranks(parallel) == expected
    parallel.reconfigure_for_independent_dp_rank()
    assert local_ranks(parallel) == expected


def test_torchrun_says_how_many_ranks_are_here(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    parallel = SimpleNamespace(distributed_executor_backend="external_launcher", local_world_size=8)
    assert local_ranks(parallel) == 2
