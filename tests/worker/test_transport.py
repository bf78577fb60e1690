"""The shared buffer between a trainer and workers in other processes."""

from concurrent.futures import Future
from types import SimpleNamespace

import torch
from fastreload.checkpoint.catalog import Entry
from fastreload.client import transport


def test_the_next_batch_is_copied_in_elsewhere_while_the_workers_read_one(monkeypatch):
    events = []

    def submit(_, shared, entry, tensor):
        events.append(("put", entry.name, entry.offset))
        (done := Future()).set_result(entry)
        return done

    def step(name, entries=(), **_):
        events.extend((name, e.name, e.offset) for e in (Entry(*each) for each in entries))
        yield from ()
        return {"ranks": []}

    pool = SimpleNamespace(submit=submit, shutdown=lambda **_: None)
    monkeypatch.setattr(transport, "ThreadPoolExecutor", lambda *_: pool)
    entry = Entry(name="", dtype="F32", shape=(16,), file=0, offset=0, nbytes=64)
    pairs = ((entry._replace(name=name), torch.zeros(16)) for name in "abc")
    assert not list(transport.share(step, pairs, 128, may_change=False))
    assert events == [
        ("put", "a", 0),
        ("put", "b", 64),
        ("load", "a", 0),
        ("put", "c", 0),
        ("load", "b", 64),
        ("load", "c", 0),
    ]
