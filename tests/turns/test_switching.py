"""In which order one server serves its checkpoints, and what a failed switch costs the others."""

from asyncio import ensure_future, gather, sleep
from functools import partial

import pytest
from turns.fake import Server, now


@pytest.fixture
def start(tmp_path):
    return partial(Server.start, tmp_path, "0", models_dir="runs", turn_seconds=10)


async def test_requests_for_one_name_are_served_together_in_order_of_arrival(start):
    server, names = await start(), list("abcabcabc")
    assert await gather(*(server.request(1, name) for name in names)) == names
    assert server.engines.calls.count("load") == 3 == (await server.status())["switches"]


async def test_a_busy_name_yields_after_its_turn_and_the_next_is_prefetched_meanwhile(start):
    server = await start()

    async def busy():
        while True:
            assert await server.request(2, "a") == "a"

    clients = [ensure_future(busy())]
    await sleep(2)
    clients.append(ensure_future(busy()))
    server.engines.calls.clear()
    assert await server.request(1, "b") == "b" and 11 < now() < 16
    assert server.engines.calls[:2] == ["prefetch", "load"]
    assert all(client.cancel() for client in clients)


async def test_a_switch_that_fails_costs_only_its_own_requests(start):
    server = await start()
    server.engines.faults["load bad"] = "A shard is damaged."
    bad, *others = await gather(*(server.request(1, name) for name in ("bad", "0", "a")))
    assert "is damaged" in bad and others == ["0", "a"]
    assert "is damaged" in await server.request(1, "bad") and (await server.status())["healthy"]
    assert await server.request(1, "a") == "a"


async def test_a_switch_that_lacks_memory_is_made_again_with_an_empty_cache(start):
    server = await start()

    async def short(place):
        return [{"ok": False, "error": "It needs about 3 GiB of free device memory."}]

    server.engines.fastreload_switch = short
    assert await server.request(1, "a") == "a"


async def test_a_sleeper_wakes_straight_into_the_checkpoint_that_is_asked_for(start):
    server = await start(idle_seconds=1)
    await sleep(3)
    assert (server.state, await server.request(0.1, "a")) == ("asleep", "a")
    assert server.engines.calls == ["sleep 2", "load", "wake"] and now() < 4.5


async def test_switches_do_not_lengthen_a_turn(start, tmp_path):
    other = await Server.start(tmp_path, "other", holders=(holders := {}), take_turns=True)
    server = await start(take_turns=True, holders=holders)
    names = [str(n) for n in range(30)]
    requests = gather(*(server.request(1, name) for name in names))
    await sleep(1)
    assert await other.request() == "0" and now() < 18
    assert await requests == names
