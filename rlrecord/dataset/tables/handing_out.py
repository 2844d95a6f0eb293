"""Telling `storage.tables.handouts` which rows a table has, so that a writer of it knows what they mean."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, changes
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.described import Meaning
from rlrecord.dataset.scan import Scan
from rlrecord.storage.tables.given import TOKENS_KEY
from rlrecord.storage.tables.handouts import TableHandout


def hand_out(chunk: Chunk, table: pa.Table, decoded: Mapping[str, Array], as_stored: Collection[str] = ()) -> str:
    """Note a chunk's rows, of which `table` and `decoded` have the columns that were read. Returns their token."""
    footer, names = chunk.footer, set(table.column_names)
    handout = TableHandout.of(footer.run, footer.policy_id, footer.policy, footer.visible_columns)
    leaves = {}
    for column in handout.marked_columns:
        if column.name in decoded:
            leaves[column.name] = _filled(decoded[column.name])
        elif column.name in names and not pa.types.is_string(table[column.name].type):
            filled = table[column.name].drop_null() if table[column.name].null_count else table[column.name]
            array = filled.chunk(0) if filled.num_chunks == 1 else filled.combine_chunks()
            leaves[column.name] = column.codec.flat_values(column, array).reshape(len(array), *column.shape)
    batches: Iterable[tuple[str, int]] = ()
    if "writer_id" in names and footer.run.get("compacted"):  # Its rows keep the batches that they first came in.
        batches = _batches(chunk.numpy(["writer_id", "batch_id"]))
    elif "writer_id" in names:
        batches = ((footer.writer_id, entry.batch_id) for entry in chunk.entries)
    handout.agents.update((str(agent), agent) for entry in chunk.entries for agent in entry.agents if agent is not None)
    handout.as_stored.update(as_stored)
    handout.add(leaves, batches)
    return handout.token


def hand_out_steps(file: Meaning, arrays: Mapping[str, Array], steps: slice | Array) -> str:
    """The same for those steps of a trajectory that come from one file."""
    handout = TableHandout.of(file.run, file.policy_id, file.policy, file.columns)
    leaves = {c.name: _filled(arrays[c.name][steps]) for c in handout.marked_columns if c.name in arrays}
    ids = {name: arrays[name][steps] for name in ("writer_id", "batch_id") if name in arrays}
    handout.add(leaves, _batches(ids) if "writer_id" in ids else ())
    return handout.token


def handed_out(scan: Scan, table: pa.Table) -> pa.Table:
    """The table of `tables.to_arrow` with its tokens, once its rows are noted."""
    tokens, start = [], 0
    for chunk in scan.filled_chunks:
        tokens.append(hand_out(chunk, table.slice(start, chunk.rows), {}, table.column_names))
        start += chunk.rows
    return table.replace_schema_metadata(_attributes(tokens))


def with_tokens(frame: Any, tokens: Iterable[str]) -> Any:
    """A pandas frame with the tokens of its rows. They are one short text, as pandas copies and compares `attrs`."""
    frame.attrs.update(_attributes(tokens))
    return frame


def _attributes(tokens: Iterable[str]) -> dict[str, str]:
    return {TOKENS_KEY: " ".join(sorted(set(tokens)))}


def _filled(rows: Array) -> Array:
    if not np.ma.is_masked(rows):
        return np.asarray(rows)
    return np.asarray(np.ma.getdata(rows)[~np.ma.getmaskarray(rows).reshape(len(rows), -1).any(axis=1)])


def _batches(ids: Mapping[str, Array]) -> Iterable[tuple[str, int]]:
    writer_ids = ids["writer_id"]
    batch_ids = ids.get("batch_id", np.full(len(writer_ids), -1))
    firsts = changes(writer_ids, batch_ids)
    return zip(writer_ids[firsts].tolist(), batch_ids[firsts].tolist(), strict=True)
