"""Digests, streams and replays on a real device."""

from itertools import islice

import pytest
import torch
from fastreload import Checkpoint
from fastreload.device import Limits, Use, choose
from fastreload.restore.snapshot import replay
from fastreload.restore.stream import Feed, stream
from restore import reference
from restore.reference import CHUNK, ODD_SIZES, unsigned
from restore.samples import (
    assorted,
    described,
    destroy,
    evict,
    noise,
    opened,
    overwrite,
    raw,
    write,
)
from restore.sleeping import snapshot, whole

TENSORS = dict(sorted(assorted().items()))
ALL = range(len(TENSORS))

each_staging = pytest.mark.parametrize("staging", [4096, 64 << 10, 64 << 20])


def fall_behind(where):
    """Keeps a GPU busy for some milliseconds, so that what is queued next runs late."""
    if where.type == "cuda":
        torch.cuda._sleep(5_000_000)


def test_digests_agree_with_the_reference(where):
    # Noise follows each, so that a read past its end shows.
    storages = [noise(size + 64, size).to(where)[:size] for size in [*ODD_SIZES, 2 * CHUNK + 12]]
    found = choose(where, Limits()).digests(storages)
    assert unsigned(found) == reference.digests(*map(raw, storages))


def test_offloaded_and_unaligned_storages_are_digested_too(where):
    storages = [noise(99, 1).to(where), noise(99, 2), noise(99, 3).to(where)[3:]]
    found = choose(where, Limits()).digests(storages)
    assert unsigned(found) == reference.digests(*map(raw, storages))


@each_staging
def test_a_checkpoint_streams_to_the_device(tmp_path, where, staging):
    path = write(tmp_path / "model.safetensors", TENSORS)
    tensors = dict(Checkpoint(path).stream(device=where, staging_bytes=staging))
    assert {tensor.device for tensor in tensors.values()} == {where}
    assert described(tensors) == described(TENSORS)


@each_staging
@pytest.mark.parametrize("use", Use)
@pytest.mark.parametrize("cached", [True, False])
def test_loaders_that_never_wait_get_the_right_bytes(tmp_path, where, staging, use, cached):
    catalog = opened(path := write(tmp_path / "model.safetensors", TENSORS))
    models = [{n: torch.zeros_like(t, device=where) for n, t in TENSORS.items()} for _ in range(2)]
    if not cached:
        evict(path)
    feeds = [Feed(catalog, ALL, use), Feed(catalog, ALL[::5], use)]
    with stream(feeds, choose(where, Limits(staging))) as streams:
        for model, pairs in zip(models, streams, strict=True):
            for name, tensor in pairs:
                fall_behind(where)
                model[name].copy_(tensor, non_blocking=True)
    assert list(map(described, models)) == [described(TENSORS)] * 2


def test_a_stream_that_is_left_early_does_not_harm_the_next(tmp_path, where):
    checkpoint = Checkpoint(write(tmp_path / "model.safetensors", TENSORS))
    for count in (1, 20, len(TENSORS)):
        tensors = dict(islice(checkpoint.stream(device=where, staging_bytes=64 << 10), count))
        assert described(tensors) == described(dict(islice(TENSORS.items(), count)))


@pytest.fixture
def models(tmp_path, where):
    """A target that its checkpoint holds but for one chunk, and a drafter with no checkpoint."""
    loaded = {"a": noise(5 * CHUNK + 3, 1), "b": noise(999, 2)}
    catalog = opened(write(tmp_path / "model.safetensors", loaded))
    target = {name: tensor.to(where) for name, tensor in loaded.items()}
    target["a"][CHUNK] += 1
    draft = {"c": noise(2 * CHUNK + 2, 3).to(where).view(torch.bfloat16)}
    draft["view of c"] = draft["c"][7:]
    device = choose(where, Limits())
    snapshots = [
        snapshot(target, device, tmp_path / "images", catalog, whole(loaded)),
        snapshot(draft, device, tmp_path / "images"),
    ]
    return target | draft, snapshots


@each_staging
@pytest.mark.parametrize("cached", [True, False])
def test_replay_puts_back_both_models(tmp_path, where, models, staging, cached):
    tensors, snapshots = models
    before = described(tensors)
    if not cached:
        evict(*tmp_path.rglob("*.safetensors"))
    fall_behind(where)
    destroy(tensors)
    assert replay(snapshots, choose(where, Limits(staging)))[0] == [None, None]
    assert described(tensors) == before


def test_replay_catches_one_flipped_bit(where, models):
    path = models[1][1].image.path
    overwrite(path, 5000, bytes([path.read_bytes()[5000] ^ 1]))
    target, draft = replay(models[1], choose(where, Limits())).problems
    assert target is None
    assert path.name in draft
