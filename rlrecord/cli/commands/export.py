"""The commands that make a file, which appears whole or not at all: `export` and `plot`."""

import contextlib
import io
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, TextIO

from typer import Option

from rlrecord.building.tasks import ProgressCounter
from rlrecord.cli import console
from rlrecord.cli.options import (
    ColumnsOption,
    DatasetArgument,
    Json,
    StorageOptions,
    parse_storage_options,
    reads_dataset,
)
from rlrecord.errors import ConfigError, WriteError
from rlrecord.interchange.formats import EXPORT_FORMATS


@reads_dataset
def run_export(
    data: DatasetArgument,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A file, or a folder for rllib-json. Else standard output."),
    ] = None,
    file_format: Annotated[
        Literal[tuple(EXPORT_FORMATS)] | None,  # type: ignore[valid-type]
        Option("--format", "-f", help="By default what the file's name says, or else csv."),
    ] = None,
    columns: ColumnsOption = None,
    summary: Annotated[bool, Option("--summary", help="A row for each trajectory, not for each step.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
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
        _refuse_to_replace(Path(output), overwrite=overwrite)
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


@reads_dataset
def run_plot(
    data: DatasetArgument,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .png or .svg file, which is replaced if it exists."),
    ] = None,
    show: Annotated[
        list[str] | None,
        Option(
            "--show",
            "-s",
            metavar="NAME",
            help="return, length, actions, or a numeric column such as new_infos.speed or final_info.score. "
            "Can be repeated. By default return and length.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw returns, lengths or infos over each run's iterations, or the distribution of actions."""
    from rlrecord.report.drawing import draw
    from rlrecord.report.panels import panels_of, settings_by_run

    if output is None and not as_json:
        raise ConfigError("Name a picture with --output, such as -o returns.png, or print the numbers with --json.")
    if output is not None and output.suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"The name {str(output)!r} ends in neither .png nor .svg. Choose one of the two.")
    panels = panels_of(data, show or ["return", "length"])
    if output is not None:
        with _new_file(output, overwrite=True) as path:
            draw(panels, settings_by_run(data), path, output.suffix.lower().removeprefix("."))
    if as_json:
        console.print_json([panel.to_json() for panel in panels])
    else:
        console.say(f"Wrote {output}")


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
        with _new_file(Path(output), overwrite=overwrite) as path, path.open("w", encoding="utf-8", newline="") as file:
            yield file
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    yield sys.stdout


def _refuse_to_replace(path: Path, *, overwrite: bool) -> None:
    if path.is_file() and not overwrite:
        raise ConfigError(f"{path} exists. Choose another name, or add --overwrite.")


@contextlib.contextmanager
def _new_file(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yields where to write what becomes `path` if the block succeeds. A device or a pipe is written to directly."""
    if path.is_dir():
        raise ConfigError(f"{path} is a folder; expected the name of a file.")
    if path.exists() and not path.is_file():
        yield path
        return
    _refuse_to_replace(path, overwrite=overwrite)
    target = path.resolve()
    temporary = target.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        temporary.touch()
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror}. Choose a folder that can be written to.") from error
    try:
        yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
