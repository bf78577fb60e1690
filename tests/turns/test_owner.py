"""When a server sleeps and wakes, and what its requests get meanwhile."""

import asyncio
import shutil
from asyncio import ensure_future, gather, sleep
from functools import partial

import pytest
from fastreload.server.calls import Call, Kind
from fastreload.turns.turn import Turn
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
    assert await gather(*(server.request() for _ in range(50))) == ["0"] * 50
    assert server.engines.calls == ["wake"]


async def test_a_request_that_meets_a_sleep_half_way_is_served_after_it(idler):
    server = await idler()
    await sleep(10.1)
    assert (server.state, await server.request()) == ("draining", "0")
    assert server.engines.calls == ["sleep 2", "wake"]


async def test_the_number_that_wait_is_bounded(idler):
    server = await asleep(idler, max_waiting=3)
    *served, refused = await gather(*(server.request() for _ in range(4)))
    assert served == ["0"] * 3 and "already waiting" in refused


async def test_a_request_that_times_out_has_still_started_the_wake(idler):
    server = await asleep(idler, wait_seconds=0)
    assert "not ready within" in await server.request()
    await sleep(2)
    assert await server.request() == "0"


@pytest.mark.parametrize("is_asleep", [False, True])
@pytest.mark.parametrize("way", ["route", "sleep", "pause"])
async def test_what_an_operator_has_stopped_stays_so(idler, is_asleep, way):
    server = await (asleep(idler) if is_asleep else idler())
    if way == "route":
        await server.order("sleep")
    else:
        effect, level = ("sleep", 1) if way == "sleep" else ("control", 0)
        await server.call_vllm(effect, partial(server.engines.sleep, level, "wait"))
    calls = len(server.engines.calls)
    await sleep(60)
    assert "An operator has" in await server.request()
    assert len(server.engines.calls) == calls
    if way == "route":
        await server.order("wake")
    else:
        await server.call_vllm("wake" if level else "control", server.engines.wake_all)
    assert await server.request() == "0"
    await sleep(11)
    assert (server.state, await server.request()) == ("asleep", "0")


@pytest.mark.parametrize("first", ["sleep", "reload"])
@pytest.mark.parametrize("second", ["sleep", "reload"])
async def test_an_abort_overtakes_a_call_that_waits(idler, first, second):
    server = await idler()
    request, waiting = ensure_future(server.request(1000)), ensure_future(server.order(first))
    await sleep(5)
    assert server.state == "draining"
    report = await server.order(second, mode="abort")
    assert (await request, (await waiting)["ok"], now() < 10) == ("abort", True, True)
    assert report["state"] == ("asleep" if "sleep" in (first, second) else "serving")


async def test_a_failed_wake_refuses_by_its_cause_and_gives_the_device_back(pair):
    first, second = await pair()
    first.engines.faults["wake"] = "The file is cut off."
    assert "is cut off" in await first.request()
    assert (first.state, await second.request()) == ("failed", "0")
    first.engines.faults.clear()
    assert await first.request() == "0"
    assert first.engines.collisions + second.engines.collisions == 0


async def test_a_wake_is_retried_while_a_stranger_holds_the_memory(idler):
    server = await asleep(idler, wait_seconds=60)
    holders = server.engines.holders
    holders["0"] = "a stranger"
    refused, waited = await server.request(), now() - 11
    assert "not ready within" in refused and round(waited) == 60
    assert "out of memory" in refused and server.engines.collisions < 30
    asyncio.get_running_loop().call_later(20, holders.clear)
    report, answer = await gather(server.order("wake"), server.request())
    assert (report["ok"], answer) == (True, "0")


async def test_an_idle_holder_yields_at_once_and_the_waiter_prefetches(pair):
    (first, second), start = await pair(turn_seconds=100), now()
    assert await first.request() == "0"
    assert now() - start < 3 and first.engines.calls[-2:] == ["prefetch", "wake"]
    assert (second.state, second.owner.counts.sleeps) == ("asleep", {"turn": 1})


