import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests of an engine or a file together, so that what they share starts once."""

    def group(item):
        engine = hasattr(item, "callspec") and item.callspec.params.get("engine")
        return engine or f"{item.path.parent.name}-{item.path.stem}"

    items.sort(key=group)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder for `models.checkpoints` to write in."""
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def engine_env(tmp_path_factory, pytestconfig):
    """For a process that runs an engine on the CPU platform, with sleep leaving 0xFF."""
    ours = {
        "FASTRELOAD_CPU": "1",
        "FASTRELOAD_CPU_DISCARD": "ones",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        # vLLM starts a process to inspect each architecture, unless it finds the result here.
        "VLLM_CACHE_ROOT": str(pytestconfig.cache.mkdir(f"vllm-{version('vllm')}")),
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "FASTRELOAD"))}
    return kept | ours
