"""Set-ups and releases that are refused at start-up."""

import os
import subprocess
import sys
from operator import attrgetter
from types import SimpleNamespace
from unittest import mock

import pytest
from engine.handle import PRELOAD
from engine.host import Host, Lacking
from fastreload import WakeError
from fastreload.bench.child import Child, ChildError
from fastreload.engine import internals, startup
from models import checkpoints


@pytest.mark.parametrize(
    ("host", "kwargs", "cause"),
    [
        (Host, {"cpu_offload_gb": 1}, "does not support --cpu-offload-gb"),
        (Lacking, {}, r"cannot work with vLLM .* lacks model_runner\.reset_mm_cache"),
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
        ("load_config.load_format", "--load-format ipc_cache"),
    ],
)
def test_what_needs_a_gpu_to_start_is_refused_by_its_flag(setting, flag):
    from vllm.config import LoadConfig, OffloadConfig, ParallelConfig

    config = SimpleNamespace(**dict.fromkeys(internals.ATTRIBUTES["vllm_config"].split()))
    config.parallel_config, config.offload_config = ParallelConfig(), OffloadConfig()
    config.load_config = LoadConfig()
    startup.check_config(config)
    owner, _, name = setting.rpartition(".")
    vars(attrgetter(owner)(config))[name] = "ipc_cache"
    with pytest.raises(WakeError, match=flag):
        startup.check_config(config)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del ep_weight_filter.should_skip_weight", "should_skip_weight"),
        (
            "Executor.sleep = lambda self, level, extra: None",
            "Executor.sleep now takes level, extra",
        ),
    ],
)
def test_a_release_that_cannot_be_wrapped_fails_only_engines_that_opt_in(engine_env, change, cause):
    program = f"""
import pytest
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import ep_weight_filter, get_model_loader
from vllm.plugins import load_general_plugins
from vllm.v1.executor.abstract import Executor
import fastreload

{change}
load_general_plugins()
get_model_loader(LoadConfig())
assert not hasattr(Executor.wake_up, "__wrapped__")
with pytest.raises(fastreload.WakeError, match="cannot work with vLLM .*{cause}"):
    get_model_loader(LoadConfig(load_format="fastreload"))
with pytest.raises(fastreload.WakeError, match="cannot work with vLLM"):
    fastreload.WorkerExtension
"""
    subprocess.run([sys.executable, "-c", program], env=engine_env, check=True)
