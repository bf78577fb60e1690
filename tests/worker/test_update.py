"""`fastreload.update`."""

import asyncio
from unittest import mock

import fastreload
import pytest
import torch
from fastreload import WakeError
from fastreload.client import steps, update
from fastreload.client.sources import Source
from fastreload.options import Restore
from fastreload.restore import shared
from worker import model
from worker.core import LLM, at_once
from worker.model import NAMES, TARGET, TARGET_NAMES, tensors

PART = TARGET["qk"][:1] + TARGET["packed"] + TARGET["experts"][1:2] + ["mtp.fc.weight"]


def generator(given, then=None):
    """It reuses its memory, as one that gathers shards may."""
    for name, tensor in given.items():
        tensor = tensor.clone()
        yield name, tensor
        tensor.fill_(-1)
    if then:
        raise then


@pytest.fixture(params=["mapping", "generator", "path", "generator, apart", "mapping, apart"])
def form(request, tmp_path):
    if request.param.endswith("apart"):
        with mock.patch.object(update, "shared", mock.Mock(shared, Shared=shared.Shared)):
            yield dict if request.param.startswith("mapping") else generator
    elif request.param == "path":
        yield lambda given: model.write(tmp_path / "step", given)
    else:
        yield dict if request.param == "mapping" else generator


@pytest.mark.parametrize("level", [None, 1, 2])
@pytest.mark.parametrize("names", [NAMES, PART], ids=["whole", "part"])
@pytest.mark.parametrize("staging_bytes", [48, 128, 4096])
def test_what_is_named_changes_and_the_rest_stays(start, form, level, names, staging_bytes):
    engine = start(2, staging_bytes=staging_bytes)
    assert engine.serves()
    if level:
        engine.sleep(level)
    given = tensors(1, names)
    report = fastreload.update(engine, form(given))
    assert not engine.cores[0].cached and "refresh" in engine.ranks[0].calls
    assert report["bytes_read"] == 2 * sum(tensor.nbytes for tensor in given.values())
    assert engine.serves(1, names) and engine.ask("fastreload_verify")["ok"]
    assert not any(rank.has_room for rank in engine.ranks)


def own_tensors(engine):
    q, k = engine.ranks[0].modules[0].live["qk"].chunk(2)
    return dict(zip(TARGET["qk"], (q, k), strict=True))


def test_views_of_the_engines_own_weights_give_the_values_that_they_had(start):
    engine = start()
    (q_name, q), (k_name, k) = own_tensors(engine).items()
    wanted = torch.cat([k, q])
    fastreload.update(engine, {q_name: k, k_name: q})
    assert torch.equal(torch.cat([q, k]), wanted)


@pytest.mark.parametrize("kind", [dict, lambda given: iter(given.items())])
@pytest.mark.parametrize("level", [1, 2])
def test_views_of_sleeping_weights_are_never_taken_for_values(start, kind, level):
    engine = start(restore=Restore.UNCHANGED)
    given = own_tensors(engine) | tensors(0, set(NAMES) - set(TARGET["qk"]))
    engine.sleep(level)
    with pytest.raises(WakeError, match="lies in the engine's own weights"):
        fastreload.update(engine, kind(given))
    engine.wake_up()
    assert engine.serves()


def test_a_whole_target_is_not_replayed_first(fake):
    fake.sleep(2)
    fastreload.update(fake, tensors(1, TARGET_NAMES))
    status = fake.status()
    assert status["totals"]["wake"]["done"]["replay"]["bytes"] == status["models"]["draft"]["bytes"]
    assert fake.serves(1, TARGET_NAMES)


def test_room_is_borrowed_once_and_only_for_layers_that_are_processed_anew(start):
    engine = start(staging_bytes=48)
    fastreload.update(engine, generator(tensors(1, TARGET["qk"] + TARGET["down"])))
    assert "room" not in engine.ranks[0].calls
    fastreload.update(engine, generator(tensors(1)))
    assert engine.ranks[0].calls.count("room") == 1


def test_a_refusal_of_room_leaves_a_healthy_engine_serving(fake):
    fake.ranks[0].fail("room")
    with pytest.raises(WakeError, match="room broke"):
        fastreload.update(fake, tensors(1))
    assert fake.serves()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({}, "names no tensor"),
        (iter([]), "names no tensor"),
        (3, "takes a mapping"),
        ([torch.ones(1)], "needs .name, tensor. pairs"),
        ({"norm.weight": [1.0]}, "is a list"),
        ({"norm.weight": torch.ones(4, device="meta")}, "meta"),
        ([("norm.weight", torch.ones(4))] * 2, "given twice"),
        ("/no/such/folder", "does not exist"),
        (tensors(1) | {"nonsense": torch.ones(4)}, "'nonsense' does not fit"),
        (tensors(1) | {"lm_head.bias": torch.ones(4)}, "has no tensor 'lm_head.bias'"),
        (
            tensors(1) | {"norm.weight": torch.ones(8)},
            r"has shape \[8\], but the model needs \[4\]",
        ),
        (tensors(1) | {"norm.weight": torch.ones(4).int()}, "is I32, but the model needs F32"),
        (tensors(1, TARGET["packed"][:1]), "only part of the layer .*'packed'"),
        (tensors(1, TARGET["woven"][:1]), "only part of the layer .*'woven'"),
        ({"lm_head.weight": model.tensor("embed.weight", 1)}, "head is tied"),
        (tensors(1) | {"lm_head.weight": model.tensor("embed.weight", 2)}, "head is tied"),
    ],
)
@pytest.mark.parametrize("level", [None, 2])
def test_a_bad_update_is_refused_and_changes_nothing(start, source, cause, level):
    engine = start()
    if level:
        engine.sleep(level)
    with pytest.raises(fastreload.Error, match=cause):
        fastreload.update(engine, source)
    if level:
        assert engine.is_sleeping()
        assert not engine.status()["mapped"] or isinstance(source, type(iter([])))
        engine.wake_up()
    assert engine.serves() and engine.status()["totals"]["update"]["failures"] == 1


