"""Stored columns: which Arrow type a leaf gets, and how drifting leaves share one column."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.format.dtypes import is_float, is_number, parse_dtype, promote
from rlrecord.format.layout import EXTRAS_COLUMN, NOTES_PREFIX, KeyPath, Layout, Leaf

CONTEXT_FIELDS = (
    pa.field("policy_id", pa.string()),
    pa.field("agent_id", pa.string()),
    pa.field("phase", pa.string()),
    pa.field("iteration", pa.int64()),
    pa.field("writer_id", pa.string()),
    pa.field("batch_id", pa.int64()),
    # Not a timestamp, on which RLlib's own Parquet input fails.
    pa.field("written_at", pa.int64()),
)
_LISTS = ("fixed_list", "list")


@dataclass(frozen=True)
class Column:
    """One column of a file.

    Attributes:
        encoding: `scalar`, `fixed_list`, `list`, `bytes`, `text` or `json`.
        dtype: A dtype that holds what every batch wrote; `object` for text and JSON.
        stored: The dtype of the numbers in the file, which may be wider.
        shape: Of one row. Where it varies, the first dimension is -1.
        follows: The column whose next row holds this one's value where it is null.
    """

    name: str
    path: KeyPath
    nesting: tuple[str, ...]
    encoding: str
    dtype: str
    stored: str
    shape: tuple[int, ...] = ()
    per: str = "step"
    follows: str | None = None

    @property
    def is_ragged(self) -> bool:
        return self.shape[:1] == (-1,)

    @property
    def row_bytes(self) -> int:
        return parse_dtype(self.stored).itemsize * abs(math.prod(self.shape))

    @property
    def arrow_type(self) -> pa.DataType:
        if self.encoding in ("text", "json"):
            return pa.string()
        if self.encoding == "bytes":
            return pa.binary(self.row_bytes)
        number = pa.from_numpy_dtype(np.dtype(self.stored))
        if self.encoding == "scalar":
            return number
        item = pa.field("element", number)
        return pa.list_(item, math.prod(self.shape)) if self.encoding == "fixed_list" else pa.list_(item)

    def nullable(self) -> "Column":
        """This column as it is stored when some rows lack it.

        Some versions of pyarrow cannot read a null fixed-size list back from Parquet.
        """
        return replace(self, encoding="list") if self.encoding == "fixed_list" else self

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Column":
        known = {field.name: document[field.name] for field in fields(cls)}
        arguments: dict[str, Any] = {key: tuple(item) if type(item) is list else item for key, item in known.items()}
        return cls(**arguments)


def arrow_schema(columns: Iterable[Column]) -> pa.Schema:
    """The schema of a file with these columns: they come first, then context, then side columns."""
    columns = list(columns)
    notes = [NOTES_PREFIX + column.name for column in columns if column.encoding == "json"]
    return pa.schema(
        [
            *(pa.field(column.name, column.arrow_type) for column in columns),
            *CONTEXT_FIELDS,
            *(pa.field(name, pa.string()) for name in (*notes, EXTRAS_COLUMN)),
        ]
    )


def columns_of(layout: Layout) -> dict[str, Column]:
    """The columns of a file that holds only parts of this layout."""
    columns = {leaf.name: _column_of(leaf) for leaf in layout.leaves if leaf.form.per != "part"}
    for leaf in layout.reserved:
        reserved = _column_of(leaf)
        own = columns.pop(leaf.name, reserved)
        columns[leaf.name] = (merge_column(own, reserved, lambda name: False) or own).nullable()
    return columns


def merge_columns(
    old: Mapping[str, Column], new: Mapping[str, Column], fits_float: Callable[[str], bool]
) -> dict[str, Column] | None:
    """Columns that hold the parts of both, or None if some column cannot.

    `fits_float` tells whether a column's 64-bit ints are all small enough to be exact as floats.
    """
    merged = {}
    for name in {**old, **new}:
        if name in old and name in new:
            column = merge_column(old[name], new[name], fits_float)
            if column is None:
                return None
            merged[name] = column
        else:
            merged[name] = (old.get(name) or new[name]).nullable()
    return merged


def merge_column(a: Column, b: Column, fits_float: Callable[[str], bool]) -> Column | None:
    if a == b:
        return a
    if list(map(str, a.path)) != list(map(str, b.path)):  # Only their names are alike: "a.b", and "b" inside "a".
        return None
    if a.per != b.per or (a.encoding != b.encoding and not (a.encoding in _LISTS and b.encoding in _LISTS)):
        return None
    if a.encoding in ("text", "json"):
        return a
    if a.encoding == "bytes":
        return replace(a, follows=a.follows or b.follows) if (a.dtype, a.shape) == (b.dtype, b.shape) else None
    stored = promote(parse_dtype(a.stored), parse_dtype(b.stored))
    if stored.kind == "f" and {a.stored, b.stored} & {"int64", "uint64"} and not fits_float(a.name):
        return None
    shape = a.shape if a.shape == b.shape else (-1, *a.shape[1:]) if _same_rows(a, b) else (-1,)
    encoding = a.encoding if a.encoding == b.encoding and a.shape == b.shape else "list"
    dtype = promote(parse_dtype(a.dtype), parse_dtype(b.dtype)).name
    return replace(a, encoding=encoding, dtype=dtype, stored=stored.name, shape=shape)


def _same_rows(a: Column, b: Column) -> bool:
    return a.shape[1:] == b.shape[1:] and 0 not in a.shape[1:]


def _column_of(leaf: Leaf) -> Column:
    form = leaf.form
    if form.kind in ("text", "json"):
        return Column(leaf.name, leaf.path, leaf.nesting, form.kind, "object", "object", (), form.per)
    dtype, stored = parse_dtype(form.dtype), form.dtype
    if form.is_wide or (not is_number(dtype) and form.row_bytes):
        encoding = "bytes"
    else:
        is_fixed = form.per == "step" and form.kind == "array" and form.row_bytes
        encoding = "scalar" if not form.shape else "fixed_list" if is_fixed else "list"
        # RLlib's scalars and discrete actions change width from batch to batch.
        drifts = not form.shape or (dtype.kind == "i" and leaf.path[0] in ("actions", "prev_actions"))
        if not is_number(dtype):
            stored = "uint8"
        elif is_float(dtype):
            stored = "float64" if drifts or dtype.itemsize == 8 else "float32"
        elif drifts and dtype.kind != "b" and stored != "uint64":
            stored = "int64"
    return Column(leaf.name, leaf.path, leaf.nesting, encoding, form.dtype, stored, form.shape, form.per, leaf.follows)