async def test_a_busy_holder_admits_for_its_turn_and_cuts_nothing(pair):
    first, second = await pair(turn_seconds=10)
    long, waiter = ensure_future(second.request(30)), ensure_future(first.request())
    await sleep(8)
    assert await second.request() == "0"
    await sleep(3)
    late = ensure_future(second.request())
    await sleep(10)
    assert (second.state, late.done(), waiter.done()) == ("draining", False, False)
    assert (await first.status())["ahead"] == ["second"]
    assert (await long, await waiter, late.done(), await late) == ("0", "0", False, "0")


async def test_a_waiter_whose_clients_hang_up_costs_the_holder_no_sleep(pair):
    first, second = await pair(turn_seconds=0)
    long, waiter = ensure_future(second.request(50)), ensure_future(first.request())
    await sleep(1)
    waiter.cancel()
    assert (await second.request(), long.done()) == ("0", False)
    await long
    await sleep(5)
    assert (second.state, second.engines.calls, first.state) == ("serving", [], "asleep")


async def test_a_holder_that_cannot_save_yields_at_level_1(pair):
    first, second = await pair()
    second.engines.faults["sleep 2"] = "The disk is full."
    assert (await first.request(), second.engines.level) == ("0", 1)
    assert await second.request() == "0"


async def test_an_idler_that_cannot_save_goes_on_serving_and_seldom_retries(idler):
    server = await idler()
    server.engines.faults["sleep 2"] = "The disk is full."
    await sleep(100)
    assert await server.request() == "0" and server.engines.calls.count("sleep 2") == 3


async def test_vllms_own_routes_take_and_free_the_turn(pair):
    first, second = await pair()
    await first.call_vllm("wake", first.engines.wake_all)
    assert (first.state, second.state) == ("serving", "asleep")
    await first.call_vllm("sleep", partial(first.engines.sleep, 1, "abort"), "abort")
    assert await second.request() == "0"
    assert first.engines.collisions + second.engines.collisions == 0


async def test_a_failed_wake_on_vllms_own_route_gives_the_device_back(pair):
    first, second = await pair()
    first.engines.faults["wake"] = "The file is cut off."
    await first.call_vllm("wake", first.engines.wake_all)
    assert (await second.request(), second.engines.collisions) == ("0", 0)


async def test_a_request_that_times_out_keeps_the_servers_place_in_the_queue(pair):
    first, second = await pair(wait_seconds=2, turn_seconds=0)
    long = ensure_future(second.request(5))
    assert "behind 'second'" in await first.request()
    await long
    await sleep(2)
    assert first.state == "serving"


async def test_a_client_that_hangs_up_as_it_is_let_in_is_not_waited_for(idler):
    server = await asleep(idler)
    request = ensure_future(server.request())
    while server.state != "serving":
        await sleep(0.001)
    request.cancel()
    await sleep(2)
    assert (await server.status())["in_flight"] == 0


async def test_a_sleep_that_vllm_rejects_changes_nothing(idler):
    server = await asleep(idler)
    server.engines.faults["sleep 2"] = "It is refused."
    assert not await server.call_vllm("sleep", partial(server.engines.sleep, 2, "wait"))
    assert await server.request() == "0"


async def test_calls_that_overlap_count_once(idler):
    server = await asleep(idler)
    await gather(*(server.call_vllm("wake", server.engines.wake_all) for _ in range(4)))
    stock = server.call_vllm("sleep", partial(server.engines.sleep, 2, "wait"))
    await gather(stock, server.order("sleep", mode="abort"))
    assert server.owner.counts.wakes == {"operator": 1}
    assert server.owner.counts.sleeps == {"idle": 1, "operator": 1}


async def test_a_sleep_withdraws_a_wake_that_waits_for_its_turn(pair):
    first, second = await pair(wait_seconds=20)
    long = ensure_future(second.request(100))
    await first.order("sleep")
    reports = await gather(first.order("wake"), first.order("wake"))
    assert all("wait_seconds" in each["error"] for each in reports) and now() < 25
    assert "An operator has" in await first.request()
    wake = ensure_future(first.order("wake"))
    await sleep(1)
    assert (await first.order("sleep"))["ok"] and now() < 27
    assert "withdrew" in (await wake)["error"] and await long == "0"


