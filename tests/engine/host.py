"""Holds an `LLM` in a process of its own."""

import os

import fastreload
from fastreload import cpu
from fastreload.bench.probe import acceptance


class Host:
    def __init__(self, kwargs, apart):
        cpu.activate()
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(apart))
        from engine import repacking, transfer  # noqa: F401
        from vllm import LLM

        self.llm = LLM(**kwargs)

    def __getattr__(self, name):
        return getattr(self.llm, name)

    def call(self, function, *args, **kwargs):
        """One of the package's functions that take an `LLM`."""
        return getattr(fastreload, function)(self.llm, *args, **kwargs)

    def update(self, form, *args, **kwargs):
        return fastreload.update(self.llm, form(*args, **kwargs))

    def cached_tokens(self, prompt):
        from vllm import SamplingParams

        [output] = self.llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        return output.num_cached_tokens

    def is_sleeping(self):
        return self.llm.llm_engine.is_sleeping()

    def resume_scheduler(self):
        core = self.llm.llm_engine.engine_core
        if hasattr(core, "call_utility"):
            return core.call_utility("resume_scheduler")
        return core.engine_core.resume_scheduler()

    def decode(self, prompt="10 11 12"):
        """The next tokens, and how many draft tokens were accepted and proposed."""
        from vllm import SamplingParams

        before = acceptance(self.llm)
        greedy = SamplingParams(temperature=0, max_tokens=5)
        [output] = self.llm.generate(prompt, greedy, use_tqdm=False)
        counts = [now - was for now, was in zip(acceptance(self.llm), before, strict=True)]
        return list(output.outputs[0].token_ids), *counts
