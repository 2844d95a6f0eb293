"""Encoded parts as one Arrow table: the second half of writing, done a row group at a time."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import cast, is_number, parse_dtype
from rlrecord.format.encode import Buffer, EncodedPart
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.format.layout import EXTRAS_COLUMN, NOTES_PREFIX, Leaf

#: One part's share of a column. The leaf is None where the part lacks the column.
_PartBuffers = tuple[EncodedPart, Leaf | None, Sequence[Buffer]]


def assemble(footer: Footer, group: int, parts: Sequence[EncodedPart], names: Collection[str]) -> dict[str, pa.Array]:
    """The named columns of a row group. Text that repeats comes dictionary-encoded, and bytes may come chunked."""
    entries = [entry for entry in footer.row_groups[group] if entry.rows]
    parts = [part for part in parts if part.rows]
    if not parts:
        return {name: pa.array([], footer.schema.field(name).type) for name in names}
    arrays = _context(footer, entries, parts)
    runs = [list(run) for _, run in itertools.groupby(parts, lambda part: part.layout)]
    for column in footer.columns.values():
        notes = NOTES_PREFIX + column.name
        if column.name not in names and notes not in names:
            continue
        pieces = [piece for run in runs for piece in _pieces(run, column.name)]
        if column.encoding == "json":
            arrays[column.name], arrays[notes] = _objects(pieces, column)
        elif column.encoding == "text":
            arrays[column.name] = _strings(pieces, column)
        elif column.encoding == "bytes":
            arrays[column.name] = _bytes(pieces, column)
        else:
            arrays[column.name] = _numbers(pieces, column)
    return {name: arrays[name] for name in names}


def _pieces(run: list[EncodedPart], name: str) -> list[_PartBuffers]:
    index = run[0].layout.index.get(name)
    if index is None or (leaf := run[0].layout.leaves[index]).form.per == "part":
        return [(part, None, ()) for part in run]
    return [(part, leaf, part.buffers[index]) for part in run]


def _context(footer: Footer, entries: list[PartEntry], parts: Sequence[EncodedPart]) -> dict[str, pa.Array]:
    rows = np.array([part.rows for part in parts])
    total = int(rows.sum())

    def ints(values: list[Any]) -> pa.Array:
        missing = np.repeat([value is None for value in values], rows) if None in values else None
        return pa.array(np.repeat(np.array([value or 0 for value in values], np.int64), rows), mask=missing)

    phases = {phase: code for code, phase in enumerate(dict.fromkeys(entry.phase for entry in entries))}
    extras = np.full(total, -1, np.int32)
    texts = [part.extras for part in parts if part.extras is not None]
    extras[(np.cumsum(rows) - rows)[[part.extras is not None for part in parts]]] = np.arange(len(texts))
    return {
        "policy_id": _repeated(np.zeros(total, np.int32), [str(footer.policy_id)]),
        "agent_id": _agents(parts),
        "phase": _repeated(
            np.repeat(np.array([phases[entry.phase] for entry in entries], np.int32), rows), list(phases)
        ),
        "iteration": ints([entry.iteration for entry in entries]),
        "writer_id": _repeated(np.zeros(total, np.int32), [footer.writer_id]),
        "batch_id": ints([entry.batch_id for entry in entries]),
        "written_at": ints([entry.written_at for entry in entries]),
        EXTRAS_COLUMN: _repeated(extras, texts).dictionary_decode(),
    }


def _agents(parts: Sequence[EncodedPart]) -> pa.Array:
    names: dict[str, int] = {}
    codes = np.empty(sum(part.rows for part in parts), np.int32)
    start = 0
    for part in parts:
        own = [-1 if agent is None else names.setdefault(str(agent), len(names)) for agent in part.agents]
        per_row = part.buffers[-1]
        codes[start : start + part.rows] = np.take(own, np.frombuffer(per_row[0], np.int32)) if per_row else own[0]
        start += part.rows
    return _repeated(codes, list(names))


def _repeated(codes: Array, texts: list[str]) -> pa.Array:
    """`texts[code]` for each code, and null for -1."""
    missing = codes < 0
    indices = pa.array(codes, mask=missing if missing.any() else None)
    return pa.DictionaryArray.from_arrays(indices, pa.array(texts, pa.string()), safe=False)


def _present(pieces: list[_PartBuffers], column: Column) -> Array | None:
    """Which rows have a value in the buffers, or None if all do."""
    if column.per == "step" and column.follows is None and all(leaf for _, leaf, _ in pieces):
        return None
    masks = []
    for part, leaf, buffers in pieces:
        if leaf is None or column.per == "sequence":
            mask = np.zeros(part.rows, bool)
            if leaf is not None:
                seq_lens = _seq_lens(part)
                mask[np.cumsum(seq_lens) - seq_lens] = True
        else:
            mask = np.frombuffer(buffers[0], bool) if leaf.follows else np.ones(part.rows, bool)
        masks.append(mask)
    return np.concatenate(masks)


def _seq_lens(part: EncodedPart) -> Array:
    index = part.layout.index["seq_lens"]
    return np.frombuffer(part.buffers[index][0], part.layout.leaves[index].form.dtype).astype(np.int64)


def _count(part: EncodedPart, column: Column) -> int:
    return part.rows if column.per == "step" else len(_seq_lens(part))


def _validity(present: Array | None) -> pa.Buffer | None:
    return None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))


def _spread(values: Array, present: Array | None) -> Array:
    if present is None:
        return values
    spread = np.zeros((len(present), *values.shape[1:]), values.dtype)
    spread[present] = values
    return spread


def _numbers(pieces: list[_PartBuffers], column: Column) -> pa.Array:
    stored = parse_dtype(column.stored)
    filled = [(part, leaf.form, buffers) for part, leaf, buffers in pieces if leaf]
    runs = [np.empty(0, stored)]
    for name, run in itertools.groupby(filled, lambda piece: piece[1].dtype):
        dtype = parse_dtype(name)
        if is_number(dtype):
            values = np.frombuffer(b"".join([buffers[-1] for _, _, buffers in run]), dtype)
            runs.append(values if dtype == stored else cast(values, stored))
    values = runs[1] if len(runs) == 2 else np.concatenate(runs)
    present = _present(pieces, column)
    if column.encoding == "scalar":
        return pa.array(_spread(values, present), mask=None if present is None else ~present)
    if column.encoding == "fixed_list":
        return pa.FixedSizeListArray.from_arrays(pa.array(values), type=column.arrow_type)
    sizes = [
        np.frombuffer(buffers[0], np.int64)
        if form.kind == "ragged"
        else np.full(_count(part, column), math.prod(form.shape))
        for part, form, buffers in filled
    ]
    offsets = np.cumsum(np.append(0, _spread(np.concatenate([np.empty(0, np.int64), *sizes]), present)))
    buffers = [_validity(present), pa.array(offsets, pa.int32()).buffers()[1]]
    return pa.Array.from_buffers(column.arrow_type, len(offsets) - 1, buffers, children=[pa.array(values)])


def _bytes(pieces: list[_PartBuffers], column: Column) -> pa.Array | pa.ChunkedArray:
    filled = [pa.py_buffer(buffers[-1]) for _, leaf, buffers in pieces if leaf]
    present = _present(pieces, column)
    if present is None:
        return pa.chunked_array(
            [pa.Array.from_buffers(column.arrow_type, len(own) // column.row_bytes, [None, own]) for own in filled]
        )
    # The slots of null rows are never read, so their memory is left untouched.
    buffer = pa.allocate_buffer(len(present) * column.row_bytes)
    rows = np.frombuffer(buffer, np.uint8).reshape(len(present), -1)
    rows[present] = np.frombuffer(b"".join(filled), np.uint8).reshape(-1, column.row_bytes)
    return pa.Array.from_buffers(column.arrow_type, len(rows), [_validity(present), buffer])


def _strings(pieces: list[_PartBuffers], column: Column) -> pa.Array:
    chunks = [pa.array([], pa.string())]
    for part, leaf, buffers in pieces:
        if leaf:
            own = [pa.py_buffer(buffers[0]) if len(buffers[0]) else None, *map(pa.py_buffer, buffers[1:])]
            chunks.append(pa.Array.from_buffers(pa.string(), _count(part, column), own))
    strings = pa.concat_arrays(chunks)
    present = _present(pieces, column)
    return strings if present is None else strings.take(pa.array(np.cumsum(present) - 1, mask=~present))


def _objects(pieces: list[_PartBuffers], column: Column) -> tuple[pa.Array, pa.Array]:
    """The text and the notes. See `EncodedObjects`."""
    encoded = [buffers for _, _, buffers in pieces if buffers]
    flags = [buffers[0] if buffers else bytes(_count(part, column)) for part, leaf, buffers in pieces if leaf]
    present = _present(pieces, column)
    filled = _spread(np.frombuffer(b"".join(flags), bool), present)
    lines = pa.array([b"".join([b"{}\n", *(buffers[1] for buffers in encoded)])], pa.binary())
    texts = pc.split_pattern(lines, "\n").flatten().view(pa.string())
    if filled.all():
        texts = texts[1:-1]
    else:
        texts = texts.take(pa.array(np.cumsum(filled) * filled, mask=None if present is None else ~present))
    notes = {b"": -1}
    found = [np.empty(0, np.int32)]
    for lines, run in itertools.groupby(encoded, lambda buffers: bytes(buffers[2])):
        own = np.array([notes.setdefault(note, len(notes) - 1) for note in lines.split(b"\n")], np.int32)
        found.append(own[np.frombuffer(b"".join([buffers[3] for buffers in run]), np.int32)])
    codes = np.full(len(filled), -1, np.int32)
    codes[filled] = np.concatenate(found)
    return texts, _repeated(codes, [note.decode() for note in notes if note])