def test_a_tied_head_is_taken_if_it_equals_the_embedding(fake, form):
    head = {"lm_head.weight": model.tensor("embed.weight", 1)}
    fastreload.update(fake, form(head | tensors(1)))
    assert fake.serves(1)
    with pytest.raises(WakeError, match="head is tied"):
        fastreload.update(fake, form(head | tensors(2)))
    assert not fake.serves(2)


def test_an_update_that_stops_half_way_pauses_until_it_is_repeated(start):
    engine, names = start(2, staging_bytes=48), TARGET["qk"] + TARGET["down"]
    with pytest.raises(ArithmeticError):
        fastreload.update(engine, generator(tensors(1, names), ArithmeticError("it broke")))
    with pytest.raises(WakeError, match=r"stopped half way.*it broke"):
        engine.wake_up()
    with pytest.raises(WakeError, match="leaves out target tensor 'qk'"):
        fastreload.update(engine, tensors(2, names[1:]))
    with pytest.raises(ArithmeticError):
        fastreload.update(engine, generator(tensors(2, TARGET["embed"]), ArithmeticError()))
    with pytest.raises(WakeError, match="leaves out target tensor 'embed'"):
        fastreload.update(engine, tensors(2, names))
    fastreload.update(engine, tensors(2, names + TARGET["embed"]))
    assert engine.serves(2, names + TARGET["embed"])


@pytest.mark.parametrize(("call", "can_wake"), [("write", True), ("derive", False)])
def test_a_whole_update_that_fails_asleep_leaves_the_old_weights_if_it_can(fake, call, can_wake):
    fake.overwrite(["qk"], 2)
    fake.sleep(2)
    fake.ranks[-1].fail(call, 2 * can_wake)
    with pytest.raises(WakeError, match=f"{call} broke"):
        fastreload.update(fake, tensors(1, TARGET_NAMES))
    if can_wake:
        fake.wake_up()
        assert fake.serves(2, TARGET["qk"])
    else:
        with pytest.raises(WakeError, match="would undo the updates"):
            fake.wake_up()


@pytest.mark.parametrize("restore", [Restore.DRAFT, None])
def test_a_partial_update_never_brings_back_older_weights(start, form, restore):
    engine = start(restore=restore)
    fastreload.update(engine, tensors(1, TARGET_NAMES))
    engine.sleep(2)
    with pytest.raises(WakeError, match=r"leaves out target tensor 'embed'.*would undo"):
        fastreload.update(engine, form(tensors(2, TARGET["qk"])))
    assert engine.is_sleeping()
    fastreload.update(engine, form(tensors(2, TARGET_NAMES)))
    assert engine.serves(2, TARGET_NAMES)


def test_a_rearranged_layer_is_found_out_even_without_the_first_checkpoint(start):
    def doubt(rank):
        rank.modules[0].origin.is_certain = False

    engine = start(prepare=doubt)
    for rank in engine.ranks:
        rank.has_room = True
    with pytest.raises(WakeError, match="only part of the layer"):
        fastreload.update(engine, tensors(1, TARGET["woven"][:1]))
    assert engine.is_sleeping()
    with pytest.raises(WakeError, match="leaves out target tensor 'woven'"):
        fastreload.update(engine, tensors(1, TARGET["down"]))
    fastreload.update(engine, tensors(1, TARGET["woven"]))
    assert engine.serves(1, TARGET["woven"])


class Deriving(model.Module):
    """As a reranker does, it makes `norm` from another tensor, anew in each call."""

    def load_weights(self, pairs, into, *args):
        pairs = dict(pairs)
        given = pairs.pop("norm.weight", None)
        super().load_weights(pairs.items(), into, *args)
        into["norm"].copy_(torch.zeros(4) if given is None else given * 1)


def test_a_weight_that_the_loader_derives_in_every_call_is_derived_last(start, form):
    engine = start(module=Deriving, staging_bytes=48)
    fastreload.update(engine, form(tensors(1, ["norm.weight", *TARGET["qk"]])))
    assert engine.serves(1, ["norm.weight", *TARGET["qk"]])
    with pytest.raises(WakeError, match=r"derives 'norm' anew.*leaves out 'norm\.weight'"):
        fastreload.update(engine, form(tensors(2, TARGET["qk"])))
    assert not engine.serves(2, TARGET["qk"])


