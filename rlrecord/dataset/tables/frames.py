"""A scan's rows as a pandas frame, with infos expanded."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array, object_array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import infos, tables
from rlrecord.dataset.tables.handing_out import hand_out, with_tokens
from rlrecord.dataset.tables.typed import Packed, as_array_cell, as_cell, cast_typed, innermost, items_in
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.format.columns import Column

#: A key's large arrays are nested lists up to this many numbers, which take about 250 MB. Programs rely on the lists.
_MOST_NUMBERS_IN_LISTS = 8_000_000
_TIME = pa.timestamp("us", "UTC")


class Frame:
    """Which columns a frame has, and how to read them from a chunk.

    Attributes:
        prefixes: The infos, or keys of them, that were asked for.
        flat: The schema of the columns with one number or text for each row.
        cells: The other columns, whose values are arrays or objects or differ in kind between files.
    """

    def __init__(self, scan: Scan, columns: ColumnNames) -> None:
        self._scan = scan
        self._wanted = list(dict.fromkeys(_resolve(scan, columns)))
        self.prefixes = [name for name in self._wanted if infos.is_info(name)]
        fields = {name: _flat_field(scan, name) for name in self._wanted if not infos.is_info(name)}
        self.flat = pa.schema([field for field in fields.values() if field is not None])
        self.cells = [name for name, field in fields.items() if field is None]

    def names(self, keys: Collection[str]) -> list[str]:
        """The frame's columns in order, with these keys of infos in place of the prefixes."""
        under: dict[str, list[str]] = {prefix: [] for prefix in self.prefixes}
        for key in keys:
            for prefix in under.keys() & infos.lineage(key):
                under[prefix].append(key)
        return list(dict.fromkeys(key for name in self._wanted for key in under.get(name, [name])))

    def key_types(self, expanded: Iterable[infos.Expanded] | None = None) -> dict[str, pa.DataType]:
        """The type of each key of the infos, from every chunk's expanded infos, which are read if not given."""
        if expanded is None:
            types = infos.scan_key_types(self._scan, self.prefixes, infos.MOST_RARE_KEYS)
        else:
            types = infos.key_types(expanded)
        return infos.with_absent_keys(self._scan, self.prefixes, types)

    def read_cells(self, chunk: Chunk) -> dict[str, Array]:
        """Object arrays, with each value in the shape and dtype that its own file gives it, or None."""
        return self.cells_of(chunk.numpy(self.cells), chunk.rows)

    def cells_of(self, arrays: Mapping[str, Array], rows: int) -> dict[str, Array]:
        return {name: as_cells(arrays[name]) if name in arrays else np.full(rows, None) for name in self.cells}


def to_pandas(scan: Scan, columns: ColumnNames) -> Any:
    frame, limit = Frame(scan, columns), infos.KeyLimit(infos.MOST_RARE_KEYS_HELD)
    flat, cells, expanded, tokens = [frame.flat.empty_table()], [], [], []
    for _, chunk in each_chunk(scan.chunks, "Reading"):
        flat.append(tables.chunk_table(chunk, frame.flat))
        arrays = chunk.numpy(frame.cells)
        cells.append(frame.cells_of(arrays, chunk.rows))
        tokens.append(hand_out(chunk, flat[-1], arrays))
        expanded.append((chunk.rows, infos.expand(chunk, frame.prefixes, limit=limit)))
    types = frame.key_types(keys for _, keys in expanded)
    values: dict[str, Any] = dict(zip(frame.flat.names, pa.concat_tables(flat).columns, strict=True))
    values |= {name: np.concatenate([np.empty(0, object), *(arrays[name] for arrays in cells)]) for name in frame.cells}
    values |= {name: frame_column(expanded, name, kind) for name, kind in types.items()}
    return with_tokens(data_frame({name: values[name] for name in frame.names(types)}, scan.rows), tokens)


def arrays_to_pandas(
    arrays: Mapping[str, Array], columns: Mapping[str, Column], ids: Mapping[str, Id | None], rows: int
) -> Any:
    """The frame that `to_pandas` gives, for rows that have been read as arrays.

    Args:
        columns: How those of them that were written are stored, as far as that is known.
        ids: The rows' one `policy_id` and `agent_id`.
    """
    values: dict[str, Any] = {}
    for name, array in arrays.items():
        if infos.is_info(name):
            keys = infos.expand_values({name: as_cells(array).tolist()})
            values |= {key: frame_column([(rows, keys)], key, kind) for key, kind in infos.key_types([keys]).items()}
        elif name in ids:
            values[name] = pa.array([ids[name]] * rows, id_type([ids[name]]))
        elif (kind := _flat_type(name, columns.get(name))) is None:
            values[name] = array if array.ndim == 1 and not np.ma.is_masked(array) else as_cells(array)
        else:
            data = np.ma.getdata(array)
            data = data.astype(kind.to_pandas_dtype()) if pa.types.is_floating(kind) else data  # Arrow has no bfloat16.
            values[name] = pa.array(data, mask=np.ma.getmaskarray(array)).cast(kind)
    return data_frame(values, rows)


