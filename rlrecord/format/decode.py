"""Stored columns as NumPy arrays, whole or as the parts that were written."""

import functools
import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.errors import QueryError
from rlrecord.format import values
from rlrecord.format.batch import Padding, Part
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import Array, cast, is_number, parse_dtype
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.format.layout import EXTRAS_COLUMN, NOTES_PREFIX, Form, Layout
from rlrecord.format.objects import decode_objects

Arrays = Mapping[str, pa.Array]


def refill(footer: Footer, group: int, column: Column, stored: pa.Array, source: pa.Array) -> pa.Array:
    """A whole row group's wide `new_obs`, with the rows that were left out taken from `obs`."""
    if not stored.null_count:
        return stored
    entries = footer.row_groups[group]
    written = [column.name in footer.layouts[entry.layout].index for entry in entries]
    present = np.repeat(written, [entry.rows for entry in entries])
    kept = _valid(stored)
    buffer = pa.allocate_buffer(len(stored) * column.row_bytes)
    rows = np.frombuffer(buffer, np.uint8).reshape(len(stored), -1)
    if source.type == stored.type:
        rows[:-1] = _byte_rows(source)[1:]
    rows[kept] = _byte_rows(stored)[kept]
    rows[~present] = 0
    validity = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(stored.type, len(stored), [validity, buffer])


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
        return values.object_array(_objects(array, arrays.get(NOTES_PREFIX + column.name)))
    dtype = parse_dtype(column.dtype)
    valid = _valid(array) if array.null_count else None
    dense = array if valid is None else array.drop_null()
    if column.is_ragged:
        rows = values.object_array(_ragged(dense, column.dtype, column.shape))
    else:
        rows = _dense(dense, column)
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


def decode_parts(
    footer: Footer, group: int, arrays: Arrays, wanted: Sequence[bool]
) -> Iterator[tuple[PartEntry, Part, dict[str, Any]]]:
    """The wanted parts of a whole row group, exactly as written, each with its batch's extras.

    Top-level keys with a leaf that is not in `arrays` are left out.
    """
    readers = {name: _Reader(arrays, column) for name, column in footer.columns.items() if name in arrays}
    entries = footer.row_groups[group]
    rows = np.array([entry.rows for entry in entries], np.int64)
    starts = np.cumsum(rows) - rows
    stored_extras = iter(arrays[EXTRAS_COLUMN].take(starts[rows > 0]).to_pylist())
    agent_names = arrays["agent_id"].dictionary_encode(null_encoding="encode")
    for entry, start, is_wanted in zip(entries, starts.tolist(), wanted, strict=True):
        text = next(stored_extras) if entry.rows else entry.extras
        if is_wanted:
            extras = values.loads(text) if text else {}
            layout = footer.layouts[entry.layout]
            padding = Padding(*extras["padding"]) if "padding" in extras else None
            columns = _decode_leaves(layout, readers, start, entry.rows, padding, extras)
            agents = _agents(entry, agent_names, start)
            yield (
                entry,
                Part(columns, layout.policy_id, agents, padding, extras.get("part", {})),
                extras.get("batch", {}),
            )


def take_rows(part: Part, layout: Layout, kept: Array) -> Part:
    """Some steps of a decoded part. What belongs to its sequences or to the whole is left out."""
    steps = np.flatnonzero(kept)
    slots = steps
    if part.padding is not None:
        slots = np.flatnonzero(np.arange(part.padding.length) < part.columns["seq_lens"][:, None])[steps]
    leaves: list[Any] = []
    left_out = set()
    for leaf in layout.leaves:
        value: Any = None
        if leaf.form.per == "step" and leaf.path[0] in part.columns:
            value = functools.reduce(operator.getitem, leaf.path, part.columns)  # type: ignore[arg-type]
            if leaf.form.padded and part.padding and part.padding.stacked:
                value = value.reshape(len(value) * part.padding.length, *value.shape[2:])
            rows = slots if leaf.form.padded else steps
            value = [value[row] for row in rows] if type(value) is list else value[rows]
        else:
            left_out.add(leaf.path[0])
        leaves.append(value)
    columns = {key: value for key, value in layout.nest(leaves).items() if key not in left_out}
    return Part(
        columns, part.policy_id, part.agent_id[steps] if isinstance(part.agent_id, np.ndarray) else part.agent_id
    )


class _Reader:
    """Cuts one column of a row group into the values that each part wrote."""

    def __init__(self, arrays: Arrays, column: Column) -> None:
        self._column = column
        self._array = arrays[column.name]
        self._notes = arrays.get(NOTES_PREFIX + column.name)
        self._dense: Array | None = None
        self._dtype = parse_dtype(column.dtype)
        if column.encoding in ("scalar", "fixed_list", "bytes") and not self._array.null_count:
            dense = _dense(self._array, column).reshape(len(self._array), *column.shape)
            # One cast for the row group is cheaper than one for each part.
            narrows = dense.dtype != self._dtype and dense.dtype.kind == self._dtype.kind
            self._dense = cast(dense, self._dtype) if narrows else dense

    def read(self, start: int, rows: int, form: Form) -> Any:
        if self._dense is not None:
            return cast(self._dense[start : start + rows], parse_dtype(form.dtype))
        array = self._array.slice(start, rows)
        notes = None if self._notes is None else self._notes.slice(start, rows)
        if form.per == "sequence":
            notes = None if notes is None else notes.filter(array.is_valid())
            array = array.drop_null()
        if form.kind == "array":
            dtype = parse_dtype(form.dtype)
            if not form.row_bytes:
                return np.zeros((len(array), *form.shape), dtype)
            return cast(_dense(array, self._column), dtype).reshape(len(array), *form.shape)
        if form.kind == "ragged":
            return _contain(_ragged(array, form.dtype, form.shape), form)
        return _contain(array.to_pylist() if form.kind == "text" else _objects(array, notes), form)


