"""A row group as the parts that were written into it."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.batch import Padding, Part
from rlrecord.format.cells import ObjectCells, flat_values, ragged_rows, valid_rows
from rlrecord.format.columns import Column
from rlrecord.format.decode import Arrays
from rlrecord.format.dtypes import cast, parse_dtype
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.format.layout import EXTRAS_COLUMN, NOTES_PREFIX, Form, Layout
from rlrecord.format.objects import values

#: Gives a leaf's value for a slice of the row group's rows.
_Cut = Callable[[slice], Any]


class DecodedPart(NamedTuple):
    entry: PartEntry
    part: Part
    batch_extras: dict[str, Any]
    #: Its first row in the row group.
    start: int


def decode_parts(footer: Footer, group: int, arrays: Arrays, wanted: Sequence[bool]) -> Iterator[DecodedPart]:
    """The wanted parts of a whole row group, exactly as written. No two share writable memory.

    Top-level keys with a leaf that is not in `arrays` are left out. It needs `_extras`, and
    `agent_id` if any wanted part has several agents.
    """
    entries = footer.row_groups[group]
    rows = np.array([entry.rows for entry in entries], np.int64)
    starts = np.cumsum(rows) - rows
    stored_extras = iter(arrays[EXTRAS_COLUMN].take(starts[rows > 0]).to_pylist())
    agent_names = arrays["agent_id"].dictionary_encode(null_encoding="encode") if "agent_id" in arrays else None
    cut_of = functools.cache(lambda name, form: _cutter(arrays, footer.columns[name], form))
    builder_of = functools.cache(lambda index: _Builder(footer.layouts[index], arrays, cut_of))
    for entry, start, is_wanted in zip(entries, starts.tolist(), wanted, strict=True):
        text = next(stored_extras) if entry.rows else entry.extras
        if not is_wanted:
            continue
        extras = values.loads(text) if text else {}
        own = slice(start, start + entry.rows)
        padding = Padding(*extras["padding"]) if "padding" in extras else None
        columns = builder_of(entry.layout).build(own, padding, extras)
        agents = (
            _agents(entry, agent_names, own) if len(entry.agents) > 1 else entry.agents[0] if entry.agents else None
        )
        part = Part(columns, footer.layouts[entry.layout].policy_id, agents, padding, extras.get("part", {}))
        yield DecodedPart(entry, part, extras.get("batch", {}), start)


def take_rows(part: Part, layout: Layout, kept: Array) -> Part:
    """Some steps of a decoded part. What belongs to its sequences or to the whole is left out."""
    steps = slots = np.flatnonzero(kept)
    if part.padding is not None:
        slots = np.flatnonzero(_real_slots(part.columns["seq_lens"], part.padding))[steps]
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
    agents = part.agent_id[steps] if isinstance(part.agent_id, np.ndarray) else part.agent_id
    return Part(columns, part.policy_id, agents)


class _Builder:
    """Builds the columns of a row group's parts that have one layout."""

    def __init__(self, layout: Layout, arrays: Arrays, cut_of: Callable[[str, Form], _Cut]) -> None:
        self._layout = layout
        self._cut_of = cut_of
        self._is_stored = [leaf.form.per != "part" and leaf.name in arrays for leaf in layout.leaves]
        self._left_out = {leaf.path[0] for leaf in layout.leaves if leaf.form.per != "part" and leaf.name not in arrays}

    @functools.cached_property
    def _cuts(self) -> list[_Cut]:
        stored = zip(self._layout.leaves, self._is_stored, strict=True)
        return [self._cut_of(leaf.name, leaf.form) if is_stored else _nothing for leaf, is_stored in stored]

    def build(self, rows: slice, padding: Padding | None, extras: dict[str, Any]) -> dict[str, Any]:
        layout = self._layout
        is_empty = rows.start == rows.stop
        leaves = [_no_rows(leaf.form) for leaf in layout.leaves] if is_empty else [cut(rows) for cut in self._cuts]
        for index, value in extras.get("leaves", {}).items():
            leaves[int(index)] = value
        if padding is not None:
            real = _real_slots(leaves[layout.index["seq_lens"]], padding)
            for index, leaf in enumerate(layout.leaves):
                if leaf.form.padded and leaves[index] is not None:
                    leaves[index] = _pad(leaves[index], real, padding, extras.get("padding_values", {}).get(str(index)))
        columns = layout.nest(leaves)
        for key in () if is_empty else self._left_out:
            del columns[key]  # type: ignore[arg-type]
        return columns


