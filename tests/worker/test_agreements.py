"""How often the ranks wait for each other."""

import fastreload
import pytest
from fastreload.client import transport
from worker.model import tensors


def gathers(engine, action):
    before = engine.ranks[0].gathers
    action()
    return engine.ranks[0].gathers - before


@pytest.mark.parametrize("wake", [fastreload.wake, lambda engine: engine.wake_up()])
def test_a_wake_takes_three_agreements(start, wake):
    engine = start(2)
    engine.sleep(2)
    assert gathers(engine, lambda: wake(engine)) == 3 and engine.serves()


def test_no_batch_of_an_update_takes_an_agreement(start, monkeypatch):
    stock, counts = transport.hand_over, []
    engine = start(2)
    for version, limit in enumerate((1, 10**6), 1):
        monkeypatch.setattr(
            transport, "hand_over", lambda step, pairs, _, n=limit, **k: stock(step, pairs, n, **k)
        )
        given = iter(tensors(version).items())
        counts.append(gathers(engine, lambda given=given: fastreload.update(engine, given)))
        assert engine.serves(version)
    assert counts[0] == counts[1]
