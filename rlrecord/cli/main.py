"""The `rlrecord` program: its commands, and how each of them ends."""

import functools
import gc
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from rlrecord._version import __version__
from rlrecord.cli import commands, console
from rlrecord.errors import RLRecordError, RLRecordWarning

#: What a shell reports of a program that SIGPIPE ended. Windows has no such signal.
_BROKEN_PIPE_STATUS = 128 + 13


def build_app(first_argument: str | None = None) -> typer.Typer:
    """The program, with all of its commands.

    If the argument names a command, the app has only that one, which starts sooner.
    """
    app = typer.Typer(
        help="Look into, convert and maintain recordings.",
        no_args_is_help=True,
        add_completion=False,
        # Its tracebacks can show local variables, credentials among them.
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_program_options)
    modules = (
        pkgutil.resolve_name(f"{commands.__name__}.{info.name}") for info in pkgutil.iter_modules(commands.__path__)
    )
    functions = {name: value for module in modules for name, value in vars(module).items() if name.startswith("run_")}
    for name in functions.keys() & {f"run_{first_argument}"} or sorted(functions):
        app.command(name.removeprefix("run_"))(_guarded(functions[name]))
    return app


def main() -> None:
    # Imports and footers make many objects and no garbage, which the collector would look through again and again.
    gc.set_threshold(200_000)
    try:
        # On Windows, Typer would expand patterns and variables in every argument, even in a password.
        build_app(next(iter(sys.argv[1:]), None))(prog_name="rlrecord", windows_expand_args=False)
    finally:
        gc.freeze()


def _print_version(is_asked: bool) -> None:
    if is_asked:
        console.say(f"rlrecord {__version__}")
        raise typer.Exit


def _program_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """The options that come before a command. Each acts through its callback."""


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with its warnings and errors as one line each on standard error."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("default", RLRecordWarning)
                warnings.showwarning = lambda message, *_, **__: console.complain("warning", message)
                command(**arguments)
            sys.stdout.flush()
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except BrokenPipeError:
            # Or Python would fail once more, as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(_BROKEN_PIPE_STATUS) from None
        except KeyboardInterrupt:
            console.complain("error", "Interrupted.")
            raise typer.Exit(128 + signal.SIGINT) from None
        except Exception as error:
            if os.environ.get("RLRECORD_TRACEBACK"):
                raise
            console.complain("error", _explain(error))
            raise typer.Exit(1) from None

    return run


def _explain(error: Exception) -> str:
    if isinstance(error, RLRecordError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Choose fewer rows or columns."
    return f"Unexpected {type(error).__name__}: {error}. Set RLRECORD_TRACEBACK=1 to see where."
