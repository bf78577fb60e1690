"""The stand-in device sleeps as a GPU does."""

import pytest
import torch
from fastreload.bench.probe import fingerprint
from fastreload.cpu.allocator import Allocator
from fastreload.cpu.ledger import Ledger

sleep = pytest.importorskip("fastreload.cpu.sleep", exc_type=ModuleNotFoundError)

SIZE = 1 << 16


def backend_with(ledger=None, **tagged):
    backend = sleep.HostSleepBackend()
    backend.allocator = Allocator(ledger)
    for tag, tensors in tagged.items():
        backend.allocator.adopt(tag, [tensor.untyped_storage() for tensor in tensors])
    return backend


def sevens(count, size=SIZE):
    return [torch.full((size,), 7, dtype=torch.uint8) for _ in range(count)]


def can_read(tensor):
    return fingerprint(tensor)[0] != "asleep"


def values(tensors):
    return [tensor.unique().tolist() for tensor in tensors]


def test_memory_cannot_be_touched_until_its_own_tag_wakes():
    [weight], [cache] = sevens(1, size=4), sevens(1)
    backend = backend_with(weights=[weight], kv_cache=[cache])
    backend.suspend()
    assert (can_read(weight), can_read(cache)) == (False, False)
    backend.resume(["weights"])
    assert (can_read(weight), can_read(cache)) == (True, False)
    backend.resume()
    backend.discard(("kv_cache",))
    assert (can_read(weight), can_read(cache)) == (True, False)


@pytest.mark.parametrize(("mode", "left"), [("release", 0), ("zero", 0), ("ones", 0xFF)])
def test_only_what_is_discardable_is_lost_and_nothing_moves(mode, left):
    weights, cache = sevens(8, size=100), sevens(1)
    backend = backend_with(weights=weights, kv_cache=cache)
    backend.mode, addresses = mode, [weight.data_ptr() for weight in weights]
    backend.suspend(addresses[::2])
    backend.resume()
    assert values(weights + cache) == [[left], [7]] * 4 + [[left]]
    assert [weight.data_ptr() for weight in weights] == addresses


def test_the_snapshot_tells_live_blocks_from_freed_ones():
    weights = sevens(8)
    backend = backend_with(weights=weights)
    freed = weights.pop().data_ptr()
    [(pool, _)] = backend._get_allocator().allocator_and_pools["weights"]
    states = {}
    for segment in pool.snapshot():
        for block in segment["blocks"]:
            assert 0 <= block["address"] - segment["address"] <= segment["total_size"] - SIZE
            states[block["address"], block["size"]] = block["state"]
    live = {(weight.data_ptr(), SIZE): "active_allocated" for weight in weights}
    assert states == live | {(freed, SIZE): "inactive"}


def test_a_wake_runs_out_of_memory_part_of_the_way_and_can_be_tried_again():
    weights, neighbour = sevens(4), Ledger(0, 4 * SIZE)
    backend = backend_with(Ledger(0, 4 * SIZE), weights=weights)
    with pytest.raises(torch.OutOfMemoryError):
        backend_with(neighbour, weights=sevens(1))
    backend.suspend()
    neighbour.take(2 * SIZE)
    with pytest.raises(torch.OutOfMemoryError, match="FASTRELOAD_CPU_MEMORY"):
        backend.resume()
    assert list(map(can_read, weights)) == [True, True, False, False]
    neighbour.give(2 * SIZE)
    backend.resume()
    assert values(weights) == [[7]] * 4
