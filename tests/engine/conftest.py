import os
from unittest import mock

import pytest
from engine.handle import Engine
from engine.setups import SETUPS


def pytest_collection_modifyitems(items):
    """Keeps each engine's tests together, so that it starts once and only one runs at a time."""

    def place(item):
        name = getattr(item, "callspec", None) and item.callspec.params.get("engine")
        return list(SETUPS).index(name) if name in SETUPS else -1

    items.sort(key=place)


@pytest.fixture(scope="session")
def running(engine_env):
    engines = {}
    with mock.patch.dict(os.environ, engine_env, clear=True):
        yield engines
    for engine in engines.values():
        engine.close()


@pytest.fixture
def engine(request, running, models, tmp_path_factory):
    name = request.param
    if name not in running:
        while running:
            running.popitem()[1].close()
        running[name] = Engine(SETUPS[name], tmp_path_factory.mktemp(name), models)
    # Taken out meanwhile, so that an engine which cannot be mended fails no later test.
    engine = running.pop(name)
    yield engine
    try:
        if engine.setup.flags != "stock":
            engine.mend()
    except BaseException:
        engine.close()
        raise
    running[name] = engine
