"""Switches among three servers and a job: PYTHONPATH=tests:bench python -m serving.soak [COUNT]"""

import os
import random
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import fastreload
from serving.fleet import DEVICE_BYTES, MODELS, Fleet


def main(switches):
    os.environ["FASTRELOAD_CPU"] = "1"
    env = os.environ | {"FASTRELOAD_CPU_DISCARD": "ones"}
    env |= {"VLLM_NO_USAGE_STATS": "1", "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    rng, name = random.Random(0), None
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet = Fleet(stack, folder, folder / "models", env)
        for number in range(1, switches + 1):
            name = rng.choice([other for other in MODELS if other != name])
            if number % 10 == 3:
                with fastreload.turn([0], cache_dir=fleet.cache), fleet.device() as job:
                    job.take(DEVICE_BYTES * 7 // 8)
            if number % 10 == 5:
                fleet.stream(name, 12, 400).close()
            fleet.check(name, rng.randrange(400), 1, is_streaming=rng.random() < 0.5)
            if number % 100 == 0:
                # Always with the same one awake.
                fleet.check(name := "chat")
                nbytes, files = map(
                    sum, zip(*(s.footprint() for s in fleet.servers.values()), strict=True)
                )
                turns = sum(s.metric("fastreload_turns_total") for s in fleet.servers.values())
                print(f"{turns:.0f} turns: {nbytes / 2**20:.1f} MiB, {files} files", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