@pytest.mark.parametrize("drain", ["turn", "reload"])
async def test_a_pause_can_abort_what_a_drain_waits_for_and_then_stays(pair, drain):
    first, second = await pair(turn_seconds=0)
    long = ensure_future(second.request(100))
    cause = ensure_future(first.request() if drain == "turn" else second.order("reload"))
    await sleep(1)
    await second.call_vllm("control", partial(second.engines.sleep, 0, "abort"))
    await sleep(5)
    assert (await long, second.state) == ("abort", "paused")
    cause.cancel()


async def test_a_reload_waits_for_a_sleep_on_vllms_own_route(idler):
    server = await idler()
    long = ensure_future(server.request(5))
    stock = ensure_future(server.call_vllm("sleep", partial(server.engines.sleep, 2, "wait")))
    await sleep(1)
    report = await server.order("reload")
    assert (report["ok"], report["state"], await long, stock.done()) == (True, "asleep", "0", True)


@pytest.mark.parametrize("delay", [0.01, 0.1, 0.2])
async def test_an_aborting_reload_may_meet_a_sleep_half_way(idler, delay):
    server = await idler()
    await sleep(10 + delay)
    assert (await server.order("reload", mode="abort"))["state"] == "serving"


async def test_a_dead_engine_frees_its_turn(pair):
    first, second = await pair()
    second.engines.die()
    assert await first.request() == "0" and "has ended" in await second.request()


async def test_no_request_sees_two_versions_of_a_reload(idler):
    server = await idler()
    server.engines.on_disk = "1"
    early, reload = ensure_future(server.request(5)), ensure_future(server.order("reload"))
    await sleep(1)
    assert (await server.request(), await early, (await reload)["ok"]) == ("1", "0", True)


async def test_a_bad_reload_aborts_nothing(idler):
    server = await idler()
    server.engines.faults["check"] = "A shard is missing."
    request = ensure_future(server.request(5))
    report = await server.order("reload", mode="abort")
    assert (report["ok"], report["state"]) == (False, "serving")
    waiting = ensure_future(server.order("sleep"))
    await sleep(1)
    assert not (await server.order("reload", mode="abort"))["ok"]
    assert (await request, (await waiting)["ok"]) == ("0", True)


async def test_engines_with_different_weights_do_not_serve(idler):
    server = await idler()
    server.engines.faults["mixed"] = True
    assert (await server.order("reload"))["state"] == "failed"
    assert "Only some engines" in await server.request()
    assert (await server.order("sleep"))["ok"] and not (await server.order("wake"))["ok"]
    assert not (await server.status())["healthy"]
    await server.order("sleep", until_request=True)
    server.engines.faults.clear()
    assert (await server.order("reload"))["state"] == "serving"


@pytest.mark.parametrize("fault", ["check", "load"])
async def test_a_failed_reload_of_a_sleeper_gives_the_device_back(pair, fault):
    first, second = await pair()
    first.engines.faults[fault] = "A shard is missing."
    assert not (await first.order("reload"))["ok"]
    assert (await second.request(), second.engines.collisions) == ("0", 0)
    assert await first.request() == "0"


async def test_a_reload_leaves_an_operators_sleep_and_ends_its_own(idler):
    server = await asleep(idler)
    assert (await server.order("reload"))["state"] == "serving"
    await server.order("sleep")
    server.engines.on_disk = "1"
    assert (await server.order("reload"))["state"] == "asleep"
    assert "An operator has" in await server.request() and server.engines.version == "1"


async def test_a_sleep_until_a_request_also_ends_an_operators_hold(tmp_path):
    server = await Server.start(tmp_path, "plain")
    for _ in range(2):
        report = await server.order("sleep", until_request=True)
        assert (report["state"], report["server"]["until"]) == ("asleep", "request")
        assert await server.request() == "0"
        assert (await server.order("sleep"))["server"]["until"] == "operator"


