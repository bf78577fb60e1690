"""What the fake device takes for granted about a real one."""

import pytest
import torch
from fastreload import _core
from fastreload.device import Limits, Use, choose, memory
from fastreload.device.runtime import Runtime
from restore.samples import noise, opened, write


@pytest.fixture
def staging():
    return _core.Staging(4 << 20)


def seen(staging):
    return memory.raw(staging.buffer(), 0, staging.size)


def test_staging_is_pinned_until_it_is_unpinned(cuda, staging):
    runtime = Runtime(cuda)
    assert runtime.pin(staging.address, staging.size)
    assert seen(staging).is_pinned()
    runtime.unpin(staging.address)
    assert not seen(staging).is_pinned()


def test_a_refusal_to_pin_does_not_fail_the_next_kernel(cuda, staging):
    runtime = Runtime(cuda)
    assert runtime.pin(staging.address, staging.size)
    assert not runtime.pin(staging.address, staging.size)
    runtime.unpin(staging.address)
    assert torch.ones(5, device=cuda).sum().item() == 5


def test_a_load_leaves_no_device_memory_reserved(tmp_path, cuda):
    catalog = opened(write(tmp_path / "model.safetensors", {"a": noise(30 << 20)}))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(cuda)
    with choose(cuda, Limits()).receive(catalog, [0], Use.COPY) as delivery:
        assert [tensor.device for tensor in delivery.tensors] == [cuda]
    assert torch.cuda.memory_reserved(cuda) == before
