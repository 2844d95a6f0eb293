"""`rlrecord episodes`"""

from typing import Annotated, Any

import typer

from rlrecord.cli import console
from rlrecord.cli.options import ColumnsOption, DatasetArgument, Json, reads_dataset
from rlrecord.errors import QueryError

_ROWS_IN_A_TABLE = 50
_DETAILS = ("truncated", "first_t", "writer_id")


@reads_dataset
def run(
    data: DatasetArgument,
    rows: Annotated[
        int | None,
        typer.Option("--rows", "-n", min=0, help=f"How many. By default {_ROWS_IN_A_TABLE}, or all with --json."),
    ] = None,
    sort: Annotated[str | None, typer.Option(metavar="NAME", help="Order by this column, largest first.")] = None,
    ascending: Annotated[bool, typer.Option("--ascending", help="Sort the smallest first.")] = False,
    complete: Annotated[bool, typer.Option("--complete", help="Only trajectories that have every step.")] = False,
    columns: ColumnsOption = None,
    as_json: Json = False,
) -> None:
    """List the trajectories, one for each episode and agent, with length, return and final info."""
    from rlrecord.dataset.tables.blocks import block_rows, frame_block

    summary = data.summary()
    names = [name for wanted in columns for name in _named(summary, wanted)] if columns else list(summary)
    if complete:
        summary = summary[summary["complete"]]
    if sort is not None:
        summary = _sorted(summary, sort, ascending)
    limit = rows if rows is not None else len(summary) if as_json else _ROWS_IN_A_TABLE
    block = frame_block(summary[list(dict.fromkeys(names))].head(limit))
    if as_json:
        console.print_json([dict(zip(block, row, strict=True)) for row in block_rows(block)])
        return
    block = block if columns else _condensed(block)
    console.print_table(list(block), block_rows(block))
    if limit < len(summary):
        console.say(f"{limit:,} of {len(summary):,} trajectories. Choose how many with -n.")


def _condensed(block: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """For a table: one column `end` for the two flags, and no column that is a detail or is empty."""
    flags = zip(block["terminated"], block["truncated"], strict=True)
    block["terminated"] = ["terminated" if done else "truncated" if cut else "" for done, cut in flags]
    shown = [name for name, values in block.items() if name not in _DETAILS and set(map(type, values)) != {type(None)}]
    return {"end" if name == "terminated" else name: block[name] for name in shown}


def _named(summary: Any, wanted: str) -> list[str]:
    """The column of this name, or all under it, such as each key of `final_info`."""
    names = [name for name in summary if name == wanted or name.startswith(f"{wanted}.")]
    if not names:
        raise QueryError(f"There is no column {wanted!r}. The columns are: {', '.join(summary)}.")
    return names


def _sorted(summary: Any, name: str, ascending: bool) -> Any:
    names = _named(summary, name)
    try:
        return summary.sort_values(names, ascending=ascending, kind="stable")
    except (TypeError, ValueError) as error:
        raise QueryError(f"{name!r} holds lists, which have no order. Sort by numbers or text.") from error
