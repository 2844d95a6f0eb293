"""The commands that run a job: `convert`, `compact`, `verify` and `recover`."""

import dataclasses
from enum import Enum
from typing import Annotated

from typer import Argument, Exit, Option

from rlrecord.cli import console, options
from rlrecord.cli.options import Json, PathsArgument, SkipDamaged, StorageOptions, parse_storage_options
from rlrecord.common.text import count, show_bytes

DestArgument = Annotated[str, Argument(metavar="DEST", help="A new or empty folder, or a URL.")]


class InfosWith(Enum):
    """The choices of `--infos-with`. The oldest supported Typer takes no `Literal`."""

    OBS = "obs"
    NEW_OBS = "new_obs"


def run_convert(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Files, folders, globs or URLs.")],
    destination: DestArgument,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out broken lines, and count them.")] = False,
    infos_with: Annotated[
        InfosWith | None,
        Option(help="What the source's infos came with.", show_default="new_obs if it has dones, else obs"),
    ] = None,
    tuples: Annotated[
        list[str] | None,
        Option("--tuple", metavar="NAME", help="A value of a Tuple space, if a warning asks. Can be repeated."),
    ] = None,
    max_episode_steps: Annotated[
        int | None, Option(min=1, help="The env's time limit, for D4RL's columns without timeouts.")
    ] = None,
    terminals_reset: Annotated[
        bool, Option(help="Whether the env was reset at D4RL's terminals. In AntMaze it was not.")
    ] = True,
    derive_new_obs: Annotated[
        bool,
        Option("--derive-new-obs", help="Without next_observations, use the next row, and drop steps that time out."),
    ] = False,
    max_line_bytes: Annotated[
        int | None, Option(min=1, help="The longest line to read; it may unpack to twice that.", show_default="1 GiB")
    ] = None,
    check_memory: Annotated[bool, Option(help="Refuse a line that needs more memory than is free.")] = True,
    ray: Annotated[bool, Option("--ray", help="Spread the files over a Ray cluster.")] = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Turn RLlib's own recordings, a Minari dataset or D4RL's files into a dataset."""
    from rlrecord.interchange.rllib_files.limits import MAX_LINE_BYTES
    from rlrecord.jobs.convert import convert
    from rlrecord.storage.files.location import redact

    with console.progress("Converting") as progress:
        result = convert(
            sources,
            destination,
            storage_options=parse_storage_options(storage_option),
            skip_bad=skip_bad,
            infos_with=infos_with.value if infos_with else None,
            tuples=tuples or (),
            max_episode_steps=max_episode_steps,
            terminals_reset=terminals_reset,
            derive_new_obs=derive_new_obs,
            max_line_bytes=max_line_bytes or MAX_LINE_BYTES,
            check_memory=check_memory,
            ray=ray,
            progress=progress,
        )
    what = f"{count(result.steps, 'step')} from {count(result.files, 'file')}"
    if as_json:
        console.print_json(dataclasses.asdict(result))
    elif result.already_done:
        console.say(f"{redact(destination)} already holds these {what}. Nothing was changed.")
    else:
        skipped = {"bad line": result.skipped_lines, "damaged file": result.skipped_files, "cut line": result.cut_short}
        notes = "".join(f" Skipped {count(number, noun)}." for noun, number in skipped.items() if number)
        console.say(f"Converted {what} into {redact(destination)}.{notes}")


def run_compact(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Folders, files, globs or URLs.")],
    dest: DestArgument,
    typed_infos: Annotated[
        bool, Option("--typed-infos", help="Add a Parquet column for each key of the infos, for SQL.")
    ] = False,
    plain_encodings: Annotated[
        bool, Option("--plain-encodings", help="Write larger files that older readers, such as Spark's, take.")
    ] = False,
    file_mib: Annotated[int, Option(min=1, help="About how much goes in a file, in MiB before compression.")] = 256,
    ray: Annotated[bool, Option("--ray", help="Write the files on a Ray cluster.")] = False,
    storage_option: StorageOptions = None,
    skip_damaged: SkipDamaged = False,
    as_json: Json = False,
    policy: options.PolicyFilter = None,
    agent: options.AgentFilter = None,
    phase: options.PhaseFilter = None,
    iteration: options.IterationFilter = None,
    run: options.RunFilter = None,
) -> None:
    """Merge recordings into large files with whole episodes together. The sources are not changed."""
    from rlrecord.jobs.compaction.compact import compact

    data = options.open_dataset(sources, policy, agent, phase, iteration, run, storage_option, skip_damaged)
    with console.progress("Compacting") as progress:
        done = compact(
            data,
            dest,
            storage_options=parse_storage_options(storage_option),
            file_bytes=file_mib * 2**20,
            typed_infos=typed_infos,
            plain_encodings=plain_encodings,
            ray=ray,
            progress=progress,
        )
    if as_json:
        console.print_json(done._asdict())
    else:
        files = f"{done.files:,}, from {done.files_before:,}"
        size = f"{show_bytes(done.bytes)}, from {show_bytes(done.bytes_before)}"
        console.print_fields({"rows": f"{done.rows:,}", "files": files, "size": size})


def run_verify(paths: PathsArgument, storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """Check checksums and schemas, and look for gaps and repeats. Exits with 1 if there is a problem."""
    from rlrecord.jobs.verification.verify import verify

    with console.progress("Checking") as progress:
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
        checked = ", ".join(f"{name} {number:,}" for name, number in counts.items())
        console.say(f"Checked: {checked}. Problems: {len(report.problems) or 'none'}.")
    if not report.ok:
        raise Exit(1)


def run_recover(
    paths: PathsArgument,
    force: Annotated[
        bool, Option("--force", help="Take for dead the writers that cannot be checked, such as other hosts'.")
    ] = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Seal the journals of dead writers, and leave live ones alone. Exits with 1 if something needs your attention."""
    from rlrecord.jobs.recover import recover

    with console.progress("Recovering") as progress:
        outcomes = recover(paths, storage_options=parse_storage_options(storage_option), force=force, progress=progress)
    if as_json:
        console.print_json([outcome._asdict() for outcome in outcomes])
    elif outcomes:
        rows = [(outcome.status, outcome.rows or None, outcome.file, outcome.detail) for outcome in outcomes]
        console.print_table(["status", "rows", "file", "detail"], rows)
    else:
        console.say("Nothing to recover.")
    if any(outcome.status in ("salvaged", "unsure", "failed") for outcome in outcomes):
        raise Exit(1)
