from functools import partial

import pytest
import torch
from fastreload.restore import marks
from worker import model
from worker.core import Engine
from worker.rank import UNMAPPED, Crash


@pytest.fixture(autouse=True)
def harsh_marks(monkeypatch):
    """A look at marks in unmapped memory ends a real worker."""

    def check(slots, stock=marks._Slots.check):
        if (torch.empty(0).set_(slots._words.untyped_storage()) == UNMAPPED).all():
            raise Crash("The marks were read in unmapped memory.")
        return stock(slots)

    monkeypatch.setattr(marks._Slots, "check", check)


@pytest.fixture
def start(tmp_path):
    """Starts a fake engine on version 0 of every tensor."""
    return partial(Engine, tmp_path)


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def fake(request, start):
    return start(request.param)


@pytest.fixture
def other(tmp_path):
    """The path of a checkpoint with version 1 of every tensor."""
    return model.write(tmp_path / "other", model.tensors(1))
