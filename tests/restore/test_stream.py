"""Each model is offered every tensor, whatever was read ahead for whom."""

import os
from itertools import islice
from pathlib import Path

import pytest
import torch
from fastreload import CheckpointError
from fastreload.device import Use
from fastreload.device.cuda import Cuda
from fastreload.restore.stream import Feed, stream
from restore.samples import HARMLESS, assorted, described, evict, noise, opened, overwrite, write

TENSORS = dict(sorted(assorted().items()))
ALL = range(len(TENSORS))


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.safetensors", TENSORS)


@pytest.fixture(params=[Use.COPY, Use.SLICE])
def use(request):
    return request.param


def load(pairs, device):
    """Copies each tensor and waits for the copy, as vLLM's loaders do."""
    loaded = {}
    for name, tensor in pairs:
        if isinstance(device, Cuda):
            device._runtime.computed().synchronize()
        loaded |= described({name: tensor})
    return loaded


@pytest.mark.parametrize(
    "reads",
    [[ALL], [()], [ALL[::2], ALL[1::2]], [ALL, ALL], [ALL[:30], ALL[20:], ALL[::3]], [(), ALL]],
    ids=["right", "none", "split", "same", "overlapping", "second only"],
)
@pytest.mark.parametrize("cached", [True, False])
def test_a_wrong_guess_of_what_is_read_gives_the_same_tensors(path, device, use, reads, cached):
    catalog = opened(path)
    if not cached:
        evict(path)
    with stream([Feed(catalog, numbers, use) for numbers in reads], device) as streams:
        loaded = [load(pairs, device) for pairs in streams]
    assert loaded == [described(TENSORS)] * len(reads)


@pytest.mark.parametrize("models", [2, 3])
def test_a_tensor_that_several_models_need_is_read_once(tmp_path, device, models):
    tensors = {"shared": noise(5000)}
    catalog = opened(path := write(tmp_path / "model.safetensors", tensors))
    feeds = [Feed(catalog, [0], Use.KEEP) for _ in range(models)]
    with pytest.raises(CheckpointError), stream(feeds, device) as streams:
        loaded = [load(streams[0], device)]
        # From here on, a second read would show.
        overwrite(path, path.stat().st_size - 5000, bytes(5001))
        loaded += [load(pairs, device) for pairs in streams[1:]]
    assert loaded == [described(tensors)] * models
    assert [feed.bytes_read for feed in feeds] == [5000] + [0] * (models - 1)


@pytest.mark.parametrize("reads", [ALL, ()], ids=["read ahead", "not read ahead"])
def test_a_loader_that_edits_its_tensors_harms_neither_the_drafter_nor_the_file(path, host, reads):
    catalog, saved = opened(path), path.read_bytes()
    with stream([Feed(catalog, reads), Feed(catalog, reads)], host) as [target, draft]:
        for _, tensor in target:
            tensor.reshape(-1).view(torch.uint8).zero_()
        assert load(draft, host) == described(TENSORS)
    assert path.read_bytes() == saved


def test_a_target_that_stops_early_does_not_starve_the_drafter(path, device, use):
    catalog = opened(path)
    with stream([Feed(catalog, ALL, use), Feed(catalog, ALL, use)], device) as [target, draft]:
        load(islice(target, 5), device)
        assert load(draft, device) == described(TENSORS)


def test_a_drafter_with_a_checkpoint_of_its_own_gets_its_own_tensors(tmp_path, path, device, use):
    own = dict(sorted(assorted(seed=100).items()))
    paths = [path, write(tmp_path / "draft.safetensors", own)]
    with stream([Feed(opened(each), ALL, use) for each in paths], device) as streams:
        assert [load(pairs, device) for pairs in streams] == [described(TENSORS), described(own)]


@pytest.mark.parametrize("reads", [ALL, ()], ids=["read ahead", "not read ahead"])
def test_a_file_cut_short_under_a_loader_is_an_error(path, device, use, reads):
    feed = Feed(opened(path), reads, use)
    with pytest.raises(CheckpointError, match=path.name), stream([feed], device) as [pairs]:
        next(pairs)
        os.truncate(path, 5000)
        load(pairs, device)


def test_a_loaders_own_error_comes_through(path, device, use):
    feed = Feed(opened(path), ALL, use)
    with pytest.raises(KeyError, match="scalar"), stream([feed], device) as [pairs]:
        raise KeyError(next(pairs)[0])


@pytest.mark.parametrize("change", HARMLESS)
def test_an_open_file_is_streamed_whatever_became_of_its_name(path, device, use, change):
    catalog = opened(path)
    change(path)
    assert catalog.core.may_be_intact()
    with stream([Feed(catalog, ALL[::2], use)], device) as [pairs]:
        assert load(pairs, device) == described(TENSORS)


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_file_rewritten_in_another_order_is_not_read_as_before(tmp_path, host, keeps_time):
    tensors = {"a": noise(100, 1), "b": noise(100, 2)}
    os.utime(path := write(tmp_path / "model.safetensors", tensors), (0, 0))
    catalog = opened(path)
    while catalog.core.is_intact():
        write(path, dict(reversed(tensors.items())))
        if keeps_time:
            os.utime(path, (0, 0))
    assert catalog.core.may_be_intact() == keeps_time
    with pytest.raises(CheckpointError, match="changed"), stream([Feed(catalog, [0])], host) as [p]:
        load(p, host)


def test_a_rewrite_during_the_stream_is_caught_though_it_keeps_the_time(path, device, use):
    os.utime(path, (0, 0))
    feed = Feed(opened(path), ALL, use)
    with pytest.raises(CheckpointError, match="changed"), stream([feed], device) as [pairs]:
        next(pairs)
        while feed.catalog.core.is_intact():
            overwrite(path, path.stat().st_size - 4, b"late")
            os.utime(path, (0, 0))
        load(pairs, device)


@pytest.mark.parametrize("cached", [True, False])
def test_a_model_that_keeps_every_tensor_gets_no_copy_beyond_the_staging(tmp_path, device, cached):
    tensors = {f"{number:03}": noise(6000, number) for number in range(200)}
    catalog = opened(path := write(tmp_path / "model.safetensors", tensors))
    if not cached:
        evict(path)
    with stream([Feed(catalog, range(200))], device) as [pairs]:
        kept = dict(pairs)
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    lent = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in maps]
    copied = [t for t in kept.values() if not any(t.data_ptr() in pages for pages in lent)]
    assert sum(tensor.nbytes for tensor in copied) <= device.limits.staging_bytes
    assert described(kept) == described(tensors)


@pytest.mark.parametrize("cached", [True, False])
def test_ranks_that_take_slices_get_the_files_own_pages_and_no_copy(tmp_path, device, cached):
    path = write(tmp_path / "model.safetensors", {"a": noise(5000)})
    device.limits.local_ranks, catalog = 2, opened(path)
    if not cached:
        evict(path)
    with stream([Feed(catalog, [0], Use.SLICE)], device) as [pairs]:
        _, tensor = next(pairs)
        maps = Path("/proc/self/maps").read_text().splitlines()
        spans = [line.split()[0].split("-") for line in maps if line.endswith(str(path))]
        assert any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)
        assert torch.equal(tensor, noise(5000))
