"""Replays whose copies the core starts through the driver, against a stand-in for it."""

import ctypes
import os
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from fastreload import CheckpointError, Error, _core
from fastreload.device import Limits
from fastreload.device.cuda import Cuda
from fastreload.restore.snapshot import replay, restore
from restore.driver import DEVICE, DriverRuntime
from restore.reference import CHUNK, held
from restore.samples import destroy, evict, noise, opened, overwrite, write
from restore.sleeping import snapshot, whole

STAGING = 64 << 10
TARGET = {f"{number:03}": noise(6000, number) for number in range(100)}
TARGET["large"] = noise(2 * CHUNK + 5)
DRAFT = {"a": noise(300_001)}
TOTAL = sum(tensor.nbytes for tensor in (TARGET | DRAFT).values())


@pytest.fixture
def runtime(driver):
    runtime = DriverRuntime(driver)
    yield runtime
    runtime.check_left_clean()


@pytest.fixture
def asleep(tmp_path, host):
    """A target that is kept in its checkpoint, and a drafter in its image."""
    target, draft = ({name: t.clone() for name, t in model.items()} for model in (TARGET, DRAFT))
    path = write(tmp_path / "model.safetensors", target)
    snapshots = [
        snapshot(target, host, tmp_path / "images", opened(path), whole(target)),
        snapshot(draft, host, tmp_path / "images"),
    ]
    tensors = target | draft
    before = held(tensors)

    def wake(device):
        destroy(tensors)
        restored = replay(snapshots, device)
        assert restored.problems == [None, None]
        assert held(tensors) == before
        return restored

    return SimpleNamespace(path=path, snapshots=snapshots, tensors=tensors, wake=wake)


@contextmanager
def warns(*texts):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    found = [str(warning.message) for warning in caught]
    assert len(found) == len(texts) and all(map(str.__contains__, found, texts)), found


@pytest.mark.parametrize("staging", [4096, 8192, 100_000, 256 << 20])
@pytest.mark.parametrize("cached", [True, False])
def test_every_byte_goes_through_the_ring_and_none_through_torch(runtime, asleep, staging, cached):
    if not cached:
        evict(*asleep.path.parent.rglob("*.safetensors"))
    with warns():
        asleep.wake(device := Cuda(Limits(staging), runtime))
    assert (runtime.count("copied_bytes"), runtime.most_pinned) == (TOTAL, 0)
    assert 0 < device.ring_bytes == runtime.count("pinned_bytes") <= staging


def test_a_cold_replay_says_so_as_the_hosts_does(runtime, asleep, host):
    found = []
    for device in (host, Cuda(Limits(), runtime)):
        evict(asleep.path)
        found.append(asleep.wake(device).cold)
    assert found[0] == found[1]


@pytest.mark.parametrize(("threads", "mebibytes"), [(1, 32), (8, 32), (16, 64)])
def test_the_ring_is_small_whatever_the_staging(runtime, threads, mebibytes):
    assert runtime.ring(1 << 40, threads).size == mebibytes << 20


def test_the_ring_is_pinned_once_and_given_back_with_its_device(runtime, asleep):
    device = Cuda(Limits(STAGING), runtime)
    for _ in range(3):
        asleep.wake(device)
    assert (runtime.count("registrations"), runtime.count("pinned_bytes")) == (1, STAGING)
    del device
    assert (runtime.count("pinned_bytes"), runtime.count("retained")) == (0, 0)


def test_a_thread_reads_on_while_its_last_copy_runs(runtime, asleep):
    draft = asleep.snapshots[1]
    places = [(runtime.address(data), data.nbytes) for data in draft.storages.data]
    draft.plan.digests(1)  # Brings it into the page cache, so that one thread is used.
    runtime.ring(STAGING, 1).replay([(draft.plan, places)], 1)
    assert (runtime.count("most_running"), runtime.count("running_copies")) == (2, 0)


def test_storages_in_host_memory_are_written_among_the_others(runtime, asleep):
    on_host = [asleep.tensors[name] for name in ("001", "002", "large", "050")]
    runtime.on_host = {tensor.data_ptr() for tensor in on_host}
    with warns():
        asleep.wake(device := Cuda(Limits(STAGING), runtime))
    assert runtime.count("copied_bytes") == TOTAL - sum(tensor.nbytes for tensor in on_host)
    assert device.ring_bytes


def test_the_ring_writes_after_what_torch_has_queued(runtime, asleep):
    first = asleep.snapshots[0].storages.data[0]
    runtime.launch(first, torch.zeros_like(first))
    with warns():
        asleep.wake(Cuda(Limits(STAGING), runtime))


