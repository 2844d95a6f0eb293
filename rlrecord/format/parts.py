"""A row group as the parts that were written into it."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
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
    """A part, or a slice of one. A slice's `part` has just its rows; `join_slices` adds the padding and extras."""

    entry: PartEntry
    part: Part
    #: All that was stored as its extras, with its batch's.
    extras: dict[str, Any]
    layout: Layout
    #: Its first row in the row group.
    start: int
    #: How many of its entry's rows it has.
    rows: int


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
        if entry.rows:
            decoders, unread_keys = decoders_and_unread_keys(layout)
            leaves = [decode(rows) for decode in decoders]
        else:  # The file need not have the columns of a part without rows.
            leaves, unread_keys = [as_written([], leaf.form) for leaf in layout.leaves], set()
        agents = agents_of(entry, agent_names, rows)
        part = _rebuild(layout, leaves, agents, {} if entry.sliced else extras, unread_keys)
        yield DecodedPart(entry, part, extras, layout, start, entry.rows)


def take_rows(decoded: DecodedPart, kept: Array) -> DecodedPart:
    """Some steps of a decoded part. What belongs to its sequences or to the whole is left out."""
    part, layout = decoded.part, decoded.layout
    steps = padded_steps = np.flatnonzero(kept)
    if part.padding is not None:
        padded_steps = np.flatnonzero(real_rows(part.columns["seq_lens"], part.padding))[steps]
    left_out = _absent_keys(layout, [part], steps_only=True)
    leaves = _leaves_of(part, layout, left_out)
    for index, (leaf, value) in enumerate(zip(layout.leaves, leaves, strict=True)):
        if value is not None:
            if leaf.form.padded and part.padding and part.padding.stacked:
                value = value.reshape(len(value) * part.padding.length, *value.shape[2:])
            rows = padded_steps if leaf.form.padded else steps
            leaves[index] = [value[row] for row in rows] if type(value) is list else value[rows]
    agents = part.agent_id[steps] if isinstance(part.agent_id, np.ndarray) else part.agent_id
    return decoded._replace(part=_rebuild(layout, leaves, agents, {}, left_out), rows=len(steps))


def join_slices(of_batch: Iterable[DecodedPart]) -> Iterator[Part]:
    """A batch's parts, with the slices of each as one. One that lacks rows is as `take_rows` gives it."""

    def first_position(decoded: DecodedPart) -> int:
        return decoded.entry.position - (decoded.entry.sliced[0] if decoded.entry.sliced else 0)

    for _, of_part in itertools.groupby(of_batch, first_position):
        first, *_ = slices = list(of_part)
        if not first.entry.sliced:
            yield from (decoded.part for decoded in slices)
            continue
        layout, parts = first.layout, [decoded.part for decoded in slices]
        is_whole = len(slices) == first.entry.sliced[1] and all(
            decoded.rows == decoded.entry.rows for decoded in slices
        )
        left_out = _absent_keys(layout, parts, steps_only=not is_whole)
        leaves = list(map(_joined, zip(*(_leaves_of(part, layout, left_out) for part in parts), strict=True)))
        yield _rebuild(layout, leaves, _joined_agents(slices), first.extras if is_whole else {}, left_out)


def _absent_keys(layout: Layout, parts: Sequence[Part], *, steps_only: bool) -> set[Any]:
    """The top-level keys that any of these parts lacks and, with `steps_only`, those that are not of steps."""
    absent = {key for key, _ in layout.tree[1] if any(key not in part.columns for part in parts)}
    return absent | {leaf.path[0] for leaf in layout.leaves if steps_only and leaf.form.per != "step"}


def _leaves_of(part: Part, layout: Layout, left_out: set[Any]) -> list[Any]:
    """The value of each leaf, or None for those under these keys."""
    columns: Any = part.columns
    return [
        None if leaf.path[0] in left_out else functools.reduce(operator.getitem, leaf.path, columns)
        for leaf in layout.leaves
    ]


def _joined(rows: Sequence[Any]) -> Any:
    """One leaf's rows from those in each slice."""
    if isinstance(rows[0], np.ndarray):
        return np.concatenate(rows, dtype=rows[0].dtype)  # Unless it is told, NumPy changes the byte order.
    return None if rows[0] is None else list(itertools.chain.from_iterable(rows))


def _joined_agents(slices: Sequence[DecodedPart]) -> Any:
    """The one agent of all these slices, or an array with each row's."""
    if len({agent for decoded in slices for agent in decoded.entry.agents}) == 1:
        return slices[0].part.agent_id
    return np.concatenate([np.broadcast_to(np.asarray(d.part.agent_id, object), d.rows) for d in slices])


def _rebuild(layout: Layout, leaves: list[Any], agents: Any, extras: dict[str, Any], left_out: set[Any]) -> Part:
    """A part from its leaves' rows, with its padding and all else in its extras put back, and without some keys."""
    for index, value in extras.get("leaves", {}).items():
        leaves[int(index)] = value
    padding = Padding(*extras["padding"]) if "padding" in extras else None
    if padding is not None:
        real = real_rows(leaves[layout.index["seq_lens"]], padding)
        for index, leaf in enumerate(layout.leaves):
            if leaf.form.padded and leaves[index] is not None:
                leaves[index] = _pad(leaves[index], real, padding, extras.get("padding_values", {}).get(str(index)))
    columns = layout.nest(leaves)
    for key in left_out:
        del columns[key]
    return Part(columns, layout.policy_id, agents, padding, extras.get("part", {}))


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
