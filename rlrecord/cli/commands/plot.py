"""`rlrecord plot`"""

from pathlib import Path
from typing import Annotated

import typer

from rlrecord.cli import console
from rlrecord.cli.options import DatasetArgument, Json, reads_dataset
from rlrecord.cli.output import new_file
from rlrecord.errors import ConfigError


@reads_dataset
def run(
    data: DatasetArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A .png or .svg file, which is replaced if it exists."),
    ] = None,
    show: Annotated[
        list[str] | None,
        typer.Option(
            "--show",
            "-s",
            metavar="NAME",
            help="return, length, actions, or a numeric column such as new_infos.speed or final_info.score. "
            "Can be repeated. By default return and length.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw returns, lengths or infos over the iterations, or the distribution of actions."""
    from rlrecord.report.drawing import draw
    from rlrecord.report.panels import panels_of

    if output is None and not as_json:
        raise ConfigError("Name a picture with --output, such as -o returns.png, or print the numbers with --json.")
    if output is not None and output.suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"The name {str(output)!r} ends in neither .png nor .svg. Choose one of the two.")
    panels = panels_of(data, show or ["return", "length"])
    if output is not None:
        with new_file(output, overwrite=True) as path:
            draw(panels, path, output.suffix.lower().removeprefix("."))
    if as_json:
        console.print_json([panel.to_json() for panel in panels])
    else:
        console.say(f"Wrote {output}")
