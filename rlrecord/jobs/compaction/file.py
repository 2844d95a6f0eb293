"""Writing one of `compact`'s files from its plan."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.tables.infos import expand
from rlrecord.dataset.tables.typed import cast_typed
from rlrecord.format.columns import arrow_schema
from rlrecord.format.footer import Footer
from rlrecord.format.layout import EXTRAS_COLUMN
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.jobs.compaction.plan import FilePlan
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location
from rlrecord.storage.parquet.writing import encode_file


@dataclass(frozen=True)
class _WideFooter(Footer):
    """Its schema ends with columns that only other programs read."""

    info_fields: list[pa.Field]

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([*arrow_schema(self.columns.values()), *self.info_fields])


class _CompactedFile:
    """Reads each chunk that it needs once, and keeps just its own rows of it."""

    def __init__(self, plan: FilePlan) -> None:
        self._plan = plan
        described = {field.name: getattr(plan.footer, field.name) for field in fields(Footer)}
        self.footer = _WideFooter(**described, info_fields=plan.info_fields)
        pieces = plan.pieces
        places = np.cumsum(pieces["rows"], dtype=np.int64) - pieces["rows"]
        group_starts = np.cumsum([0, *self.footer.group_rows])
        #: For each row group, some of its rows from each chunk, and the place of each in the file.
        self._shares: list[list[tuple[pa.Table, Array]]] = [[] for _ in self.footer.row_groups]
        for number, chunk in plan.chunks.items():
            is_own = pieces["chunk"] == number
            table, at = self._read(chunk, pieces[is_own]), ranges(places[is_own], pieces["rows"][is_own])
            cuts = np.searchsorted(at, group_starts)
            for group in np.flatnonzero(np.diff(cuts)):
                own = slice(cuts[group], cuts[group + 1])
                self._shares[group].append((table[own], at[own]))

    def assemble(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        tables, places = zip(*self._shares[group], strict=True)
        table = pa.concat_tables(tables).take(np.argsort(np.concatenate(places)))
        arrays = {name: table[name].combine_chunks() for name in names}
        part_ends = np.cumsum([entry.rows for entry in self.footer.row_groups[group]])
        for name, column in self.footer.columns.items():
            if column.follows in arrays and arrays[column.follows].type == arrays[name].type:
                arrays[name] = _without_repeats(arrays[name], arrays[column.follows], part_ends)
        return arrays

    def _read(self, chunk: Chunk, pieces: Array) -> pa.Table:
        rows = ranges(pieces["start"], pieces["rows"])
        schema = self._plan.footer.schema
        stored = chunk.arrow(schema.names)
        arrays = {
            field.name: stored.pop(field.name).take(rows).cast(field.type)
            if field.name in stored
            else pa.nulls(len(rows), field.type)
            for field in schema
        }
        arrays[EXTRAS_COLUMN] = _only(arrays[EXTRAS_COLUMN], np.repeat(pieces["is_rigid"], pieces["rows"]))
        if self._plan.info_fields:
            infos = expand(chunk, INFO_COLUMNS, rows)
            arrays |= {f.name: cast_typed(infos.get(f.name), f.type, len(rows)) for f in self._plan.info_fields}
        return pa.table(arrays, self.footer.schema)


def write_file(task: tuple[Location, FilePlan]) -> tuple[str, int]:
    """The file's path under the root, and its size. Running it again writes the same file."""
    root, plan = task
    buffers = encode_file(_CompactedFile(plan))
    with store.writing(root):
        store.put(root / plan.target, buffers)
    return plan.target, sum(map(len, buffers))


def _without_repeats(new_obs: pa.Array, obs: pa.Array, part_ends: Array) -> pa.Array:
    kept = np.ones(len(obs), bool)
    kept[:-1] = pc.not_equal(new_obs[:-1], obs[1:]).fill_null(True).to_numpy(zero_copy_only=False)
    kept[part_ends - 1] = True
    return _only(new_obs, kept)


def _only(array: pa.Array, kept: Array) -> pa.Array:
    """Null in the other rows."""
    return pc.if_else(kept, array, pa.scalar(None, array.type))
