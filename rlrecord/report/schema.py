"""The columns of each policy, and the keys of its infos."""

from typing import Any

from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables.infos import scan_key_types
from rlrecord.format.columns import CONTEXT_FIELDS
from rlrecord.format.leaves import INFO_COLUMNS


def schema_of(data: Dataset, *, with_infos: bool) -> list[dict[str, Any]]:
    """For each policy its `columns` and, `with_infos`, its `info_keys`: what `rlrecord schema --json` prints.

    The columns come from the footers, but the keys take reading the infos.
    """
    return [_describe_policy(scan_of(data.filter(policy_id=policy_id)), with_infos) for policy_id in data.policies]


def _describe_policy(scan: Scan, with_infos: bool) -> dict[str, Any]:
    # A column whose type differs between files is listed once for each type.
    recorded = dict.fromkeys(
        (c.name, c.encoding if c.holds_objects else c.dtype, c.shape, c.per, str(c.arrow_type))
        for source in scan.sources
        for c in source.footer.visible_columns.values()
    )
    context = [(field.name, _type_name(field.type), (), "step", str(field.type)) for field in CONTEXT_FIELDS]
    columns = [
        {"name": name, "dtype": dtype, "shape": list(shape), "per": per, "stored": stored}
        for name, dtype, shape, per, stored in (*recorded, *context)
    ]
    description: dict[str, Any] = {"policy_id": scan.policies[0], "columns": columns}
    if with_infos:
        types = scan_key_types(scan, INFO_COLUMNS)
        description["info_keys"] = [{"name": name, "type": _type_name(kind)} for name, kind in types.items()]
    return description


def _type_name(kind: Any) -> str:
    """An Arrow type in the words that dtypes have."""
    if hasattr(kind, "value_type"):
        return f"list of {_type_name(kind.value_type)}"
    return {"float": "float32", "double": "float64", "string": "text"}.get(str(kind), str(kind))
