"""A table of any library as NumPy columns, each with the rows that have a value."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array, object_array
from rlrecord.errors import BatchError
from rlrecord.format.columns import Column
from rlrecord.format.footer import FOOTER_KEY
from rlrecord.format.layout import EXTRAS_COLUMN

#: The key, in a pandas frame's `attrs` and in an Arrow schema's metadata, of the tokens of the table's handouts.
TOKENS_KEY = "rlrecord.read_from"


class TableColumn(NamedTuple):
    """One column of a table.

    Attributes:
        values: An array of `[rows, ...]`, or one object for each row. A row without a value has zeros, or None.
        present: Which rows have a value, or None if all do.
    """

    values: Array
    present: Array | None = None

    @classmethod
    def spread(cls, filled: Array, present: Array | None) -> "TableColumn":
        """The column that has the rows of `filled` where `present` is true."""
        if present is None or present.all():
            return cls(filled)
        shape = (len(present), *filled.shape[1:])
        values = np.full(shape, None) if filled.dtype == object else np.zeros(shape, filled.dtype)
        values[present] = filled
        return cls(values, present)

    @property
    def filled(self) -> Array:
        """The values of the rows that have one."""
        return self.values if self.present is None else self.values[self.present]

    @property
    def is_absent(self) -> bool:
        return self.present is not None and not self.present.any()

    def take(self, rows: Array | slice) -> "TableColumn":
        present = None if self.present is None else self.present[rows]
        return TableColumn(self.values[rows], None if present is None or present.all() else present)

    def without_nans(self) -> "TableColumn":
        """The same with NaN as a missing value, which is all that pandas has for one among floats."""
        if self.values.dtype.kind != "f" or self.values.ndim > 1:
            return self
        present = ~np.isnan(self.values) & (True if self.present is None else self.present)
        return TableColumn.spread(self.values[present], present)


class GivenTable(NamedTuple):
    """What `Writer.write` was given.

    Attributes:
        is_bare: Whether another program read it from a dataset's files, which a column of theirs shows.
        tokens: Those that a reader of rlrecord left on it, if they have lasted.
        stored: By policy as text, the columns of the file that pyarrow read it from, if any.
    """

    columns: dict[str, TableColumn]
    rows: int
    is_bare: bool
    is_pandas: bool = False
    tokens: Sequence[str] = ()
    stored: Mapping[str, dict[str, Column]] = {}

    @classmethod
    def of(cls, columns: Iterable[tuple[Any, TableColumn]], rows: int, **facts: Any) -> "GivenTable":
        columns = list(columns)
        counts = Counter(name for name, _ in columns)
        for name, count in counts.items():
            if not isinstance(name, str):
                raise BatchError(f"{name!r} cannot be a column name: those are strings. Rename it.")
            if count > 1:
                raise BatchError(f"The table has {count} columns named {name!r}. Rename them, or keep one.")
        return cls(dict(columns), rows, EXTRAS_COLUMN in counts, **facts)


def is_table(value: Any) -> bool:
    """Whether this is a frame of pandas or polars, or anything else that offers Arrow's record batches."""
    kind = type(value)
    is_one_column = hasattr(kind, "to_frame") or isinstance(value, pa.ChunkedArray)
    return not is_one_column and (hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "collect_schema"))


def read_table(table: Any) -> GivenTable:
    """The columns of a value that `is_table`. They may be views of its memory."""
    try:
        return _read_table(table)
    except pa.ArrowException as error:
        raise BatchError(f"The table cannot be read ({error}). Convert or drop the column at fault.") from error


