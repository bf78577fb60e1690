"""Named to run last, since it uses up its engine."""

import pytest
from engine.setups import on
from fastreload.bench.child import ChildError
from fastreload.restore import cache


@on("experts")
def test_a_rank_killed_in_a_wake_fails_the_call_and_leaves_the_updates_on_disk(engine):
    engine.rpc("overwrite", "layers.1.", 1)
    engine.sleep(2)
    engine.rpc("die_in_wake", 0)
    engine.is_mendable = False
    with pytest.raises(ChildError):
        engine.wake_up()
    images = [image for image in cache.listing(engine.cache) if image.holds_updates]
    assert sorted(image.labels[-1].rank for image in images) == [0, 1]
