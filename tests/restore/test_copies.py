"""A load's copies, made by the core, leave the bytes that torch's would, with their digests."""

import threading

import pytest
import torch
from fastreload._core import CHUNK
from fastreload.device import memory
from fastreload.restore.copies import Copies
from fastreload.restore.storages import Storages

ROWS, COLUMNS = 6, CHUNK // 8
SOURCE = torch.randn(ROWS, 2 * COLUMNS, generator=torch.Generator().manual_seed(0))
WHOLE = SOURCE[:, :COLUMNS].contiguous()


def load(body, steady, process=lambda _: None):
    """Returns the parameter, once its digests have been found right."""
    parameter = torch.zeros(ROWS, COLUMNS)
    storages = Storages([("p", parameter)])
    copies = Copies(storages, [0], threads=2)
    with copies.taking():
        body(parameter)
    process(parameter)
    assert torch.equal(copies.digests(steady), memory.digests(storages.data, 1))
    return parameter


@pytest.mark.parametrize("steady", [(), (0,)], ids=["first load", "later load"])
@pytest.mark.parametrize(
    "body",
    [
        lambda p: p.copy_(WHOLE),
        lambda p: p.copy_(WHOLE, non_blocking=True),
        lambda p: p.copy_(SOURCE[:, COLUMNS:]),
        lambda p: p.copy_(SOURCE[:, ::2]),
        lambda p: p.copy_(WHOLE[0]),
        lambda p: p.copy_(WHOLE[:1].expand(ROWS, -1)),
        lambda p: p.copy_(WHOLE.bfloat16()),
        lambda p: p.copy_(WHOLE._neg_view()),
        lambda p: p.copy_(WHOLE.view(COLUMNS, ROWS).t()),
        lambda p: p.t().copy_(WHOLE.view(COLUMNS, ROWS)),
        lambda p: p.copy_(2.0),
        lambda p: p[:, 5:].copy_(WHOLE[:, :-5]),
        lambda p: (p[3:].copy_(WHOLE[:3]), p[:3].copy_(WHOLE[3:].half())),
        lambda p: (p[:3].copy_(WHOLE[3:]), p[3:].fill_(1)),
        lambda p: [row.copy_(given.clone()) for row, given in zip(p, WHOLE, strict=True)],
    ],
)
def test_any_copy_gives_what_torchs_does(body, steady):
    body(wanted := torch.zeros(ROWS, COLUMNS))
    assert torch.equal(load(body, set(steady)), wanted)


def test_a_storage_is_trusted_only_once_processing_has_left_it_alone():
    steady = set()
    for _ in range(2):
        load(lambda p: p.copy_(WHOLE), steady, process=lambda p: p[-1, -1].neg_())
        assert not steady
    load(lambda p: p.copy_(WHOLE), steady)
    assert steady == {0}


def test_torch_has_its_method_back_after_a_failure_and_in_other_threads():
    stock, parameter = torch.Tensor.copy_, torch.zeros(ROWS, COLUMNS)
    with pytest.raises(KeyError), Copies(Storages([("p", parameter)]), [0], threads=1).taking():
        # With one thread, the core copies nothing before the block ends.
        parameter[0].copy_(WHOLE[0])
        other = threading.Thread(target=lambda: parameter[1].copy_(WHOLE[1]))
        other.start()
        other.join()
        assert not parameter[0].any() and torch.equal(parameter[1], WHOLE[1])
        raise KeyError
    assert torch.Tensor.copy_ is stock and torch.equal(parameter[:2], WHOLE[:2])
