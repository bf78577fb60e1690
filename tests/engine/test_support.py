"""Set-ups and releases that are refused at start-up."""

import ast
import os
import subprocess
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from engine.handle import PRELOAD
from engine.host import Host, Lacking
from fastreload import WakeError
from fastreload.bench.child import Child, ChildError
from fastreload.engine import support
from models import checkpoints


@pytest.mark.parametrize(
    ("host", "kwargs", "cause"),
    [
        (Host, {"cpu_offload_gb": 1}, "does not support --cpu-offload-gb"),
        (Lacking, {}, r"cannot work with vLLM .* lacks Worker\.model_runner\.reset_mm_cache"),
    ],
)
def test_an_engine_that_could_wake_wrongly_does_not_start(
    engine_env, models, tmp_path, host, kwargs, cause
):
    kwargs = kwargs | checkpoints.llm_kwargs("dense", models) | {"load_format": "fastreload"}
    with (
        mock.patch.dict(os.environ, engine_env, clear=True),
        pytest.raises(ChildError, match=cause),
    ):
        Child(tmp_path / "log", host, kwargs, False, preload=PRELOAD).close()


@pytest.mark.parametrize(
    ("setting", "flag"),
    [
        ("parallel_config.enable_eplb", "--enable-eplb"),
        ("parallel_config.enable_elastic_ep", "--enable-elastic-ep"),
        ("offload_config.prefetch.offload_group_size", "--offload-group-size"),
    ],
)
def test_what_needs_a_gpu_to_start_is_refused_by_its_flag(setting, flag):
    from vllm.config import OffloadConfig, ParallelConfig

    config = SimpleNamespace(parallel_config=ParallelConfig(), offload_config=OffloadConfig())
    support.check_config(config)
    owner, _, name = setting.rpartition(".")
    vars(attrgetter(owner)(config))[name] = 1
    with pytest.raises(WakeError, match=flag):
        support.check_config(config)


def test_a_release_that_cannot_be_wrapped_fails_only_engines_that_opt_in(engine_env):
    program = """
import pytest
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import ep_weight_filter, get_model_loader
from vllm.plugins import load_general_plugins
import vllm.v1.worker.worker_base
import fastreload

del ep_weight_filter.should_skip_weight
load_general_plugins()
get_model_loader(LoadConfig())
with pytest.raises(fastreload.WakeError, match="cannot work with vLLM .*should_skip_weight"):
    get_model_loader(LoadConfig(load_format="fastreload"))
with pytest.raises(fastreload.WakeError, match="cannot work with vLLM"):
    fastreload.WorkerExtension
"""
    subprocess.run([sys.executable, "-c", program], env=engine_env, check=True)


def test_the_start_up_check_covers_every_attribute_that_the_code_uses():
    used = set()
    for path in Path(support.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Attribute):
                owner = getattr(node.value, "id", None) or getattr(node.value, "attr", "")
                used.add(({"model_runner": "runner"}.get(owner, owner.lstrip("_")), node.attr))
    checked = {
        (owner, name)
        for needs in support.NEEDS.values()
        for owner, names in needs.items()
        for name in names.split()
    }
    used = {(owner, name) for owner, name in used if owner in support.OWNERS}
    ours = {("worker", "_fastreload"), ("worker", "_fastreload_options")}
    ours |= {("loader", "origin"), ("core", "may_be_intact")}
    # Only a worker that sizes its KV cache from the device has it.
    ours |= {("worker", "requested_memory")}
    assert len(used) > 50 and used - checked == ours
