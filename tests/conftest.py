import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder for `models.checkpoints` to write in."""
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def engine_env(tmp_path_factory):
    """For a process that runs an engine on the CPU platform, with sleep leaving 0xFF."""
    ours = {
        "FASTRELOAD_CPU": "1",
        "FASTRELOAD_CPU_DISCARD": "ones",
        "VLLM_NO_USAGE_STATS": "1",
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    return {key: value for key, value in os.environ.items() if not key.startswith("VLLM_")} | ours
