"""Run under torchrun: the trainer has two ranks, and the first has an engine to itself.

For each way to hold a model, it writes whether `update` gave what a saved checkpoint gives.
"""

import copy
import json
import os
import sys
from pathlib import Path

import fastreload
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}


def mixtral(seed):
    torch.manual_seed(seed)
    config = AutoConfig.for_model("mixtral", **SIZES)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def adapted(model, **options):
    config = LoraConfig(r=4, init_lora_weights=False, **options)
    model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name or "magnitude" in name:
            parameter.data.mul_(1.5)
    return model


def lora(model):
    targets = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
    return adapted(
        model, target_parameters=["experts.gate_up_proj", "experts.down_proj"], **targets
    )


def dora(model):
    return adapted(model, target_modules=["q_proj", "v_proj"], use_dora=True)


def compiled(model):
    model.model.layers[0] = checkpoint_wrapper(torch.compile(model.model.layers[0]))
    return torch.compile(DistributedDataParallel(model))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in list(model.modules()):
        if type(layer).__name__.endswith("DecoderLayer"):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def start_engine(folder):
    from vllm import LLM

    mixtral(0).save_pretrained(folder)
    launcher = [name for name in os.environ if name.startswith(("TORCHELASTIC", "MASTER"))]
    for name in (*launcher, "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    probe = "fastreload.bench.probe.Probe"
    options = {"skip_tokenizer_init": True, "max_model_len": 16, "enforce_eager": True}
    return LLM(str(folder), enable_sleep_mode=True, worker_extension_cls=probe, **options)


def main(folder):
    launched = dict(os.environ)
    llm = start_engine(folder / "first") if os.environ["RANK"] == "0" else None
    os.environ.update(launched)
    torch.distributed.init_process_group("gloo")
    ways = [(None, None), (None, compiled), (None, sharded), (lora, None), (dora, sharded)]
    found = {}
    for seed, (adapt, wrap) in enumerate(ways, start=1):
        name = " ".join(way.__name__ for way in (adapt, wrap) if way) or "plain"
        policy = adapt(mixtral(seed)).float() if adapt else mixtral(seed)
        reference = copy.deepcopy(policy)
        policy = wrap(policy) if wrap else policy
        before = copy.deepcopy(policy.state_dict())
        if llm:
            llm.sleep(2)
        if llm or wrap is sharded:
            fastreload.update(llm, policy)
        is_same = all(torch.equal(t, before[n]) for n, t in policy.state_dict().items())
        if llm:
            updated = llm.collective_rpc("probe_tensors")
            (reference.merge_and_unload() if adapt else reference).save_pretrained(folder / name)
            [report] = llm.collective_rpc("fastreload_reload", kwargs={"path": str(folder / name)})
            found[name] = [is_same, report["ok"], updated == llm.collective_rpc("probe_tensors")]
    if llm:
        (folder / "found.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