async def test_without_idling_a_request_waits_for_whoever_wakes_the_server(tmp_path):
    server = await Server.start(tmp_path, "plain", wait_seconds=1, max_waiting=1)
    await server.order("sleep")
    requests = gather(server.request(), server.request())
    await sleep(30)
    assert not requests.done() and (await server.order("wake"))["ok"]
    assert await requests == ["0", "0"]


async def test_an_engine_that_dies_in_a_wake_frees_the_turn_and_answers_its_request(pair):
    first, second = await pair()
    request = ensure_future(first.request())
    while "wake" not in first.engines.calls:
        await sleep(0.01)
    first.engines.die()
    assert "ended" in await request and await second.request() == "0" and now() < 10
    assert not (await first.status())["healthy"]


@pytest.mark.parametrize("part", ["engine", "API server"])
async def test_a_stuck_sleeper_is_passed_over(pair, part):
    first, second = await pair(turn_seconds=0)
    long = ensure_future(second.request(1))
    if part == "engine":
        first.engines.is_alive.clear()
    request = ensure_future(first.request())
    await sleep(0.5)
    if part == "API server":
        first.freeze()
    await long
    await sleep(1)
    assert await second.request() == "0" and now() < 12
    if part == "engine":
        for report in await gather(first.order("reload"), first.desk.query("prefetch")):
            assert "is stuck" in report["error"]
        assert "is stuck" in await request and not (await first.status())["healthy"]
        first.engines.is_alive.set()
        await sleep(1)
        assert await first.request() == "0" and (await first.status())["healthy"]
    request.cancel()


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("fault", ["stuck", "stuck in a call", "cannot sleep"])
async def test_a_holder_that_cannot_free_the_device_ends_unless_it_was_trained(
    pair, fault, is_trained
):
    first, second = await pair(wait_seconds=100)
    second.engines.is_trained = is_trained
    await sleep(2)
    if fault == "stuck in a call":
        await second.desk.ask(Call(Kind.CONTROL))
    if "stuck" in fault:
        second.engines.is_alive.clear()
    else:
        second.engines.faults = dict.fromkeys(["sleep 1", "sleep 2"], "It has failed.")
    await sleep(1)
    await first.request()
    await sleep(10)
    assert (second.engines.has_ended, await first.request() == "0") == (not is_trained,) * 2


async def test_a_holder_that_is_slow_but_uses_the_disk_is_not_ended(pair):
    first, second = await pair(wait_seconds=60)
    second.owner._engines.disk_bytes = lambda _: int(now())
    second.engines.is_alive.clear()
    await first.request(), await first.request()
    second.engines.is_alive.set()
    assert await first.request() == await second.request() == "0"


async def test_a_failed_sleep_from_level_1_gives_the_device_back_and_is_not_withdrawn(pair):
    first, second = await pair()
    await second.order("sleep", level=1)
    second.engines.faults["sleep 2"] = "The disk is full."
    long = ensure_future(first.request(5))
    await sleep(2)
    for report in await gather(second.order("sleep"), second.order("sleep")):
        assert (report["error"], report["state"]) == ("The disk is full.", "asleep")
    assert (await long, await first.request(), second.engines.level) == ("0", "0", 1)


async def test_a_failed_sleep_on_vllms_route_neither_keeps_the_turn_nor_undoes_a_hold(pair):
    first, second = await pair()
    second.engines.faults["sleep 2"] = "The disk is full."
    stock = partial(second.call_vllm, "sleep", partial(second.engines.sleep, 2, "wait"))
    assert not await stock() and second.state == "serving"
    await gather(stock(), second.order("sleep", level=1))
    assert "An operator has" in await second.request() and await first.request() == "0"


async def test_a_pause_and_a_resume_do_not_start_the_turn_again(pair):
    first, second = await pair(turn_seconds=10)
    waiter = ensure_future(first.request())
    requests = []
    while not waiter.done() and now() < 60:
        requests.append(ensure_future(second.request(3)))
        await sleep(1)
        if second.state == "serving":
            await second.call_vllm("control", partial(second.engines.sleep, 0, "keep"))
            await second.call_vllm("control", second.engines.wake_up)
    assert now() < 20 and await gather(*requests)


