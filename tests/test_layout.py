"""Imports point one way, and only the layers that must know vLLM do."""

import ast
from pathlib import Path

import fastreload

PACKAGE = Path(fastreload.__file__).parent
#: Each may import those after it.
LAYERS = [
    *("cli", "bench", "engine", "cpu", "restore", "reader", "device"),
    *("checkpoint", "_core", "errors"),
]
#: `bench` drives an engine as any user does.
PUBLIC_VLLM = (
    "vllm.LLM",
    "vllm.EngineArgs",
    "vllm.SamplingParams",
    "vllm.envs",
    "vllm.utils.argparse_utils",
)


def imports():
    """Each (layer, dotted name that it imports)."""
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not layer.startswith("__"):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, prefix + alias.name) for alias in node.names)


def test_imports_point_one_way():
    ours = {(layer, n.split(".")[1]) for layer, n in imports() if n.startswith("fastreload.")}
    ours = {pair for pair in ours if pair[1] not in fastreload.__all__}
    assert ("engine", "restore") in ours
    assert not {pair for pair in ours if LAYERS.index(pair[0]) > LAYERS.index(pair[1])}


def test_only_engine_and_cpu_touch_vllms_internals():
    internal = {
        layer
        for layer, name in imports()
        if name.startswith("vllm.") and not name.startswith(PUBLIC_VLLM)
    }
    assert internal == {"engine", "cpu"}
