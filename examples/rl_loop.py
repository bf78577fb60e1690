"""A trainer and vLLM take turns on one device: python examples/rl_loop.py [MODEL]

Each step samples answers, sleeps the engine, trains on the best answer, and updates the engine.
With no GPU, set FASTRELOAD_CPU=1.
"""

import sys

import fastreload
import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    llm = LLM(
        model,
        enable_sleep_mode=True,
        load_format="fastreload",
        # Every step sends all that it has changed, so a sleep need not save that.
        model_loader_extra_config={"restore": "unchanged"},
        gpu_memory_utilization=0.5,
        max_model_len=128,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-4)

    for step in range(3):
        [rollout] = llm.generate("10 11 12", SamplingParams(n=2, max_tokens=4), use_tqdm=False)
        best = max(rollout.outputs, key=lambda answer: sum(map(str.isdigit, answer.text)))
        llm.sleep(level=2)

        tokens = torch.tensor([[*rollout.prompt_token_ids, *best.token_ids]], device=device)
        policy(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        report = fastreload.update(llm, policy)
        print(f"step {step}: {best.text!r}, {report['bytes_read']:,} bytes updated")


if __name__ == "__main__":
    main(*sys.argv[1:])
