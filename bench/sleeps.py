"""Measures a settled engine's first sleep beside later ones, and its images.

python bench/sleeps.py MODEL [--ranks N] [--whole-image] [--interleave]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from fastreload import cpu
from fastreload.restore import cache

RUNS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--whole-image", action="store_true")
    parser.add_argument("--interleave", action="store_true", help="experts lie as on an H100")
    args = parser.parse_args()
    cpu.activate()
    # The tests' extension makes the CPU platform interleave experts.
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    os.environ.update(HARSH="interleave" * args.interleave, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    cache.default_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache.default_folder()) as folder:
        llm = LLM(
            args.model,
            max_model_len=64,
            tensor_parallel_size=args.ranks,
            enable_sleep_mode=True,
            load_format="fastreload",
            model_loader_extra_config={"cache_dir": folder, "whole_image": args.whole_image},
            worker_extension_cls="engine.harsh.Harsh",
        )
        start = time.perf_counter()
        while any(rank["preparing"] for rank in llm.collective_rpc("fastreload_status")):
            time.sleep(0.02)
        settling, sleeps, wakes = time.perf_counter() - start, [], []
        for _ in range(RUNS + 1):
            for seconds, call in ((sleeps, lambda: llm.sleep(level=2)), (wakes, llm.wake_up)):
                start = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - start)
        models = [rank["models"]["target"] for rank in llm.collective_rpc("fastreload_status")]
    share = sum(model["image_bytes"] for model in models) / sum(model["bytes"] for model in models)
    later = statistics.median(sleeps[1:])
    print(
        f"Settled after {settling:.2f} s. First sleep {sleeps[0]:.3f} s, later {later:.3f} s, "
        f"ratio {sleeps[0] / later:.2f}. Wake {statistics.median(wakes):.3f} s. "
        f"Images are {share:.2%} of the weights."
    )


if __name__ == "__main__":
    main()
