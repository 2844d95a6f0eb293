"""`rlrecord schema`"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlrecord.cli import console
from rlrecord.cli.options import Json, reads_dataset

if TYPE_CHECKING:
    from rlrecord.dataset.dataset import Dataset


@reads_dataset
def run(
    data: "Dataset",
    infos: Annotated[bool, typer.Option(help="List the keys of the infos too, which takes reading them.")] = True,
    as_json: Json = False,
) -> None:
    """List each policy's columns, with their dtypes and shapes."""
    policies = [_describe(data.filter(policy_id=policy_id), infos) for policy_id in data.policies]
    if as_json:
        console.print_json(policies)
        return
    for number, policy in enumerate(policies):
        rows = [
            (own["name"], own["dtype"], str(own["shape"] or "").replace("-1", "any"), own["per"], own["stored"])
            for own in policy["columns"]
        ]
        rows += [(key["name"], key["type"], "", "step", "a key of the JSON") for key in policy.get("info_keys", ())]
        if number:
            console.say("")
        header = ["column", "dtype", "shape", "per", "stored as"]
        console.print_table(header, rows, title=f"policy {policy['policy_id']}")


def _describe(data: "Dataset", with_infos: bool) -> dict[str, Any]:
    from rlrecord.dataset.dataset import scan_of
    from rlrecord.dataset.tables.infos import scan_key_types
    from rlrecord.format.columns import CONTEXT_FIELDS
    from rlrecord.format.leaves import INFO_COLUMNS

    scan = scan_of(data)
    # A column whose type differs between files is listed once for each type.
    rows = dict.fromkeys(
        (c.name, c.encoding if c.dtype == "object" else c.dtype, c.shape, c.per, str(c.arrow_type))
        for source in scan.sources
        for c in source.footer.columns.values()
    )
    context = [(field.name, _name(field.type), (), "step", str(field.type)) for field in CONTEXT_FIELDS]
    columns = [
        {"name": name, "dtype": dtype, "shape": list(shape), "per": per, "stored": stored}
        for name, dtype, shape, per, stored in (*rows, *context)
    ]
    described: dict[str, Any] = {"policy_id": scan.policies[0], "columns": columns}
    if with_infos:
        types = scan_key_types(scan, INFO_COLUMNS)
        described["info_keys"] = [{"name": name, "type": _name(kind)} for name, kind in types.items()]
    return described


def _name(kind: Any) -> str:
    """An Arrow type in the words that dtypes have."""
    if hasattr(kind, "value_type"):
        return f"list of {_name(kind.value_type)}"
    return {"float": "float32", "double": "float64", "string": "text"}.get(str(kind), str(kind))
