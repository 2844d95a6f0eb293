"""`rlrecord export`"""

import contextlib
import enum
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from rlrecord.cli import console
from rlrecord.cli.options import ColumnsOption, StorageOptions, parse_storage_options, reads_dataset
from rlrecord.cli.output import new_file, refuse_to_replace
from rlrecord.errors import ConfigError

if TYPE_CHECKING:
    from rlrecord.dataset.dataset import Dataset


class Format(enum.StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    RLLIB_JSON = "rllib-json"


_BY_SUFFIX = {".csv": Format.CSV, ".jsonl": Format.JSONL, ".ndjson": Format.JSONL}


@reads_dataset
def run(
    data: "Dataset",
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="PATH", help="A file, or a folder for rllib-json. Else standard output."
        ),
    ] = None,
    file_format: Annotated[
        Format | None, typer.Option("--format", "-f", help="By default what the file's name says, or else csv.")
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
    from rlrecord.interchange.text_files import write_csv, write_jsonl

    output = None if output == "-" else output
    file_format = file_format or _format_of(output)
    if file_format is Format.RLLIB_JSON:
        from rlrecord.interchange.rllib_files.export import export_rllib_json

        if output is None or columns or summary:
            raise ConfigError(
                "--format rllib-json writes whole batches to a .json file or a new folder. "
                "Name it with --output, and leave out --column and --summary."
            )
        refuse_to_replace(Path(output), overwrite=overwrite)
        with console.progress("Exporting", len(data)) as advance:
            export_rllib_json(
                scan_of(data), output, storage_options=parse_storage_options(storage_option), advance=advance
            )
        return
    if summary and columns:
        raise ConfigError("--column chooses among the columns of steps. Leave it out with --summary.")
    # A bar would be drawn over rows that go to the same terminal.
    watcher = None if output is None and sys.stdout.isatty() else console.progress
    with _opened(output, overwrite) as file, watched_by(watcher):
        if summary:
            block = frame_block(data.summary())
            names, blocks = list(block), iter([block])
        else:
            names, blocks = step_blocks(scan_of(data), columns or None)
        if file_format is Format.CSV:
            write_csv(file, names, blocks, escape=output is None or file.isatty())
        else:
            write_jsonl(file, blocks)


def _format_of(output: str | None) -> Format:
    suffix = ".csv" if output is None else Path(output).suffix.lower()
    if suffix not in _BY_SUFFIX:
        raise ConfigError(f"The name {output!r} ends in neither .csv nor .jsonl. Add --format {'|'.join(Format)}.")
    return _BY_SUFFIX[suffix]


@contextlib.contextmanager
def _opened(output: str | None, overwrite: bool) -> Iterator[TextIO]:
    if output is not None:
        with new_file(Path(output), overwrite=overwrite) as path, path.open("w", encoding="utf-8", newline="") as file:
            yield file
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    yield sys.stdout
