"""Writing one of `compact`'s files from its plan."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.tables.infos import expand
from rlrecord.dataset.tables.typed import cast_typed
from rlrecord.format.codecs.arrays import byte_rows, unrepeated_rows
from rlrecord.format.codecs.base import valid_rows
from rlrecord.format.layout import EXTRAS_COLUMN
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.jobs.compaction.plan import FilePlan
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location
from rlrecord.storage.parquet.writing import encode_file


class _CompactedFile:
    """The content of one planned file. It reads each chunk that it needs once, and keeps only the planned rows."""

    def __init__(self, plan: FilePlan) -> None:
        self._plan = plan
        self.footer = replace(plan.footer)
        # The copy's cached schema ends with the typed infos and the absent fields, which only other programs read.
        vars(self.footer)["schema"] = pa.schema([*plan.footer.schema, *plan.info_fields, *plan.absent_fields])
        pieces = plan.pieces
        first_rows = np.cumsum(pieces["rows"], dtype=np.int64) - pieces["rows"]
        group_starts = np.cumsum([0, *self.footer.group_rows])
        #: For each row group, its rows from each chunk, with the position of each row in the file.
        self._groups: list[list[tuple[pa.Table, Array]]] = [[] for _ in self.footer.row_groups]
        for number, chunk in plan.chunks.items():
            in_chunk = pieces["chunk"] == number
            table = self._read(chunk, pieces[in_chunk])
            positions = ranges(first_rows[in_chunk], pieces["rows"][in_chunk])
            cuts = np.searchsorted(positions, group_starts)
            for group in np.flatnonzero(np.diff(cuts)):
                rows = slice(cuts[group], cuts[group + 1])
                self._groups[group].append((table[rows], positions[rows]))

    def assemble(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        tables, positions = zip(*self._groups[group], strict=True)
        table = pa.concat_tables(tables).take(np.argsort(np.concatenate(positions)))
        absent = {field.name: pa.nulls(len(table), field.type) for field in self._plan.absent_fields}
        arrays = {name: absent[name] if name in absent else table[name].combine_chunks() for name in names}
        part_ends = np.cumsum([entry.rows for entry in self.footer.row_groups[group]])
        for name, column in self.footer.columns.items():
            if column.follows in arrays and (obs := arrays[column.follows]).type == arrays[name].type:
                kept = unrepeated_rows(byte_rows(arrays[name]), byte_rows(obs))
                # A row cannot be refilled from a null, nor from another part.
                kept[:-1] |= ~valid_rows(obs)[1:]
                kept[part_ends - 1] = True
                arrays[name] = _only(arrays[name], kept)
        return arrays

    def _read(self, chunk: Chunk, pieces: Array) -> pa.Table:
        """These runs of a chunk's rows, in the new file's schema without its absent fields."""
        rows = ranges(pieces["start"], pieces["rows"])
        schema = self._plan.footer.schema
        stored = chunk.arrow(schema.names)
        arrays = {f.name: stored.pop(f.name).take(rows).cast(f.type) for f in schema if f.name in stored}
        arrays |= {f.name: pa.nulls(len(rows), f.type) for f in schema if f.name not in arrays}
        arrays[EXTRAS_COLUMN] = _only(arrays[EXTRAS_COLUMN], np.repeat(pieces["is_rigid"], pieces["rows"]))
        if self._plan.info_fields:
            infos = expand(chunk, INFO_COLUMNS, rows)
            arrays |= {f.name: cast_typed(infos.get(f.name), f.type, len(rows)) for f in self._plan.info_fields}
        return pa.table(arrays, pa.schema([*schema, *self._plan.info_fields]))


def write_file(task: tuple[Location, FilePlan], *, plain_encodings: bool = False) -> tuple[str, int]:
    """Writes one file, and returns its path under the root and its size. Running it again writes the same file."""
    root, plan = task
    buffers = encode_file(_CompactedFile(plan), plain_encodings=plain_encodings)
    with store.writing(root):
        store.put(root / plan.target, buffers)
    return plan.target, sum(map(len, buffers))


def _only(array: pa.Array, kept: Array) -> pa.Array:
    """The array with nulls in the rows that are not kept."""
    return pc.if_else(kept, array, pa.scalar(None, array.type))
