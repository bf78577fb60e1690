from functools import partial

import pytest
from worker import model
from worker.core import Engine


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
