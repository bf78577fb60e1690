"""An engine that names neither flag: the fault is there, and the wheel changes nothing."""

import pytest
from engine.setups import on
from fastreload.bench.child import ChildError
from fastreload.engine.internals import DRAFTER_WARNING


@on("stock")
def test_the_client_says_which_flags_are_missing(engine):
    with pytest.raises(ChildError, match="--load-format fastreload or --worker-extension-cls"):
        engine.call("wake")


@on("stock")
def test_stock_reload_forgets_a_separate_drafter(engine):
    tokens, accepted, drafted = engine.decoded
    assert accepted == drafted > 0
    engine.rpc("discard_as", "zero")
    engine.sleep(2)
    engine.wake_up(["weights"])
    engine.rpc("reload_weights")
    engine.wake_up(["kv_cache"])
    assert engine.changed() >= engine.named("proj.weight", "draft") != set()
    assert engine.decode()[:2] == (tokens, 0)
    assert DRAFTER_WARNING in engine.log.read_text()


@on("fmt-eagle3")
def test_vllms_warning_of_a_lost_drafter_is_not_logged_where_it_is_false(engine):
    engine.sleep(2)
    engine.wake_up()
    assert "draft model weights" not in engine.log.read_text()
