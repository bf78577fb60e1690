"""Replay puts back every byte, at the same address, from wherever the bytes are kept."""

import random
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from fastreload.device import Limits
from fastreload.device.cuda import Cuda
from fastreload.device.host import Host
from fastreload.restore.hints import Hint
from fastreload.restore.snapshot import replay, restore
from fastreload.restore.storages import Storages
from hypothesis import given, settings
from hypothesis import strategies as st
from restore.late import LateRuntime
from restore.reference import CHUNK, held
from restore.samples import destroy, evict, noise, opened, overwrite, write
from restore.sleeping import again, snapshot, whole

near_a_boundary = st.builds(
    lambda chunks, off: max(chunks * CHUNK + off, 1), st.integers(0, 3), st.integers(-9, 9)
)
places = near_a_boundary | st.integers(1, 3 * CHUNK)
storage_shapes = st.tuples(places, st.lists(places, max_size=3))
#: How a piece's hint, or the file behind it, departs from the truth.
FLAWS = ["absent", "shifted", "long", "doubled", "no tensor", "no parameter", "other bytes"]
models = st.tuples(
    st.lists(storage_shapes, min_size=1, max_size=4),
    st.sampled_from(["no checkpoint", "true hints", "some wrong hints"]),
    st.integers(0, 2**32),
)


def build(folder, shapes, hinted, seed):
    """Tensors with ties and views, and a checkpoint that holds their bytes in pieces."""
    rng, tensors, pieces, hints = random.Random(seed), {}, [], []
    for number, (size, cuts) in enumerate(shapes):
        data, name = noise(size, rng.random()), f"w{number}"
        edges = sorted({0, size, *(cut for cut in cuts if cut < size)})
        # Only views may have a name, and the bytes between them count all the same.
        tensors[f"{name}.strided"] = data[: size // 2 * 2 : 2] if size > 1 else data
        if rng.random() < 0.5:
            tensors[name] = tensors[f"{name}.tied"] = data
        for start, end in pairwise(edges):
            part, lead = f"{name}.{start}", rng.choice([0, 0, 5])
            view = data[start:end]
            is_wide = start % 2 == end % 2 == 0
            tensors[part] = view.view(torch.bfloat16) if is_wide else view
            flaw = hinted == "some wrong hints" and rng.random() < 0.5 and rng.choice(FLAWS)
            stored = noise(end - start, rng.random()) if flaw == "other bytes" else view
            pieces.append((part, torch.cat([noise(lead), stored, noise(2)])))
            hint = Hint(part, lead, part, 0, end - start)
            hints += {
                "absent": [],
                "shifted": [hint._replace(tensor_start=lead + 1)],
                "long": [hint._replace(nbytes=hint.nbytes + rng.choice([1, CHUNK]))],
                "doubled": [hint, hint._replace(tensor_start=lead + 2)],
                "no tensor": [hint._replace(tensor="gone")],
                "no parameter": [hint._replace(parameter="gone")],
            }.get(flaw, [hint])
    if hinted == "no checkpoint":
        return tensors, None, []
    rng.shuffle(pieces)
    folder.mkdir()
    for shard, some in enumerate((pieces[::2], pieces[1::2])):
        if some:
            write(folder / f"{shard}.safetensors", dict(some), padding=rng.randrange(8))
    return tensors, opened(folder), hints


@pytest.mark.parametrize("on_gpu", [False, True], ids=["host", "late-gpu"])
@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    models=st.lists(models, min_size=1, max_size=2),
    cached=st.booleans(),
    staging_bytes=st.sampled_from([40_000, 300_000, 64 << 20]),
)
def test_replay_equals_a_plain_restore(on_gpu, models, cached, staging_bytes):
    limits, runtime = Limits(staging_bytes), LateRuntime()
    device = Cuda(limits, runtime) if on_gpu else Host(limits)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        built = [build(folder / str(n), *model) for n, model in enumerate(models)]
        before = [held(tensors) for tensors, *_ in built]
        snapshots = [snapshot(t, device, folder / "images", *rest) for t, *rest in built]
        for tensors, *_ in built:
            destroy(tensors)
        if not cached:
            evict(*folder.glob("*/*.safetensors"))
        problems = replay(snapshots, device).problems
    assert problems == [None] * len(models)
    assert [held(tensors) for tensors, *_ in built] == before
    for (_, hinted, _), taken in zip(models, snapshots, strict=True):
        assert hinted != "true hints" or taken.image is None
    runtime.check_left_clean()


