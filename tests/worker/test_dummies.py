"""Engines that start from dummy weights, or from files that fastreload cannot read."""

import fastreload
import pytest
import torch
from fastreload.options import Restore
from worker.model import TARGET, TARGET_NAMES, tensors

Q = TARGET["qk"][0]


def dummy(rank, has_checkpoint=True):
    for module in rank.modules:
        module.origin.is_real = module.origin.is_certain = False
        module.origin.catalog = module.origin.catalog if has_checkpoint else None
        for live in module.live.values():
            live.uniform_()
        module.derive()


@pytest.mark.parametrize("restore", [Restore.ALL, Restore.UNCHANGED])
@pytest.mark.parametrize("drafter", ["mtp", "last", "apart"])
@pytest.mark.parametrize("names", [[], [Q, "norm.weight"], TARGET_NAMES], ids=len)
def test_what_nobody_wrote_comes_from_the_checkpoint(start, caplog, restore, drafter, names):
    engine = start(2, prepare=dummy, restore=restore, drafter=drafter)
    if names:
        fastreload.update(engine, tensors(1, names))
        if names is TARGET_NAMES:
            for rank in engine.ranks:
                rank.modules[0].live["experts"][:, -1] = 0
    engine.sleep(2)
    if names and restore is Restore.UNCHANGED:
        fastreload.update(engine, tensors(1, names))
    engine.wake_up()
    assert engine.serves(1, names) and "Dummy" not in caplog.text


def test_with_no_checkpoint_one_warning_names_what_nobody_wrote(start, caplog):
    engine = start(2, prepare=lambda rank: dummy(rank, has_checkpoint=False))
    drafter = engine.ranks[1].modules[1].live["fc"]
    before = drafter.clone()
    for _ in range(2):
        engine.sleep(2)
        engine.wake_up(["weights"])
        engine.overwrite(TARGET, 1)
        engine.wake_up()
    assert caplog.text.count("Dummy values are still in draft tensor 'fc'. ") == 1
    assert torch.equal(drafter, before)


def test_no_dummy_value_serves_beside_an_update_of_some_tensors_or_rows(start):
    engine = start(2, prepare=dummy)
    assert engine.serves()
    fastreload.update(engine, tensors(1, [Q]))
    assert engine.serves(1, [Q])


def test_a_checkpoint_of_another_kind_than_the_model_is_not_loaded_or_compared_with(start):
    engine = start(prepare=dummy, checkpoint={n: t.int() for n, t in tensors(0).items()})
    assert not engine.serves()
    with pytest.raises(fastreload.WakeError, match="is I32, but the model needs"):
        fastreload.update(engine, {name: tensor.int() for name, tensor in tensors(1).items()})
    fastreload.update(engine, tensors(1))
    assert engine.ranks[0].modules[1].holds(dict.fromkeys(tensors(1), 1))
