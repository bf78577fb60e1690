"""New weights give the outputs of a fresh stock start on them, or are refused and cost nothing."""

import os
import random
import shutil
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
from engine import variants
from engine.handle import Engine
from engine.setups import Setup, on
from fastreload.bench.child import ChildError

#: It fills several blocks of the prefix cache.
PROMPT = " ".join(map(str, range(10, 60)))


def by_method(engine, path, **kwargs):
    if not (report := engine.ask("fastreload_reload", path=path, **kwargs))["ok"]:
        raise ChildError(report["error"])


def by_roll_out(engine, path):
    before = engine.status()["models"]["target"]["checkpoint"]
    engine.rpc("update_config", {"model_config": {"model": path}})
    if not (report := engine.ask("_fastreload_check_roll_out"))["ok"]:
        engine.rpc("update_config", {"model_config": {"model": before}})
        raise ChildError(report["error"])
    assert engine.ask("_fastreload_roll_out", place=report["place"])["ok"]


#: Each route, and whether it wakes the weights by itself.
ROUTES = [
    (by_method, False),
    (lambda engine, path: by_method(engine, path, route="stream"), False),
    (lambda engine, path: engine.rpc("reload_weights", weights_path=path), False),
    (lambda engine, path: engine.update(str, path), True),
    (by_roll_out, True),
]


def take(engine, folder, route, is_asleep):
    load, wakes = route
    engine.sleep(2 * is_asleep)
    try:
        if is_asleep and not wakes:
            engine.wake_up(["weights"])
        load(engine, str(folder))
    finally:
        engine.wake_up()


@on("llama", "fmt-moe", "fmt-repacked", "fmt-tp2")
def test_every_route_and_change_equals_a_fresh_start_or_is_refused(
    engine, engine_env, models, tmp_path
):
    def changed(name, change):
        change(folder := shutil.copytree(engine.other / "target", tmp_path / name))
        return folder

    kwargs = engine.setup.kwargs | {"model": str(engine.other / "target")}
    stock = replace(engine.setup, flags="stock", kwargs=kwargs, decodes=False)
    with (
        mock.patch.dict(os.environ, engine_env, clear=True),
        closing(Engine(stock, tmp_path / "stock", models)) as fresh,
    ):
        expected = fresh.logprobs(PROMPT)
    draw = random.Random(f"{engine.setup.kind}{os.environ.get('SEED', '')}")
    engine.reset_prefix_cache()
    old = engine.logprobs(PROMPT)
    assert old != expected
    routes = draw.sample(ROUTES, len(ROUTES)) * 2 * len(variants.OTHER)
    for number, (culprit, change) in enumerate(variants.OTHER.items()):
        # A server applies these, as `tests/serving` shows.
        if routes[-1][0] is by_roll_out and culprit in variants.SERVED:
            routes.pop()
        with pytest.raises(ChildError, match=culprit):
            take(engine, changed(f"other-{number}", change), routes.pop(), draw.random() < 0.5)
        assert not engine.changed() and not engine.is_sleeping()
    for name, change in variants.SAME.items():
        take(engine, changed(name, change), routes.pop(), draw.random() < 0.5)
        assert engine.logprobs(PROMPT) == expected, name
        report = engine.reload(path=str(engine.shard.parent))
        assert (report["route"], report["verified"]) == ("replay", True)
        assert engine.logprobs(PROMPT) == old, name
    engine.assert_as_started()


@on("llama")
def test_a_blocks_hash_depends_on_the_weights_and_on_the_clients_salt(engine):
    def hashes(path):
        engine.reload(path=str(path))
        return [engine.first_block_hash(PROMPT, salt) for salt in (None, "a client's")]

    new, old, again = (
        hashes(each / "target") for each in (engine.other, engine.clean, engine.other)
    )
    assert len({*new, *old}) == 4 and again == new


def test_a_connector_that_cannot_tell_weights_apart_is_given_no_new_ones(start, tmp_path):
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    engine = start(Setup("dense", "format", {"kv_transfer_config": connector}, decodes=False))
    with pytest.raises(ChildError, match="ExampleConnector is not known"):
        engine.update(str, engine.other / "target")
    engine.sleep(2)
    engine.wake_up()
    assert engine.reload()["verified"] and not engine.changed()


def test_a_reload_mends_a_load_of_vllms_own_that_stopped_half_way(start):
    engine = start(Setup("dense", "format", {"quantization": "viewing"}))
    with pytest.raises(ChildError, match="the trainer has gone"):
        engine.rpc("reload_some", str(engine.other / "target" / engine.shard.name), 6)
    engine.reload()
    engine.wake_up()
    engine.assert_as_started()


@on("harsh")
def test_a_roll_out_borrows_the_kv_cache_that_it_has_emptied(engine):
    [before] = engine.rpc("count_loans")
    take(engine, engine.other / "target", (by_roll_out, True), is_asleep=False)
    assert engine.rpc("count_loans") == [before + 1] and engine.changed()
