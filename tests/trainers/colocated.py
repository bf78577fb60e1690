"""Run under torchrun: each rank is a trainer with its part of the engine in its own process."""

import json
import sys
from pathlib import Path

import fastreload
import torch
from models import checkpoints
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

models, results = sys.argv[1:]
llm = LLM(
    **checkpoints.llm_kwargs("dense", models),
    tensor_parallel_size=2,
    distributed_executor_backend="external_launcher",
    load_format="fastreload",
    worker_extension_cls="fastreload.bench.probe.Probe",
    seed=0,
)
first, other = (
    AutoModelForCausalLM.from_pretrained(checkpoints.write("dense", models, seed) / "target")
    for seed in (0, 1)
)
found = {}


def note(name):
    [output] = llm.generate("10 11 12", SamplingParams(temperature=0, max_tokens=2), use_tqdm=False)
    found[name] = llm.collective_rpc("probe_tensors"), output.outputs[0].text.split()


def load_one_at_a_time(policy):
    llm.wake_up()
    model = llm.llm_engine.model_executor.driver_worker.worker.get_model()
    for name, parameter in policy.named_parameters():
        model.load_weights([(name, parameter.data)])


def update(policy):
    fastreload.update(llm, policy.named_parameters())


note("fresh")
for write in (load_one_at_a_time, update):
    for name, policy in (("other", other), ("first", first)):
        llm.sleep(2)
        write(policy)
        note(f"{write.__name__} {name}")
Path(results, f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