async def test_the_queue_outlives_its_folder(pair, tmp_path):
    first, second = await pair(turn_seconds=5)
    long, waiter = ensure_future(second.request(10)), ensure_future(first.request())
    await sleep(1)
    shutil.rmtree(tmp_path / "turns")
    assert (await long, await waiter, first.engines.collisions) == ("0", "0", 0)


async def test_a_server_that_does_not_fit_beside_the_sleepers_evicts_nobody(pair):
    first, second = await pair()
    needs = {"capacity": 24 << 30, "awake": 20 << 30, "asleep": 5 << 30, "context": 0}
    for each in (first, second):
        each.turn.say = lambda say=each.turn.say, **kw: say(**kw | {"footprints": {"0": needs}})
    await sleep(3)
    assert "sleeping servers leave 5.00 GiB there ('second'" in await first.request()
    assert "sleeping servers leave" in (await first.order("wake"))["error"]
    assert not (await first.status())["healthy"] and second.engines.calls == []
    second.kill()
    await sleep(2)
    assert await first.request() == "0"


async def test_a_request_is_refused_at_once_behind_a_long_job(pair, tmp_path):
    first, _ = await pair(wait_seconds=10)
    job = Turn(tmp_path, "job", "train.py", "0")
    job.say(is_job=True)
    while not job.step(True).is_holding:
        await sleep(0.1)
    job.step(True)
    for seconds in (10, 0):
        start, refusal = now(), await first.request()
        assert "behind the job 'train.py'" in refusal and now() - start < seconds + 1
        await sleep(1)
    job.close()
    assert await first.request() == "0"


async def test_health_fails_from_a_failed_wake_until_one_succeeds(idler):
    server = await asleep(idler)
    server.engines.faults["wake"] = "The file is cut off."
    await server.request()
    await sleep(30)
    await server.order("sleep")
    assert not (await server.order("wake"))["ok"]
    assert (await server.status())["until"] == "operator"
    assert not (status := await server.status())["healthy"] and "cut off" in status["failure"]
    server.engines.faults.clear()
    assert (await server.order("wake"))["ok"] and (await server.status())["healthy"]


async def test_a_reload_that_the_server_itself_refuses_is_counted(idler):
    server = await idler()
    long = ensure_future(server.request(5))
    await sleep(1)
    await server.call_vllm("control", partial(server.engines.sleep, 0, "keep"))
    report = await server.order("reload")
    assert "stopped half way" in report["error"] and report["server"]["refused_reloads"] == 1
    assert (await server.order("reload", mode="abort"))["ok"] and await long == "abort"


async def test_control_calls_that_overlap_hold_no_turn_beyond_its_end(pair):
    first, second = await pair(turn_seconds=5)

    async def calls(delay):
        await sleep(delay)
        while True:
            await second.call_vllm("control", partial(sleep, 1))

    callers = [ensure_future(calls(delay)) for delay in (0, 0.5)]
    await sleep(1)
    assert await first.request() == "0" and now() < 12
    assert all(caller.cancel() for caller in callers)


async def test_a_request_that_never_reaches_the_engine_holds_no_turn_for_good(pair):
    first, second = await pair(wait_seconds=100)
    assert (await second.desk.ask(Call(Kind.REQUEST)))["ok"]
    await sleep(5)
    assert await first.request() == "0"
    await sleep(20)
    # Whenever it does reach the engine, the server wakes for it.
    assert (first.state, await second.engines.generate(1)) == ("serving", "0")


async def test_a_sleeper_that_is_slow_to_prefetch_still_wakes(pair):
    first, _ = await pair()
    first.engines.fastreload_prefetch = partial(first.engines._call, "prefetch", 5)
    assert await first.request() == "0" and first.engines.calls.count("prefetch") == 1


async def test_a_wake_on_vllms_route_that_wakes_nothing_changes_nothing(idler):
    server = await asleep(idler)
    assert await server.call_vllm("wake", partial(sleep, 0.1)) and await server.request() == "0"
