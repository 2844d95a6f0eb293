"""A program written against a release keeps working: nothing in `public-api.txt` may change or go.

Additions are made to that file by hand. `python -m tests.release.test_public_api` prints today's.
"""

import inspect
from pathlib import Path

import typer

import rlrecord
from rlrecord.cli.main import build_app

PINNED = Path(__file__).with_name("public-api.txt")


def signature(function):
    found = inspect.signature(function)
    parameters = [own.replace(annotation=own.empty) for own in found.parameters.values() if own.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
    elif issubclass(value, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + (signature(value) if name in ("Writer", "ParquetWriter", "ParquetReader") else "")
        own = (base for base in value.__mro__ if base.__module__.startswith("rlrecord"))
        members = {
            key: member for base in own for key, member in [*inspect.get_annotations(base).items(), *vars(base).items()]
        }
        for key, member in sorted(members.items()):
            if not key.startswith("_"):
                yield f"{name}.{key}" + (signature(member) if inspect.isfunction(member) else "")


def public_api():
    for name in rlrecord.__all__:
        yield from describe(name, getattr(rlrecord, name))
    for name, command in sorted(typer.main.get_command(build_app()).commands.items()):
        yield f"rlrecord {name} {' '.join('|'.join(own.opts + own.secondary_opts) for own in command.params)}"


def test_names_signatures_and_flags_are_as_pinned():
    assert list(public_api()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(public_api()))
