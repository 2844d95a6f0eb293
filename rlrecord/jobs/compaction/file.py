"""Writing `compact`'s files from their plans."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.tables.infos import expand
from rlrecord.dataset.tables.typed import cast_typed
from rlrecord.dataset.trajectories.shelf import Shelf
from rlrecord.format.codecs.arrays import byte_rows, unrepeated_rows
from rlrecord.format.codecs.base import valid_rows
from rlrecord.format.layout import EXTRAS_COLUMN
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.jobs.compaction.plan import FilePlan
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location
from rlrecord.storage.parquet.writing import encode_file


class _CompactedFile:
    """The content of one planned file. It is given its rows from each chunk, with that chunk's index."""

    def __init__(self, plan: FilePlan, tables: Iterable[tuple[int, pa.Table]]) -> None:
        self._plan = plan
        self.footer = replace(plan.footer)
        # The copy's cached schema ends with the typed infos and the absent fields, which only other programs read.
        vars(self.footer)["schema"] = pa.schema([*plan.footer.schema, *plan.info_fields, *plan.absent_fields])
        group_starts = np.cumsum([0, *self.footer.group_rows])
        #: For each row group, its rows from each chunk, with the position of each row in the file.
        self._groups: list[list[tuple[pa.Table, Array]]] = [[] for _ in self.footer.row_groups]
        for number, table in tables:
            positions = ranges(plan.moves[number]["place"].astype(np.int64), plan.moves[number]["rows"])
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


class FilesInTurn:
    """Writes all the planned files in this process, one after the other, and decodes each chunk only once.

    Where episodes are interleaved, many files need the same chunk. The first puts the others' rows on a shelf.
    """

    def __init__(self, plans: list[FilePlan], *, plain_encodings: bool) -> None:
        self._plans, self._plain_encodings = plans, plain_encodings
        self._numbers = {plan.target: number for number, plan in enumerate(plans)}
        #: For each chunk that has not been read, the numbers of the files that need it.
        self._unread: dict[int, list[int]] = {}
        for file, plan in enumerate(plans):
            for number in plan.chunks:
                self._unread.setdefault(number, []).append(file)
        self._shelf = Shelf[tuple[int, pa.Table]]()

    def __call__(self, task: tuple[Location, FilePlan]) -> tuple[str, int]:
        """As `write_file`, but only once for each file."""
        root, plan = task
        return _write(root, plan, self._tables(self._numbers[plan.target]), self._plain_encodings)

    def close(self) -> None:
        self._shelf.close()

    def _tables(self, file: int) -> Iterator[tuple[int, pa.Table]]:
        yield from self._shelf.take(file)
        for number in self._plans[file].chunks:
            if files := self._unread.pop(number, None):
                for other, table in zip(files, _read(number, [self._plans[each] for each in files]), strict=True):
                    if other == file:
                        yield number, table
                    else:
                        self._shelf.put(other, (number, table))


def _read(number: int, plans: list[FilePlan]) -> Iterator[pa.Table]:
    """For each of these files of one kind, its rows of a chunk, in its schema without the absent fields."""
    chunk, info_fields = plans[0].chunks[number], plans[0].info_fields
    stored = chunk.arrow({name for plan in plans for name in plan.footer.schema.names})
    all_rows = [ranges(plan.moves[number]["start"], plan.moves[number]["rows"]) for plan in plans]
    infos = expand(chunk, INFO_COLUMNS, np.concatenate(all_rows)) if info_fields else {}
    typed = {f.name: cast_typed(infos.get(f.name), f.type, sum(map(len, all_rows))) for f in info_fields}
    for plan, rows in zip(plans, all_rows, strict=True):
        moves, schema = plan.moves[number], plan.footer.schema
        arrays = {f.name: stored[f.name].take(rows).cast(f.type) for f in schema if f.name in stored}
        arrays |= {f.name: pa.nulls(len(rows), f.type) for f in schema if f.name not in arrays}
        arrays[EXTRAS_COLUMN] = _only(arrays[EXTRAS_COLUMN], np.repeat(moves["is_rigid"], moves["rows"]))
        # A slice would take all of its array's buffers onto the shelf.
        arrays |= {name: array.take(np.arange(len(rows))) for name, array in typed.items()}
        typed = {name: array[len(rows) :] for name, array in typed.items()}
        yield pa.table(arrays, pa.schema([*schema, *info_fields]))


def write_file(task: tuple[Location, FilePlan], *, plain_encodings: bool = False) -> tuple[str, int]:
    """Writes one file, and returns its path under the root and its size. Running it again writes the same file."""
    root, plan = task
    return _write(root, plan, ((number, next(_read(number, [plan]))) for number in plan.chunks), plain_encodings)


def _write(
    root: Location, plan: FilePlan, tables: Iterable[tuple[int, pa.Table]], plain_encodings: bool
) -> tuple[str, int]:
    buffers = encode_file(_CompactedFile(plan, tables), plain_encodings=plain_encodings)
    with store.writing(root):
        store.put(root / plan.target, buffers)
    return plan.target, sum(map(len, buffers))


def _only(array: pa.Array, kept: Array) -> pa.Array:
    """The array with nulls in the rows that are not kept."""
    return pc.if_else(kept, array, pa.scalar(None, array.type))
