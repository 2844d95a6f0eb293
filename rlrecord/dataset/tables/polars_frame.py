"""A scan's rows as a lazy polars frame, with infos expanded."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import infos, tables
from rlrecord.dataset.tables.frames import Frame, join_keys
from rlrecord.dataset.tables.handing_out import hand_out
from rlrecord.errors import QueryError
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import is_float, is_number, parse_dtype


def to_polars(scan: Scan, columns: ColumnNames, rows: Array | None = None) -> Any:
    """`rows` are the scan's numbers of its rows in another order."""
    try:
        import polars as pl
        from polars.io.plugins import register_io_source
    except ImportError as error:
        raise QueryError("to_polars() needs polars. Install it with: pip install 'rlrecord[polars]'") from error
    # The extra's bound does not hold for a polars that was installed without the extra.
    if [int(number) for number in pl.__version__.split(".")[:2]] < [1, 22]:
        raise QueryError(
            f"to_polars() needs polars 1.22 or later, but found {pl.__version__}, which would ignore some filters. "
            "Upgrade it with: pip install 'rlrecord[polars]'"
        )
    source = _PolarsSource(scan, Frame(scan, columns))
    frame = register_io_source(source.frames, schema=pl.DataFrame(source.empty).schema)
    return frame if rows is None else frame.select(pl.all().gather(pl.Series(rows)))


class _PolarsSource:
    """A scan as a source for polars, which reads no more than a query's columns, predicate and limit need."""

    def __init__(self, scan: Scan, frame: Frame) -> None:
        self._scan = scan
        self._cells = tables.common_columns(scan, frame.cells)
        self._keys = frame.key_types()
        self._stored = pa.schema([*frame.flat, *tables.table_schema(self._cells, frame.cells)])
        empty = self._shaped(self._stored.empty_table())
        empty |= {name: pa.array([], kind) for name, kind in self._keys.items()}
        self.empty = pa.table({name: empty[name] for name in frame.names(self._keys)})

    def frames(self, columns: list[str] | None, predicate: Any, limit: int | None, _: int | None) -> Iterator[Any]:
        """A frame for each chunk. The predicate's columns are read first, and the others only if a row passes."""
        import polars as pl

        names = self.empty.column_names if columns is None else columns
        tested = [] if predicate is None else list(dict.fromkeys(predicate.meta.root_names()))
        # Polars cannot count the rows of a frame without columns.
        read_first = tested or names or self.empty.column_names[-1:]
        read_later = [name for name in names if name not in read_first]
        rows_left = math.inf if limit is None else limit
        for chunk in self._scan.chunks:
            if rows_left <= 0:
                break
            if not chunk.rows:
                continue
            # A limit that comes with a predicate counts the rows before it.
            rows = int(min(chunk.rows, rows_left))
            rows_left -= rows
            frame = pl.DataFrame(self._read(chunk, read_first)).head(rows)
            if predicate is not None and frame.filter(predicate).is_empty():
                continue
            if read_later:
                frame = frame.hstack(pl.DataFrame(self._read(chunk, read_later)).head(rows))
            yield (frame if predicate is None else frame.filter(predicate)).select(map(pl.selectors.by_name, names))
        yield pl.DataFrame(self.empty.select(names))

    def _read(self, chunk: Chunk, names: list[str]) -> pa.Table:
        types = {name: self._keys[name] for name in names if name in self._keys}
        stored = tables.chunk_table(chunk, pa.schema([self._stored.field(name) for name in names if name not in types]))
        hand_out(chunk, stored, {}, [name for name, column in self._cells.items() if not _is_shaped(column)])
        expanded = infos.expand(chunk, types, limit=infos.KeyLimit(None))
        return pa.table(self._shaped(stored) | join_keys([(chunk.rows, expanded)], types))

    def _shaped(self, table: pa.Table) -> dict[str, pa.Array]:
        return {name: _as_tensors(table[name].combine_chunks(), self._cells.get(name)) for name in table.column_names}


def _is_shaped(column: Column) -> bool:
    return column.codec.is_fixed_tensor and is_number(parse_dtype(column.dtype))


def _as_tensors(array: pa.Array, column: Column | None) -> pa.Array:
    """A tensor that is stored flat or as bytes, as nested lists of fixed sizes. Any other array stays as it is."""
    if column is None or not _is_shaped(column):
        return array
    flat = column.codec.flat_values(column, array)
    values = pa.array(flat.astype(np.float32) if is_float(flat.dtype) and flat.itemsize < 4 else flat)
    for size in reversed(column.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    missing = array.is_null() if array.null_count else None
    return pa.FixedSizeListArray.from_arrays(values, column.shape[0], mask=missing)
