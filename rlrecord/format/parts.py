"""A row group as the parts that were written into it."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.batch import Padding, Part
from rlrecord.format.codecs.base import LeafDecoder, as_written
from rlrecord.format.decode import Arrays
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.format.layout import EXTRAS_COLUMN, NOTES_PREFIX, Form, Layout
from rlrecord.format.leaves import real_rows
from rlrecord.format.objects import values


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
    counts = np.array([entry.rows for entry in entries], np.int64)
    starts = np.cumsum(counts) - counts
    stored_extras = iter(arrays[EXTRAS_COLUMN].take(starts[counts > 0]).to_pylist())
    agent_names = arrays["agent_id"].dictionary_encode(null_encoding="encode") if "agent_id" in arrays else None

    @functools.cache
    def leaf_decoder(name: str, form: Form) -> LeafDecoder:
        if form.per == "part" or name not in arrays:
            return lambda rows: None
        column = footer.columns[name]
        return column.codec.leaf_decoder(column, form, arrays[name], arrays.get(NOTES_PREFIX + name))

    @functools.cache
    def decoders_and_unread_keys(layout: Layout) -> tuple[list[LeafDecoder], set[Any]]:
        unread = {layout.leaves[index].path[0] for name, index in layout.stored_index.items() if name not in arrays}
        return [leaf_decoder(leaf.name, leaf.form) for leaf in layout.leaves], unread

    for entry, start, is_wanted in zip(entries, starts.tolist(), wanted, strict=True):
        text = next(stored_extras) if entry.rows else entry.extras
        if not is_wanted:
            continue
        extras = values.join(*orjson.loads(text)) if text else {}
        layout, rows = footer.layouts[entry.layout], slice(start, start + entry.rows)
        padding = Padding(*extras["padding"]) if "padding" in extras else None
        if entry.rows:
            decoders, unread_keys = decoders_and_unread_keys(layout)
            columns = _rebuild(layout, [decode(rows) for decode in decoders], padding, extras)
            for key in unread_keys:
                del columns[key]
        else:  # The file need not have the columns of a part without rows.
            columns = _rebuild(layout, [as_written([], leaf.form) for leaf in layout.leaves], padding, extras)
        part = Part(columns, layout.policy_id, agents_of(entry, agent_names, rows), padding, extras.get("part", {}))
        yield DecodedPart(entry, part, extras.get("batch", {}), start)


def take_rows(part: Part, layout: Layout, kept: Array) -> Part:
    """Some steps of a decoded part. What belongs to its sequences or to the whole is left out."""
    steps = padded_steps = np.flatnonzero(kept)
    if part.padding is not None:
        padded_steps = np.flatnonzero(real_rows(part.columns["seq_lens"], part.padding))[steps]
    left_out = {leaf.path[0] for leaf in layout.leaves if leaf.form.per != "step" or leaf.path[0] not in part.columns}
    leaves: list[Any] = [None] * len(layout.leaves)
    for index, leaf in enumerate(layout.leaves):
        if leaf.path[0] not in left_out:
            value: Any = functools.reduce(operator.getitem, leaf.path, part.columns)  # type: ignore[arg-type]
            if leaf.form.padded and part.padding and part.padding.stacked:
                value = value.reshape(len(value) * part.padding.length, *value.shape[2:])
            rows = padded_steps if leaf.form.padded else steps
            leaves[index] = [value[row] for row in rows] if type(value) is list else value[rows]
    columns = {key: value for key, value in layout.nest(leaves).items() if key not in left_out}
    agents = part.agent_id[steps] if isinstance(part.agent_id, np.ndarray) else part.agent_id
    return Part(columns, part.policy_id, agents)


def _rebuild(layout: Layout, leaves: list[Any], padding: Padding | None, extras: dict[str, Any]) -> dict[str, Any]:
    """A part's nested columns from its leaves' rows, with its padding and the leaves in its extras put back."""
    for index, value in extras.get("leaves", {}).items():
        leaves[int(index)] = value
    if padding is not None:
        real = real_rows(leaves[layout.index["seq_lens"]], padding)
        for index, leaf in enumerate(layout.leaves):
            if leaf.form.padded and leaves[index] is not None:
                leaves[index] = _pad(leaves[index], real, padding, extras.get("padding_values", {}).get(str(index)))
    return layout.nest(leaves)


def _pad(rows: Any, real: Array, padding: Padding, filling: Any) -> Any:
    """A leaf with its padding, which holds `filling`, or else zeros or None."""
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


def agents_of(entry: PartEntry, names: Any, rows: slice) -> Any:
    """A part's one agent, or an array with each row's. The column has ids as text, and the entry as they were."""
    if len(entry.agents) <= 1:
        return entry.agents[0] if entry.agents else None
    id_of = {None if agent is None else str(agent): agent for agent in entry.agents}
    ids = object_array([id_of.get(name) for name in names.dictionary.to_pylist()])
    return ids[names.indices[rows].to_numpy()]
