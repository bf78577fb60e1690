"""TRL's `GRPOTrainer`, unpatched and colocated: python grpo.py FOLDER ARCHITECTURE [lora]

It writes, for each rollout, a checksum of the trainer and the engine's tensors that differ from it.
"""

import copy
import json
import re
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
RENAMED = {
    r"experts\..*w13_weight": "experts.gate_up_proj",
    r"experts\..*w2_weight": "experts.down_proj",
    r"mlp\..*e_score": "mlp.gate.e_score",
}
folder, architecture, *lora = sys.argv[1:]


def write_model():
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "head_dim": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    if "moe" in architecture:
        sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, eos_token_id=1, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # TRL sends parameters alone, so it never sends the router's bias.
    for name, buffer in model.named_buffers():
        if "e_score" in name:
            buffer.uniform_(-1, 1)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, "2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    tokenizer.save_pretrained(folder)


def as_vllm_holds(name, state):
    for fused, parts in FUSED.items():
        if f".{fused}." in name:
            return torch.cat([state[name.replace(fused, part)] for part in parts])
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return state[name]


def note_rollout(layer, _):
    """A hook on the engine's first layer, so that it sees the weights as they serve."""
    if trainer.state.global_step < len(rollouts):
        return
    policy = copy.deepcopy(trainer.model)
    state = (policy.merge_and_unload() if lora else policy).state_dict()
    differing = [
        name
        for name, live in served.named_parameters()
        if not torch.equal(live, as_vllm_holds(name, state).to(live.dtype))
    ]
    rollouts.append((sum(float(t.double().sum()) for t in state.values()), differing))


write_model()
settings = GRPOConfig(
    f"{folder}/run",
    use_cpu=True,
    bf16=False,
    use_vllm=True,
    vllm_mode="colocate",
    vllm_enable_sleep_mode=True,
    vllm_max_model_length=16,
    max_steps=3,
    per_device_train_batch_size=2,
    num_generations=2,
    max_completion_length=2,
    optim="sgd",
    learning_rate=0.5,
    lr_scheduler_type="constant",
    gradient_checkpointing=False,
    save_strategy="no",
    report_to="none",
)
trainer = GRPOTrainer(
    folder,
    lambda completion_ids, **_: [float(sum(tokens)) for tokens in completion_ids],
    settings,
    Dataset.from_dict({"prompt": ["10 11 12"] * 8}),
    peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"]) if lora else None,
)
llm, rollouts = trainer.vllm_generation.llm, []
served = llm.llm_engine.model_executor.driver_worker.get_model()
served.model.layers[0].register_forward_pre_hook(note_rollout)
trainer.train()
[status] = llm.collective_rpc("fastreload_status")
Path(folder, "rollouts.json").write_text(json.dumps({"rollouts": rollouts, "status": status}))
