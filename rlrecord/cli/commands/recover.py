"""`rlrecord recover`."""

from typing import Annotated

import typer

from rlrecord.cli import console
from rlrecord.cli.job_progress import progress_bar
from rlrecord.cli.options import Json, PathsArgument, StorageOptions, parse_storage_options


def run(
    paths: PathsArgument,
    force: Annotated[
        bool, typer.Option("--force", help="Take for dead the writers that cannot be checked, such as other hosts'.")
    ] = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Seal the journals of dead writers, and leave live ones alone. Exits with 1 if something needs your attention."""
    from rlrecord.jobs.recover import recover

    with progress_bar("Recovering") as progress:
        outcomes = recover(paths, storage_options=parse_storage_options(storage_option), force=force, progress=progress)
    if as_json:
        console.print_json([outcome._asdict() for outcome in outcomes])
    elif outcomes:
        rows = [(outcome.status, outcome.rows or None, outcome.file, outcome.detail) for outcome in outcomes]
        console.print_table(["status", "rows", "file", "detail"], rows)
    else:
        console.say("Nothing to recover.")
    if any(outcome.status in ("salvaged", "unsure", "failed") for outcome in outcomes):
        raise typer.Exit(1)
