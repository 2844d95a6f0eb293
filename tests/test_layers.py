"""Imports point one way, and Ray and torch stay out of everything but the adapters."""

import ast
import subprocess
import sys

import pytest

from tests.support.local_ray import REPOSITORY

PACKAGE = REPOSITORY / "rlrecord"
LAYERS = {"format": 0, "storage": 1, "dataset": 2, "upkeep": 3, "conversion": 3, "rllib": 4, "cli": 5}
#: What hands its work to an adapter, which it imports only then.
CALLS_ADAPTERS = {"dataset/dataset.py", "conversion/convert.py", "upkeep/compact.py"}
LIBRARIES = {
    "format": {"numpy", "pyarrow", "orjson", "ml_dtypes"},
    "storage": {"numpy", "pyarrow", "orjson", "fsspec"},
}
FILES = sorted(str(path.relative_to(PACKAGE)) for layer in LAYERS for path in (PACKAGE / layer).rglob("*.py"))


def imports(file):
    """Each imported module's dotted name, and whether that happens as the file itself is imported."""
    tree = ast.parse((PACKAGE / file).read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (([*node.module.split("."), alias.name], node in tree.body) for alias in node.names)


def test_every_package_has_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


def test_imports_point_down():
    upward = [
        f"{file} imports {'.'.join(name)}"
        for file in FILES
        for name, at_import in imports(file)
        if name[0] == "rlrecord"
        and LAYERS.get(name[1], -1) > LAYERS[file.split("/")[0]]
        and not (name[1] == "rllib" and file in CALLS_ADAPTERS and not at_import)
    ]
    assert upward == []


def test_only_adapters_import_ray():
    assert [file for file in FILES if file[:6] != "rllib/" and any(name[0] == "ray" for name, _ in imports(file))] == []


@pytest.mark.parametrize("layer", LIBRARIES)
def test_the_core_needs_few_libraries(layer):
    used = {name[0] for file in FILES if file.startswith(layer) for name, _ in imports(file)}
    assert used - sys.stdlib_module_names - {"rlrecord"} <= LIBRARIES[layer]


def test_writing_and_querying_import_neither_ray_nor_torch(tmp_path):
    script = """
import sys, rlrecord
with rlrecord.Writer(sys.argv[1]) as writer:
    writer.write({"obs": [[0.5]], "rewards": [1.0], "terminateds": [True], "new_infos": [{"won": True}]})
data = rlrecord.open(sys.argv[1])
data.to_pandas(), data.to_polars().collect(), data.summary(), list(data.episodes()), list(data.sampler(1))
print(sorted({"ray", "torch"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
