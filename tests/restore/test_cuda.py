"""The order of reads, copies and frees on a GPU, against one that finishes its copies late."""

import os
import warnings
from itertools import islice

import pytest
import torch
from fastreload import CheckpointError
from fastreload.device import Limits, Use, memory
from fastreload.device.cuda import Cuda
from fastreload.restore.snapshot import replay
from restore.late import LateRuntime
from restore.reference import held
from restore.samples import assorted, described, destroy, evict, noise, opened, raw, write
from restore.sleeping import snapshot, whole

STAGING = 64 << 10
TENSORS = dict(sorted(assorted().items()))
#: Enough to go round the staging many times, and each small enough to be staged.
EVEN = {f"{number:03}": noise(6000, number) for number in range(200)}

each_use = pytest.mark.parametrize("use", Use)


@pytest.fixture
def runtime():
    runtime = LateRuntime()
    yield runtime
    runtime.check_left_clean()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def receive(device, path, use):
    catalog = opened(path)
    return device.receive(catalog, list(range(len(catalog.entries))), use)


def load(runtime, tensors):
    """Starts a copy of each tensor and lets it go at once, as a loader that never blocks would."""
    copies = []
    for tensor in tensors:
        copies.append(torch.zeros(tensor.shape, dtype=tensor.dtype))
        runtime.launch(copies[-1], tensor)
    return copies


def are(tensors, expected):
    return described(dict(zip(expected, tensors, strict=True))) == described(expected)


@each_use
@pytest.mark.parametrize("staging", [4096, STAGING, 64 << 20])
@pytest.mark.parametrize("layout", ["in order", "reversed and uncached"])
def test_tensors_of_any_size_and_alignment_arrive_whole(runtime, path, use, staging, layout):
    write(path, TENSORS if layout == "in order" else dict(reversed(TENSORS.items())))
    if layout != "in order":
        evict(path)
    with receive(Cuda(Limits(staging), runtime), path, use) as delivery:
        copies = load(runtime, delivery.tensors)
    assert are(copies, TENSORS)


@each_use
def test_staging_is_reused_but_never_before_its_copy_has_finished(runtime, path, use):
    with receive(Cuda(Limits(STAGING), runtime), write(path, EVEN), use) as delivery:
        copies = load(runtime, delivery.tensors)
    assert are(copies, EVEN)
    # It waited for room each time, and took no pageable memory instead.
    assert runtime.pinned_bytes_copied >= 200 * 6000
    assert runtime.most_pinned == STAGING


@each_use
@pytest.mark.parametrize("step", [1, 7], ids=["all", "some"])
def test_tensors_keep_their_bytes_for_as_long_as_they_are_held(runtime, path, use, step):
    with receive(Cuda(Limits(STAGING), runtime), write(path, TENSORS), use) as delivery:
        kept = list(islice(delivery.tensors, 0, None, step))
    del delivery
    assert are(kept, dict(list(TENSORS.items())[::step]))


@pytest.mark.parametrize(
    ("use", "free_bytes", "on_device"),
    [
        (Use.KEEP, 0, True),
        (Use.COPY, 1 << 30, True),
        (Use.COPY, STAGING, False),
        (Use.SLICE, 1 << 30, False),
    ],
)
def test_tensors_come_on_the_device_where_that_suits_and_fits(path, use, free_bytes, on_device):
    runtime = LateRuntime(free_bytes=free_bytes)
    with receive(Cuda(Limits(STAGING), runtime), write(path, EVEN), use) as delivery:
        kinds = {
            (isinstance(tensor, runtime.OnDevice), runtime.is_pinned(tensor.data_ptr()))
            for tensor in delivery.tensors
        }
    assert kinds == {(on_device, not on_device)}


def test_scratch_is_bounded_and_given_back_before_the_kv_cache_wakes(runtime, path):
    with receive(Cuda(Limits(STAGING), runtime), write(path, EVEN), Use.COPY) as delivery:
        load(runtime, delivery.tensors)
    assert 0 < runtime.most_scratch <= 3 * STAGING
    assert not runtime.holds_scratch


@pytest.mark.parametrize("step", [1, 3], ids=["all", "some"])
def test_a_model_that_keeps_its_tensors_does_not_fill_the_device(runtime, path, step):
    with receive(Cuda(Limits(STAGING), runtime), write(path, EVEN), Use.COPY) as delivery:
        copies = load(runtime, list(islice(delivery.tensors, 0, None, step)))
    assert are(copies, dict(list(EVEN.items())[::step]))
    assert 0 < runtime.most_scratch <= 3 * STAGING
    assert not runtime.holds_scratch


