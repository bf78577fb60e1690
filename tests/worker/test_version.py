"""What a reload of a known checkpoint may skip, on a model that holds its files' very bytes."""

import mmap

import fastreload
import pytest
import torch
from fastreload import WakeError
from fastreload.options import Restore
from safetensors.torch import save
from worker import model
from worker.model import TARGET, tensors

PLAN = {name: TARGET[name] for name in ("embed", "norm", "qk", "down")}
NAMES = [name for names in PLAN.values() for name in names]


class Plain(model.Module):
    def __init__(self, *args):
        super().__init__(*args)
        self.plan, self.live = PLAN, {name: self.live[name] for name in PLAN}


class Hiding(Plain):
    def __init__(self, *args):
        super().__init__(*args)
        self.hides_weights = True


class Computing(Plain):
    """Only its loader makes the buffer, from the checkpoint's tensor."""

    def load_weights(self, pairs, *rest):
        def watched():
            for name, given in pairs:
                if name == "norm.weight":
                    self.doubled.copy_(2 * given)
                yield name, given

        super().load_weights(watched(), *rest)

    def derive(self):
        pass


class Untraceable(Plain):
    """Its loader looks at values, which a trace does not have."""

    def load_weights(self, pairs, *rest):
        super().load_weights(((n, t) for n, t in pairs if t.sum().item()), *rest)


@pytest.fixture
def plain(start):
    def plain(module=Plain, **options):
        engine = start(drafter=None, module=module, checkpoint=tensors(0, NAMES), **options)
        engine.ranks[0].calls.clear()
        return engine

    return plain


@pytest.fixture
def other(tmp_path):
    return model.write(tmp_path / "other", tensors(1, NAMES))


def wake_weights(engine):
    engine.sleep(2)
    engine.wake_up(["weights"])


@pytest.mark.parametrize("has_slept", [False, True])
def test_a_reload_of_untouched_weights_runs_no_model_code(plain, has_slept):
    engine = plain(restore=Restore.DRAFT)
    if has_slept:
        wake_weights(engine)
    assert engine.reload()["verified"]
    engine.wake_up()
    assert engine.serves() and {"write", "derive", "room"}.isdisjoint(engine.ranks[0].calls)


def by_update(engine, _):
    fastreload.update(engine, tensors(1, ["norm.weight"]))


def by_hand(engine, _):
    engine.overwrite(["norm"], 1)


def by_hand_in_a_sleep(engine, _):
    wake_weights(engine)
    engine.overwrite(["norm"], 1)


def by_reload(engine, other):
    engine.reload(path=other)


def by_a_failed_update(engine, _):
    engine.ranks[0].fail("derive")
    with pytest.raises(WakeError):
        fastreload.update(engine, tensors(1, NAMES))


def by_a_failed_update_in_a_sleep(engine, other):
    engine.sleep(2)
    by_a_failed_update(engine, other)


def by_new_memory(engine, _):
    live = engine.ranks[0].modules[0].live
    live["qk"] = torch.zeros_like(live["qk"])


@pytest.mark.parametrize("restore", [Restore.ALL, Restore.DRAFT])
@pytest.mark.parametrize(
    "change",
    [
        by_update,
        by_hand,
        by_hand_in_a_sleep,
        by_reload,
        by_a_failed_update,
        by_a_failed_update_in_a_sleep,
        by_new_memory,
    ],
)
def test_going_back_derives_again_after_any_change(plain, other, change, restore):
    engine = plain(restore=restore)
    change(engine, other)
    assert engine.reload(path=str(engine.folder))["verified"]
    engine.wake_up()
    assert engine.serves()


def test_a_model_with_weights_that_no_digest_sees_is_always_derived_again(plain):
    engine = plain(Hiding)
    engine.reload()
    assert "derive" in engine.ranks[0].calls


@pytest.mark.parametrize("module", [Computing, Untraceable])
def test_going_back_repeats_what_only_the_loader_computes(plain, other, module):
    engine = plain(module)
    for version, path in ((1, other), (0, str(engine.folder)), (1, other)):
        engine.reload(path=path)
        assert engine.serves(version)


def test_each_kind_of_load_does_its_own_work_once(plain, other):
    engine = plain()
    calls = engine.ranks[0].calls
    for path, writes in ((other, len(NAMES)), (str(engine.folder), 0)):
        calls.clear()
        engine.reload(path=path)
        assert [calls.count(call) for call in ("write", "derive", "refresh")] == [writes, 1, 1]


def test_room_is_found_before_a_replay_overwrites_anything(start, tmp_path):
    engine = start(drafter=None)
    engine.reload(path=model.write(tmp_path / "next", tensors(1)))
    engine.ranks[0].fail("room")
    assert "room broke" in engine.ask("fastreload_reload", path=str(engine.folder))["error"]
    assert engine.serves(1)


def test_a_reload_is_verified_only_if_every_model_is(start, tmp_path):
    engine = start(drafter="apart")
    new = model.write(tmp_path / "next", tensors(1))
    report = engine.reload(path=new, draft_path=str(tmp_path / "drafter"))
    assert (report["verified"], report["changed"]) == (False, True)


def test_a_known_checkpoint_goes_to_the_memory_that_a_parameter_has_now(plain, other):
    engine = plain()
    engine.reload(path=other)
    by_new_memory(engine, other)
    engine.reload(path=str(engine.folder))
    assert engine.serves()


def test_a_wake_refuses_a_change_that_reaches_only_one_rank(plain):
    engine, given = plain(ranks=2, restore=None), tensors(0, NAMES)
    engine.sleep(2)
    given["layers.0.q.weight"][-1] += 1
    model.write(engine.folder, given)
    with pytest.raises(WakeError, match=r"has changed.*'qk'"):
        fastreload.wake(engine)


def test_a_change_that_no_time_stamp_shows_is_loaded_twice_and_then_replays(plain):
    engine = plain()
    with (engine.folder / "model.safetensors").open("r+b") as f, mmap.mmap(f.fileno(), 0) as mapped:
        # Only the first write to a page of a map moves the file's time.
        mapped[:] = mapped[:]
        engine.reload()
        mapped[:] = save(tensors(2, NAMES))
        assert not engine.reload()["verified"] and "room" in engine.ranks[0].calls
    engine.sleep(2)
    assert fastreload.wake(engine)["route"] == "replay" and engine.serves(2)