def test_the_image_holds_only_the_chunks_that_the_checkpoint_lacks(tmp_path, host):
    tensors = {"a": noise(3 * CHUNK, 1), "b": noise(100, 2)}
    catalog = opened(write(tmp_path / "model.safetensors", tensors))
    tensors["a"][CHUNK + 5] ^= 1
    taken = snapshot(tensors, host, tmp_path / "images", catalog, whole(tensors))
    assert [(e.name, e.nbytes) for e in taken.image.catalog.entries] == [(f"a@{CHUNK}", CHUNK)]


def test_storages_that_someone_has_written_are_left_alone(tmp_path, device):
    tensors = {"frozen": noise(CHUNK + 1, 1), "trained": noise(CHUNK + 1, 2)}
    taken, frozen = snapshot(tensors, device, tmp_path), held(tensors)["frozen"]
    destroy(tensors)
    tensors["trained"].fill_(7)
    assert replay([taken.without([1])], device)[0] == [None]
    assert held(tensors)["frozen"] == frozen
    assert tensors["trained"].unique().tolist() == [7]


def test_a_shorter_alias_at_the_same_address_does_not_hide_the_rest(tmp_path, device):
    data = noise(1000)
    tensors = {"alias": torch.from_dlpack(data[:10]), "whole": data}
    taken, before = snapshot(tensors, device, tmp_path), held(tensors)
    destroy(tensors)
    assert replay([taken], device)[0] == [None]
    assert held(tensors) == before


def test_weights_made_in_inference_mode_are_replayed_outside_it(tmp_path, device):
    with torch.inference_mode():
        tensors = {"a": noise(1000)}
        taken, before = snapshot(tensors, device, tmp_path), held(tensors)
    # Through torch, as a GPU's copies are.
    taken.storages.data[0].fill_(0xFF)
    assert replay([taken], device)[0] == [None]
    assert held(tensors) == before


def test_borrowed_empty_and_meta_tensors_are_no_storages():
    own, borrowed = noise(8), noise(8)
    tensors = {"e": torch.empty(0), "m": torch.empty(3, device="meta"), "b": borrowed[2:], "o": own}
    assert Storages(tensors.items(), without=[borrowed.data_ptr()]).names == [["o"]]


def test_a_later_sleep_with_the_same_weights_saves_nothing(tmp_path, host):
    first = snapshot({"a": noise(1000)}, host, tmp_path)
    assert again(first, host, tmp_path) is first


def test_a_later_sleep_does_not_rely_on_a_checkpoint_that_was_rewritten(tmp_path, host):
    tensors = {"a": noise(1000)}
    path = write(tmp_path / "model.safetensors", tensors)
    first = snapshot(tensors, host, tmp_path / "images", opened(path), whole(tensors))
    write(path, {"a": noise(1000, 1)}, padding=1)
    later, before = again(first, host, tmp_path / "images"), held(tensors)
    destroy(tensors)
    assert replay([later], host)[0] == [None]
    assert held(tensors) == before


@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_a_later_sleep_replaces_an_image_that_was_harmed(tmp_path, host, harm):
    tensors = {"a": noise(1000)}
    first = snapshot(tensors, host, tmp_path)
    saved = first.image.path.read_bytes()
    if harm == "deleted":
        first.image.path.unlink()
    else:
        overwrite(first.image.path, len(saved) - 1, b"xx")
    assert again(first, host, tmp_path).image.path.read_bytes() == saved


def test_skipped_storages_are_neither_saved_nor_put_back(tmp_path, device):
    tensors = {"on the host": noise(CHUNK + 1, 1), "a": noise(100, 2)}
    taken, before = snapshot(tensors, device, tmp_path, skipped=[0]), held(tensors)["a"]
    assert [entry.name for entry in taken.image.catalog.entries] == ["a@0"]
    assert again(taken, device, tmp_path).image.plan.nbytes == CHUNK + 101
    destroy(tensors)
    assert restore([taken], device)[:2] == ([None], 100)
    assert held(tensors)["a"] == before
    assert tensors["on the host"].unique().tolist() == [0xFF]


def test_only_a_plan_that_was_read_past_the_page_cache_is_cold(tmp_path, device):
    warm, cold = (snapshot({"a": noise(4 * CHUNK, seed)}, device, tmp_path) for seed in (1, 2))
    evict(cold.image.path)
    [(_, uncached_bytes)] = device.replay([(cold.plan, cold.storages.data)])
    if not uncached_bytes:
        pytest.skip("this file system has no direct reads")
    evict(cold.image.path)
    assert restore([warm, cold], device) == ([None, None], 8 * CHUNK, [cold.plan])
