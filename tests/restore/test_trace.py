"""A trace tells what a load would read and write, and writes nothing."""

import pytest
import torch
from fastreload import CheckpointError
from fastreload.restore.hints import Hint
from fastreload.restore.snapshot import replay
from fastreload.restore.trace import storage_key, trace
from restore.reference import held
from restore.samples import destroy, opened, write
from restore.sleeping import snapshot

TENSORS = {name: torch.arange(24.0).view(4, 6) + n for n, name in enumerate(["k", "q", "unused"])}
K, Q = 0, 1


@pytest.fixture
def catalog(tmp_path):
    return opened(write(tmp_path / "model.safetensors", TENSORS))


def watch(catalog, body, shape=(4, 6), dtype=torch.float32, live=()):
    """Rehearses `body(parameter, tensors by name)`."""
    parameter = torch.empty(shape, dtype=dtype, device="meta")
    keys = [storage_key(tensor) for tensor in live]
    return trace(lambda pairs: body(parameter, dict(pairs)), catalog, {"p": parameter}, keys)


def fuse(parameter, tensors):
    parameter[:4].copy_(tensors["q"])
    parameter.data[4:] = tensors["k"].narrow(0, 2, 2)


def test_fused_parts_and_row_slices_are_traced_to_their_bytes(catalog):
    found = watch(catalog, fuse, (6, 6))
    assert found.hints == [Hint("k", 48, "p", 96, 48), Hint("q", 0, "p", 0, 96)]
    assert (found.reads, found.written, found.sources) == ({K, Q}, {"p": 144}, {"p": {"k", "q"}})


def test_a_slice_of_columns_is_one_hint(catalog):
    found = watch(catalog, lambda p, tensors: p[:, :3].copy_(tensors["q"][:, 3:]), (4, 5))
    assert found.hints == [Hint("q", 12, "p", 0, 12, rows=4, tensor_step=24, parameter_step=20)]


def test_the_hints_let_a_replay_do_without_an_image(tmp_path, catalog, host):
    tensors = {"p": torch.empty(6, 6)}
    fuse(tensors["p"], TENSORS)
    hints, before = watch(catalog, fuse, (6, 6)).hints, held(tensors)
    taken = snapshot(tensors, host, tmp_path / "images", catalog, hints)
    destroy(tensors)
    assert (taken.image, replay([taken], host)[0]) == (None, [None])
    assert held(tensors) == before


@pytest.mark.parametrize(
    ("shape", "dtype", "change"),
    [
        ((4, 6), torch.int32, lambda q: q),
        ((6, 4), torch.float32, lambda q: q.t()),
        ((4, 6), torch.float32, lambda q: q[0]),
        ((4, 6), torch.float32, lambda q: q * 2),
    ],
    ids=["cast", "transposed", "broadcast", "computed"],
)
def test_bytes_that_change_on_the_way_are_read_but_give_no_hint(catalog, shape, dtype, change):
    found = watch(catalog, lambda p, tensors: p.copy_(change(tensors["q"])), shape, dtype)
    assert (found.hints, found.reads, found.written) == ([], {Q}, {"p": 4 * shape[0] * shape[1]})


def test_a_part_written_twice_does_not_stand_in_for_one_that_is_missing(catalog):
    def twice(parameter, tensors):
        for name in ("k", "q"):
            parameter[:4].copy_(tensors[name])

    assert watch(catalog, twice, (8, 6)).written == {"p": 96}


def test_a_change_of_shape_is_carried_out_and_is_no_write(catalog):
    def reshaping(parameter, tensors):
        parameter.data.t_()[:2].copy_(tensors["q"][:2])

    assert watch(catalog, reshaping, (6, 4)).written == {"p": 48}


@torch.library.custom_op("fastreload_tests::quantize", mutates_args=["scale"])
def quantize(weight: torch.Tensor, scale: torch.Tensor) -> None:
    scale.copy_(weight[0])


@pytest.mark.parametrize(
    "write_to",
    [
        lambda live, q: live.copy_(q[0]),
        lambda live, q: live[1:].add_(q[0, 1:]),
        lambda live, q: torch.mul(q[0], 2, out=live),
        lambda live, q: torch.max(q, 0, out=(live, torch.empty(6, dtype=torch.int64))),
        lambda live, q: torch._foreach_copy_([live], [q[0]]),
        lambda live, q: quantize(q, live),
    ],
    ids=["copy", "view", "out", "several outs", "list", "later argument"],
)
def test_live_memory_is_never_written(catalog, write_to):
    live = torch.zeros(6)
    found = watch(catalog, lambda _, tensors: write_to(live, tensors["q"]), live=[live])
    assert (live.tolist(), found.reads) == ([0] * 6, {Q})


def test_a_loader_that_edits_a_tensor_leaves_the_file_alone(tmp_path, catalog):
    saved = (tmp_path / "model.safetensors").read_bytes()
    assert watch(catalog, lambda p, tensors: p.copy_(tensors["q"].add_(1))).reads == {Q}
    assert (tmp_path / "model.safetensors").read_bytes() == saved


def test_a_wrong_shape_names_the_tensor_in_hand_and_not_the_last_one_given(catalog):
    def buffering(parameter, tensors):
        weight = tensors["k"]
        parameter.copy_(weight)

    with pytest.raises(CheckpointError, match=r"Tensor 'k' of '.*model.safetensors' does not fit"):
        watch(catalog, buffering, (4, 5))


def test_an_unknown_name_is_an_error_that_names_it(catalog):
    def load(pairs):
        for name, _ in pairs:
            {"k": 0, "q": 1}[name]

    with pytest.raises(CheckpointError, match=r"Tensor 'unused' of .*KeyError"):
        trace(load, catalog, {}, [])


@pytest.mark.parametrize(
    ("body", "is_plain"),
    [
        (lambda p, t: (p[:2].copy_(t["q"][:2]), p[2:].copy_(t["k"][:2])), True),
        (lambda p, t: (p[:2].copy_(t["q"][:2]), p[2:].fill_(0)), True),
        (lambda p, t: (p[:3].copy_(t["q"][:3]), p[2:].copy_(t["k"][:2])), False),
        (lambda p, t: (p.fill_(0), p[:2].copy_(t["q"][:2])), False),
        (lambda p, t: (p[:2].copy_(t["q"][:2]), p[2:].copy_(p[:2])), False),
        (lambda p, t: p.copy_(t["q"]).mul_(2), False),
        (lambda p, t: (p.copy_(t["q"]), t["q"].zero_()), False),
    ],
)
def test_a_load_is_plain_only_if_its_copies_could_run_in_any_order(catalog, body, is_plain):
    assert watch(catalog, body).is_plain is is_plain