@pytest.mark.parametrize(
    ("call", "after"),
    [
        *((call, 0) for call in ("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain")),
        *(("cuCtxPushCurrent_v2", after) for after in (0, 1, 2)),
        ("cuMemHostRegister_v2", 0),
        ("cuStreamCreate", 0),
        ("cuEventCreate", 0),
        *(("cuCtxSynchronize", after) for after in (0, 1)),
        *((call, 30) for call in ("cuMemcpyHtoDAsync_v2", "cuEventRecord", "cuEventSynchronize")),
    ],
)
def test_any_call_may_fail_at_the_cost_of_one_warning(runtime, asleep, call, after):
    runtime.fail(call, after)
    device = Cuda(Limits(STAGING), runtime)
    with warns(f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY (2)"):
        asleep.wake(device)
        asleep.wake(device)
    assert runtime.pinned_bytes_copied == 2 * TOTAL
    assert (device.ring_bytes, runtime.count("pinned_bytes"), runtime.count("retained")) == (0,) * 3


@pytest.mark.parametrize("call", ["cuCtxPushCurrent_v2", "cuCtxSynchronize", "cuMemHostUnregister"])
def test_a_ring_that_cannot_be_unpinned_is_not_freed(runtime, call):
    ring = runtime.ring(STAGING, 1)
    runtime.fail(call)
    del ring
    assert (runtime.count("pinned_bytes"), runtime.library.is_pinned_memory_mapped()) == (
        STAGING,
        1,
    )


@pytest.mark.parametrize(
    ("path", "cause"), [("/no/libcuda.so.1", "No such"), ("libm.so.6", "cuGet")]
)
def test_without_a_driver_torch_copies(runtime, asleep, path, cause):
    runtime.path, device = path, Cuda(Limits(STAGING), runtime)
    with warns(cause):
        asleep.wake(device)
        asleep.wake(device)


def test_where_nothing_can_be_pinned_there_is_still_one_warning(driver, asleep):
    runtime = DriverRuntime(driver, pins=False)
    runtime.fail("cuMemHostRegister_v2")
    with warns("cuMemHostRegister"):
        asleep.wake(Cuda(Limits(STAGING), runtime))


def test_wrong_bytes_from_the_ring_are_written_again_by_torch(runtime, asleep):
    runtime.spoil_copies()
    device = Cuda(Limits(STAGING), runtime)
    with warns("wrong bytes"):
        asleep.wake(device)
        asleep.wake(device)
    assert (runtime.count("copied_bytes"), runtime.count("pinned_bytes")) == (TOTAL, 0)


def test_a_damaged_file_is_not_blamed_on_the_ring(runtime, asleep):
    overwrite(asleep.path, 50_000, b"damage")
    with warns():
        problems = restore(asleep.snapshots, device := Cuda(Limits(STAGING), runtime)).problems
    assert asleep.path.name in problems[0] and problems[1] is None
    assert device.ring_bytes


def test_a_file_cut_short_leaves_no_copy_running_and_the_ring_in_use(runtime, asleep):
    content, device = asleep.path.read_bytes(), Cuda(Limits(STAGING), runtime)
    os.truncate(asleep.path, 300_000)
    with warns():
        with pytest.raises(CheckpointError, match=asleep.path.name):
            asleep.wake(device)
        assert runtime.count("copied_bytes") and not runtime.count("running_copies")
        asleep.path.write_bytes(content)
        asleep.wake(device)
    assert runtime.most_pinned == 0


def test_a_storage_of_another_size_is_refused_before_any_copy(runtime, asleep):
    draft = asleep.snapshots[1]
    [data] = draft.storages.data
    with pytest.raises(ValueError, match="sizes"):
        runtime.ring(STAGING, 1).replay([(draft.plan, [(runtime.address(data), 5)])], 1)
    assert runtime.count("copied_bytes") == 0


def test_the_stand_in_refuses_memory_that_the_device_lacks(driver, asleep):
    runtime, draft = DriverRuntime(driver), asleep.snapshots[1]
    [data] = draft.storages.data
    places = [(runtime.address(data[:-1]), data.nbytes)]
    with pytest.raises(Error, match=r"cuMemcpyHtoDAsync_v2 failed with an unknown error \(1\)"):
        _core.Ring(runtime.path, DEVICE, STAGING, 1).replay([(draft.plan, places)], 1)
    assert "allocated" in runtime.fault


@pytest.mark.parametrize(
    ("calls", "fault"),
    [
        ("register pop copy", "depth"),
        ("copy", "pinned"),
        ("register register", "cuMemHostRegister"),
        ("register copy unregister wait", "unregistered while it ran"),
        ("register destroy copy", "is_destroyed"),
    ],
)
def test_the_stand_in_notes_what_the_documentation_forbids(driver, calls, fault):
    runtime, data = DriverRuntime(driver), noise(100)
    cuda, device = runtime.library, ctypes.c_int()
    context, stream, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(100)
    host, there = ctypes.c_void_p(data.data_ptr()), ctypes.c_uint64(runtime.address(data))
    cuda.cuInit(0)
    cuda.cuDeviceGet(ctypes.byref(device), DEVICE)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuStreamCreate(ctypes.byref(stream), 1)
    actions = {
        "register": lambda: cuda.cuMemHostRegister_v2(host, size, 0),
        "unregister": lambda: cuda.cuMemHostUnregister(host),
        "copy": lambda: cuda.cuMemcpyHtoDAsync_v2(there, host, size, stream),
        "pop": lambda: cuda.cuCtxPopCurrent_v2(ctypes.byref(context)),
        "destroy": lambda: cuda.cuStreamDestroy_v2(stream),
        "wait": cuda.cuCtxSynchronize,
    }
    for call in calls.split():
        assert not runtime.fault
        actions[call]()
    assert fault in runtime.fault
