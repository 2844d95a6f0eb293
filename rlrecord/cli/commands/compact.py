"""`rlrecord compact`."""

from typing import Annotated

import typer

from rlrecord.cli import console
from rlrecord.cli.job_progress import progress_bar
from rlrecord.cli.options import Json, SkipDamaged, StorageOptions, parse_storage_options


def run(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Folders, files, globs or URLs.", show_default=False)
    ],
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A new or empty folder, or a URL.", show_default=False)],
    typed_infos: Annotated[
        bool, typer.Option("--typed-infos", help="Add a Parquet column for each key of the infos, for SQL.")
    ] = False,
    file_mib: Annotated[
        int, typer.Option("--file-mib", min=1, help="About how much goes in a file, in MiB before compression.")
    ] = 256,
    ray: Annotated[bool, typer.Option("--ray", help="Write the files on a Ray cluster.")] = False,
    storage_option: StorageOptions = None,
    skip_damaged: SkipDamaged = False,
    as_json: Json = False,
) -> None:
    """Merge recordings into large files with whole episodes together. The sources are not changed."""
    from rlrecord.jobs.compaction.compact import compact

    with progress_bar("Compacting") as progress:
        done = compact(
            sources,
            dest,
            storage_options=parse_storage_options(storage_option),
            file_bytes=file_mib * 2**20,
            typed_infos=typed_infos,
            skip_damaged=skip_damaged,
            ray=ray,
            progress=progress,
        )
    if as_json:
        console.print_json(done._asdict())
    else:
        files = f"{done.files:,}, from {done.files_before:,}"
        size = f"{console.show_bytes(done.bytes)}, from {console.show_bytes(done.bytes_before)}"
        console.print_fields({"rows": f"{done.rows:,}", "files": files, "size": size})
