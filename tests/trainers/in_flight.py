"""Updates an `AsyncLLM` while it decodes, and prints what each request got."""

import asyncio
import json
import sys
from pathlib import Path

import fastreload
from models import checkpoints
from safetensors.torch import load_file
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM


async def main(models, results):
    kwargs = checkpoints.llm_kwargs("dense", models)
    extension = "fastreload.WorkerExtension"
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**kwargs, worker_extension_cls=extension))
    by_one = load_file(Path(kwargs["model"], "model.safetensors"))
    # Counts in twos. Either of its ends with the other end of `by_one` would count otherwise.
    by_two = by_one | {
        "model.embed_tokens.weight": by_one["model.embed_tokens.weight"].roll(7, 0),
        "lm_head.weight": by_one["lm_head.weight"].roll(8, 0),
    }

    async def decode(tokens, started):
        greedy = SamplingParams(temperature=0, max_tokens=tokens)
        async for output in llm.generate("10", greedy, "r"):
            started.set()
            [answer] = output.outputs
        return list(answer.token_ids), answer.finish_reason

    found = {}
    await llm.sleep(2)
    found["wake"] = await fastreload.wake_async(llm)
    for mode, tokens in (("wait", 20), ("keep", 60), ("abort", 120)):
        await fastreload.update_async(llm, by_one)
        started = asyncio.Event()
        request = asyncio.create_task(decode(tokens, started))
        await started.wait()
        await fastreload.update_async(llm, iter(by_two.items()), mode=mode)
        found[mode] = await request
    together = [fastreload.update_async(llm, by_one) for _ in range(2)]
    found["together"] = [str(r) for r in await asyncio.gather(*together, return_exceptions=True)]
    found["after"] = await decode(3, asyncio.Event())
    Path(results).write_text(json.dumps(found))
    llm.shutdown()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
