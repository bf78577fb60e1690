"""20 checkpoints, then many switches: PYTHONPATH=tests:bench python -m serving.soak_checkpoints"""

import os
import random
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from serving import shelf
from serving.server import Server


def main(switches):
    env = os.environ | {"FASTRELOAD_CPU": "1", "VLLM_NO_USAGE_STATS": "1"}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), {f"by-{step}": step for step in range(2, 16)}
        runs, base = folder / "runs", shelf.write("dense", folder, folder / "base", 1)
        folders = {n: shelf.write("dense", folder, runs / n, step) for n, step in steps.items()}
        ours = {"FASTRELOAD": "1", "FASTRELOAD_MODELS_DIR": str(runs), "XDG_CACHE_HOME": name}
        with closing(Server(base, [], env | ours)) as server:
            server.wait()
            count = shelf.assert_as_stock_while_training(server, runs, folders, 6, env)
            print(f"{count} answers of {len(steps) + 6} checkpoints are a stock server's.")
            rng, model = random.Random(0), None
            for number in range(1, switches + 1):
                model = rng.choice([other for other in steps if other != model])
                body = {"model": model, "prompt": "12", "max_tokens": 1, "temperature": 0}
                [choice] = server.post("/v1/completions", json=body).json()["choices"]
                assert int(choice["text"]) == 12 + steps[model]
                if number % 100 == 0:
                    nbytes, files = server.footprint()
                    print(f"{number} switches: {nbytes / 2**20:.1f} MiB, {files} files", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
