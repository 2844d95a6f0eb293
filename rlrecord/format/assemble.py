"""Encoded parts as one Arrow table: the second half of writing, done a row group at a time."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.format.codecs.arrays import unrepeated_rows
from rlrecord.format.codecs.base import coded_strings
from rlrecord.format.columns import Column
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.format.layout import EXTRAS_COLUMN, NOTES_PREFIX


def assemble(footer: Footer, group: int, parts: Sequence[EncodedPart], names: Collection[str]) -> dict[str, pa.Array]:
    """The named columns of a row group. Text that repeats comes dictionary-encoded, and bytes may come chunked."""
    parts = [part for part in parts if part.rows]
    if not parts:
        return {name: pa.array([], footer.schema.field(name).type) for name in names}
    arrays = _context_and_extras(footer, [entry for entry in footer.row_groups[group] if entry.rows], parts)
    for name, column in footer.columns.items():
        if name in names or NOTES_PREFIX + name in names:
            arrays.update(zip((name, NOTES_PREFIX + name), _assemble_column(column, parts), strict=False))
    return {name: arrays[name] for name in names}


def _assemble_column(column: Column, parts: Sequence[EncodedPart]) -> Sequence[pa.Array]:
    """The column, followed by its notes if it has any."""
    name, per_step = column.name, column.per == "step"
    if column.follows:
        parts = [_without_repeats(part, name) for part in parts]
    leaves = [
        (part.layout.leaves[index].form, part.rows if per_step else len(seq_lens_of(part)), part.buffers[index])
        for part in parts
        if (index := part.layout.stored_index.get(name)) is not None
    ]
    is_full = per_step and column.follows is None and len(leaves) == len(parts)
    present = None if is_full else np.concatenate([_present_rows(column, part) for part in parts])
    return column.codec.assemble(column, leaves, present)


def _without_repeats(part: EncodedPart, name: str) -> EncodedPart:
    """The part, with a leaf that `follows_once_sealed` in the buffers that a leaf which `follows` has in a journal."""
    layout = part.layout
    index = layout.stored_index.get(name)
    if index is None or (followed := layout.leaves[index].follows_once_sealed) is None:
        return part
    new_obs, obs = (
        np.frombuffer(pa.py_buffer(part.buffers[leaf][-1]), np.uint8).reshape(part.rows, -1)
        for leaf in (index, layout.index[followed])
    )
    kept = unrepeated_rows(new_obs, obs)
    return replace(
        part,
        buffers=[*part.buffers[:index], (kept, new_obs if kept.all() else new_obs[kept]), *part.buffers[index + 1 :]],
    )


def _present_rows(column: Column, part: EncodedPart) -> Array:
    """Which of a part's rows have a value for the column in its buffers."""
    index = part.layout.stored_index.get(column.name)
    if index is None:
        return np.zeros(part.rows, bool)
    if column.per == "sequence":
        begins_sequence, seq_lens = np.zeros(part.rows, bool), seq_lens_of(part)
        begins_sequence[np.cumsum(seq_lens) - seq_lens] = True
        return begins_sequence
    leaf = part.layout.leaves[index]
    if column.follows and (leaf.follows or leaf.follows_once_sealed):
        return np.frombuffer(part.buffers[index][0], bool)
    return np.ones(part.rows, bool)


def seq_lens_of(part: EncodedPart) -> Array:
    index = part.layout.index["seq_lens"]
    return np.frombuffer(part.buffers[index][0], part.layout.leaves[index].form.dtype).astype(np.int64)


def _context_and_extras(footer: Footer, entries: list[PartEntry], parts: Sequence[EncodedPart]) -> dict[str, pa.Array]:
    rows = np.array([part.rows for part in parts])
    starts, total = np.cumsum(rows) - rows, int(rows.sum())

    def ints(per_part: list[Any]) -> pa.Array:
        missing = np.repeat([value is None for value in per_part], rows) if None in per_part else None
        return pa.array(np.repeat(np.array([value or 0 for value in per_part], np.int64), rows), mask=missing)

    phases: dict[str, int] = {}
    phase_codes = np.array([phases.setdefault(entry.phase, len(phases)) for entry in entries], np.int32)
    extras = [part.extras for part in parts if part.extras is not None]
    extras_codes = np.full(total, -1, np.int32)
    extras_codes[starts[[part.extras is not None for part in parts]]] = np.arange(len(extras))
    return {
        "policy_id": coded_strings(np.zeros(total, np.int32), [str(footer.policy_id)]),
        "agent_id": _agent_column(parts, starts, total),
        "phase": coded_strings(np.repeat(phase_codes, rows), list(phases)),
        "iteration": ints([entry.iteration for entry in entries]),
        "writer_id": coded_strings(np.zeros(total, np.int32), [footer.writer_id]),
        "batch_id": ints([entry.batch_id for entry in entries]),
        "written_at": ints([entry.written_at for entry in entries]),
        EXTRAS_COLUMN: coded_strings(extras_codes, extras).dictionary_decode(),
    }


def _agent_column(parts: Sequence[EncodedPart], starts: Array, total_rows: int) -> pa.Array:
    code_of: dict[str, int] = {}
    codes = np.empty(total_rows, np.int32)
    for part, start in zip(parts, starts.tolist(), strict=True):
        agents = [-1 if agent is None else code_of.setdefault(str(agent), len(code_of)) for agent in part.agents]
        rows, per_row = slice(start, start + part.rows), part.buffers[-1]
        codes[rows] = np.take(agents, np.frombuffer(per_row[0], np.int32)) if per_row else agents[0]
    return coded_strings(codes, list(code_of))
