"""A scan's rows as a lazy polars frame, with infos expanded."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arguments import ColumnNames
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import infos, tables
from rlrecord.dataset.tables.frames import Frame
from rlrecord.dataset.tables.typed import cast_typed
from rlrecord.errors import QueryError
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import is_float, is_number, parse_dtype


def to_polars(scan: Scan, columns: ColumnNames) -> Any:
    try:
        from polars.io.plugins import register_io_source
    except ImportError as error:
        raise QueryError("to_polars() needs polars. Install it with: pip install 'rlrecord[polars]'") from error
    source = _PolarsSource(scan, Frame(scan, columns))
    return register_io_source(source.frames, schema=source.schema)


class _PolarsSource:
    """Polars tells it a query's columns, predicate and limit, and it reads no more than those need."""

    def __init__(self, scan: Scan, frame: Frame) -> None:
        import polars as pl

        self._scan = scan
        self._cells = tables.common_columns(scan, frame.cells)
        self._keys = frame.key_types()
        self._stored = pa.schema([*frame.flat, *tables.table_schema(self._cells, frame.cells)])
        empty = self._shaped(self._stored.empty_table())
        empty |= {name: pa.array([], kind) for name, kind in self._keys.items()}
        self.schema = pl.DataFrame(pa.table({name: empty[name] for name in frame.names(self._keys)})).schema

    def frames(self, columns: list[str] | None, predicate: Any, limit: int | None, _: int | None) -> Iterator[Any]:
        import polars as pl

        names = list(self.schema) if columns is None else columns
        tested = [] if predicate is None else list(dict.fromkeys(predicate.meta.root_names()))
        # Polars cannot count the rows of a frame without columns.
        first = tested or names or list(self.schema)[-1:]
        rest = [name for name in names if name not in first]
        left = math.inf if limit is None else limit
        for chunk in self._scan.chunks:
            if left <= 0:
                break
            if not chunk.rows:
                continue
            # A limit that comes with a predicate counts the rows before it.
            rows = int(min(chunk.rows, left))
            left -= rows
            frame = self._read(chunk, first).head(rows)
            if predicate is not None and frame.filter(predicate).is_empty():
                continue
            if rest:
                frame = frame.hstack(self._read(chunk, rest).head(rows))
            yield (frame if predicate is None else frame.filter(predicate)).select(map(pl.selectors.by_name, names))
        yield pl.DataFrame(schema={name: self.schema[name] for name in names})

    def _read(self, chunk: Chunk, names: list[str]) -> Any:
        import polars as pl

        keys = [name for name in names if name in self._keys]
        stored = pa.schema([self._stored.field(name) for name in names if name not in self._keys])
        found = self._shaped(tables.chunk_table(chunk, stored))
        expanded = infos.expand(chunk, keys)
        found |= {name: cast_typed(expanded.get(name), self._keys[name], chunk.rows) for name in keys}
        return pl.DataFrame(pa.table(found))

    def _shaped(self, table: pa.Table) -> dict[str, pa.Array]:
        return {name: _shaped(table[name].combine_chunks(), name, self._cells) for name in table.column_names}


def _shaped(array: pa.Array, name: str, columns: Mapping[str, Column]) -> pa.Array:
    """A tensor that is stored flat or as bytes, as nested lists of fixed sizes."""
    column = columns.get(name)
    if column is None or column.encoding not in ("fixed_list", "bytes"):
        return array
    if column.encoding == "fixed_list":
        values = array.flatten()
    elif is_number(dtype := parse_dtype(column.dtype)):
        raw = array.buffers()[1] if len(array) else b""
        flat = np.frombuffer(raw, dtype, len(array) * math.prod(column.shape), array.offset * column.row_bytes)
        values = pa.array(flat.astype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else flat)
    else:
        return array
    for size in reversed(column.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return pa.FixedSizeListArray.from_arrays(
        values, column.shape[0], mask=array.is_null() if array.null_count else None
    )
