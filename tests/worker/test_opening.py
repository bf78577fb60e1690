"""All ranks open one checkpoint, whatever happens to its folder meanwhile."""

import threading
from functools import partial

import fastreload
import pytest
from fastreload.checkpoint.catalog import Entry
from fastreload.worker import opening
from worker import model
from worker.core import at_once
from worker.model import DRAFT, SHAPE


def refusal(engine, path):
    report = engine.ask("fastreload_reload", path=path)
    assert engine.serves() and "write" not in engine.ranks[0].calls
    return report["error"]


def test_files_that_change_while_their_settings_are_checked_are_refused(start, other, tmp_path):
    engine = start(drafter=None)
    engine.ranks[0].modules[0].check_fit = lambda *_: model.write(
        tmp_path / "other", model.tensors(2, model.TARGET_NAMES)
    )
    assert "changed while it was being opened" in refusal(engine, other)


def test_ranks_on_one_host_may_not_open_different_files(start, other):
    engine, gate = start(2, drafter=None), threading.Event()
    first, second = (rank.modules[0].origin for rank in engine.ranks)
    open_second, gather = second.open, engine.ranks[0].gather
    is_open = []

    def open_first(place, open_it=first.open):
        is_open.append(True)
        return open_it(place)

    def gather_first(*args):
        if is_open:
            gate.set()
        return gather(*args)

    def open_later(place):
        assert gate.wait(10)
        (place / "model.safetensors").unlink()
        model.write(place, model.tensors(2))
        return open_second(place)

    first.open, engine.ranks[0].gather, second.open = open_first, gather_first, open_later
    assert "changed while it was being opened" in refusal(engine, other)


def test_a_host_that_lacks_the_first_ranks_place_uses_its_own(start, other, tmp_path):
    engine = start(2)
    engine.ranks[0].modules[0].origin.find = lambda *_, **__: tmp_path / "on another host"
    finds = [
        partial(opening.find, w.rank, w._fastreload.models[0], (other, None))
        for w in engine.workers
    ]
    places = at_once(finds)
    assert list(map(str, places)) == [str(tmp_path / "on another host"), other]


def test_a_drafter_that_only_one_rank_has_takes_a_checkpoint(start, tmp_path):
    engine, names = start(2, drafter="last"), DRAFT["fc"]
    fastreload.update(engine, draft=model.write(tmp_path / "new", model.tensors(1, names)))
    assert engine.serves(1, names)


@pytest.mark.parametrize(
    ("name", "shape", "is_tied"),
    [
        ("lm_head.weight", SHAPE, True),
        ("lm_head.weight", None, False),
        ("transformer.wpe.weight", SHAPE, False),
        ("embeddings.position_embeddings.weight", SHAPE, False),
        ("layers.0.q.weight", SHAPE, False),
    ],
)
def test_only_an_embedding_or_its_head_counts_as_tied(name, shape, is_tied):
    assert opening.is_tied(Entry(name, "F32", SHAPE, 0, 0, 128), shape) is is_tied
