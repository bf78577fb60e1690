"""Slices of columns and interleaved rows come from the checkpoint, with no image."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from fastreload import CheckpointError, _core
from fastreload.bench import machine
from fastreload.device import Limits, memory
from fastreload.device.host import Host
from fastreload.restore.hints import rows_of
from fastreload.restore.snapshot import replay
from fastreload.restore.trace import trace
from restore.reference import CHUNK, gathered, held
from restore.samples import destroy, evict, noise, opened, raw, write
from restore.sleeping import snapshot


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("strided") / "a", {"a": noise(12 << 20)}, padding=3)


def drawn_pieces(rng):
    """Groups of pieces that take turns to fill a range, a few of them flawed, and the size."""
    pieces, size = [], 0
    for _ in range(rng.randint(1, 4)):
        width = rng.choice([rng.randint(1, 300), 4096, rng.randint(1, 2 * CHUNK)])
        # Whole rows of the digest are copied in a way of their own, if their place is aligned too.
        width += -width % 128 if rng.random() < 0.75 else 0
        turns, rows = rng.randint(1, 3), rng.randint(1, min(3 * CHUNK // width, 700))
        file_step = rng.choice([width, 2 * width, (10 << 20) // rows])
        for turn in range(turns):
            at, flaw = size + turn * width, rng.randrange(16)
            piece = (0, rng.randrange(1 << 20), 0, max(at - (flaw == 0), 0), width, rows)
            pieces += [(*piece, file_step, turns * width)] * {1: 0, 2: 2}.get(flaw, 1)
        size += turns * rows * width
    return pieces, size


@pytest.mark.parametrize("seed", range(24))
def test_any_strided_plan_equals_the_reference(source, device, host, seed):
    rng = random.Random(seed)
    pieces, size = drawn_pieces(rng)
    chunks = gathered(memoryview(source.read_bytes()), size, pieces)
    keep = [rng.random() < 0.8 for _ in chunks]
    chunks = [chunk if kept else None for chunk, kept in zip(chunks, keep, strict=True)]
    plan = _core.Plan(opened(source).core, [size], pieces).only(keep)
    assert plan.covered() == [chunk is not None for chunk in chunks]
    assert [plan.source(n) for n in range(len(keep))] == [c and str(source) for c in chunks]

    if seed % 3:
        evict(source)
    device.limits.local_ranks = 1 + seed % 2
    data, covered = torch.full((size,), 0xFF, dtype=torch.uint8), memory.covered(plan)
    [replayed] = device.replay([(plan, [data])])
    assert raw(data) == b"".join(chunk or b"\xff" * CHUNK for chunk in chunks)[:size]
    expected = host.digests([data])[covered].tolist()
    assert replayed.digests[covered].tolist() == expected
    assert memory.words(plan.digests(2))[covered].tolist() == expected


@pytest.mark.parametrize(
    "rows",
    [(0, 8, 8), (2, 7, 8), (2, 8, 7), (2, 8, 93), (2, 13 << 20, 8), (2**63 + 1, 8, 8)],
    ids=["none", "overlap in file", "overlap", "past storage", "past file", "overflow"],
)
def test_rows_that_do_not_fit_are_refused(source, rows):
    with pytest.raises(ValueError, match="lies outside"):
        _core.Plan(opened(source).core, [100], [(0, 0, 0, 0, 8, *rows)])


@pytest.mark.parametrize("seed", range(60))
def test_the_rows_of_a_copy_are_exactly_its_bytes(seed):
    rng = random.Random(seed)
    shape = [*(rng.randint(1, 4) for _ in range(rng.randint(0, 3))), rng.randint(2, 4)]
    order = rng.sample(range(len(shape)), len(shape))

    def view():
        whole = torch.empty([size + rng.choice([0, 0, 2]) for size in shape], dtype=torch.int16)
        whole.view(-1).copy_(torch.randperm(whole.numel(), generator=torch.manual_seed(seed)))
        return whole, whole[tuple(slice(-size, None) for size in shape)].permute(order)

    (tensor, source), (parameter, target) = view(), view()
    given, found = raw(tensor), bytearray(raw(parameter.fill_(-1)))
    for start, at, nbytes, count, tensor_step, step in rows_of(source, target):
        for row in range(count):
            found[at + row * step : at + row * step + nbytes] = given[start + row * tensor_step :][
                :nbytes
            ]
    target.copy_(source)
    assert found == raw(parameter)


EXPERTS, INNER, HIDDEN = 3, 384, 640


def load_experts(live, pairs, rank):
    """Takes this rank's half of each expert, from tensors of one expert or of all of them."""
    for name, tensor in pairs:
        kind, _, expert = name.partition(".")
        into = live["w2"] if kind == "down" else live["w13"].chunk(2, 1)[kind == "up"]
        part = tensor.chunk(2, -1 if kind == "down" else -2)[rank]
        (into[int(expert)] if expert else into).copy_(part)