@each_use
@pytest.mark.parametrize("count", [0, 1, 30])
@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_leaving_early_finishes_the_copies_that_were_started(runtime, path, use, count, error):
    receiving, raised = receive(Cuda(Limits(STAGING), runtime), write(path, EVEN), use), None
    try:
        with receiving as delivery:
            copies = load(runtime, islice(delivery.tensors, count))
            if error:
                raise error
    except KeyboardInterrupt:
        raised = KeyboardInterrupt
    assert raised is error
    assert are(copies, dict(islice(EVEN.items(), count)))
    assert use is Use.KEEP or not runtime.holds_scratch


@each_use
def test_a_file_cut_short_is_an_error_after_only_right_tensors(runtime, path, use):
    copies = []
    with receive(Cuda(Limits(STAGING), runtime), write(path, EVEN), use) as delivery:
        copies += load(runtime, islice(delivery.tensors, 20))
        os.truncate(path, 500_000)
        with pytest.raises(CheckpointError, match=path.name):
            for tensor in delivery.tensors:
                copies += load(runtime, [tensor])
    assert are(copies, dict(islice(EVEN.items(), len(copies))))


@each_use
def test_receiving_nothing_gives_nothing(runtime, path, use):
    with Cuda(Limits(), runtime).receive(opened(write(path, EVEN)), [], use) as delivery:
        assert list(delivery.tensors) == []


@pytest.fixture
def asleep(path, host):
    """A target that is kept in its checkpoint, and a drafter in its image."""
    target, draft = {name: t.clone() for name, t in EVEN.items()}, {"a": noise(300_001)}
    snapshots = [
        snapshot(target, host, path.parent / "images", opened(write(path, target)), whole(target)),
        snapshot(draft, host, path.parent / "images"),
    ]
    before = held(target | draft)
    destroy(target | draft)
    return snapshots, lambda: held(target | draft) == before


def test_replay_reuses_staging_but_never_before_its_copy_has_finished(runtime, asleep):
    snapshots, is_restored = asleep
    assert replay(snapshots, Cuda(Limits(STAGING), runtime))[0] == [None, None]
    assert is_restored()
    assert runtime.pinned_bytes_copied == 200 * 6000 + 300_001
    assert runtime.most_pinned <= STAGING


def test_replay_comes_after_writes_that_were_already_queued(runtime, asleep):
    snapshots, is_restored = asleep
    first = snapshots[0].storages.data[0]
    runtime.launch(first, torch.zeros_like(first))
    assert replay(snapshots, Cuda(Limits(STAGING), runtime))[0] == [None, None]
    assert is_restored()


def test_digests_come_after_writes_that_were_already_queued(runtime, host):
    data, update = noise(100, 1), noise(100, 2)
    runtime.launch(data, update)
    assert Cuda(Limits(), runtime).digests([data]).tolist() == host.digests([update]).tolist()


def test_a_replay_that_fails_half_way_waits_for_its_copies_and_unpins(runtime, asleep, path):
    os.truncate(path, 600_000)
    with pytest.raises(CheckpointError, match=path.name):
        replay(asleep[0], Cuda(Limits(STAGING), runtime))
    assert raw(asleep[0][0].storages.data[50]) == raw(EVEN["050"])


def test_where_pinning_is_refused_the_bytes_are_the_same_with_one_warning(asleep, path):
    runtime, (snapshots, is_restored) = LateRuntime(pins=False), asleep
    device = Cuda(Limits(STAGING), runtime)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert replay(snapshots, device)[0] == [None, None]
        for use in Use:
            with receive(device, path, use) as delivery:
                copies = load(runtime, delivery.tensors)
            assert are(copies, EVEN)
    assert is_restored()
    assert ["refused to pin" in str(warning.message) for warning in caught] == [True]
    runtime.check_left_clean()


def test_a_replay_does_not_digest_a_table_in_host_memory_that_it_leaves_alone(
    runtime, tmp_path, monkeypatch
):
    tensors, device = {"a": noise(5000), "table": noise(600_000, 1)}, Cuda(Limits(), runtime)
    taken, digested, stock = snapshot(tensors, device, tmp_path).without([1]), [], memory.digests
    runtime.can_digest = lambda _: False
    monkeypatch.setattr(memory, "digests", lambda data, n: digested.extend(data) or stock(data, n))
    assert replay([taken], device).problems == [None]
    assert [data.nbytes for data in digested] == [5000]
