"""One engine, and one way to sleep and wake it. It runs in a process of its own."""

import os
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastreload import WorkerExtension
from fastreload.bench.harness import timed
from fastreload.bench.methods import Method
from fastreload.bench.probe import Probe, acceptance
from fastreload.checkpoint.files import locate
from fastreload.engine import caller
from fastreload.errors import WakeError


class Extended(Probe, WorkerExtension):
    pass


@dataclass
class Facts:
    device: str
    vllm: str
    worker_pids: list[int]
    #: The bytes of each worker's parameters.
    worker_bytes: list[int]
    #: The shards of the target and of the drafter.
    files: list[Path]
    #: Whether there is a drafter with weights.
    has_drafter: bool

    @property
    def spin_seconds(self) -> float:
        """How long workers with processes of their own keep their cores busy after a call."""
        return 1.0 if len(self.worker_pids) > 1 else 0.0


class Engine:
    def __init__(self, method: Method, flags: list[str], options: dict[str, Any]) -> None:
        if method.is_direct:
            os.environ["VLLM_RELOAD_MODE"] = "direct"
        from vllm import LLM, EngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="fastreload bench"))
        args = EngineArgs.from_cli_args(parser.parse_args(flags))
        given, args.model_loader_extra_config = args.model_loader_extra_config, {}
        extension = Extended if method.has_extension else Probe
        args.worker_extension_cls = f"{extension.__module__}.{extension.__name__}"
        if method is Method.DRAFT_KEPT:
            args.sleep_preserve_parameter_names = [*args.sleep_preserve_parameter_names, "draft.*"]
        if method.has_load_format:
            args.load_format = "fastreload"
            args.model_loader_extra_config = options | given
        start = time.perf_counter()
        self._method, self._llm = method, LLM.from_engine_args(args)
        self._start_seconds = time.perf_counter() - start
        self._original = self._tensors()
        has_draft = any(name.startswith("draft:") for _, name in self._original)
        checkpoints, download_dir = caller.checkpoints(self._llm, with_drafter=has_draft)
        found = [locate(*checkpoint, download_dir) for checkpoint in checkpoints]
        files = [path for location in found for path in location.shards().paths]
        pids, devices, sizes = map(list, zip(*self._rpc("probe_process"), strict=True))
        self._facts = Facts(devices[0], version("vllm"), pids, sizes, files, has_draft)
        self._places = [location.path.resolve() for location in found]
        self._is_on_cpu, self._folder = devices[0] == "CPU", Path(options["cache_dir"])
        #: How many wakes it has got ready for, and the checkpoints that the next one loads.
        self._visits, self._next = 0, dict[str, str]()

    def facts(self) -> Facts:
        return self._facts

    def start_seconds(self) -> float:
        return self._start_seconds

    def sleep(self) -> float:
        return timed(lambda: self._llm.sleep(level=1 if self._method is Method.LEVEL_1 else 2))

    def get_ready(self, is_timed: bool) -> None:
        """Do what comes before the next wake, and is no part of its time."""
        if is_timed and self._is_on_cpu:
            self._rpc("make_resident")
        self._visits += 1
        if self._method is Method.STREAM:
            self._next = self._mirrors(self._visits)
        if self._method is Method.RELOAD:
            self._llm.wake_up()
            for number in (0, 1) if self._visits == 1 else ():
                self._reload(self._mirrors(number))
            self._next = self._mirrors(1 - self._visits % 2)
            self.settle()

    def wake(self) -> float:
        """Time the whole wake. vLLM waits for the device before it returns."""
        return timed(self._wake)

    def _wake(self) -> None:
        if self._method in (Method.LEVEL_1, Method.REPLAY):
            self._llm.wake_up()
        elif self._method is Method.RELOAD:
            self._reload(self._next)
        else:
            self._llm.wake_up(["weights"])
            if self._method is Method.STREAM:
                self._reload(self._next)
            else:
                self._rpc("reload_weights")
            self._llm.wake_up(["kv_cache"])

    def _reload(self, paths: dict[str, str]) -> None:
        if not (report := self._rpc("fastreload_reload", **paths)[0])["ok"]:
            raise WakeError(report["error"])

    def _mirrors(self, number: int) -> dict[str, str]:
        """Return other checkpoints, made of links to the first ones so as to share their pages."""
        paths = {}
        for key, place in zip(("path", "draft_path"), self._places, strict=False):
            paths[key] = str(mirror := self._folder / f"{self._method.name}-{key}-{number}")
            if not mirror.exists():
                mirror.mkdir()
                for path in place.iterdir():
                    (mirror / path.name).symlink_to(path)
        return paths

    def settle(self) -> None:
        """Wait for what follows a start-up or a cold wake, so that it runs into no other turn."""
        while any(status["prefetching"] or status["preparing"] for status in self._statuses()):
            time.sleep(0.05)

    def matching(self) -> float:
        """The share of all bytes that lie in tensors which are as, and where, they first were."""
        now, original = self._tensors(), self._original
        same = sum(was[-1] for name, was in original.items() if now.get(name) == was)
        return float(same / sum(was[-1] for was in original.values()))

    def images(self) -> dict[str, int]:
        models = [model for status in self._statuses() for model in status["models"].values()]
        return {model["image"]: model["image_bytes"] for model in models if model["image"]}

    def decode(self, tokens: int) -> tuple[float, float | None]:
        """Tokens a second for one request, and the share of draft tokens that were accepted."""
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        before, start = acceptance(self._llm), time.perf_counter()
        self._llm.generate("10 11 12 13", greedy, use_tqdm=False)
        seconds = time.perf_counter() - start
        accepted, drafted = (
            now - was for now, was in zip(acceptance(self._llm), before, strict=True)
        )
        return tokens / seconds, accepted / drafted if drafted else None

    def _statuses(self) -> list[Any]:
        is_ours = self._method.has_extension or self._method.has_load_format
        return self._rpc("fastreload_status") if is_ours else []

    def _tensors(self) -> dict[tuple[int, str], tuple[Any, ...]]:
        ranks = enumerate(self._rpc("probe_tensors"))
        return {(rank, name): tuple(t) for rank, found in ranks for name, t in found.items()}

    def _rpc(self, method: str, **kwargs: Any) -> list[Any]:
        return list(self._llm.collective_rpc(method, kwargs=kwargs))