def loaded_experts(folder, is_fused=False):
    shapes = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
    tensors = {
        kind: noise(2 * EXPERTS * INNER * HIDDEN, kind).view(torch.bfloat16).view(EXPERTS, *shape)
        for kind, shape in shapes.items()
    }
    if not is_fused:
        tensors = {f"{kind}.{n}": t[n] for kind, t in tensors.items() for n in range(EXPERTS)}
    catalog = opened(write(folder / "model.safetensors", tensors))
    live = {
        "w13": torch.empty(EXPERTS, INNER, HIDDEN, dtype=torch.bfloat16),
        "w2": torch.empty(EXPERTS, HIDDEN, INNER // 2, dtype=torch.bfloat16),
    }
    load_experts(live, tensors.items(), rank=1)
    stand_ins = {name: tensor.to("meta") for name, tensor in live.items()}
    return (
        live,
        catalog,
        trace(lambda p: load_experts(stand_ins, p, 1), catalog, stand_ins, ()).hints,
    )


@pytest.mark.parametrize("is_fused", [False, True], ids=["apart", "fused"])
@pytest.mark.parametrize("is_up_first", [False, True], ids=["gate first", "up first"])
@pytest.mark.parametrize("block", [1, 3, 32, 64, INNER // 2])
def test_sharded_and_interleaved_experts_need_no_image(
    tmp_path, host, block, is_up_first, is_fused
):
    live, catalog, hints = loaded_experts(tmp_path, is_fused)
    halves = [half.unflatten(1, (-1, block)) for half in live["w13"].chunk(2, 1)]
    live["w13"] = torch.stack(halves[::-1] if is_up_first else halves, 2).flatten(1, 3)
    taken, before = snapshot(live, host, tmp_path / "images", catalog, hints), held(live)
    assert taken.image is None
    assert taken.plan.piece_count <= 3 * EXPERTS
    for again in (taken, taken.reopened()):
        destroy(live)
        assert replay([again], host).problems == [None]
        assert held(live) == before


def test_a_guess_that_fits_only_the_first_expert_costs_an_image_and_no_wrong_byte(tmp_path, host):
    live, catalog, hints = loaded_experts(tmp_path)
    live["w13"][0] = live["w13"][0].roll(INNER // 2, 0)
    taken, before = snapshot(live, host, tmp_path / "images", catalog, hints), held(live)
    assert taken.image.plan.nbytes == live["w13"].nbytes - CHUNK
    destroy(live)
    assert replay([taken], host).problems == [None]
    assert held(live) == before


def columns(path, rank):
    """A plan for one half of each row, and memory for it."""
    catalog = opened(path)
    [entry] = catalog.entries
    piece = (0, entry.offset + 3072 * rank, 0, 0, 3072, entry.nbytes // 6144, 6144, 3072)
    size = entry.nbytes // 2
    return _core.Plan(catalog.core, [size], [piece]), [torch.empty(size, dtype=torch.uint8)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_file_that_was_cut_short_is_an_error(tmp_path, ranks):
    path = write(tmp_path / "a", {"a": noise(6144 * 200)})
    placed = columns(path, 0)
    os.truncate(path, 6144 * 190)
    with pytest.raises(CheckpointError, match="changed or became unreadable"):
        Host(Limits(local_ranks=ranks)).replay([placed])


def test_a_gather_leaves_nothing_mapped(source, host):
    placed = columns(source, 0)
    host.replay([placed])
    assert str(source) not in Path("/proc/self/maps").read_text()


def test_ranks_on_one_host_read_each_page_from_the_disk_once(source):
    device, placed = Host(Limits(local_ranks=2)), [columns(source, rank) for rank in (0, 1)]
    evict(source)
    if machine.cached_share([source]):
        pytest.skip("this file system keeps its files in memory")
    before = machine.disk_bytes(os.getpid())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda plan: device.replay([plan]), placed))
    assert machine.disk_bytes(os.getpid()) - before <= 1.1 * source.stat().st_size
