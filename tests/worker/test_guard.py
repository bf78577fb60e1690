"""The scheduler: who may resume it, and the order of calls."""

from types import SimpleNamespace

import fastreload
import pytest
from fastreload import WakeError
from fastreload.worker import state
from worker.core import LLM, CoreProcess, Executor
from worker.model import tensors


def fail_a_load(engine, other):
    engine.ranks[0].fail("write", 1)
    assert not engine.ask("fastreload_reload", path=other)["ok"]


@pytest.mark.parametrize("is_before", [True, False])
def test_a_retry_never_ends_an_operators_pause(fake, other, is_before):
    for step in (0, 1):
        fake.sleep(0) if step != is_before else fail_a_load(fake, other)
    fake.reload()
    assert fake.is_sleeping()
    fake.wake_up()
    assert fake.serves()


def test_requests_do_not_drain_on_bad_weights(fake, other):
    fake.cores[0].scheduler.running = 1
    fail_a_load(fake, other)
    with pytest.raises(WakeError, match='use mode "abort"'):
        fake.sleep(2, "wait")
    assert not fake.cores[0].step()


def test_the_last_guard_stops_a_scheduler_that_was_resumed_by_force(fake, other):
    fail_a_load(fake, other)
    scheduler = fake.cores[0].scheduler
    scheduler.pause_state = type(scheduler.pause_state).UNPAUSED
    with pytest.raises(WakeError, match="write broke"):
        fake.cores[0].step()


def test_a_resume_while_the_cache_sleeps_waits_for_it(fake):
    fake.sleep(2)
    with pytest.raises(WakeError, match="weights are asleep"):
        fake.resume_scheduler()
    fake.wake_up(["weights"])
    fake.resume_scheduler()
    assert not fake.cores[0].step()
    fake.wake_up(["kv_cache"])
    assert fake.serves()


def test_a_reload_and_a_wake_wait_for_a_sleep_that_is_draining(fake, other):
    fake.cores[0].scheduler.running = 1
    calls = [fake.sleep(2, "wait"), fake.sleep(2, "wait"), fake.wake_up()]
    calls.append(fake.rpc("fastreload_reload", path=other))
    assert fake.serves() and not any(call.done() for call in calls)
    fake.finish_requests()
    assert [call.exception(0) for call in calls] == [None] * 4
    assert fake.serves(1)


def test_engines_in_step_load_only_while_paused(start, other):
    engine = start(engines=2)
    assert "sleep(level=0) first" in engine.ask("fastreload_reload", path=other)["error"]
    with pytest.raises(WakeError, match=r"sleep\(level=0\) first"):
        engine.rpc("reload_weights")
    assert engine.serves()
    fastreload.update(engine, tensors(1))
    assert engine.serves(1)


def test_workers_that_have_not_opted_in_are_never_asked():
    executor = Executor([SimpleNamespace(sleep=lambda level: None, wake_up=lambda tags: None)] * 2)
    executor.vllm_config = SimpleNamespace(
        load_config=SimpleNamespace(load_format="auto", model_loader_extra_config={}),
        parallel_config=SimpleNamespace(worker_extension_cls="builtins.object"),
    )
    llm = LLM([CoreProcess(executor)])
    llm.sleep(2)
    llm.wake_up()
    assert not llm.is_sleeping()
    with pytest.raises(WakeError, match="--load-format fastreload or --worker-extension-cls"):
        fastreload.wake(llm)


def test_the_state_refuses_a_transition_that_its_table_lacks():
    machine = state.State([model := type("Model", (), {"role": "target"})])
    with pytest.raises(AssertionError, match="from Valid to Damaged"):
        machine.become(model, state.Damaged("no write was open"))
    machine.fall_asleep(2, {})
    with pytest.raises(AssertionError, match="from Discarded to Valid"):
        machine.become(model, state.Valid())
