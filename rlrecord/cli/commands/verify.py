"""`rlrecord verify`."""

import typer

from rlrecord.cli import console
from rlrecord.cli.job_progress import progress_bar
from rlrecord.cli.options import Json, PathsArgument, StorageOptions, parse_storage_options


def run(paths: PathsArgument, storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """Check checksums and schemas, and look for gaps and repeats. Exits with 1 if there is a problem."""
    from rlrecord.jobs.verification.verify import verify

    with progress_bar("Checking") as progress:
        report = verify(paths, storage_options=parse_storage_options(storage_option), progress=progress)
    counts = {"files": report.files, "rows": report.rows, "trajectories": report.trajectories}
    if as_json:
        problems = [problem._asdict() for problem in report.problems]
        notes = [note._asdict() for note in report.notes]
        console.print_json({"ok": report.ok, **counts, "problems": problems, "notes": notes})
    else:
        for note in report.notes:
            console.say(f"note: {note.message}")
        for problem in report.problems:
            console.say(f"{problem.kind}: {problem.message}")
        checked = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        console.say(f"Checked: {checked}. Problems: {len(report.problems) or 'none'}.")
    if not report.ok:
        raise typer.Exit(1)
