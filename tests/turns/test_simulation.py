"""Up to 12 servers on overlapping devices, under random load. Nobody deadlocks or starves."""

import asyncio
import random

import pytest
from turns.fake import Refused, Server, now, simulate

TURN_SECONDS, LONGEST_REQUEST = 3, 2
#: The most that one turn takes: a wake, the turn, a drain, a sleep, and noticing each.
LONGEST_TURN = 1 + TURN_SECONDS + LONGEST_REQUEST + 0.2 + 2


def no_space():
    raise OSError(28, "No space left on device")


async def run(folder, seed, count, is_harsh):
    rng, holders, waits, engines = random.Random(seed), {}, [], []
    # A request may arrive just as its server's turn ends, and all others may then go first.
    limit = (count + 1) * LONGEST_TURN
    options = {"take_turns": True, "turn_seconds": TURN_SECONDS, "wait_seconds": 3 * limit}

    async def client(server, pause):
        while True:
            await asyncio.sleep(rng.uniform(0, pause))
            start, seconds = now(), rng.uniform(0.1, LONGEST_REQUEST)
            request = asyncio.ensure_future(server.request(seconds))
            try:
                await asyncio.wait([request], timeout=rng.choice([None] * 5 + [rng.uniform(0, 5)]))
            finally:
                has_hung_up = request.cancel()
            if has_hung_up:
                continue
            if isinstance(answer := request.result(), Refused):
                assert is_harsh and "not ready within" not in answer, answer
                await asyncio.sleep(1)
            else:
                assert answer == "0" or (is_harsh and answer == "abort")
                waits.append(now() - start - seconds)

    async def trouble(server):
        while is_harsh:
            await asyncio.sleep(rng.uniform(0, limit))
            fault = rng.choice(["wake", "sleep 2", "sleep", "reload", "stuck", "full", "cleaned"])
            if fault in ("sleep", "reload"):
                await server.order(fault, mode=rng.choice(["wait", "abort"]))
                await asyncio.sleep(rng.uniform(0, 3))
                while not (await server.order("wake"))["ok"]:
                    await asyncio.sleep(1)
            elif fault == "stuck":
                # A sleeper may stay so for good. One with memory holds the others up meanwhile.
                server.engines.is_alive.clear()
                is_out = (await server.status())["turn"] == "out"
                await asyncio.sleep(rng.uniform(0, 3 * limit if is_out else 3))
                server.engines.is_alive.set()
            elif fault == "full":
                server.turn._write = no_space
                await asyncio.sleep(rng.uniform(0, 10))
                del server.turn._write
            elif fault == "cleaned":
                # A holder whose disk is full as well could not put its file back.
                for path in folder.glob("turns/*.ticket"):
                    path.unlink()
            else:
                server.engines.faults[fault] = "The disk has failed."
                await asyncio.sleep(rng.uniform(0, 10))
                server.engines.faults.clear()

    async def live(number):
        devices = rng.sample("01234567", rng.choice([1, 1, 2, 2, 4]))
        idle = rng.choice([None, 2, 30])
        while now() < 2 * limit:
            await asyncio.sleep(rng.uniform(0, 5))
            name = f"{number}-{now()}"
            server = await Server.start(
                folder, name, devices, holders, idle_seconds=idle, **options
            )
            engines.append(server.engines)
            # With no pause, three clients never leave it idle.
            pause = rng.choice([0, 0, 5, 40])
            tasks = [asyncio.ensure_future(client(server, pause)) for _ in range(3)]
            tasks.append(asyncio.ensure_future(trouble(server)))
            await asyncio.sleep(rng.uniform(0, 3 * limit) if is_harsh else 2 * limit)
            if not is_harsh:
                # A client that is starved would never get to report it.
                assert await asyncio.wait_for(server.request(), limit) == "0"
            for task in tasks:
                if not task.cancel():
                    task.result()
            server.kill()

    await asyncio.wait_for(asyncio.gather(*map(live, range(count))), 10 * limit)
    assert len(waits) > count
    assert max(waits) <= limit * (2 if is_harsh else 1)
    return sum(each.collisions for each in engines)


@pytest.mark.parametrize(("seed", "count"), [*enumerate([2, 2, 3, 3, 5, 8, 12])])
def test_every_request_is_served_in_bounded_time_and_no_device_is_held_twice(tmp_path, seed, count):
    assert simulate(run(tmp_path, seed, count, is_harsh=False), 0.25) == 0


@pytest.mark.parametrize(("seed", "count"), [*enumerate([2, 3, 3, 5, 5, 8])])
def test_the_same_holds_through_kills_failures_and_operators(tmp_path, seed, count):
    assert simulate(run(tmp_path, seed, count, is_harsh=True), 0.25) == 0
