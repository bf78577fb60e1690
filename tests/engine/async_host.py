"""Holds an `AsyncLLM` with data-parallel engines, behind the methods that `Host` has."""

import asyncio
import threading
from multiprocessing.util import Finalize

import fastreload
from fastreload import cpu


class AsyncHost:
    def __init__(self, kwargs, apart):
        cpu.activate()
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        async def start():
            return AsyncLLM.from_engine_args(AsyncEngineArgs(**kwargs))

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.llm = self._run(start())
        # This process waits for its children before `atexit` would stop them.
        Finalize(None, self.llm.shutdown, exitpriority=0)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout=300)

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._run(getattr(self.llm, name)(*args, **kwargs))

    def collective_rpc(self, method, args, kwargs):
        if method.startswith("fastreload") or method == "reload_weights":
            return self._run(self.llm.collective_rpc(method, args=args, kwargs=kwargs))
        call = self.llm.engine_core.call_utility_all_async
        engines = self._run(call("collective_rpc", method, None, args, kwargs))
        return [rank for engine in engines for rank in engine]

    def call(self, function, *args, **kwargs):
        return self._run(getattr(fastreload, f"{function}_async")(self.llm, *args, **kwargs))

    def update(self, form, *args, **kwargs):
        return self.call("update", form(*args, **kwargs))

    def resume_scheduler(self):
        return self.resume_generation()

    def decode(self):
        """Every engine must give the same tokens."""
        from vllm import SamplingParams

        async def on(engine):
            greedy = SamplingParams(temperature=0, max_tokens=5)
            outputs = self.llm.generate("10 11 12", greedy, "r", data_parallel_rank=engine)
            return [list(output.outputs[0].token_ids) async for output in outputs][-1]

        first, second = (self._run(on(engine)) for engine in (0, 1))
        assert first == second
        return first, 0, 0