def _decode_leaves(
    layout: Layout, readers: dict[str, _Reader], start: int, rows: int, padding: Padding | None, extras: dict[str, Any]
) -> dict[str, Any]:
    leaves: list[Any] = []
    left_out = set()
    for index, leaf in enumerate(layout.leaves):
        if leaf.form.per == "part":
            leaves.append(extras["leaves"][str(index)])
        elif not rows:
            is_array = leaf.form.kind == "array"
            leaves.append(
                np.zeros((0, *leaf.form.shape), parse_dtype(leaf.form.dtype)) if is_array else _contain([], leaf.form)
            )
        elif leaf.name in readers:
            leaves.append(readers[leaf.name].read(start, rows, leaf.form))
        else:
            leaves.append(None)
            left_out.add(leaf.path[0])
    if padding is not None:
        real = (np.arange(padding.length) < leaves[layout.index["seq_lens"]][:, None]).reshape(-1)
        for index, leaf in enumerate(layout.leaves):
            if leaf.form.padded and leaves[index] is not None:
                leaves[index] = _pad(leaves[index], real, padding, extras.get("padding_values", {}).get(str(index)))
    columns = layout.nest(leaves)
    return {key: value for key, value in columns.items() if key not in left_out} if left_out else columns


def _pad(rows: Any, real: Array, padding: Padding, filling: Any) -> Any:
    if type(rows) is list:
        return _pad(values.object_array(rows), real, padding, filling and values.object_array(filling)).tolist()
    shape = (len(real), *rows.shape[1:])
    padded = np.full(shape, None) if rows.dtype == object else np.zeros(shape, rows.dtype)
    padded[real] = rows
    if filling is not None:
        padded[~real] = filling
    return (
        padded.reshape(len(real) // padding.length, padding.length, *shape[1:])
        if padding.stacked and padding.length
        else padded
    )


def _agents(entry: PartEntry, names: pa.DictionaryArray, start: int) -> Any:
    if len(entry.agents) < 2:
        return entry.agents[0] if entry.agents else None
    real = {None if agent is None else str(agent): agent for agent in entry.agents}
    by_code = values.object_array([real.get(name) for name in names.dictionary.to_pylist()])
    return by_code[names.indices.slice(start, entry.rows).to_numpy()]


def _contain(rows: list[Any], form: Form) -> Any:
    if form.is_list:
        return rows
    if form.kind == "ragged":
        return values.object_array(rows)
    if form.dtype != "object":
        return np.array(rows, form.dtype)
    items = rows
    for _ in form.shape:
        items = [item for row in items for item in row]
    return values.object_array(items).reshape(len(rows), *form.shape)


def _objects(texts: pa.Array, notes: pa.Array | None) -> list[Any]:
    if not len(texts):
        return []
    texts = pc.fill_null(texts, "null") if texts.null_count else texts
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), ",")[0].as_buffer()
    if notes is None or notes.null_count == len(notes):
        return decode_objects(joined, ())
    encoded = notes.dictionary_encode()
    codes = pc.fill_null(encoded.indices, -1).to_numpy()
    order = np.argsort(codes, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)[1 if notes.null_count else 0 :]
    return decode_objects(joined, zip(encoded.dictionary.to_pylist(), (rows.tolist() for rows in groups), strict=True))


def _dense(array: pa.Array, column: Column) -> Array:
    """The stored values of an array without nulls, as a flat view."""
    if column.encoding == "bytes":
        return _byte_rows(array).reshape(-1).view(parse_dtype(column.dtype))
    flat: Array = (array if column.encoding == "scalar" else array.flatten()).to_numpy(zero_copy_only=False)
    return flat if is_number(parse_dtype(column.dtype)) else np.empty(0, parse_dtype(column.dtype))


def _ragged(array: pa.Array, dtype: str, shape: tuple[int, ...]) -> list[Array]:
    flat = cast(array.flatten().to_numpy(zero_copy_only=False), parse_dtype(dtype))
    offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int64)
    bounds = (offsets - offsets[0]).tolist()
    return [flat[start:stop].reshape(shape) for start, stop in itertools.pairwise(bounds)]


def _byte_rows(array: pa.Array) -> Array:
    width = array.type.byte_width
    if not len(array):
        return np.empty((0, width), np.uint8)
    return np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width).reshape(-1, width)


def _valid(array: pa.Array) -> Array:
    valid: Array = array.is_valid().to_numpy(zero_copy_only=False)
    return valid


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
