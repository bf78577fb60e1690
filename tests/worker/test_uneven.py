"""Something is true of one rank or one engine, and not of the others."""

from unittest import mock

import fastreload
import pytest
import torch
from fastreload import Error, WakeError
from fastreload.options import Restore
from fastreload.restore import shared
from worker import model
from worker.core import LLM, at_once
from worker.model import TARGET, TARGET_NAMES, tensors
from worker.test_dummies import dummy
from worker.test_update import begun


def spoil_images(cache):
    for image in cache.glob("*.safetensors"):
        image.write_bytes(image.read_bytes()[:-1] + b"\xa5")


def test_ctrl_c_on_one_rank_interrupts_all(start):
    engine = start(2, launched=True)
    engine.ranks[0].fail("digests", error=KeyboardInterrupt)
    outcomes = at_once([lambda core=core: core.sleep(2) for core in engine.cores])
    assert list(map(type, outcomes)) == [KeyboardInterrupt] * 2


def test_an_update_ends_if_any_rank_sees_that_its_caller_has_gone(start):
    engine = start(2)
    script, _ = begun(engine)
    engine.workers[0]._fastreload.state.operation.is_abandoned = lambda: True
    fastreload.wake(engine)
    assert not any(worker._fastreload.state.operation for worker in engine.workers)
    script.close()


def test_a_step_of_another_update_is_refused(fake):
    script, _ = begun(fake)
    other = shared.Shared(1)
    assert (
        "has been ended"
        in fake.ask("_fastreload_update", step="next", caller=other.address)["error"]
    )
    script.close()


def test_a_replay_that_fails_on_one_rank_is_streamed_on_all(start):
    engine = start(2, restore=None)
    engine.sleep(2)
    engine.wake_up(["weights"])
    with mock.patch.object(engine.workers[0]._fastreload.device, "replay", side_effect=OSError):
        assert engine.reload()["route"] == "stream"
    engine.wake_up()
    assert engine.serves()


@pytest.mark.parametrize("is_asleep", [False, True])
def test_a_reload_undoes_what_was_derived_from_a_direct_write(start, is_asleep):
    engine = start(2, restore=None)
    if is_asleep:
        engine.sleep(2)
        engine.wake_up(["weights"])
    engine.ranks[1].modules[0].overwrite(["norm"], 1)
    assert engine.reload()["verified"]
    engine.wake_up()
    assert engine.serves()


def test_a_fallback_to_the_checkpoint_spares_what_another_rank_was_given(start):
    engine = start(2)
    engine.sleep(2)
    spoil_images(engine.caches[0])
    engine.ranks[0].fail("write")
    engine.wake_up(["weights"])
    engine.ranks[1].modules[0].overwrite(TARGET, 1)
    with pytest.raises(WakeError):
        engine.wake_up()
    assert engine.ranks[1].modules[0].holds(dict.fromkeys(model.NAMES, 1))


def test_a_fallback_that_fails_on_the_healthy_rank_can_be_repeated(start):
    engine = start(2)
    engine.sleep(2)
    spoil_images(engine.caches[0])
    engine.ranks[1].fail("write")
    engine.wake_up(["weights"])
    engine.wake_up()
    assert engine.serves()


def test_a_fallback_never_undoes_changes_that_the_sleep_left_out(start):
    engine = start(restore=Restore.UNCHANGED)
    engine.overwrite(["qk"], 1)
    engine.sleep(2)
    spoil_images(engine.caches[0])
    with pytest.raises(WakeError):
        engine.wake_up()


def test_engines_in_step_resume_together_when_one_has_mapped_its_weights(start):
    engine = start(engines=2)
    engine.sleep(2)
    engine.wake_up(["kv_cache"])
    engine.ranks[1].fail("wake_up")
    with pytest.raises(WakeError, match="wake_up broke"):
        engine.wake_up(["weights"])
    assert all(core.is_scheduler_paused() for core in engine.cores)
    engine.wake_up()
    assert engine.serves()


def test_an_engine_that_refuses_an_update_alone_goes_back_to_sleep_alone(start):
    engine = start(engines=2)
    engine.sleep(2)
    with pytest.raises(WakeError):
        fastreload.update(LLM(engine.cores[:1]), {"no.such": torch.ones(1)})
    assert not engine.status()["mapped"]
    engine.wake_up()
    assert engine.serves()


def test_a_save_that_lacks_a_damaged_model_retires_nothing(start, tmp_path):
    engine = start(cache_dir=tmp_path / "images")
    fastreload.update(engine, tensors(1))
    engine.sleep(2)
    engine.wake_up()
    engine.overwrite(["fc"], 2)
    engine.ranks[0].fail("write", after=1)
    with pytest.raises(WakeError):
        fastreload.update(engine, tensors(2, TARGET_NAMES))
    engine.sleep(2)
    engine.end()
    assert start(cache_dir=tmp_path / "images", start_from="latest").serves(1)


def test_a_dummy_drafter_that_one_rank_has_keeps_what_was_written(start):
    engine = start(2, drafter="last", prepare=dummy)
    engine.overwrite(["fc", "norm"], 1)
    engine.sleep(2)
    engine.wake_up()
    assert engine.serves(1, ["mtp.fc.weight", "norm.weight"])


def test_no_load_or_start_goes_over_weights_that_a_kernel_hides(start, tmp_path):
    def hiding(rank, is_dummy=False):
        rank.modules[0].hides_weights = rank.rank == 1
        if is_dummy:
            dummy(rank)

    engine = start(
        2, drafter=None, prepare=lambda r: hiding(r, True), cache_dir=tmp_path / "images"
    )
    fastreload.update(engine, tensors(1, TARGET["qk"]))
    engine.ranks[0].calls.clear()
    engine.sleep(2)
    assert "write" not in engine.ranks[0].calls
    engine.end()
    with pytest.raises(Error, match="A kernel keeps"):
        start(2, drafter=None, prepare=hiding, cache_dir=tmp_path / "images", start_from="latest")


def test_no_engine_in_step_resumes_while_another_is_damaged(start, other):
    engine = start(engines=2)
    engine.sleep(0)
    engine.ranks[1].fail("write", after=1)
    engine.rpc("fastreload_reload", path=other)
    with pytest.raises(WakeError):
        engine.resume_scheduler()
    assert all(core.is_scheduler_paused() for core in engine.cores)
