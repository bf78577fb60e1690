"""What the platform decides before an engine starts."""

import os
from types import SimpleNamespace

import torch
from fastreload.cpu import inspection, kv_cache


def model(length, layers=30):
    return SimpleNamespace(
        max_model_len=length,
        dtype=torch.bfloat16,
        get_total_num_hidden_layers=lambda: layers,
        get_num_kv_heads=lambda parallel: 3,
        get_head_size=lambda: 64,
    )


def cache_bytes(target, drafter=None):
    speculative = drafter and SimpleNamespace(draft_model_config=drafter, draft_parallel_config=0)
    config = SimpleNamespace(model_config=target, speculative_config=speculative, parallel_config=0)
    return kv_cache.default_bytes(config)


def test_the_kv_cache_holds_the_longest_request_of_target_and_drafter():
    per_layer = 8192 * 2 * 3 * 64 * 2
    assert 30 * per_layer < cache_bytes(model(8192)) < 32 * per_layer
    assert 40 * per_layer < cache_bytes(model(8192), model(8192, layers=10)) < 42 * per_layer


def test_the_kv_cache_is_neither_tiny_nor_most_of_the_host():
    assert cache_bytes(model(16)) == 64 << 20
    assert cache_bytes(model(1 << 40)) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_an_inspection_runs_apart_and_falls_back_when_its_fork_fails():
    assert inspection.run_in_fork(os.getppid, otherwise=lambda call: None) == os.getpid()
    assert inspection.run_in_fork(lambda: 1 / 0, otherwise=lambda call: "stock") == "stock"
