import typer

from rlrecord.cli import console
from rlrecord.cli.options import Json, PathsArgument, StorageOptions, parse_storage_options


def run(paths: PathsArgument, storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """Check checksums and schemas, and look for gaps and repeats. Exits with 1 if there is a problem."""
    from rlrecord.jobs.verification.verify import verify

    with console.progress("Checking") as advance:
        options = parse_storage_options(storage_option)
        report = verify(paths, storage_options=options, on_file=lambda total: advance(total=total))
    counts = {"files": report.files, "rows": report.rows, "trajectories": report.trajectories}
    if as_json:
        findings = {"problems": report.problems, "notes": report.notes}
        listed = {name: [finding._asdict() for finding in own] for name, own in findings.items()}
        console.print_json({"ok": not report.problems, **counts, **listed})
    else:
        for note in report.notes:
            console.say(f"note: {note.message}")
        for problem in report.problems:
            console.say(f"{problem.kind}: {problem.message}")
        checked = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        console.say(f"Checked: {checked}. Problems: {len(report.problems) or 'none'}.")
    if report.problems:
        raise typer.Exit(1)
