import os
from unittest import mock

import pytest
from engine.handle import Engine
from engine.setups import SETUPS

_UNSTARTABLE = set()


@pytest.fixture(scope="session")
def running():
    engines = {}
    yield engines
    for engine in engines.values():
        engine.close()


@pytest.fixture
def start(running, models, tmp_path_factory, engine_env):
    """Starts an engine of the test's own, and ends the one before."""

    def start(setup, **variables):
        while running:
            running.popitem()[1].close()
        with mock.patch.dict(os.environ, engine_env | variables, clear=True):
            running[None] = Engine(setup, tmp_path_factory.mktemp("own"), models)
        return running[None]

    return start


@pytest.fixture
def engine(request, running, models, tmp_path_factory, engine_env):
    name = request.param
    if name in _UNSTARTABLE:
        pytest.fail(f"Engine {name!r} did not start for an earlier test.")
    if name not in running:
        while running:
            running.popitem()[1].close()
        _UNSTARTABLE.add(name)
        with mock.patch.dict(os.environ, engine_env | {"HARSH": SETUPS[name].harsh}, clear=True):
            running[name] = Engine(SETUPS[name], tmp_path_factory.mktemp(name), models)
        _UNSTARTABLE.remove(name)
    # Taken out meanwhile, so that an engine which cannot be mended fails no later test.
    engine = running.pop(name)
    yield engine
    try:
        if engine.is_mendable:
            engine.mend()
    except BaseException:
        engine.close()
        raise
    running[name] = engine
