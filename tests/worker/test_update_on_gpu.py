"""An update from another process's GPU, with torch's CUDA calls faked over host memory."""

import inspect
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import fastreload
import pytest
import torch
from fastreload.client import update
from fastreload.device import ipc
from fastreload.restore import shared
from torch.multiprocessing import reductions
from worker.model import tensors

SIGNATURE = inspect.signature(reductions.rebuild_cuda_tensor)


class FakeIpc:
    """Readers see what the trainer wrote only once it has synchronized."""

    def __init__(self):
        self.fault, self.unreleased, self.exports = None, set(), 0
        self.written = self.seen = None

    def reduce(self, data):
        if self.fault == "export" and self.exports:
            raise RuntimeError("cannot export")
        if data is not self.written:
            self.written, self.seen = data, data.clone()
        self.exports += 1
        self.unreleased.add(self.exports)
        head = (torch.Tensor, data.shape, (1,), 0, torch.TypedStorage, torch.uint8, 5)
        return None, (*head, b"memory", len(data), 0, False, b"counter", self.exports, b"", True)

    def rebuild(self, *arguments):
        given = SIGNATURE.bind(*arguments).arguments
        assert (given["storage_device"], given["storage_handle"]) == (0, b"memory")
        is_second = given["ref_counter_offset"] == 2
        if self.fault == "open" and is_second:
            raise RuntimeError("cannot open")
        self.unreleased.remove(given["ref_counter_offset"])
        return self.seen * 0 if self.fault == "wrong bytes" and is_second else self.seen

    def synchronize(self, _):
        if self.written is not None:
            self.seen.copy_(self.written)

    def release(self, _, offset, device):
        self.unreleased.remove(offset)

    def uuid(self, index):
        """The trainer's device has no index here, and is the workers' second."""
        return "theirs" if index is None or (index == 1 and self.fault != "hidden") else "ours"


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeIpc()
    cuda = mock.Mock(torch.cuda, synchronize=fake.synchronize, device=lambda _: nullcontext())
    cuda.current_device.return_value, cuda.device_count.return_value = 0, 2
    cuda.can_device_access_peer = lambda *pair: pair == (0, 1) and fake.fault != "no peer"
    names = {name: getattr(torch, name) for name in ("empty", "tensor", "uint8", "Tensor")}
    storage = SimpleNamespace(_release_ipc_counter=fake.release)
    calls = SimpleNamespace(reduce_tensor=fake.reduce, rebuild_cuda_tensor=fake.rebuild)
    monkeypatch.setattr(ipc, "torch", SimpleNamespace(cuda=cuda, TypedStorage=storage, **names))
    monkeypatch.setattr(ipc, "reductions", calls)
    monkeypatch.setattr(ipc, "_uuid", fake.uuid)
    monkeypatch.setattr(ipc, "is_on_gpu", lambda _: True)
    monkeypatch.setattr(update, "shared", mock.Mock(shared, Shared=shared.Shared))
    fake.routes, read = set(), shared.Inbox.tensor

    def tensor(inbox, entry, on_gpu):
        fake.routes.add(on_gpu)
        return read(inbox, entry, on_gpu)

    monkeypatch.setattr(shared.Inbox, "tensor", tensor)
    return fake


@pytest.mark.parametrize("staging_bytes", [48, 4096])
def test_tensors_on_a_gpu_stay_there(start, gpu, staging_bytes):
    engine = start(2, staging_bytes=staging_bytes)
    fastreload.update(engine, tensors(1))
    assert engine.serves(1) and not gpu.unreleased
    assert True in gpu.routes and len(gpu.written) == staging_bytes
    assert gpu.routes == {True} or staging_bytes == 48


@pytest.mark.parametrize("fault", ["export", "open", "wrong bytes", "hidden", "no peer"])
def test_host_memory_serves_if_any_rank_cannot_read_the_buffer(start, gpu, fault):
    engine, gpu.fault = start(2), fault
    fastreload.update(engine, tensors(1))
    assert engine.serves(1) and gpu.routes == {False}
    assert gpu.exports <= 2 and not gpu.unreleased