def test_an_update_to_weights_that_no_digest_sees_is_not_forgotten(start):
    def hide(rank):
        rank.modules[0].hides_weights = True

    engine = start(prepare=hide)
    fastreload.update(engine, tensors(0))
    assert engine.status()["models"]["target"]["updated"]
    for _ in range(2):
        assert engine.reload()["bytes_read"]
        assert not engine.status()["models"]["target"]["updated"]


def test_nothing_is_written_if_the_caches_cannot_be_dropped(fake):
    fake.cores[0].can_reset = False
    with pytest.raises(WakeError, match="could not drop what it has cached"):
        fastreload.update(fake, tensors(1))
    assert fake.serves()


def begun(engine, count=2):
    script, result = update._steps(engine, engine, [Source("target", tensors(1))], "keep"), None
    for _ in range(count):
        result = script.send(result)()
    return script, result


def test_a_second_update_is_refused_and_harms_the_first_in_no_way(fake):
    script, result = begun(fake)
    with pytest.raises(WakeError, match="Another update is running"):
        fastreload.update(fake, tensors(2))
    with pytest.raises(StopIteration):
        while True:
            result = script.send(result)()
    assert fake.serves(1)


@pytest.mark.parametrize("steps", range(1, 9))
def test_an_update_whose_caller_has_gone_does_not_block_the_next(fake, steps):
    begun(fake, steps)[0].close()
    fastreload.update(fake, tensors(2))
    assert fake.serves(2)


def test_a_caller_on_another_host_is_given_ten_minutes(fake):
    with mock.patch("time.monotonic", return_value=0.0) as clock:
        fake.rpc("_fastreload_update", step="begin", caller=["/nowhere", "far away"])
        clock.return_value = 599.0
        with pytest.raises(WakeError, match="Another update is running"):
            fastreload.update(fake, tensors(1))
        clock.return_value = 601.0
        fastreload.update(fake, tensors(1))
    late = fake.ask("_fastreload_update", step="finish", caller=["/nowhere", "far away"], tied={})
    assert "has been ended" in late["error"] and fake.serves(1)


@pytest.mark.parametrize("calls", range(1, 10))
def test_a_cancelled_update_leaves_no_update_open(fake, calls):
    class Async:
        made = 0

        def __getattr__(self, name):
            async def call(*args, **kwargs):
                self.made += 1
                if self.made == calls:
                    self.task.cancel()
                await asyncio.sleep(0)
                return getattr(fake, name)(*args, **kwargs)

            return call

    async def main():
        llm = Async()
        llm.task = asyncio.create_task(fastreload.update_async(llm, tensors(1)))
        with pytest.raises(asyncio.CancelledError):
            await llm.task
        assert not fake.workers[0]._fastreload.state.operation

    asyncio.run(main())
    assert fake.serves(0) or fake.serves(1) or "stopped half way" in fake.status()["refusal"]
    fastreload.update(fake, tensors(2))
    assert fake.serves(2)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({}, "names no tensor"),
        (tensors(1, TARGET["qk"]), "different tensors"),
        (generator(tensors(1)), "different calls"),
    ],
)
def test_ranks_with_callers_of_their_own_fail_together(start, second, cause):
    engine = start(2, launched=True)
    pairs = zip(engine.cores, (tensors(1), second), strict=True)
    errors = at_once([lambda c=c, s=s: fastreload.update(LLM([c]), s) for c, s in pairs])
    assert all(isinstance(error, WakeError) and cause in str(error) for error in errors)
    assert engine.serves()


def test_ranks_that_are_given_different_levels_do_not_sleep(start):
    engine = start(2, launched=True)
    errors = at_once([lambda c=c, n=n: c.sleep(n) for n, c in enumerate(engine.cores, 1)])
    assert all("different calls" in str(error) for error in errors)
    assert not any(rank.asleep for rank in engine.ranks)


def test_no_update_begins_before_the_last_has_resumed_the_engine(fake):
    script, result = begun(fake, 0)
    while not fake.status()["totals"]["update"]["done"]:
        result = script.send(result)()
    with pytest.raises(WakeError, match="Another update is running"):
        fastreload.update(fake, tensors(2))
    script.send(result)()
    assert fake.serves(1)


@pytest.mark.parametrize(("mode", "is_ended"), [("abort", True), ("keep", False)])
@pytest.mark.parametrize("level", [0, 2])
def test_the_mode_applies_to_requests_that_an_earlier_pause_froze(fake, mode, is_ended, level):
    fake.sleep(level, "keep")
    fake.cores[0].scheduler.running = 1
    fake.cores[0].reset_prefix_cache = lambda **_: True
    steps.run(update._steps(fake, fake, [Source("target", tensors(1))], mode))
    assert fake.cores[0].scheduler.running != is_ended and fake.serves(1)
