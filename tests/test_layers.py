"""Imports point one way, and Ray and torch stay out of everything but the adapters."""

import ast
import re
import subprocess
import sys
from collections import Counter

import pytest

from tools.local_ray import REPOSITORY

PACKAGE = REPOSITORY / "rlrecord"
#: A package may import from those with a lower number.
LAYERS = {
    "common": 0,
    **{"format": 1, "spaces": 1},
    "storage": 2,
    **{"dataset": 3, "recording": 3},
    **{"building": 4, "replaying": 4, "report": 4},
    **{"interchange": 5, "evaluating": 5, "viewer": 5},
    "ray_data": 6,
    **{"jobs": 7, "rllib": 7},
    "cli": 8,
}
ADAPTERS = ("ray_data", "rllib")
#: Files with a method that hands its work to a higher package, which it imports only then.
CALLS_UPWARD = {
    "dataset/dataset.py": {*ADAPTERS, "jobs", "interchange"},
    "dataset/trajectories/trajectory.py": {"viewer"},
    "evaluating/evaluate.py": {"rllib"},
}
LIBRARIES = {
    "format": {"numpy", "pyarrow", "orjson", "ml_dtypes", "PIL"},
    "storage": {"numpy", "pyarrow", "orjson", "fsspec", "zlib_ng"},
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
        and name[1] != file.split("/")[0]
        and LAYERS.get(name[1], -1) >= LAYERS[file.split("/")[0]]
        and not (name[1] in CALLS_UPWARD.get(file, ()) and not at_import)
    ]
    assert upward == []


def test_only_adapters_import_ray():
    others = [file for file in FILES if not file.startswith(ADAPTERS)]
    assert [file for file in others if any(name[0] == "ray" for name, _ in imports(file))] == []


def test_only_adapters_use_the_module_of_rays_private_names():
    users = [file for file in FILES if any(name[:2] == ["rlrecord", "ray_compat"] for name, _ in imports(file))]
    assert users and all(file.startswith(ADAPTERS) for file in users)


def private_names(file):
    """Those that a file reads from other objects, or spells as a string or a keyword. Its own are left out."""
    nodes = list(ast.walk(ast.parse((PACKAGE / file).read_text())))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"_replace", "_asdict"}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                continue
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) | ast.keyword(arg=str(name)):
                if re.fullmatch(r"_(?!rlrecord)[a-z]\w*", name) and name not in defined:
                    yield name


def test_rays_private_names_stand_in_one_module():
    assert len(set(private_names("ray_compat.py"))) > 25
    assert {file: names for file in FILES if file.startswith(ADAPTERS) and (names := [*private_names(file)])} == {}


def test_no_two_types_have_one_name():
    names = Counter(
        name.lstrip("_")
        for file in FILES
        for name in re.findall(
            r"^(?:class )?(_?[A-Z][a-z]\w*)(?:[(:]| = (?!TypeVar))", (PACKAGE / file).read_text(), re.M
        )
        if name not in ("Args", "Attributes", "Example", "Raises", "Returns")
    )
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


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
