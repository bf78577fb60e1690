"""Imports point one way, and only the layers that must know vLLM do."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import fastreload

PACKAGE = Path(fastreload.__file__).parent
#: Each may import those after it.
LAYERS = [
    *("cli", "bench", "server", "client", "engine", "cpu", "worker", "options", "restore"),
    "turns",
    *("reader", "device", "checkpoint", "machine", "_core", "errors", "reports"),
]
#: `bench` drives an engine as any user does.
PUBLIC_VLLM = (
    "vllm.LLM",
    "vllm.EngineArgs",
    "vllm.SamplingParams",
    "vllm.envs",
    "vllm.utils.argparse_utils",
)
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if not path.relative_to(PACKAGE).parts[0].startswith("__")
}


def imported_by(module):
    """Each dotted name, also those imported in a function or for types alone."""
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def imports():
    return [(module.split(".")[1], name) for module in MODULES for name in imported_by(module)]


def test_imports_point_one_way():
    ours = {(layer, n.split(".")[1]) for layer, n in imports() if n.startswith("fastreload.")}
    ours = {pair for pair in ours if pair[1] not in fastreload.__all__}
    assert ("worker", "restore") in ours
    assert not {pair for pair in ours if LAYERS.index(pair[0]) > LAYERS.index(pair[1])}


def test_no_imports_form_a_cycle():
    def homes(module):
        found = (
            name if name in MODULES else name.rpartition(".")[0] for name in imported_by(module)
        )
        return MODULES.keys() & found

    graph = {module: homes(module) for module in MODULES}
    assert "fastreload.worker.state" in graph["fastreload.worker.controller"]
    TopologicalSorter(graph).prepare()


def test_only_engine_and_cpu_touch_vllms_internals():
    internal = {
        layer
        for layer, name in imports()
        if name.startswith("vllm.") and not name.startswith(PUBLIC_VLLM)
    }
    assert internal == {"engine", "cpu"}


def test_the_architecture_names_only_files_that_exist():
    text = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    named = set(re.findall(r"`((?!tests/)[a-z]+/[a-z_]+\.py)`", text))
    assert len(named) > 10 and not {name for name in named if not (PACKAGE / name).exists()}
