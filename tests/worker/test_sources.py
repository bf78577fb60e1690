"""What `update` takes besides tensors under a checkpoint's names."""

import asyncio
from types import SimpleNamespace

import fastreload
import pytest
import torch
from fastreload import WakeError
from worker import model
from worker.model import NAMES, TARGET_NAMES, tensors

DRAFT = ["mtp.fc.weight"]


def module(given):
    root = torch.nn.Module()
    for name, tensor in given.items():
        *path, last = name.split(".")
        layer = root
        for word in path:
            layer = layer._modules.setdefault(word, torch.nn.Module())
        layer.register_buffer(last, tensor)
    return root


class Sharded(torch.Tensor):
    """It counts its gathers."""

    device_mesh, gathers = SimpleNamespace(device_type="cpu"), 0

    def full_tensor(self):
        Sharded.gathers += 1
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize("drafter", ["mtp", "apart", "last"])
@pytest.mark.parametrize("names", [TARGET_NAMES, []], ids=["both", "alone"])
@pytest.mark.parametrize("form", ["mapping", "generator", "path", "module"])
def test_the_drafter_takes_the_same_forms(start, tmp_path, drafter, names, form):
    def given(names):
        made = tensors(1, names)
        if form == "path":
            return model.write(tmp_path / names[0], made)
        return {"mapping": dict, "generator": lambda t: iter(t.items()), "module": module}[form](
            made
        )

    engine = start(2, drafter=drafter)
    engine.sleep(2)
    fastreload.update(engine, given(names) if names else None, draft=given(DRAFT))
    assert engine.serves(1, names + DRAFT)


@pytest.mark.parametrize(
    ("drafter", "arguments", "why"),
    [
        (None, {"draft": tensors(1, DRAFT)}, "has no drafter"),
        ("mtp", {}, "needs weights, draft or both"),
        ("mtp", {"weights": tensors(1), "draft": tensors(2, DRAFT)}, "in weights and in draft"),
        ("mtp", {"draft": tensors(1, ["norm.weight"])}, "drafter has no tensor 'norm.weight'"),
        ("mtp", {"weights": "s3://bucket/step"}, "reads no URL"),
        ("mtp", {"weights": {"q.lora_A.weight": torch.ones(1)}}, "the PEFT model itself"),
        ("mtp", {"weights": tensors(1) | {"module.norm.weight": torch.ones(4)}}, "given twice"),
        ("mtp", {"weights": module(tensors(1)).to("meta")}, "on the meta device"),
    ],
)
def test_a_refusal_says_why_and_writes_nothing(start, drafter, arguments, why):
    engine = start(2, drafter=drafter)
    with pytest.raises(WakeError, match=why):
        fastreload.update(engine, **arguments)
    assert engine.serves(0)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "module.base_model.model."])
def test_wrappers_prefixes_are_stripped(fake, prefix):
    inner = "layers.0._checkpoint_wrapped_module."
    given = {prefix + name.replace("layers.0.", inner): t for name, t in tensors(1).items()}
    fastreload.update(fake, given)
    assert fake.serves(1)


def test_a_prefix_that_the_checkpoint_has_is_kept(start):
    class Lenient(model.Module):
        def load_weights(self, pairs, *rest):
            super().load_weights((p for p in pairs if p[0] != "module.extra"), *rest)

    extra = {"module.extra": torch.ones(1)}
    engine = start(checkpoint=tensors(0) | extra, module=Lenient, drafter=None)
    fastreload.update(engine, tensors(1, TARGET_NAMES) | extra)
    assert engine.serves(1)


@pytest.mark.parametrize("outcome", ["updates", "is refused", "only helps"])
def test_every_rank_takes_part_in_every_gather(fake, outcome):
    given = {name: tensor.as_subclass(Sharded) for name, tensor in tensors(1).items()}
    Sharded.gathers = 0
    if outcome == "is refused":
        fake.cores[0].can_reset = False
        with pytest.raises(WakeError):
            fastreload.update(fake, given)
    else:
        fastreload.update(fake if outcome == "updates" else None, given)
    assert Sharded.gathers == len(NAMES) and fake.serves(int(outcome == "updates"))


class Waiting:
    async def collective_rpc(self):
        pass


@pytest.mark.parametrize(
    ("function", "llm", "cure"),
    [
        ("update", "http://localhost:8000", "weight-transfer API"),
        ("wake", "localhost:8000", "`fastreload wake URL`"),
        ("update", Waiting(), "await fastreload.update_async"),
        ("wake", Waiting(), "await fastreload.wake_async"),
        ("update_async", None, "only on a rank that holds shards"),
        ("update_async", "fake", "call fastreload.update for"),
        ("wake_async", "fake", "call fastreload.wake for"),
        ("update", SimpleNamespace(collective_rpc=SimpleNamespace(remote=1)), "inside the actor"),
        ("update", torch.nn.Module(), "as the first argument"),
    ],
)
def test_the_wrong_kind_of_engine_is_told_what_to_call(start, function, llm, cure):
    arguments = [start() if llm == "fake" else llm, *[tensors(1)] * ("update" in function)]
    with pytest.raises(WakeError, match=cure):
        asyncio.run(getattr(fastreload, function)(*arguments))


def test_a_head_that_the_drafter_borrows_is_named_in_a_warning(start, caplog):
    engine = start(drafter="apart")
    fastreload.update(engine, draft=tensors(1, DRAFT) | {"lm_head.weight": torch.ones(2)})
    assert engine.serves(1, DRAFT) and "no 'lm_head.weight' of its own" in caplog.text
