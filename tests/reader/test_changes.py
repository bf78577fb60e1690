"""Files that change during a stream give an error or the original bytes, never a mixture."""

import gc
import os
import signal
import subprocess
import sys

import pytest
from fastreload import Checkpoint, CheckpointError, _core
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.device.memory import Lazy
from reader.samples import FIRST, INDEX, entry, evict, exactly, noise, packed, save, weights

FILE = "model.safetensors"


def version(seed):
    return {f"t{number:02}": noise([20_000], seed=seed + number) for number in range(40)}


OLD = exactly(version(0).items())


@pytest.fixture(params=["cached", "uncached"])
def path(tmp_path, request):
    save(tmp_path, {FILE: version(0), "new": version(100)}, index=False)
    # Where timestamps are coarse, a write in the same tick as the save would not show.
    os.utime(tmp_path / FILE, (0, 0))
    if request.param == "uncached":
        evict(tmp_path / FILE)
    return tmp_path / FILE


def cut_short(path):
    os.truncate(path, 5000)


def cut_by_a_byte(path):
    os.truncate(path, path.stat().st_size - 1)


def rewritten(path):
    with path.open("r+b") as file:
        file.write(path.with_name("new").read_bytes())


def rewritten_with_its_old_time(path):
    before = path.stat()
    rewritten(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rewritten_and_deleted(path):
    rewritten(path)
    path.unlink()


def deleted(path):
    path.unlink()


def replaced(path):
    path.with_name("new").replace(path)


@pytest.mark.parametrize("taken", [0, 3])
@pytest.mark.parametrize(
    "change",
    [cut_short, cut_by_a_byte, rewritten, rewritten_with_its_old_time, rewritten_and_deleted],
)
def test_a_write_stops_the_stream_before_a_wrong_tensor(path, change, taken):
    stream = Checkpoint(path).stream(staging_bytes=1 << 17)
    pairs = [next(stream) for _ in range(taken)]
    change(path)
    with pytest.raises(CheckpointError, match=f'{FILE}" changed'):
        pairs.extend(stream)
    assert exactly(pairs).items() <= OLD.items()


@pytest.mark.parametrize("taken", [0, 3])
@pytest.mark.parametrize("change", [deleted, replaced])
def test_a_deleted_or_replaced_file_still_gives_its_own_bytes(path, change, taken):
    stream = Checkpoint(path).stream(staging_bytes=1 << 17)
    pairs = [next(stream) for _ in range(taken)]
    change(path)
    assert exactly([*pairs, *stream]) == OLD


@pytest.mark.parametrize("change", [cut_short, rewritten])
def test_streamed_tensors_do_not_follow_their_file(path, change):
    pairs = list(Checkpoint(path).stream(staging_bytes=4096))
    change(path)
    assert exactly(pairs) == OLD


def test_touching_a_lent_tensor_of_a_shrunken_file_is_an_error_not_a_signal(path):
    catalog = Catalog([Location(path)])
    reader = _core.Reader(catalog.core, 1, False)
    tensor = Lazy(reader).tensor(catalog.entries[-1])
    cut_short(path)
    assert not tensor.any()
    with pytest.raises(CheckpointError, match="changed"):
        reader.check()


def test_a_bus_error_in_someone_elses_map_still_ends_the_process(folder):
    code = """if True:
        import mmap, pathlib, resource, sys, tempfile
        from fastreload import _core
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        reader = _core.Reader(_core.Catalog([(pathlib.Path(sys.argv[1]), "")], {}), 1, False)
        file = tempfile.TemporaryFile()
        file.truncate(4096)
        theirs = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        theirs[0]
    """
    done = subprocess.run([sys.executable, "-c", code, folder / FIRST], timeout=300)
    assert done.returncode == -signal.SIGBUS


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: save(folder, {FIRST: weights(seed=9)[FIRST]}, index=False),
        lambda folder: (folder / INDEX).unlink(),
    ],
)
def test_reopening_notices_any_change_and_nothing_else(folder, change):
    os.utime(folder / FIRST, (0, 0))
    catalog = Catalog([Location(folder)])
    assert catalog.reopened() is catalog
    assert catalog.is_same(Catalog([Location(folder)]))
    assert not catalog.is_same(None)
    change(folder)
    assert not catalog.reopened().is_same(catalog)


def test_an_abandoned_stream_leaves_no_thread_or_open_file(path):
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]  # noqa: PTH208

    gc.collect()
    before = held()
    for _ in range(20):
        next(Checkpoint(path).stream(staging_bytes=1 << 17))
    # A thread that has been joined may stay listed for a moment.
    assert all(now - then < 20 for then, now in zip(before, held(), strict=True))


def test_ctrl_c_stops_a_stream_in_the_middle_of_a_tensor(tmp_path, python):
    nbytes, path = 6 << 30, tmp_path / FILE
    path.write_bytes(packed({"huge": entry(0, nbytes)}))
    os.truncate(path, path.stat().st_size + nbytes)
    code = """
        import os, resource, signal, sys, threading, time, fastreload

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

        def press():
            while resident() < start + (64 << 20):
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        def bytes_read():
            return int(open("/proc/self/io").readline().split()[1])

        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream, start = fastreload.Checkpoint(sys.argv[1]).stream(), resident()
        threading.Thread(target=press, daemon=True).start()
        try:
            next(stream)
        except KeyboardInterrupt:
            print(bytes_read())
    """
    assert int(python(code, path)) < nbytes
