"""Packages import only from lower layers, and no files import each other in a cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

import lowtide

ROOT = Path(lowtide.__file__).parent
LAYERS = [  # only the lowest layer's members may import each other
    "errors files sizes _torch patches weakset interrupts profiler",
    "devices functions switch",
    "planner",
    "memory",
    "trace offload",
    "runtime",
    "integrations",
    "attach tiling",
    "profiling",
    "optim",
    "fitting",
    "streaming",
    "dropins",
    "serialization",
    "api",
    "measure report verify",
    "bench",
    "cli",
    "__init__ __main__",
]


def find_module(path):
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.exists()), None)


def find_imports(file):
    """The files that `file` imports, including inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                yield (find_module(base / alias.name) or find_module(base)).relative_to(ROOT)


@pytest.fixture(scope="module")
def imports():
    return {file.relative_to(ROOT): set(find_imports(file)) for file in ROOT.rglob("*.py")}


def test_packages_import_only_lower_layers(imports):
    layers = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
    for file, imported_files in imports.items():
        for imported in imported_files:
            package, imported_package = (path.with_suffix("").parts[0] for path in (file, imported))
            if package != imported_package:
                assert layers[imported_package] < max(layers[package], 1), f"{file} imports {imported}"


def test_no_files_import_each_other_in_a_cycle(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(map(str, reversed(error.args[1]))))


def test_the_planner_does_not_import_torch(imports):
    for file in filter(lambda file: file.parts[0] == "planner", imports):
        assert "import torch" not in (ROOT / file).read_text(), file
        assert all(imported.parts[0] == "planner" for imported in imports[file]), file
