"""The package's layers: each imports only from those above it."""

import ast
from pathlib import Path

import pytest

import dask_weights

ROOT = Path(dask_weights.__file__).parent
LAYERS = [
    "errors dtypes boxes progress text interpreter config",
    "storage",
    "checkpoint",
    "models",
    "planning",
    "plugins registry",
    "memory",
    "transfer",
    "telemetry",
    "cluster",
    "conversion binding api testing __init__",
    "cli",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
MODULES = sorted(ROOT.rglob("*.py"))


def imports(node):
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


@pytest.mark.parametrize("layer", sorted(LEVEL))
def test_a_layer_imports_nothing_below_it(layer):
    paths = [path for path in MODULES if path.relative_to(ROOT).parts[0].removesuffix(".py") == layer]
    assert paths
    for path in paths:
        for name in imports(ast.parse(path.read_text())):
            package, part, *_ = [*name.split("."), ""]
            if name == "dask_weights.plugins" and path.name == "formats.py":
                continue
            assert package != "dask_weights_plugins", path
            assert package != "dask_weights" or LEVEL.get(part, 0) <= LEVEL[layer], f"{path} imports {name}"
            assert package != "distributed" or LEVEL[layer] >= LEVEL["telemetry"], f"{path} imports {name}"


def test_every_module_is_in_a_layer():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in MODULES} == set(LEVEL)


def test_every_public_name_exists():
    assert all(getattr(dask_weights, name) is not None for name in dask_weights.__all__)
    assert {"load", "Role", "convert", "WeightsError"} <= set(dir(dask_weights))
    assert not hasattr(dask_weights, "nothing")
