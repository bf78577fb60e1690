"""Holds an `LLM` in a process of its own."""

import os
from pathlib import Path

import fastreload
from fastreload import cpu
from fastreload.bench.probe import acceptance


def _start_ray():
    """A cluster of this machine alone, which talks to no other."""
    # Unless it finds this file, Ray asks the cloud providers' metadata services where it runs.
    home = Path(os.environ["XDG_CACHE_HOME"])
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(home),
        PYTHONPATH=str(Path(__file__).parents[1]),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    # Ray would refuse to count GPUs that are hidden.
    del os.environ["CUDA_VISIBLE_DEVICES"]
    import ray

    sizes = {"num_cpus": 1, "num_gpus": 2, "object_store_memory": 100 << 20}
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **sizes)


class Host:
    def __init__(self, kwargs, apart):
        cpu.activate()
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(apart))
        if kwargs.get("distributed_executor_backend") == "ray":
            _start_ray()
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

    def update_draft(self, form, *args):
        return fastreload.update(self.llm, draft=form(*args))

    def cached_tokens(self, prompt):
        from vllm import SamplingParams

        [output] = self.llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        return output.num_cached_tokens

    def logprobs(self, prompt):
        """The five likeliest next tokens, each with its log-probability."""
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
        [output] = self.llm.generate(prompt, greedy, use_tqdm=False)
        return {token: each.logprob for token, each in output.outputs[0].logprobs[0].items()}

    def first_block_hash(self, prompt, salt):
        """The key under which a connector keeps the block. The core must be in this process."""
        from vllm import SamplingParams

        engine = self.llm.llm_engine
        engine.add_request("one", {"prompt": prompt, "cache_salt": salt}, SamplingParams())
        [request] = engine.engine_core.engine_core.scheduler.requests.values()
        engine.abort_request(["one"])
        return bytes(request.block_hashes[0])

    def add_lora(self, adapter):
        from vllm.lora.request import LoRARequest

        return self.llm.llm_engine.add_lora(LoRARequest("another", 2, adapter))

    def publish_patch(self, folder, name, size, value):
        """Version 1 of vLLM's sparse transfer sets the first element of a vector."""
        import torch
        from vllm.distributed.weight_transfer import sparse_disk_engine as sparse

        values = torch.tensor([value], dtype=torch.bfloat16)
        patch = sparse.SparseWeightPatch(
            name=name, indices=torch.tensor([0]), values=values, full_shape=(size,)
        )
        sparse.save_sparse_patches([patch], folder, 1)

    def is_sleeping(self):
        return self.llm.llm_engine.is_sleeping()

    def resume_scheduler(self):
        core = self.llm.llm_engine.engine_core
        if hasattr(core, "call_utility"):
            return core.call_utility("resume_scheduler")
        return core.engine_core.resume_scheduler()

    def decode(self, prompt="10 11 12", adapter=None):
        """The next tokens, and how many draft tokens were accepted and proposed."""
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        assert not self.is_sleeping(), "A paused engine would never answer."
        lora = adapter and LoRARequest("adapter", 1, adapter)
        before = acceptance(self.llm)
        greedy = SamplingParams(temperature=0, max_tokens=5)
        [output] = self.llm.generate(prompt, greedy, use_tqdm=False, lora_request=lora)
        counts = [now - was for now, was in zip(acceptance(self.llm), before, strict=True)]
        return list(output.outputs[0].token_ids), *counts


class Lacking(Host):
    """On a vLLM that has dropped something which fastreload uses."""

    def __init__(self, kwargs, apart):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        del GPUModelRunner.reset_mm_cache
        super().__init__(kwargs, apart)
