"""When a server sleeps and wakes, and what its requests get meanwhile."""

import asyncio
from asyncio import ensure_future, gather, sleep
from functools import partial

import pytest
from fastreload import WakeError
from fastreload.engine.routes import Effect
from fastreload.server.visits import Reason
from turns.fake import Server, now


@pytest.fixture
def idler(tmp_path):
    return partial(Server.start, tmp_path, "idler", idle_seconds=10)


@pytest.fixture
def pair(tmp_path):
    """Two servers on one device. The second holds it."""

    async def start(**options):
        make = partial(Server.start, tmp_path, holders={}, take_turns=True, **options)
        return await make("first"), await make("second")

    return start


async def asleep(idler, **options):
    server = await idler(**options)
    await sleep(11)
    assert server.state == "asleep"
    server.engines.calls.clear()
    return server


async def test_the_idle_time_counts_from_the_end_of_the_last_request(idler):
    server = await idler()
    await server.request(25)
    await sleep(9.5)
    assert server.state == "serving"
    await sleep(1)
    assert server.engines.calls == ["sleep 2"]


async def test_requests_that_arrive_together_share_a_wake(idler):
    server = await asleep(idler)
    assert await gather(*(server.request() for _ in range(50))) == [0] * 50
    assert server.engines.calls == ["wake"]


async def test_a_request_that_meets_a_sleep_half_way_is_served_after_it(idler):
    server = await idler()
    await sleep(10.1)
    assert (server.state, await server.request()) == ("draining", 0)
    assert server.engines.calls == ["sleep 2", "wake"]


async def test_the_number_that_wait_is_bounded(idler):
    server = await asleep(idler, max_waiting=3)
    *served, refused = await gather(*(server.request() for _ in range(4)))
    assert (served, refused.reason) == ([0] * 3, Reason.FULL)


async def test_a_request_that_times_out_has_still_started_the_wake(idler):
    server = await asleep(idler, wait_seconds=0)
    assert (await server.request()).reason is Reason.TIMEOUT
    await sleep(2)
    assert await server.request() == 0


@pytest.mark.parametrize("is_asleep", [False, True])
@pytest.mark.parametrize("way", ["route", "sleep", "pause"])
async def test_what_an_operator_has_stopped_stays_so(idler, is_asleep, way):
    server = await (asleep(idler) if is_asleep else idler())
    if way == "route":
        await server.keeper.ask("sleep")
    else:
        effect, level = (Effect.SLEEP, 1) if way == "sleep" else (Effect.CONTROL, 0)
        await server.call_vllm(effect, partial(server.engines.sleep, level, "wait"))
    calls = len(server.engines.calls)
    await sleep(60)
    assert (await server.request()).reason is Reason.OPERATOR
    assert len(server.engines.calls) == calls
    if way == "route":
        await server.keeper.ask("wake")
    else:
        await server.call_vllm(Effect.WAKE if level else Effect.CONTROL, server.engines.wake)
    assert await server.request() == 0
    await sleep(11)
    assert (server.state, await server.request()) == ("asleep", 0)


@pytest.mark.parametrize("first", ["sleep", "reload"])
@pytest.mark.parametrize("second", ["sleep", "reload"])
async def test_an_abort_overtakes_a_call_that_waits(idler, first, second):
    server = await idler()
    request, waiting = ensure_future(server.request(1000)), ensure_future(server.keeper.ask(first))
    await sleep(5)
    assert server.state == "draining"
    report = await server.keeper.ask(second, mode="abort")
    assert (await request, (await waiting)["ok"], now() < 10) == ("abort", True, True)
    assert report["state"] == ("asleep" if "sleep" in (first, second) else "serving")


async def test_a_failed_wake_refuses_by_its_cause_and_gives_the_device_back(pair):
    first, second = await pair()
    first.engines.faults["wake"] = "The file is cut off."
    assert "is cut off" in str(await first.request())
    assert (first.state, await second.request()) == ("failed", 0)
    first.engines.faults.clear()
    assert await first.request() == 0
    assert first.engines.collisions + second.engines.collisions == 0