def _read_table(table: Any) -> GivenTable:
    if hasattr(type(table), "iloc"):
        tokens = str(table.attrs.get(TOKENS_KEY, "")).split()
        return GivenTable.of(_pandas_columns(table), len(table), is_pandas=True, tokens=tokens)
    if hasattr(type(table), "collect_schema"):
        frame = table.collect() if hasattr(table, "collect") else table
        return GivenTable.of(_polars_columns(frame), len(frame))
    table = table if isinstance(table, pa.Table) else pa.table(table)
    metadata = table.schema.metadata or {}
    footer = orjson.loads(metadata.get(FOOTER_KEY, b"{}"))
    stored = {column["name"]: Column.from_json(column) for column in footer.get("columns", ())}
    # pyarrow gives the name `__index_level_0__` to an index of pandas that has none.
    named = [pair for pair in zip(table.column_names, table.columns, strict=True) if not pair[0].startswith("__index_")]
    columns = (leaf for name, array in named for leaf in _arrow_columns(name, array))
    tokens = metadata.get(TOKENS_KEY.encode(), b"").decode().split()
    return GivenTable.of(columns, len(table), tokens=tokens, stored={str(footer.get("policy_id")): stored})


def _pandas_columns(frame: Any) -> Iterator[tuple[Any, TableColumn]]:
    """The levels of the index that have names, as after `set_index`, and then the columns."""
    levels = [(name, level) for level, name in enumerate(frame.index.names) if name is not None and name not in frame]
    for name, series in [*((name, frame.index.get_level_values(level)) for name, level in levels), *frame.items()]:
        if series.dtype == object or hasattr(series.dtype, "categories"):
            present = ~np.asarray(series.isna())
            yield name, TableColumn.spread(np.asarray(series if present.all() else series[present]), present)
        elif isinstance(series.dtype, np.dtype) or hasattr(series.dtype, "fill_value"):  # The latter is sparse.
            yield name, TableColumn(np.asarray(series))
        else:
            yield from _arrow_columns(name, pa.array(series))


def _polars_columns(frame: Any) -> Iterator[tuple[str, TableColumn]]:
    for series in frame.get_columns():
        if str(series.dtype) == "Object":  # In Arrow these would be the objects' addresses.
            yield (
                series.name,
                TableColumn.spread(object_array(series.drop_nulls().to_list()), ~series.is_null().to_numpy()),
            )
        else:
            yield from _arrow_columns(series.name, series.to_arrow())


def _arrow_columns(name: str, array: pa.Array | pa.ChunkedArray) -> Iterator[tuple[str, TableColumn]]:
    """An array as one column, or a struct as one for each of its leaves."""
    if pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _arrow_columns(f"{name}.{field.name}", child)
        return
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    present = np.asarray(array.is_valid()) if array.null_count else None
    filled = array if present is None else array.drop_null() if present.any() else array[:0]
    yield name, TableColumn.spread(_to_numpy(filled), present)


def _to_numpy(array: pa.Array | pa.ChunkedArray) -> Array:
    """The values of an array without nulls. Lists of numbers become one array if they all have one shape."""
    kind = array.type
    if pa.types.is_primitive(kind) or pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return np.asarray(array)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        coded = _in_one_piece(array).dictionary_encode()  # Ids repeat, and so share their Python strings.
        return np.asarray(np.asarray(coded.dictionary)[np.asarray(coded.indices)])
    if isinstance(kind, pa.FixedShapeTensorType):
        return np.asarray(_in_one_piece(array).to_numpy_ndarray())
    if _holds_numbers(kind) and len(array) and (numbers := _lists_to_numpy(array)) is not None:
        return numbers
    return object_array(array.to_pylist())


def _in_one_piece(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array if isinstance(array, pa.Array) else array.combine_chunks()


def _holds_numbers(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _holds_numbers(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _lists_to_numpy(lists: pa.Array | pa.ChunkedArray) -> Array | None:
    """None if a list holds a null, or lists that differ in length."""
    items = pc.list_flatten(lists)
    if items.null_count:
        return None
    values = _lists_to_numpy(items) if pa.types.is_nested(items.type) else np.asarray(items)
    if values is None or values.dtype == object or not len(lists):
        return None
    lengths = np.asarray(pc.list_value_length(lists))
    if (lengths == lengths[0]).all():
        return values.reshape(len(lists), lengths[0], *values.shape[1:])
    return object_array(np.split(values, np.cumsum(lengths)[:-1]))