def _nothing(rows: slice) -> None:
    return None


def _cutter(arrays: Arrays, column: Column, form: Form) -> _Cut:
    array, notes = arrays[column.name], arrays.get(NOTES_PREFIX + column.name)
    if form.kind == "array" and column.encoding != "list" and not array.null_count:
        # One cast for the row group is cheaper than one for each part. Rows of other dtypes come
        # out wrong, but are cut from another cast.
        whole, dtype = flat_values(array, column), parse_dtype(form.dtype)
        if whole.dtype != dtype or not whole.flags.writeable:
            with np.errstate(all="ignore"):
                whole = cast(whole, dtype)
        return whole.reshape(len(array), *form.shape).__getitem__
    if form.kind == "json" and form.per == "step":
        cells = ObjectCells(array, notes)
        return lambda rows: _contain(cells.decode(rows.start, rows.stop), form)
    return lambda rows: _cut(array[rows], None if notes is None else notes[rows], column, form)


def _cut(array: Any, notes: Any, column: Column, form: Form) -> Any:
    if form.per == "sequence":
        notes = None if notes is None else notes.filter(valid_rows(array))
        array = array.drop_null()
    if form.kind == "array":
        dtype = parse_dtype(form.dtype)
        if not form.row_bytes:
            return np.zeros((len(array), *form.shape), dtype)
        return cast(flat_values(array, column), dtype).reshape(len(array), *form.shape)
    if form.kind == "ragged":
        return _contain(ragged_rows(array, form.dtype, form.shape), form)
    return _contain(array.to_pylist() if form.kind == "text" else ObjectCells(array, notes).decode(0, len(array)), form)


def _no_rows(form: Form) -> Any:
    if form.per == "part":
        return None
    return np.zeros((0, *form.shape), parse_dtype(form.dtype)) if form.kind == "array" else _contain([], form)


def _contain(rows: list[Any], form: Form) -> Any:
    if form.is_list:
        return rows
    if form.kind == "ragged" or (form.dtype == "object" and not form.shape):
        return object_array(rows)
    if form.dtype != "object":
        return np.array(rows, form.dtype)
    items = rows
    for _ in form.shape:
        items = [item for row in items for item in row]
    return object_array(items).reshape(len(rows), *form.shape)


def _real_slots(seq_lens: Array, padding: Padding) -> Array:
    real: Array = np.arange(padding.length) < seq_lens[:, None]
    return real.reshape(-1)


def _pad(rows: Any, real: Array, padding: Padding, filling: Any) -> Any:
    if type(rows) is list:
        return _pad(object_array(rows), real, padding, filling and object_array(filling)).tolist()
    shape = (len(real), *rows.shape[1:])
    padded = np.full(shape, None) if rows.dtype == object else np.zeros(shape, rows.dtype)
    padded[real] = rows
    if filling is not None:
        padded[~real] = filling
    if padding.stacked and padding.length:
        return padded.reshape(len(real) // padding.length, padding.length, *shape[1:])
    return padded


def _agents(entry: PartEntry, names: Any, rows: slice) -> Array:
    real = {None if agent is None else str(agent): agent for agent in entry.agents}
    by_code = object_array([real.get(name) for name in names.dictionary.to_pylist()])
    agents: Array = by_code[names.indices[rows].to_numpy()]
    return agents
