"""`rlrecord schema`"""

from typing import Annotated

import typer

from rlrecord.cli import console
from rlrecord.cli.options import DatasetArgument, Json, reads_dataset


@reads_dataset
def run(
    data: DatasetArgument,
    infos: Annotated[bool, typer.Option(help="List the keys of the infos too, which takes reading them.")] = True,
    as_json: Json = False,
) -> None:
    """List each policy's columns, with their dtypes and shapes."""
    from rlrecord.report.schema import schema_of

    policies = schema_of(data, with_infos=infos)
    if as_json:
        console.print_json(policies)
        return
    for number, policy in enumerate(policies):
        rows = []
        for column in policy["columns"]:
            shape = str(column["shape"] or "").replace("-1", "any")
            rows.append((column["name"], column["dtype"], shape, column["per"], column["stored"]))
        rows += [(key["name"], key["type"], "", "step", "a key of the JSON") for key in policy.get("info_keys", ())]
        if number:
            console.say("")
        header = ["column", "dtype", "shape", "per", "stored as"]
        console.print_table(header, rows, title=f"policy {policy['policy_id']}")
