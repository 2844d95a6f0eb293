"""A program written against a release keeps working: nothing in `public-api.txt` may change or go.

Additions are made to that file by hand. `python -m tests.release.test_public_api` prints today's.
"""

import ast
import importlib
import inspect
from pathlib import Path

import typer

import rlrecord
from rlrecord.cli.main import build_app

PINNED = Path(__file__).with_name("public-api.txt")


def signature(function):
    annotated = inspect.signature(function)
    parameters = [item.replace(annotation=item.empty) for item in annotated.parameters.values() if item.name != "self"]
    return str(annotated.replace(parameters=parameters, return_annotation=annotated.empty))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
    elif issubclass(value, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + (signature(value) if name in ("Writer", "ParquetWriter", "ParquetReader") else "")
        bases = (base for base in value.__mro__ if base.__module__.startswith("rlrecord"))
        members = {
            key: member
            for base in bases
            for key, member in [*inspect.get_annotations(base).items(), *vars(base).items()]
        }
        for key, member in sorted(members.items()):
            if not key.startswith("_"):
                yield f"{name}.{key}" + (signature(member) if inspect.isfunction(member) else "")


def public_api():
    for name in rlrecord.__all__:
        yield from describe(name, getattr(rlrecord, name))
    for name, command in sorted(typer.main.get_command(build_app()).commands.items()):
        yield f"rlrecord {name} {' '.join('|'.join(param.opts + param.secondary_opts) for param in command.params)}"


def test_names_signatures_and_flags_are_as_pinned():
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_type_checkers_see_every_name_where_it_is_defined():
    nodes = ast.walk(ast.parse(inspect.getsource(rlrecord)))
    imports = [(node.module, alias) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    exported = {alias.name: module for module, alias in imports if alias.asname == alias.name}
    (starred,) = [module for module, alias in imports if alias.name == "*"]
    exported |= {name: starred for name, value in vars(importlib.import_module(starred)).items() if type(value) is type}
    assert sorted(exported) == rlrecord.__all__ == dir(rlrecord)
    for name, module in exported.items():
        assert getattr(importlib.import_module(module), name) is getattr(rlrecord, name)


if __name__ == "__main__":
    print("\n".join(public_api()))
