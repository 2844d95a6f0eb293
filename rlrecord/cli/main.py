"""The `rlrecord` program."""

import importlib
import pkgutil
import sys

import typer

from rlrecord.cli import commands
from rlrecord.errors import RLRecordError


def build_app() -> typer.Typer:
    app = typer.Typer(help="Look into, convert and maintain recordings.", no_args_is_help=True, add_completion=False)
    app.callback()(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name)(importlib.import_module(f"{commands.__name__}.{module.name}").run)
    return app


def main() -> None:
    try:
        build_app()(prog_name="rlrecord")
    except RLRecordError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
