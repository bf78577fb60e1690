"""Weights survive a sleep that really gives their memory back."""

import pytest
import torch
from fastreload.device import Limits, choose
from fastreload.restore.snapshot import replay
from gpu import shapes
from gpu.model import Model
from gpu.pool import open_pool
from restore.sleeping import snapshot


def test_a_graph_captured_before_a_sleep_gives_the_same_output_after_it(tmp_path, where):
    with open_pool(where) as pool:
        model, device = (
            Model(shapes.layout("dense", 1 << 20)[0], pool.allocate),
            choose(where, Limits()),
        )
        model.reset()
        graph = pool.capture(model.forward)
        output, taken = graph(), snapshot(model.parameters, device, tmp_path)
        for _ in range(3):
            pool.unmap()
            pool.map()
            model.destroy()
            assert graph().isnan().all()
            assert replay([taken], device)[0] == [None]
            assert torch.equal(graph(), output)
            assert model.is_right()


def test_a_sleep_gives_the_devices_memory_back(cuda):
    with open_pool(cuda) as pool:
        before = torch.cuda.memory_allocated(cuda)
        weight = pool.allocate(256 << 20).fill_(1)
        assert torch.cuda.memory_allocated(cuda) == before, "torch has made a copy"
        awake = torch.cuda.mem_get_info(cuda)[0]
        pool.unmap()
        assert torch.cuda.mem_get_info(cuda)[0] - awake >= weight.nbytes


@pytest.mark.parametrize("kind", shapes.KINDS)
def test_the_benchmarks_check_sees_one_flipped_bit_at_either_end_of_a_weight(where, kind):
    with open_pool(where) as pool:
        model = Model(shapes.layout(kind, 1)[1], pool.allocate)
        model.reset()
        assert model.is_right()
        for parameter in model.parameters.values():
            for end in (0, -1):
                parameter.view(torch.int16)[end] ^= 1
                assert not model.is_right()
                parameter.view(torch.int16)[end] ^= 1
