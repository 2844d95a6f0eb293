"""`rlrecord export`."""

import contextlib
import io
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, TextIO

import typer

from rlrecord.building.tasks import ProgressCounter
from rlrecord.cli import console
from rlrecord.cli.options import ColumnsOption, DatasetArgument, StorageOptions, parse_storage_options, reads_dataset
from rlrecord.cli.output import new_file, refuse_to_replace
from rlrecord.errors import ConfigError
from rlrecord.interchange.formats import EXPORT_FORMATS


@reads_dataset
def run_export(
    data: DatasetArgument,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="PATH", help="A file, or a folder for rllib-json. Else standard output."
        ),
    ] = None,
    file_format: Annotated[
        Literal[tuple(EXPORT_FORMATS)] | None,  # type: ignore[valid-type]
        typer.Option("--format", "-f", help="By default what the file's name says, or else csv."),
    ] = None,
    columns: ColumnsOption = None,
    summary: Annotated[bool, typer.Option("--summary", help="A row for each trajectory, not for each step.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
    storage_option: StorageOptions = None,
) -> None:
    """Write steps as CSV or JSON Lines, or as JSON that RLlib's own reader reads."""
    from rlrecord.dataset.dataset import scan_of
    from rlrecord.dataset.progress import watched_by
    from rlrecord.dataset.tables.blocks import frame_block, step_blocks

    output = None if output == "-" else output
    format_name = file_format or _format_of(output)
    export_format = EXPORT_FORMATS[format_name]
    write = pkgutil.resolve_name(export_format.writer)
    if export_format.writes_batches:
        if output is None or columns or summary:
            raise ConfigError(
                f"--format {format_name} writes {export_format.writes_batches}. "
                "Name it with --output, and leave out --column and --summary."
            )
        refuse_to_replace(Path(output), overwrite=overwrite)
        with console.progress("Exporting", len(data)) as progress:
            advance = ProgressCounter(progress, len(data)).advance
            write(scan_of(data), output, storage_options=parse_storage_options(storage_option), advance=advance)
        return
    if summary and columns:
        raise ConfigError("--column chooses among the columns of steps. Leave it out with --summary.")
    # A bar would be drawn over rows that go to the same terminal.
    watcher = None if output is None and sys.stdout.isatty() else console.watch_chunks
    with _opened(output, overwrite) as file, watched_by(watcher):
        if summary:
            block = frame_block(data.summary())
            names, blocks = list(block), iter([block])
        else:
            names, blocks = step_blocks(scan_of(data), columns or None)
        write(file, names, blocks, escape=output is None or file.isatty())


def _format_of(output: str | None) -> str:
    """The name of the format that the output's suffix stands for."""
    suffix = ".csv" if output is None else Path(output).suffix.lower()
    for name, export_format in EXPORT_FORMATS.items():
        if suffix in export_format.suffixes:
            return name
    usual = " nor ".join(entry.suffixes[0] for entry in EXPORT_FORMATS.values() if entry.suffixes)
    raise ConfigError(f"The name {output!r} ends in neither {usual}. Add --format {'|'.join(EXPORT_FORMATS)}.")


@contextlib.contextmanager
def _opened(output: str | None, overwrite: bool) -> Iterator[TextIO]:
    """A new file for UTF-8 text, or standard output if there is no `output`."""
    if output is not None:
        with new_file(Path(output), overwrite=overwrite) as path, path.open("w", encoding="utf-8", newline="") as file:
            yield file
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    yield sys.stdout
