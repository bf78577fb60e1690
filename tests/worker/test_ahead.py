"""What is done before the first sleep, and the replay that needs no image."""

import subprocess
import sys
import threading
from unittest import mock

import fastreload
import pytest
from fastreload import WakeError
from fastreload.options import Restore
from fastreload.restore import snapshot
from fastreload.restore.store import Store
from worker import model
from worker.model import TARGET, TARGET_NAMES
from worker.test_dummies import dummy


def images(engine):
    return [image for folder in engine.caches for image in folder.glob("*.safetensors")]


def test_the_first_sleep_reads_and_writes_no_file(start, caplog, other):
    with caplog.at_level("INFO", "vllm.fastreload"):
        engine = start()
    [image] = images(engine)
    assert engine.status()["models"]["target"]["image"] == str(image) and str(image) in caplog.text
    for version in (0, 1):
        with mock.patch.object(Store, "save") as save:
            engine.sleep(2)
        engine.wake_up()
        assert not save.called and engine.serves(version) and len(images(engine)) == 1
        engine.reload(path=other)
        engine.settle()


def test_a_folder_that_cannot_take_the_image_is_named_at_start_up(start, tmp_path, caplog):
    (tmp_path / "cache-0").touch()
    engine = start()
    assert "A level-2 sleep will fail to save the target" in caplog.text
    with pytest.raises(WakeError, match="cannot be saved"):
        engine.sleep(2)
    (tmp_path / "cache-0").unlink()
    engine.sleep(2)
    engine.wake_up()
    assert engine.serves()


@pytest.mark.parametrize("attribute", ["can_sleep", "is_real"])
def test_nothing_is_prepared_that_no_sleep_would_use(start, attribute):
    def prepare(rank):
        if attribute == "can_sleep":
            rank.can_sleep = False
        else:
            dummy(rank, has_checkpoint=False)

    assert not images(start(prepare=prepare))


@pytest.mark.parametrize("call", ["sleep", "update"])
def test_work_in_the_background_ends_before_the_weights_change_or_sleep(start, call):
    stock, running = snapshot.take, set()

    def take(*args, stop, **kwargs):
        if stop and not running:
            running.add(threading.current_thread())
            assert stop.wait(20)
        return stock(*args, stop=stop, **kwargs)

    with mock.patch.object(snapshot, "take", take):
        engine = start(is_hasty=True, drafter=None)
        assert engine.status()["preparing"] and engine.serves()
        if call == "sleep":
            engine.sleep(1)
        else:
            fastreload.update(engine, model.tensors(0, TARGET_NAMES))
        assert not engine.status()["preparing"] or call == "update"
        engine.sleep(1)
        engine.wake_up()
        engine.is_hasty = False
        engine.settle()
    assert images(engine)


@pytest.mark.parametrize("restore", [None, Restore.DRAFT])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("how", ["wake", "reload_weights", "fastreload_reload"])
def test_with_no_image_only_what_the_checkpoint_lacks_is_streamed(start, restore, ranks, how):
    engine = start(ranks, restore=restore)
    engine.sleep(2)
    engine.ranks[0].calls.clear()
    if how == "wake":
        fastreload.wake(engine)
    else:
        engine.wake_up(["weights"])
        engine.rpc(how)
        engine.wake_up()
    last = engine.status()["last"]
    assert (last["route"], last["verified"]) == ("replay", True)
    assert engine.serves() and not images(engine)
    streamed = [name for each in ("experts", "packed", "woven") for name in TARGET[each]]
    assert 0 < engine.ranks[0].calls.count("write") <= len(streamed)


def test_a_reload_after_an_update_derives_again_what_comes_from_the_weights(start):
    engine = start(restore=None)
    fastreload.update(engine, model.tensors(1, TARGET["norm"]))
    engine.sleep(2)
    engine.wake_up(["weights"])
    assert engine.reload()["changed"]
    engine.wake_up()
    assert engine.serves()


def test_a_buffer_that_the_checkpoint_fills_is_loaded_even_by_a_replay(start):
    class Buffered(model.Module):
        def load_weights(self, pairs, into, *args):
            pairs = dict(pairs)
            if "lm_head.buffer" in pairs and not any(t.is_meta for t in into.values()):
                self.buffer = pairs["lm_head.buffer"].clone()
            elif "lm_head.buffer" in pairs:
                pairs["lm_head.buffer"].sum()
            super().load_weights(pairs.items(), into, *args)

    buffer = model.tensor("norm.weight", 5)
    checkpoint = model.tensors(0) | {"lm_head.buffer": buffer}
    engine = start(restore=None, module=Buffered, checkpoint=checkpoint)
    assert engine.reload()["route"] == "replay"
    assert engine.ranks[0].modules[0].buffer.equal(buffer) and engine.serves()


EXITS = """
import time
from fastreload.restore.stop import poll_of
from fastreload.worker.saver import Saver

def take(last, stop):
    try:
        while True:
            poll_of(stop)()
            time.sleep(0.01)
    finally:
        time.sleep(0.1)
        print("tidied")

saver = Saver()
saver.prepare(take, "target")
"""


def test_an_exit_stops_the_work_and_lets_it_tidy_up():
    assert subprocess.check_output([sys.executable, "-c", EXITS], timeout=120) == b"tidied\n"