def _flat_type(name: str, column: Column | None) -> pa.DataType | None:
    """The type of `_flat_field`, for a column that has been read. None leaves it to pandas."""
    if column is not None:
        return column.arrow_type if column.codec.is_scalar or column.codec.is_text else None
    return _TIME if name == "written_at" else tables.CONTEXT_TYPES.get(name)


def join_keys(expanded: Sequence[tuple[int, infos.Expanded]], types: Mapping[str, pa.DataType]) -> dict[str, Any]:
    """A chunked array for each key, from each chunk's number of rows and expanded infos."""
    return {
        name: pa.chunked_array([cast_typed(keys.get(name), kind, rows) for rows, keys in expanded], kind)
        for name, kind in types.items()
    }


def frame_column(expanded: Sequence[tuple[int, infos.Expanded]], name: str, kind: pa.DataType) -> Any:
    """A key's column for `data_frame`: that of `join_keys`, unless Arrow would be a costly detour for large values."""
    large = [value for _, keys in expanded for value in large_values(keys.get(name), kind)]
    if not large:
        return join_keys(expanded, {name: kind})[name]
    values = np.concatenate([raw_cells(keys.get(name), kind, rows) for rows, keys in expanded])
    if innermost(kind) == pa.binary() or (numbers := items_in(large)) <= _MOST_NUMBERS_IN_LISTS:
        return object_array([as_cell(value, kind) for value in values])
    warnings.warn(
        f"The arrays in {name} hold {numbers:,} numbers. Past {_MOST_NUMBERS_IN_LISTS:,}, pandas gets them as NumPy "
        "arrays of their own dtype, and not as nested lists. np.asarray(cell, float) takes either.",
        RLRecordWarning,
        stacklevel=2,
    )
    return object_array([as_array_cell(value, kind) for value in values])


def large_values(column: Packed | pa.Array | None, kind: pa.DataType) -> list[Any]:
    """A column's values if some are large, unless they are vectors of floats or become text; otherwise none."""
    if not isinstance(column, Packed) or column.large is None:
        return []
    is_vector = pa.types.is_list(kind) and pa.types.is_floating(kind.value_type)
    return [] if is_vector or innermost(kind) == pa.string() else column.large


def raw_cells(column: Packed | pa.Array | None, kind: pa.DataType, rows: int) -> Array:
    """For each row, what `as_cell` takes."""
    if not isinstance(column, Packed) or column.large is None:
        return object_array(cast_typed(column, kind, rows).to_pylist())
    cells = np.full(rows, None)
    cells[slice(None) if column.places is None else column.places] = object_array(column.large)
    return cells


def data_frame(columns: Mapping[str, Any], rows: int) -> Any:
    """A pandas frame of Arrow and NumPy arrays. Ints and bools with nulls get nullable dtypes, and so stay exact."""
    import pandas as pd

    def series(values: Any) -> Any:
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            return pd.Series(values, dtype=values.dtype, copy=False)
        # Only lists of floats go through NumPy, where a null would turn ints into floats.
        if pa.types.is_list(values.type) and not pa.types.is_floating(values.type.value_type):
            return pd.Series(object_array(values.to_pylist()), dtype=object)
        nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.bool_(): pd.BooleanDtype()}
        return values.to_pandas(types_mapper=nullable.get if values.null_count else None)

    # The copy makes the frame writable, which Arrow's memory is not.
    return pd.DataFrame({name: series(values) for name, values in columns.items()}, pd.RangeIndex(rows), copy=True)


def id_type(ids: Sequence[Any]) -> pa.DataType:
    """The type of a frame's column of these ids. Files hold ids as text, and frames as ints where all of them are."""
    return pa.int64() if set(map(type, ids)) == {int} else pa.string()


def as_cells(rows: Array) -> Array:
    """A one-dimensional object array with a copy of each row, or None where it is masked."""
    if rows.dtype == object and rows.ndim == 1:
        return rows
    cells = object_array(list(np.array(np.ma.getdata(rows))))
    if np.ma.is_masked(rows):
        cells[np.ma.getmaskarray(rows).reshape(len(rows), -1).any(axis=1)] = None
    return cells


def _resolve(scan: Scan, columns: ColumnNames) -> Iterable[str]:
    """The columns that were asked for, by their stored names, except that infos stay the prefixes given."""
    if columns is None:
        return [name.partition(".")[0] if infos.is_info(name) else name for name in scan.names]
    resolved = []
    for name in [columns] if isinstance(columns, str) else columns:
        root = str(name).partition(".")[0]
        is_key = infos.is_info(root) and any(infos.is_under(stored, root) for stored in scan.names)
        resolved += [name] if is_key else scan.resolve([name], with_run=True)
    return resolved


def _flat_field(scan: Scan, name: str) -> pa.Field | None:
    """The field of a column with one number or text for each row in all files, and None for any other."""
    if name in ("policy_id", "agent_id"):
        return pa.field(name, id_type(scan.policies if name == "policy_id" else scan.agents))
    if name == "written_at":
        return pa.field(name, _TIME)
    try:
        common = tables.common_columns(scan, [name])
    except QueryError:
        return None
    is_flat = name not in common or common[name].codec.is_scalar or common[name].codec.is_text
    return tables.table_schema(common, [name]).field(0) if is_flat else None
