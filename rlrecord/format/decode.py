"""Stored columns as whole NumPy arrays."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.errors import QueryError
from rlrecord.format.codecs.arrays import byte_rows
from rlrecord.format.codecs.base import valid_rows, validity_buffer
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import parse_dtype
from rlrecord.format.footer import Footer
from rlrecord.format.layout import NOTES_PREFIX, dotted

Arrays = Mapping[str, pa.Array]


def refill(footer: Footer, group: int, column: Column, stored: pa.Array, source: pa.Array) -> pa.Array:
    """A whole row group's wide `new_obs`, with the rows that were left out taken from `source`, its `obs`."""
    if not stored.null_count:
        return stored
    entries = footer.row_groups[group]
    written = [column.name in footer.layouts[entry.layout].index for entry in entries]
    present = np.repeat(written, [entry.rows for entry in entries])
    left_out_runs = np.flatnonzero(np.diff(present & ~valid_rows(stored), prepend=False, append=False)).reshape(-1, 2)
    rows = byte_rows(stored)
    # The array was decoded for this call alone, so its null rows can be filled in place.
    rows = rows if rows.flags.writeable else rows.copy()
    for start, stop in left_out_runs.tolist():
        rows[start:stop] = byte_rows(source)[start + 1 : stop + 1]
    validity = validity_buffer(None if present.all() else present)
    return pa.Array.from_buffers(stored.type, len(stored), [validity, pa.py_buffer(rows)])


def decode_column(arrays: Arrays, column: Column) -> Array:
    """A column with a value for each row, in its own dtype and shape.

    Text, objects and ragged rows come in an object array, with None where a row has no value.
    Other columns with such rows come as a masked array. The result may be a read-only view.
    """
    array, notes = arrays[column.name], arrays.get(NOTES_PREFIX + column.name)
    if column.holds_objects or not array.null_count:
        return column.codec.decode(column, array, notes)
    rows, valid = missing_rows(column, len(array)), valid_rows(array)
    rows[valid] = column.codec.decode(column, array.drop_null(), None if notes is None else notes.filter(valid))
    return rows


def missing_rows(column: Column, count: int) -> Array:
    """What `decode_column` gives for rows that have no value."""
    if column.is_ragged or column.holds_objects:
        return np.full(count, None)
    return np.ma.MaskedArray(np.zeros((count, *column.shape), parse_dtype(column.dtype)), mask=True)


def nest(flat: Mapping[str, Any], columns: Mapping[str, Column]) -> dict[str, Any]:
    """Leaves by column name, such as `obs.camera`, put back into their dicts and tuples."""
    leaves = []
    for name, value in flat.items():
        column = None if name.startswith("user.") else columns.get(name)
        path, nesting = (column.path, column.nesting) if column and column.nesting else ((name,), ())
        leaves.append((path, ("dict", *nesting), value))
    nested: dict[str, Any] = _nest(leaves, ())
    return nested


def _nest(leaves: Iterable[tuple[Sequence[Any], Sequence[str], Any]], above: tuple[Any, ...]) -> Any:
    """The container at the path `above`. Each leaf is its path from there, the container of each key, and its value."""
    children: dict[Any, list[Any]] = {}
    container = "dict"
    for path, nesting, value in leaves:
        container = nesting[0]
        children.setdefault(path[0], []).append((path[1:], nesting[1:], value))
    nested = {}
    for key, below in children.items():
        if all(path for path, _, _ in below):
            nested[key] = _nest(below, (*above, key))
        elif len(below) == 1:
            _, _, nested[key] = below[0]
        else:
            name = dotted((*above, key))
            raise QueryError(f"{name} is nested in some rows and not in others. Choose one policy, or use batches().")
    if container == "tuple" and list(nested) == list(range(len(nested))):
        return tuple(nested.values())
    return OrderedDict(nested) if container == "ordered_dict" else nested
