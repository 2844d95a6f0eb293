"""The commands that make a file, which appears whole or not at all: `export` and `plot`."""

import contextlib
import io
import pkgutil
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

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
from rlrecord.errors import ConfigError
from rlrecord.interchange.formats import EXPORT_FORMATS

if TYPE_CHECKING:
    from rlrecord.storage.files.location import Location

#: The choices of `--format`. The oldest supported Typer takes no `Literal`.
FormatName = Enum("FormatName", {name: name for name in EXPORT_FORMATS})  # type: ignore[misc]


@reads_dataset
def run_export(
    data: DatasetArgument,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A file or URL; for minari a folder. Else stdout."),
    ] = None,
    file_format: Annotated[
        FormatName | None, Option("--format", "-f", help="By default what the file's name says, or else csv.")
    ] = None,
    columns: ColumnsOption = None,
    summary: Annotated[bool, Option("--summary", help="A row for each trajectory, not for each step.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file, or an earlier export.")] = False,
    storage_option: StorageOptions = None,
    complete: Annotated[bool, Option("--complete", help="Only trajectories that have every step.")] = False,
) -> None:
    """Write steps as CSV or JSON Lines, or for Minari, d3rlpy or RLlib's own reader."""
    from rlrecord.dataset.dataset import scan_of
    from rlrecord.dataset.progress import watched_by
    from rlrecord.dataset.tables.blocks import frame_block, step_blocks
    from rlrecord.interchange.new_files import refuse_to_replace
    from rlrecord.storage.files.location import Location

    output = None if output == "-" else output
    options = parse_storage_options(storage_option)
    target = None if output is None else Location.parse(output, options)
    format_name = file_format.value if file_format else _format_of(target)
    export_format = EXPORT_FORMATS[format_name]
    write = pkgutil.resolve_name(export_format.writer)
    data = data.filter(complete=True) if complete else data
    if export_format.writes_batches:
        if target is None or columns or summary:
            raise ConfigError(
                f"--format {format_name} writes {export_format.writes_batches}. "
                "Name it with --output, and leave out --column and --summary."
            )
        replacing = {"overwrite": overwrite} if export_format.checks_destination else {}
        if not replacing:
            refuse_to_replace(target, overwrite=overwrite)
        with console.progress("Exporting", len(data)) as progress:
            advance = ProgressCounter(progress, len(data)).advance
            write(scan_of(data), output, storage_options=options, advance=advance, **replacing)
        return
    if summary and columns:
        raise ConfigError("--column chooses among the columns of steps. Leave it out with --summary.")
    # A bar would be drawn over rows that go to the same terminal.
    watcher = None if output is None and sys.stdout.isatty() else console.watch_chunks
    with _opened(target, overwrite) as file, watched_by(watcher):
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
        str | None,
        Option("--output", "-o", metavar="FILE", help="A .png or .svg file or URL, which is replaced if it exists."),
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
    storage_option: StorageOptions = None,
) -> None:
    """Draw returns, lengths or infos over each run's iterations, or the distribution of actions."""
    from rlrecord.interchange.new_files import new_file
    from rlrecord.report.drawing import draw
    from rlrecord.report.panels import panels_of, settings_by_run
    from rlrecord.storage.files.location import Location

    if output is None and not as_json:
        raise ConfigError("Name a picture with --output, such as -o returns.png, or print the numbers with --json.")
    target = None if output is None else Location.parse(output, parse_storage_options(storage_option))
    if target is not None and _suffix(target) not in (".png", ".svg"):
        raise ConfigError(f"The name {target.name!r} ends in neither .png nor .svg. Choose one of the two.")
    panels = panels_of(data, show or ["return", "length"])
    if target is not None:
        with new_file(target, overwrite=True) as path:
            draw(panels, settings_by_run(data), path, _suffix(target).removeprefix("."))
    if as_json:
        console.print_json([panel.to_json() for panel in panels])
    else:
        console.say(f"Wrote {output if target is None or target.is_local else target}")


def _suffix(file: "Location") -> str:
    return Path(file.name).suffix.lower()


def _format_of(output: "Location | None") -> str:
    """The name of the format that the output's suffix stands for."""
    if output is None:
        return "csv"
    for name, export_format in EXPORT_FORMATS.items():
        if _suffix(output) in export_format.suffixes:
            return name
    usual = " nor ".join(entry.suffixes[0] for entry in EXPORT_FORMATS.values() if entry.suffixes)
    raise ConfigError(f"The name {output.name!r} ends in neither {usual}. Add --format {'|'.join(EXPORT_FORMATS)}.")


@contextlib.contextmanager
def _opened(output: "Location | None", overwrite: bool) -> Iterator[TextIO]:
    """A new file for UTF-8 text, or standard output if there is no `output`."""
    from rlrecord.interchange.new_files import new_file

    if output is not None:
        with new_file(output, overwrite=overwrite) as path, path.open("w", encoding="utf-8", newline="") as file:
            yield file
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    yield sys.stdout
