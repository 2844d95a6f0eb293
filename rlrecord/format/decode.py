"""Stored columns as whole NumPy arrays."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, object_array
from rlrecord.errors import QueryError
from rlrecord.format.cells import ObjectCells, byte_rows, flat_values, ragged_rows, valid_rows
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import cast, parse_dtype
from rlrecord.format.footer import Footer
from rlrecord.format.layout import NOTES_PREFIX

Arrays = Mapping[str, pa.Array]


def refill(footer: Footer, group: int, column: Column, stored: pa.Array, source: pa.Array) -> pa.Array:
    """A whole row group's wide `new_obs`, with the rows that were left out taken from `obs`."""
    if not stored.null_count:
        return stored
    entries = footer.row_groups[group]
    written = [column.name in footer.layouts[entry.layout].index for entry in entries]
    present = np.repeat(written, [entry.rows for entry in entries])
    left_out = np.flatnonzero(np.diff(present & ~valid_rows(stored), prepend=False, append=False)).reshape(-1, 2)
    rows = byte_rows(stored)
    # The array was decoded for this call alone, so its empty slots can be filled in place.
    rows = rows if rows.flags.writeable else rows.copy()
    for start, stop in left_out.tolist():
        rows[start:stop] = byte_rows(source)[start + 1 : stop + 1]
    validity = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(stored.type, len(stored), [validity, pa.py_buffer(rows)])


def decode_column(arrays: Arrays, column: Column) -> Array:
    """A column with a value for each row, in its own dtype and shape.

    Text, objects and ragged rows come in an object array, with None where a row has no value.
    Other columns with such rows come as a masked array. The result may be a read-only view.
    """
    array = arrays[column.name]
    if column.encoding == "text":
        strings: Array = array.to_numpy(zero_copy_only=False)
        return strings
    if column.encoding == "json":
        return object_array(ObjectCells(array, arrays.get(NOTES_PREFIX + column.name)).decode(0, len(array)))
    dtype = parse_dtype(column.dtype)
    valid = valid_rows(array) if array.null_count else None
    dense = array if valid is None else array.drop_null()
    if column.is_ragged:
        rows = object_array(ragged_rows(dense, column.dtype, column.shape))
    else:
        rows = flat_values(dense, column)
        rows = (rows if rows.dtype == dtype else cast(rows, dtype)).reshape(len(dense), *column.shape)
    if valid is None:
        return rows
    spread = missing_rows(column, len(array))
    spread[valid] = rows
    return spread


def missing_rows(column: Column, count: int) -> Array:
    """What `decode_column` gives for rows that have no value."""
    if column.is_ragged or column.dtype == "object":
        return np.full(count, None)
    return np.ma.MaskedArray(np.zeros((count, *column.shape), parse_dtype(column.dtype)), mask=True)


def nest(flat: Mapping[str, Any], columns: Mapping[str, Column]) -> dict[str, Any]:
    """Leaves by column name, such as `obs.camera`, put back into their dicts and tuples."""
    places = []
    for name, value in flat.items():
        column = columns.get(name)
        is_nested = column is not None and column.nesting and not name.startswith("user.")
        places.append(
            (column.path, ("dict", *column.nesting), value) if column and is_nested else ((name,), ("dict",), value)
        )
    nested: dict[str, Any] = _nest(places, ())
    return nested


def _nest(places: Iterable[tuple[Sequence[Any], Sequence[str], Any]], above: tuple[Any, ...]) -> Any:
    children: dict[Any, list[Any]] = {}
    container = "dict"
    for path, nesting, value in places:
        container = nesting[0]
        children.setdefault(path[0], []).append((path[1:], nesting[1:], value))
    nested = {}
    for key, below in children.items():
        if all(path for path, _, _ in below):
            nested[key] = _nest(below, (*above, key))
        elif len(below) == 1:
            nested[key] = below[0][2]
        else:
            name = ".".join(map(str, (*above, key)))
            raise QueryError(f"{name} is nested in some rows and not in others. Choose one policy, or use batches().")
    if container == "tuple" and list(nested) == list(range(len(nested))):
        return tuple(nested.values())
    return OrderedDict(nested) if container == "ordered_dict" else nested
