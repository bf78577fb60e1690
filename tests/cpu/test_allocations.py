"""What belongs to a pool is decided by when it was allocated, and not by what holds it."""

import torch
from fastreload.cpu import allocations


def test_only_device_memory_that_was_made_inside_and_lives_on_is_recorded():
    earlier = torch.ones(8)
    with allocations.recorded() as storages:
        hidden = (lambda tensor: lambda: tensor)(torch.ones(3))
        parameter = torch.nn.Parameter(torch.ones(5))
        others = [
            earlier[2:],
            parameter[1:],
            torch.ones(0),
            torch.ones(7, device="meta"),
            torch.frombuffer(bytearray(44), dtype=torch.uint8),
        ]
        garbage = [torch.ones(9)]
        garbage.append(garbage)
        del garbage
    assert sorted(storage.data_ptr() for storage in storages) == sorted(
        [hidden().data_ptr(), parameter.data_ptr()]
    )
    del others
