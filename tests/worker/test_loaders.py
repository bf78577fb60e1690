"""Updates of models whose loaders do more than copy, or that have no checkpoint to compare with."""

import fastreload
import pytest
import torch
from fastreload import WakeError
from fastreload.options import Restore
from worker import model
from worker.model import TARGET, TARGET_NAMES, tensors


def unreadable(rank):
    rank.modules[0].origin.catalog = None


class Lenient(model.Module):
    """It takes its slice of a tensor that is too long, as vLLM's loaders do."""

    def load_weights(self, pairs, *rest):
        super().load_weights(((n, t[: model.SHAPE[0]]) for n, t in pairs), *rest)


class Editing(model.Module):
    def load_weights(self, pairs, *rest):
        super().load_weights(((n, t.mul_(1) if n == "norm.weight" else t) for n, t in pairs), *rest)


@pytest.mark.parametrize(
    ("tensor", "why"),
    [(torch.ones(16, 4), "more than the model takes"), (torch.ones(8, 4).int(), "is I32, but")],
)
def test_with_no_checkpoint_a_tensor_must_still_fit(start, tensor, why):
    engine = start(drafter=None, prepare=unreadable, module=Lenient)
    with pytest.raises(WakeError, match=why):
        fastreload.update(engine, {TARGET["down"][0]: tensor})
    fastreload.update(engine, tensors(1, TARGET_NAMES))
    assert engine.serves(1)


def test_with_no_checkpoint_a_new_one_must_fill_the_model(start, tmp_path):
    engine = start(drafter=None, prepare=unreadable)
    path = model.write(tmp_path / "part", tensors(1, TARGET_NAMES[1:]))
    assert "lacks weights for 'embed'" in engine.ask("fastreload_reload", path=path)["error"]
    assert engine.serves(0)


def test_a_loader_never_edits_the_trainers_tensor(start):
    given = tensors(1, TARGET["norm"])
    version = given["norm.weight"]._version
    fastreload.update(start(drafter=None, module=Editing), given)
    assert given["norm.weight"]._version == version


def test_a_layer_that_was_found_to_be_rearranged_must_be_repaired_whole(start):
    def uncertain(rank):
        rank.modules[0].origin.is_certain = False

    engine, (first, second) = start(prepare=uncertain), TARGET["woven"]
    for names in ([first], [first], [second]):
        with pytest.raises(WakeError):
            fastreload.update(engine, tensors(1, names))
        assert not engine.cores[0].step()
    fastreload.update(engine, tensors(1, [first, second]))
    with pytest.raises(WakeError, match="only part of the layer"):
        fastreload.update(engine, tensors(2, [first]))
    assert engine.serves(1, [first, second])


def test_a_generator_that_leaves_out_a_lost_tensor_never_serves(start):
    engine = start(restore=Restore.DRAFT)
    engine.sleep(2)
    with pytest.raises(WakeError, match="leaves out target tensor 'embed'"):
        fastreload.update(engine, iter(tensors(1, TARGET_NAMES[1:]).items()))
    assert not engine.cores[0].step()


def test_a_generator_that_gives_half_a_repacked_layer_never_serves(fake):
    with pytest.raises(WakeError, match="only part of the layer"):
        fastreload.update(fake, iter(tensors(1, TARGET["packed"][:1]).items()))
    assert not fake.cores[0].step()


def test_changes_are_saved_whole_once_a_parameter_has_another_size(start):
    engine = start(restore=Restore.UNCHANGED, drafter=None)
    live = engine.ranks[0].modules[0].live
    live["down"] = torch.cat([live["down"]] * 2)[: model.SHAPE[0]]
    engine.overwrite(["down"], 1)
    engine.sleep(2)
    engine.wake_up()
    assert engine.serves(1, TARGET["down"])
