"""A scan's rows as a pandas frame, with infos expanded."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array, object_array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import infos, tables
from rlrecord.dataset.tables.typed import cast_typed
from rlrecord.errors import QueryError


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

    def names(self, keys: Iterable[str]) -> list[str]:
        """The frame's columns in order, with these keys of infos in place of the prefixes."""
        keys = list(keys)
        groups = ([k for k in keys if infos.is_under(k, n)] if infos.is_info(n) else [n] for n in self._wanted)
        return list(dict.fromkeys(name for group in groups for name in group))

    def key_types(self, pieces: Iterable[infos.Expanded] | None = None) -> dict[str, pa.DataType]:
        """From the expanded infos of every chunk, which are read if they are not given."""
        types = infos.scan_key_types(self._scan, self.prefixes) if pieces is None else infos.key_types(pieces)
        return infos.with_absent_keys(self._scan, self.prefixes, types)

    def read_cells(self, chunk: Chunk) -> dict[str, Array]:
        """Object arrays, with each value in the shape and dtype that its own file gives it, or None."""
        arrays = chunk.numpy(self.cells)
        return {name: as_cells(arrays[name]) if name in arrays else np.full(chunk.rows, None) for name in self.cells}


def to_pandas(scan: Scan, columns: ColumnNames) -> Any:
    frame = Frame(scan, columns)
    flat, cells, expanded = [frame.flat.empty_table()], [], []
    for _, chunk in each_chunk(scan.chunks, "Reading"):
        flat.append(tables.chunk_table(chunk, frame.flat))
        cells.append(frame.read_cells(chunk))
        expanded.append((chunk.rows, infos.expand(chunk, frame.prefixes)))
    types = frame.key_types(piece for _, piece in expanded)
    found: dict[str, Any] = dict(zip(frame.flat.names, pa.concat_tables(flat).columns, strict=True))
    found |= {name: np.concatenate([np.empty(0, object), *(own[name] for own in cells)]) for name in frame.cells}
    found |= join_keys(expanded, types)
    return data_frame({name: found[name] for name in frame.names(types)}, scan.rows)


def join_keys(pieces: Sequence[tuple[int, infos.Expanded]], types: Mapping[str, pa.DataType]) -> dict[str, Any]:
    """A chunked array for each key, from pieces with their numbers of rows."""
    return {
        name: pa.chunked_array([cast_typed(piece.get(name), kind, rows) for rows, piece in pieces], kind)
        for name, kind in types.items()
    }


def data_frame(columns: Mapping[str, Any], rows: int) -> Any:
    """From Arrow and NumPy arrays. Ints and bools with nulls get pandas' nullable dtypes, and so stay exact."""
    import pandas as pd

    def series(values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return pd.Series(values, dtype=values.dtype, copy=False)
        kind = values.type
        if pa.types.is_list(kind) and not _holds_floats(kind):
            return pd.Series(object_array(values.to_pylist()), dtype=object)
        nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.bool_(): pd.BooleanDtype()}
        return values.to_pandas(types_mapper=nullable.get if values.null_count else None)

    # The copy makes the frame writable, which Arrow's memory is not.
    return pd.DataFrame({name: series(values) for name, values in columns.items()}, pd.RangeIndex(rows), copy=True)


def id_type(ids: Sequence[Any]) -> pa.DataType:
    """Files hold ids as text. Frames have them as ints where all of them are."""
    return pa.int64() if ids and all(type(one) is int for one in ids) else pa.string()


def as_cells(rows: Array) -> Array:
    if rows.dtype == object and rows.ndim == 1:
        return rows
    cells = object_array(list(np.array(np.ma.getdata(rows))))
    if np.ma.is_masked(rows):
        cells[np.ma.getmaskarray(rows).reshape(len(rows), -1).any(axis=1)] = None
    return cells


def _resolve(scan: Scan, columns: ColumnNames) -> Iterable[str]:
    if columns is None:
        return [name.partition(".")[0] if infos.is_info(name) else name for name in scan.names]
    resolved = []
    for name in [columns] if isinstance(columns, str) else columns:
        root = str(name).partition(".")[0]
        is_key = infos.is_info(root) and any(infos.is_under(stored, root) for stored in scan.names)
        resolved += [name] if is_key else scan.resolve([name])
    return resolved


def _flat_field(scan: Scan, name: str) -> pa.Field | None:
    if name in ("policy_id", "agent_id"):
        return pa.field(name, id_type(scan.policies if name == "policy_id" else scan.agents))
    if name == "written_at":
        return pa.field(name, pa.timestamp("us", "UTC"))
    try:
        common = tables.common_columns(scan, [name])
    except QueryError:
        return None
    is_flat = name not in common or common[name].encoding in ("scalar", "text")
    return tables.table_schema(common, [name]).field(0) if is_flat else None


def _holds_floats(kind: pa.DataType) -> bool:
    """Other lists do not go through NumPy, where a null would turn ints into floats."""
    return bool(pa.types.is_floating(kind.value_type))
