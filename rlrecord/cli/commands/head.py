"""`rlrecord head`"""

from typing import Annotated

import typer

from rlrecord.cli import console
from rlrecord.cli.options import ColumnsOption, DatasetArgument, Json, reads_dataset

_LEADING_COLUMNS = ("eps_id", "agent_id", "t")


@reads_dataset
def run(
    data: DatasetArgument,
    rows: Annotated[int, typer.Option("--rows", "-n", min=0, help="How many steps.")] = 10,
    columns: ColumnsOption = None,
    as_json: Json = False,
) -> None:
    """Show the first steps, with a column for each key of their infos."""
    from rlrecord.dataset.dataset import scan_of
    from rlrecord.dataset.tables.blocks import block_rows, step_blocks
    from rlrecord.dataset.value_filters import first_rows

    names, blocks = step_blocks(first_rows(scan_of(data), rows), columns or None)
    if not columns:
        names = list(dict.fromkeys([*(name for name in _LEADING_COLUMNS if name in names), *names]))
    steps = [row for block in blocks for row in block_rows({name: block[name] for name in names})]
    if as_json:
        console.print_json([dict(zip(names, row, strict=True)) for row in steps])
    else:
        console.print_table(["", *names], [(number, *row) for number, row in enumerate(steps)])
