"""vLLM's internals are named in one list, which start-up checks."""

import ast
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import fastreload
import pytest
import tomllib
from fastreload import WakeError
from fastreload.engine import internals

ROOT, PACKAGE = Path(__file__).parents[1], Path(fastreload.__file__).parent
TREES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
    if path != Path(internals.__file__)
}
INSIDE = [name for name in TREES if name.startswith(("engine/", "cpu/"))]
#: `bench` drives an engine as any user does.
PUBLIC = {"vllm.LLM", "vllm.EngineArgs", "vllm.SamplingParams", "vllm.entrypoints.cli.main"}
PUBLIC |= {"vllm.utils.argparse_utils.FlexibleArgumentParser"}
IMPORTED = {name for names in internals.IMPORTS.values() for name in names.split()}
LISTED = {
    (owner, name.removesuffix("?"))
    for owner, names in internals.ATTRIBUTES.items()
    for name in names.split()
}
#: Private names of torch, Triton and Python, and those that a layer's own tensors have.
NOT_VLLMS = {"_parameters", "_buffers", "_non_persistent_buffers_set", "_C", "_dispatch_keys"}
NOT_VLLMS |= {"_swap_data_ptr_", "_patch_lang", "_exit"}
NOT_VLLMS |= {"_is_avx512_bf16_supported", "_is_amx_tile_supported", "_k_scale", "_v_scale"}


def nodes(files, kind):
    return [(file, n) for file in files for n in ast.walk(TREES[file]) if isinstance(n, kind)]


def attributes(files):
    """Yields each owner's name with an attribute that is used, also through `getattr`."""

    def name_of(node):
        return getattr(node, "id", None) or getattr(node, "attr", "")

    for _, node in nodes(files, ast.Attribute | ast.Call):
        if isinstance(node, ast.Attribute):
            owner, name = node.value, node.attr
        elif name_of(node.func) in ("getattr", "hasattr") and hasattr(node.args[1], "s"):
            owner, name = node.args[0], node.args[1].value
        else:
            continue
        if not name.startswith(("__", "_fastreload")):
            yield name_of(owner).lstrip("_"), name


def test_only_the_list_names_a_module_of_vllm():
    named = {
        (file, f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name)
        for file, node in nodes(TREES, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    named |= {(file, str(node.value)) for file, node in nodes(TREES, ast.Constant)}
    found = {(file, name) for file, name in named if re.fullmatch(r"vllm\.[\w.:]+", name)}
    found = {(file, name) for file, name in found if name != "vllm.fastreload"}
    assert found and all(file.startswith("bench/") and name in PUBLIC for file, name in found)


def test_every_import_in_the_list_is_used_and_no_other():
    used = {name for owner, name in attributes(TREES) if owner == "internals"}
    for _, node in nodes(TREES, ast.ImportFrom):
        used |= {each.name for each in node.names if node.module == internals.__name__}
    as_text = {node.value for _, node in nodes(INSIDE, ast.Constant)}
    assert used - set(dir(internals)) <= IMPORTED <= used | as_text


def test_every_attribute_that_is_used_is_in_the_list():
    used = set(attributes(INSIDE))
    theirs = {pair for pair in used if pair[0] in internals.ATTRIBUTES}
    assert len(theirs) > 120
    # That one is of our own Rust core.
    assert sorted(theirs - LISTED) == [("core", "may_be_intact")]
    private = {name for owner, name in used - LISTED if name[0] == "_" and owner != "self"}
    assert private - NOT_VLLMS == {"_lacks_kernels"}


def test_every_wrapped_method_is_in_the_list():
    from fastreload.engine.patches import PATCHES

    assert {patch[:2] for patch in PATCHES} <= LISTED


def test_no_other_layer_looks_inside_vllms_objects():
    used = set(attributes(TREES.keys() - INSIDE))
    configs = {owner for owner in internals.ATTRIBUTES if owner.endswith("_config")}
    inner = configs | {"llm_engine", "model_runner", "model_executor", "scheduler", "api_key"}
    assert not {name for _, name in used} & inner
    private = {name for owner, name in used if name[0] == "_" and owner not in ("self", "cls")}
    assert not private & {name for _, name in LISTED}


def test_the_installed_release_has_every_import(engine_env):
    # Only a gRPC server has the package that its module needs.
    names = sorted(IMPORTED - {"serve_grpc"})
    program = "import fastreload.cpu.worker; from fastreload.engine.internals import "
    subprocess.run([sys.executable, "-c", program + ", ".join(names)], env=engine_env, check=True)


def test_the_cache_that_only_a_gpu_builds_has_every_listed_attribute():
    path = distribution("vllm").locate_file("vllm/v1/worker/extensible_kv_cache.py")
    tree = ast.parse(path.read_bytes())
    [cache] = [node for node in tree.body if getattr(node, "name", "") == "ExtensibleKVCache"]
    present = {getattr(node, "attr", getattr(node, "name", "")) for node in ast.walk(cache)}
    assert set(internals.ATTRIBUTES["extensible_kv_cache"].split()) <= present


def test_all_that_an_object_lacks_is_one_error():
    def having(owner, **inner):
        names = internals.ATTRIBUTES[owner].split()
        return SimpleNamespace(**dict.fromkeys(n for n in names if not n.endswith("?")) | inner)

    core = having("core", scheduler=having("scheduler"))
    internals.check(core=core)
    del core.is_scheduler_paused, core.scheduler.running
    lacks = r"\(it lacks core.is_scheduler_paused, scheduler.running\); install vLLM"
    with pytest.raises(WakeError, match=lacks):
        internals.check(core=core)


def test_the_extra_the_scripts_and_the_manual_name_the_same_releases():
    first, *_, last = releases = internals.RELEASES
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    after = f"0.{int(last.removeprefix('0.')) + 1}"
    assert project["optional-dependencies"]["vllm"][0].startswith(f"vllm>={first},<{after};")
    assert f"vllm=={last}." in (ROOT / "requirements.lock").read_text()
    assert f"RELEASES:-{' '.join(releases)}}}" in (ROOT / "scripts" / "test-releases").read_text()
    named = re.findall(r"\b0\.\d\d\b", (ROOT / "docs" / "support.md").read_text())
    assert set(named) == set(releases)
