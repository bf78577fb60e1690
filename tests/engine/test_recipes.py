"""The engine arguments and the order of calls of RL frameworks, as `docs/recipes.md` has them."""

import pytest
from engine.setups import TRANSFER, Setup
from engine.test_frameworks import transfer
from fastreload.bench.child import ChildError

UNCHANGED = {"restore": "unchanged", "always_level2": True}
#: No step sends the embedding, the head or the last norm.
SENT = "model.layers."


def steps(engine):
    """Yields the file of each step's weights, and compares the engine with it afterwards."""
    found = []
    for folder in (engine.other, engine.clean, engine.other):
        yield str(folder / "target" / "model.safetensors")
        found.append(engine.tensors())
        assert engine.status()["valid"] and engine.decode()[2] > 0
    assert engine.status()["totals"]["sleep"]["done"].keys() == {"2"}
    engine.reload(route="stream")
    assert not engine.changed(found[1]) and found[0] == found[2]
    assert engine.changed(found[0]) >= engine.named("proj.weight")
    assert engine.changed(found[0]) <= engine.named(SENT)


@pytest.mark.parametrize(("kind", "level"), [("eagle3", 2), ("mtp", 1)])
def test_verl(start, kind, level):
    arguments = {"load_format": "dummy", "distributed_executor_backend": "mp"}
    engine = start(Setup(kind, "switch", arguments, UNCHANGED, apart=level == 1, decodes=False))
    for file in steps(engine):
        engine.reset_prefix_cache()
        engine.sleep(level)
        engine.wake_up(["weights"])
        engine.rpc("load_in_buckets", file, SENT)
        engine.wake_up(["kv_cache"])
    assert not list(engine.cache.glob("updates-*"))


def test_skyrl(start):
    engine = start(Setup("eagle3", "switch", TRANSFER, UNCHANGED, apart=True))
    for file in steps(engine):
        engine.reset_prefix_cache()
        engine.sleep(2)
        engine.wake_up(["weights"])
        transfer(engine, {"file": file, "part": SENT})
        engine.wake_up(["kv_cache"])
    assert not list(engine.cache.glob("updates-*"))
    engine.rpc("overwrite", "model.norm", 1)
    engine.sleep(2)
    with pytest.raises(ChildError, match=r"Nothing has written target tensor 'model\.norm\.weight"):
        engine.wake_up()


def test_openrlhf(start):
    engine = start(Setup("draft", "switch", options={"always_level2": True}))
    engine.sleep(1)
    for file in steps(engine):
        engine.wake_up()
        engine.rpc("load_as_trainer", file, SENT)
        engine.reset_prefix_cache()
        engine.sleep(1)
        engine.wake_up()