async def test_a_wake_is_retried_while_a_stranger_holds_the_memory(idler):
    server = await asleep(idler, wait_seconds=60)
    holders = server.engines.holders
    holders["0"] = "a stranger"
    refused, waited = await server.request(), now() - 11
    assert (refused.reason, round(waited)) == (Reason.TIMEOUT, 60)
    assert "out of memory" in str(refused) and server.engines.collisions < 30
    asyncio.get_running_loop().call_later(20, holders.clear)
    report, answer = await gather(server.keeper.ask("wake"), server.request())
    assert (report["ok"], answer) == (True, 0)


async def test_an_idle_holder_yields_at_once_and_the_waiter_prefetches(pair):
    (first, second), start = await pair(turn_seconds=100), now()
    assert await first.request() == 0
    assert now() - start < 3 and first.engines.calls[-2:] == ["prefetch", "wake"]
    assert (second.state, second.control.sleeps) == ("asleep", {"turn": 1})


async def test_a_busy_holder_admits_for_its_turn_and_cuts_nothing(pair):
    first, second = await pair(turn_seconds=10)
    long, waiter = ensure_future(second.request(30)), ensure_future(first.request())
    await sleep(8)
    assert await second.request() == 0
    await sleep(3)
    late = ensure_future(second.request())
    await sleep(10)
    assert (second.state, late.done(), waiter.done()) == ("draining", False, False)
    assert (await first.keeper.ask("status"))["server"]["ahead"] == ["second"]
    assert (await long, await waiter, late.done(), await late) == (0, 0, False, 0)


async def test_a_waiter_whose_clients_hang_up_costs_the_holder_no_sleep(pair):
    first, second = await pair(turn_seconds=0)
    long, waiter = ensure_future(second.request(50)), ensure_future(first.request())
    await sleep(1)
    waiter.cancel()
    assert (await second.request(), long.done()) == (0, False)
    await long
    await sleep(5)
    assert (second.state, second.engines.calls, first.state) == ("serving", [], "asleep")


async def test_a_holder_that_cannot_save_yields_at_level_1(pair):
    first, second = await pair()
    second.engines.faults["sleep 2"] = "The disk is full."
    assert (await first.request(), second.engines.level) == (0, 1)
    assert await second.request() == 0


async def test_an_idler_that_cannot_save_goes_on_serving_and_seldom_retries(idler):
    server = await idler()
    server.engines.faults["sleep 2"] = "The disk is full."
    await sleep(100)
    assert await server.request() == 0 and server.engines.calls.count("sleep 2") == 3


async def test_vllms_own_routes_take_and_free_the_turn(pair):
    first, second = await pair()
    await first.call_vllm(Effect.WAKE, first.engines.wake)
    assert (first.state, second.state) == ("serving", "asleep")
    await first.call_vllm(Effect.ABORT_AND_SLEEP, partial(first.engines.sleep, 1, "abort"))
    assert await second.request() == 0
    assert first.engines.collisions + second.engines.collisions == 0


async def test_a_failed_wake_on_vllms_own_route_gives_the_device_back(pair):
    first, second = await pair()
    first.engines.faults["wake"] = "The file is cut off."
    await first.call_vllm(Effect.WAKE, first.engines.wake)
    assert (await second.request(), second.engines.collisions) == (0, 0)


async def test_a_request_that_times_out_keeps_the_servers_place_in_the_queue(pair):
    first, second = await pair(wait_seconds=2, turn_seconds=0)
    long = ensure_future(second.request(5))
    assert "behind 'second'" in str(await first.request())
    await long
    await sleep(2)
    assert first.state == "serving"


async def test_a_client_that_hangs_up_as_it_is_let_in_is_not_waited_for(idler):
    server = await asleep(idler)
    request, lobby = ensure_future(server.request()), server.control.lobby
    await sleep(0.5)
    lobby.let_all_in()
    request.cancel()
    await sleep(2)
    assert lobby.in_flight == 0


async def test_a_sleep_that_vllm_rejects_changes_nothing(idler):
    server = await asleep(idler)
    await (await server.keeper.enter(Effect.SLEEP))(False)
    assert await server.request() == 0


async def test_calls_that_overlap_count_once(idler):
    server = await asleep(idler)
    await gather(*(server.call_vllm(Effect.WAKE, server.engines.wake) for _ in range(4)))
    stock = server.call_vllm(Effect.SLEEP, partial(server.engines.sleep, 2, "wait"))
    await gather(stock, server.keeper.ask("sleep", mode="abort"))
    assert server.control.wakes == {"operator": 1}
    assert server.control.sleeps == {"idle": 1, "operator": 1}


