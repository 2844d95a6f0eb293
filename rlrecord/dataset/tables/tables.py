"""A scan's rows as one Arrow table or one set of NumPy arrays, whatever their files' schemas."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, object_array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import RUN_COLUMN, Scan
from rlrecord.errors import QueryError
from rlrecord.format.columns import CONTEXT_FIELDS, Column, merge_column
from rlrecord.format.decode import missing_rows
from rlrecord.format.dtypes import cast, parse_dtype
from rlrecord.storage.footers import Source

_masked_concatenate: Callable[[Sequence[Array]], Array] = np.ma.concatenate
CONTEXT_TYPES = {field.name: field.type for field in CONTEXT_FIELDS}
#: Every stored column is nullable, so this field differs from that of a user's column of the same name.
_RUN_FIELD = pa.field(RUN_COLUMN, pa.string(), nullable=False)


def common_columns(scan: Scan, names: Iterable[str]) -> dict[str, Column]:
    """For each of these written columns, one description that fits all the scan's files."""
    common: dict[str, Column] = {}
    # Files with the same columns share the dict of them, and the first of those speaks for all.
    sources: dict[int, Source] = {}
    for source in scan.sources:
        sources.setdefault(id(source.footer.columns), source)
    for name in names:
        policy_of: dict[Column, str] = {}
        for source in sources.values():
            if name in source.footer.columns:
                policy_of.setdefault(source.footer.columns[name], str(source.footer.policy_id))
        for column in policy_of:
            if (merged := _merge(common.get(name, column), column)) is None:
                raise _incompatible(name, policy_of, len({source.footer.run_id for source in scan.sources}) > 1)
            common[name] = merged
        if name in common and not all(name in source.footer.columns for source in sources.values()):
            common[name] = common[name].nullable()
    return common


def table_schema(columns: dict[str, Column], names: Sequence[str]) -> pa.Schema:
    """The schema of these columns: written ones as `common_columns` gave them, context or side columns, and the run."""
    types = CONTEXT_TYPES | {name: columns[name].arrow_type for name in names if name in columns}
    fields = {} if RUN_COLUMN in columns else {RUN_COLUMN: _RUN_FIELD}
    return pa.schema([fields.get(name, (name, types.get(name, pa.string()))) for name in names])


def chunk_table(chunk: Chunk, schema: pa.Schema) -> pa.Table:
    """A chunk's selected rows in a schema from `table_schema`, with nulls for the columns that it lacks."""
    arrays = chunk.arrow(schema.names)
    if RUN_COLUMN in schema.names and schema.field(RUN_COLUMN) == _RUN_FIELD:
        arrays[RUN_COLUMN] = pa.repeat(chunk.footer.run_id, chunk.rows)
    columns = [_cast(arrays[f.name], f, chunk) if f.name in arrays else pa.nulls(chunk.rows, f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def to_arrow(scan: Scan, names: Sequence[str]) -> pa.Table:
    schema = table_schema(common_columns(scan, names), names)
    by_chunk = [chunk_table(chunk, schema) for chunk in scan.chunks if chunk.rows]
    return pa.concat_tables(by_chunk or [schema.empty_table()])


def chunk_arrays(chunk: Chunk, columns: dict[str, Column], names: Sequence[str]) -> dict[str, Array]:
    """A chunk's selected rows in the dtypes and shapes from `common_columns`. They may be read-only."""
    arrays = chunk.numpy(names)
    if RUN_COLUMN in names and RUN_COLUMN not in columns:
        arrays[RUN_COLUMN] = np.full(chunk.rows, chunk.footer.run_id, object)
    for name, column in columns.items():
        if name in names:
            is_stored = name in chunk.footer.columns
            arrays[name] = _to_common(arrays[name], column, chunk) if is_stored else missing_rows(column, chunk.rows)
    return {name: arrays[name] for name in names}


def concatenate(arrays: Sequence[Array]) -> Array:
    """A new array of them all end to end, masked if any is."""
    if any(map(np.ma.is_masked, arrays)):
        return _masked_concatenate(arrays)
    return np.concatenate([np.asarray(array) for array in arrays])


def to_arrays(scan: Scan, names: Sequence[str]) -> dict[str, Array]:
    """The scan's rows as an array for each column, with the leaves of nested values side by side."""
    columns = common_columns(scan, names)
    if not scan.chunks:
        empty = table_schema({}, [name for name in names if name not in columns]).empty_table()
        return {n: np.asarray(missing_rows(columns[n], 0)) if n in columns else empty[n].to_numpy() for n in names}
    # Without rows, any chunk still gives the dtypes and shapes.
    chunks = [chunk for chunk in scan.chunks if chunk.rows] or scan.chunks[:1]
    by_chunk = [chunk_arrays(chunk, columns, names) for chunk in chunks]
    return {name: concatenate([arrays.pop(name) for arrays in by_chunk]) for name in names}


def _merge(a: Column, b: Column) -> Column | None:
    """Like `merge_column`, but for reading, where ints may also join text and `per` may differ."""
    for text, other in ((a, b), (b, a)):
        # One of RLlib's API stacks numbers its episodes and the other names them.
        if text.codec.is_text and other.codec.is_scalar and other.has_64_bit_ints:
            return text
    # Whether ints fit a float is checked as they are read.
    return merge_column(a, replace(b, per=a.per), lambda name: True)


def _incompatible(name: str, policy_of: dict[Column, str], has_runs: bool) -> QueryError:
    def show(column: Column) -> str:
        return f"{column.encoding if column.holds_objects else column.dtype}{list(column.shape) or ''}"

    kinds = "; ".join(f"{show(column)} for policy {policy!r}" for column, policy in policy_of.items())
    choose = "Choose a run with filter(run=...)" if has_runs else "Read it with batches()"
    choose = "Choose one with filter(policy_id=...)" if len(set(policy_of.values())) > 1 else choose
    remedy = f"{choose}, or leave the column out."
    return QueryError(f"The column {name!r} has types that fit no one table: {kinds}. {remedy}")


def _cast(array: pa.Array, field: pa.Field, chunk: Chunk) -> pa.Array:
    try:
        return array if array.type == field.type else array.cast(field.type)
    except pa.ArrowInvalid as error:
        raise QueryError(
            f"The column {field.name!r} is {field.type} in some files, which cannot hold its values in "
            f"{chunk.source.location} ({error}). Filter to one policy, or read it with batches()."
        ) from error


def _to_common(rows: Array, common: Column, chunk: Chunk) -> Array:
    """A chunk's decoded rows in the dtype and shape that fit all the scan's files."""
    stored = chunk.footer.columns[common.name]
    if (stored.dtype, stored.shape) == (common.dtype, common.shape) or stored.holds_objects:
        return rows
    if common.codec.is_text:
        return object_array([None if row is None else str(row) for row in rows.tolist()])
    dtype = parse_dtype(common.dtype)
    if dtype.kind == "f" and stored.dtype.endswith("int64"):  # Arrow's cast refuses an int that a float would round.
        _cast(chunk.arrow([common.name])[common.name], pa.field(common.name, common.arrow_type), chunk)
    if not common.is_ragged:
        return rows.astype(dtype) if np.ma.isMaskedArray(rows) else cast(rows, dtype)
    return object_array([None if row is None or np.ma.is_masked(row) else cast(np.asarray(row), dtype) for row in rows])
