"""The real TRL, with nothing but variables to switch fastreload on."""

import json
from pathlib import Path

import pytest

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "MASTER_ADDR": "127.0.0.1"}
ON_A_CPU = {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}


@pytest.mark.parametrize("model", ["llama", "llama lora", "glm4_moe"])
def test_every_rollout_runs_on_the_trainers_bytes(python, tmp_path, model):
    ours = {"FASTRELOAD_RESTORE": "unchanged", "FASTRELOAD_CACHE_DIR": str(tmp_path / "images")}
    program = Path(__file__).with_name("grpo.py")
    python(program, tmp_path, *model.split(), FASTRELOAD="1", **ours, **OFFLINE, **ON_A_CPU)
    found = json.loads((tmp_path / "rollouts.json").read_text())
    checksums, differing = zip(*found["rollouts"], strict=True)
    assert len(set(checksums)) == 3 and differing == ([], [], [])
    assert found["status"]["totals"]["wake"]["done"]["replay"]["count"] == 3
    assert not list(tmp_path.glob("images/updates-*"))
