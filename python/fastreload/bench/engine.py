"""One engine, and one way to sleep and wake it. It runs in a process of its own."""

import os
import time
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from fastreload import WorkerExtension
from fastreload.bench.methods import Method
from fastreload.bench.probe import Probe, acceptance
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
    #: The target's checkpoint, then any other that the drafter has, with their revisions.
    checkpoints: list[tuple[str, str | None]]
    download_dir: str | None
    #: Whether there is a drafter with weights.
    has_drafter: bool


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
        if method is Method.REPLAY:
            args.load_format = "fastreload"
            args.model_loader_extra_config = options | given
        start = time.perf_counter()
        self._method, self._llm = method, LLM.from_engine_args(args)
        self._start_seconds = time.perf_counter() - start
        self._original = self._tensors()

    def facts(self) -> Facts:
        has_draft = any(name.startswith("draft:") for _, name in self._original)
        checkpoints, download_dir = caller.checkpoints(self._llm, with_drafter=has_draft)
        pids, devices, sizes = map(list, zip(*self._rpc("probe_process"), strict=True))
        return Facts(devices[0], version("vllm"), pids, sizes, checkpoints, download_dir, has_draft)

    def start_seconds(self) -> float:
        return self._start_seconds

    def sleep(self) -> float:
        start = time.perf_counter()
        self._llm.sleep(level=1 if self._method is Method.LEVEL_1 else 2)
        return time.perf_counter() - start

    def wake(self) -> float:
        """The whole wake. vLLM waits for the device before it returns."""
        start = time.perf_counter()
        if self._method in (Method.LEVEL_1, Method.REPLAY):
            self._llm.wake_up()
        else:
            self._llm.wake_up(["weights"])
            if self._method is not Method.STREAM:
                self._rpc("reload_weights")
            elif not (report := self._rpc("fastreload_reload", route="stream")[0])["ok"]:
                raise WakeError(report["error"])
            self._llm.wake_up(["kv_cache"])
        return time.perf_counter() - start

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
        is_ours = self._method.has_extension or self._method is Method.REPLAY
        return self._rpc("fastreload_status") if is_ours else []

    def _tensors(self) -> dict[tuple[int, str], tuple[Any, ...]]:
        ranks = enumerate(self._rpc("probe_tensors"))
        return {(rank, name): tuple(t) for rank, found in ranks for name, t in found.items()}

    def _rpc(self, method: str, **kwargs: Any) -> list[Any]:
        return list(self._llm.collective_rpc(method, kwargs=kwargs))