async def test_a_sleep_withdraws_a_wake_that_waits_for_its_turn(pair):
    first, second = await pair(wait_seconds=20)
    long = ensure_future(second.request(100))
    await first.keeper.ask("sleep")
    reports = await gather(first.keeper.ask("wake"), first.keeper.ask("wake"))
    assert all("wait_seconds" in each["error"] for each in reports) and now() < 25
    assert (await first.request()).reason is Reason.OPERATOR
    wake = ensure_future(first.keeper.ask("wake"))
    await sleep(1)
    assert (await first.keeper.ask("sleep"))["ok"] and now() < 27
    assert "withdrew" in (await wake)["error"] and await long == 0


@pytest.mark.parametrize("drain", ["turn", "reload"])
async def test_a_pause_can_abort_what_a_drain_waits_for_and_then_stays(pair, drain):
    first, second = await pair(turn_seconds=0)
    long = ensure_future(second.request(100))
    cause = ensure_future(first.request() if drain == "turn" else second.keeper.ask("reload"))
    await sleep(1)
    await second.call_vllm(Effect.CONTROL, partial(second.engines.sleep, 0, "abort"))
    await sleep(5)
    assert (await long, second.state) == ("abort", "paused")
    cause.cancel()


async def test_a_reload_waits_for_a_sleep_on_vllms_own_route(idler):
    server = await idler()
    long = ensure_future(server.request(5))
    stock = ensure_future(server.call_vllm(Effect.SLEEP, partial(server.engines.sleep, 2, "wait")))
    await sleep(1)
    report = await server.keeper.ask("reload")
    assert (report["ok"], report["state"], await long, stock.done()) == (True, "asleep", 0, True)


@pytest.mark.parametrize("delay", [0.01, 0.1, 0.2])
async def test_an_aborting_reload_may_meet_a_sleep_half_way(idler, delay):
    server = await idler()
    await sleep(10 + delay)
    assert (await server.keeper.ask("reload", mode="abort"))["state"] == "serving"


async def test_a_dead_engine_frees_its_turn(pair):
    first, second = await pair()
    second.engines.are_dead = True
    second.engines.unmap()
    assert await first.request() == 0 and "has ended" in str(await second.request())


async def test_no_request_sees_two_versions_of_a_reload(idler):
    server = await idler()
    server.engines.on_disk = 1
    early, reload = ensure_future(server.request(5)), ensure_future(server.keeper.ask("reload"))
    await sleep(1)
    assert (await server.request(), await early, (await reload)["ok"]) == (1, 0, True)


async def test_a_bad_reload_aborts_nothing(idler):
    server = await idler()
    server.engines.faults["check_reload"] = "A shard is missing."
    request = ensure_future(server.request(5))
    report = await server.keeper.ask("reload", mode="abort")
    assert (report["ok"], report["state"]) == (False, "serving")
    waiting = ensure_future(server.keeper.ask("sleep"))
    await sleep(1)
    assert not (await server.keeper.ask("reload", mode="abort"))["ok"]
    assert (await request, (await waiting)["ok"]) == (0, True)


async def test_engines_with_different_weights_do_not_serve(idler):
    server = await idler()
    report = {"ok": False, "ranks": [{"ok": True}, {"ok": False}]}
    server.engines.faults["reload"] = WakeError("A shard has changed.", report)
    assert (await server.keeper.ask("reload"))["state"] == "failed"
    assert "Only some engines" in str(await server.request())
    server.engines.faults.clear()
    assert (await server.keeper.ask("reload"))["state"] == "serving"


@pytest.mark.parametrize("fault", ["check_reload", "reload"])
async def test_a_failed_reload_of_a_sleeper_gives_the_device_back(pair, fault):
    first, second = await pair()
    first.engines.faults[fault] = "A shard is missing."
    assert not (await first.keeper.ask("reload"))["ok"]
    assert (await second.request(), second.engines.collisions) == (0, 0)
    assert await first.request() == 0


async def test_a_reload_leaves_an_operators_sleep_and_ends_its_own(idler):
    server = await asleep(idler)
    assert (await server.keeper.ask("reload"))["state"] == "serving"
    await server.keeper.ask("sleep")
    server.engines.on_disk = 1
    assert (await server.keeper.ask("reload"))["state"] == "asleep"
    assert ((await server.request()).reason, server.engines.version) == (Reason.OPERATOR, 1)
