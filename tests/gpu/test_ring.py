"""The ring and an update between two processes, on the real driver."""

import warnings
from contextlib import ExitStack
from types import SimpleNamespace

import torch
from fastreload.device import Limits, choose
from fastreload.restore.snapshot import replay
from gpu import shapes
from gpu.model import Model
from gpu.pool import open_pool
from gpu.update import Update
from restore.samples import described, destroy, noise
from restore.sleeping import snapshot


def test_the_ring_writes_after_every_stream_and_also_to_host_memory(tmp_path, cuda):
    tensors = {"a": noise(70 << 20).to(cuda), "b": noise(999, 1), "c": noise(5, 2).to(cuda)}
    device, before = choose(cuda, Limits()), described(tensors)
    taken = snapshot(tensors, device, tmp_path)
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream(cuda)):
            torch.cuda._sleep(50_000_000)
            destroy(tensors)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert replay([taken], device).problems == [None]
        assert described(tensors) == before
        assert 0 < device.ring_bytes <= 64 << 20


def test_another_process_updates_a_model_through_the_gpu(cuda):
    with open_pool(cuda) as pool, ExitStack() as stack:
        models = [Model(parts, pool.allocate) for parts in shapes.layout("dense", 600 << 20)]
        update = Update(SimpleNamespace(pool=pool, models=models), stack, 600 << 20, by_gpu=True)
        for _ in range(2):
            update.save()
            for model in models:
                model.destroy()
            update.restore()  # It raises if any tensor comes through host memory.
            assert all(model.is_right() for model in models)
