"""`rlrecord convert`."""

import dataclasses
from typing import Annotated, Literal

import typer

from rlrecord.cli import console
from rlrecord.cli.job_progress import progress_bar
from rlrecord.cli.options import Json, StorageOptions, parse_storage_options


def run(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Files, folders, globs or URLs.", show_default=False)
    ],
    destination: Annotated[
        str, typer.Argument(metavar="DEST", help="A new or empty folder, or a URL.", show_default=False)
    ],
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out broken lines, and count them.")] = False,
    infos_with: Annotated[
        Literal["obs", "new_obs"] | None,
        typer.Option(help="What the source's infos came with.", show_default="new_obs if it has dones, else obs"),
    ] = None,
    tuples: Annotated[
        list[str] | None,
        typer.Option("--tuple", metavar="NAME", help="A value of a Tuple space, if a warning asks. Can be repeated."),
    ] = None,
    max_line_bytes: Annotated[
        int | None,
        typer.Option(min=1, help="The longest line to read; it may unpack to twice that.", show_default="1 GiB"),
    ] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Spread the files over a Ray cluster.")] = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Turn RLlib's own JSON or Parquet recordings into a dataset."""
    from rlrecord.common.text import count
    from rlrecord.interchange.rllib_files.parsing.limits import MAX_LINE_BYTES
    from rlrecord.jobs.convert import convert
    from rlrecord.storage.files.location import redact

    with progress_bar("Converting") as progress:
        result = convert(
            sources,
            destination,
            storage_options=parse_storage_options(storage_option),
            skip_bad=skip_bad,
            infos_with=infos_with,
            tuples=tuples or (),
            max_line_bytes=max_line_bytes or MAX_LINE_BYTES,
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
