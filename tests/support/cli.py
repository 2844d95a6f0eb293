"""Running the command line in this process."""

from typer.testing import CliRunner

from rlrecord.cli.main import build_app


def run_cli(*arguments, env=None):
    """The result has `exit_code`, `stdout` and `stderr`."""
    return CliRunner().invoke(build_app(), list(map(str, arguments)), env=env, catch_exceptions=False)
