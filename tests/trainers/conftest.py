import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture(scope="module")
def python(engine_env):
    def run(*args, **env):
        env |= engine_env | {"PYTHONPATH": f"{BENCH}:{engine_env.get('PYTHONPATH', '')}"}
        done = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
        return done.stdout

    return run
