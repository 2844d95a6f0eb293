"""A file's columns: which ones a layout needs, and how leaves of different forms share one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.format.codecs import CODECS, codec_for
from rlrecord.format.codecs.base import Codec, FitsFloat
from rlrecord.format.dtypes import MAX_EXACT_INT, parse_dtype
from rlrecord.format.layout import CONTEXT_COLUMNS, EXTRAS_COLUMN, NOTES_PREFIX, KeyPath, Layout, Leaf

#: The other context columns are text. `written_at` is not a timestamp, on which RLlib's own Parquet input fails.
CONTEXT_NUMBERS = ("iteration", "batch_id", "written_at")
CONTEXT_FIELDS = [pa.field(name, pa.int64() if name in CONTEXT_NUMBERS else pa.string()) for name in CONTEXT_COLUMNS]


@dataclass(frozen=True)
class Column:
    """One column of a file. Its fields are its JSON in the footer.

    Attributes:
        nesting: The container that each key of the path after the first is looked up in.
        encoding: The name of its codec.
        dtype: A dtype that holds what every batch wrote; `object` for text and JSON.
        stored: The dtype of the numbers in the file, which may be wider.
        shape: The shape of one row. Where it varies, the first dimension is -1.
        per: `step`, or `sequence` if only the first row of each sequence has a value.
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
    def codec(self) -> Codec:
        return CODECS[self.encoding]

    @property
    def holds_objects(self) -> bool:
        """Whether its rows are text or other Python objects, and not numbers or arrays."""
        return self.codec.holds_objects

    @property
    def has_64_bit_ints(self) -> bool:
        """Whether it is stored as ints that a float may not hold exactly."""
        return self.codec.stores_numbers and self.stored in ("int64", "uint64")

    @property
    def is_ragged(self) -> bool:
        return self.shape[:1] == (-1,)

    @property
    def row_bytes(self) -> int:
        return parse_dtype(self.stored).itemsize * abs(math.prod(self.shape))

    @property
    def arrow_type(self) -> pa.DataType:
        return self.codec.arrow_type(self)

    def nullable(self) -> "Column":
        """This column as it is stored when some rows lack it."""
        return replace(self, encoding=self.codec.nullable_as) if self.codec.nullable_as else self

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Column":
        values = (document[field.name] for field in fields(cls))
        arguments: list[Any] = [tuple(value) if type(value) is list else value for value in values]
        return cls(*arguments)


def arrow_schema(columns: Iterable[Column]) -> pa.Schema:
    """The schema of a file with these columns: they come first, then context, then side columns."""
    columns = list(columns)
    notes = [NOTES_PREFIX + column.name for column in columns if column.codec.is_json]
    written = [pa.field(column.name, column.arrow_type) for column in columns]
    return pa.schema([*written, *CONTEXT_FIELDS, *(pa.field(name, pa.string()) for name in (*notes, EXTRAS_COLUMN))])


def columns_of(layout: Layout) -> dict[str, Column]:
    """The columns of a file that holds only parts of this layout."""
    columns = {leaf.name: _column_of(leaf) for leaf in layout.leaves if leaf.form.per != "part"}
    for leaf in layout.reserved:
        reserved = _column_of(leaf)
        written = columns.pop(leaf.name, reserved)
        columns[leaf.name] = (merge_column(written, reserved, lambda name: False) or written).nullable()
    return columns


def merge_columns(old: dict[str, Column], new: dict[str, Column], fits_float: FitsFloat) -> dict[str, Column] | None:
    """Columns that hold the parts of both, or None if some column cannot."""
    merged = {}
    for name, column in (old | new).items():
        shared = merge_column(old[name], column, fits_float) if name in old and name in new else column.nullable()
        if shared is None:
            return None
        merged[name] = shared
    return merged


def merge_column(a: Column, b: Column, fits_float: FitsFloat) -> Column | None:
    """One column that holds the rows of both, or None if none can."""
    if a == b:
        return a
    # Two paths may be alike only in their names: "a.b", and "b" inside "a".
    if list(map(str, a.path)) != list(map(str, b.path)) or a.per != b.per:
        return None
    return a.codec.merge(a, b, fits_float)


def are_exact_as_floats(int_arrays: Iterable[Array]) -> bool:
    """Whether a float64 holds each of these ints exactly. It stops at the first array that has one too large."""
    return all(max(-int(ints.min()), int(ints.max())) <= MAX_EXACT_INT for ints in int_arrays if len(ints))


def _column_of(leaf: Leaf) -> Column:
    form, codec = leaf.form, codec_for(leaf.form)
    plain = Column(leaf.name, leaf.path, leaf.nesting, codec.name, form.dtype, form.dtype, form.shape, form.per)
    return codec.column_for(leaf, plain)
