"""Imports point one way, and lead only to packages that are declared."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path

import fastreload
import tomllib

PACKAGE = Path(fastreload.__file__).parent
#: Each may import those after it.
LAYERS = [
    *("cli", "bench", "server", "client", "cpu", "engine", "worker", "options", "restore"),
    *("turns", "reader", "device", "checkpoint", "machine", "units", "stored", "_core"),
    *("errors", "reports"),
]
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


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    wanted = chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in wanted}
    used = {name.partition(".")[0] for _, name in imports()} - sys.stdlib_module_names
    # Triton comes with the builds of torch that can use it, and PEFT with a model that needs it.
    assert used - declared == {"fastreload", "triton", "peft"}


def test_the_architecture_names_only_files_that_exist():
    text = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    named = set(re.findall(r"`((?!tests/)[a-z]+/[a-z_]+\.py)`", text))
    assert len(named) > 10 and not {name for name in named if not (PACKAGE / name).exists()}
