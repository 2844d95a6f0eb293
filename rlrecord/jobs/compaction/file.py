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

    def __init__(self, plan: FilePlan, batches: Iterable[tuple[int, pa.RecordBatch]]) -> None:
        self._plan = plan
        self.footer = replace(plan.footer)
        # The copy's cached schema ends with the typed infos and the absent fields, which only other programs read.
        vars(self.footer)["schema"] = pa.schema([*plan.footer.schema, *plan.info_fields, *plan.absent_fields])
        group_starts = np.cumsum([0, *self.footer.group_rows])
        #: For each row group, its rows from each chunk, with the position of each row in the file.
        self._groups: list[list[tuple[pa.RecordBatch, Array]]] = [[] for _ in self.footer.row_groups]
        for number, batch in batches:
            positions = ranges(plan.moves[number]["place"].astype(np.int64), plan.moves[number]["rows"])
            cuts = np.searchsorted(positions, group_starts)
            for group in np.flatnonzero(np.diff(cuts)):
                rows = slice(cuts[group], cuts[group + 1])
                self._groups[group].append((batch[rows], positions[rows]))

    def assemble(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        batches, positions = zip(*self._groups[group], strict=True)
        table = pa.Table.from_batches(batches).take(np.argsort(np.concatenate(positions)))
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
    """Writes all the planned files in this process, one after the other, and decodes each chunk at most twice.

    Where episodes are interleaved, many files need the same chunk. The first puts the others' rows on a shelf.
    """

    def __init__(self, plans: list[FilePlan], *, plain_encodings: bool) -> None:
        self._plans, self._plain_encodings = plans, plain_encodings
        self._numbers = {plan.target: number for number, plan in enumerate(plans)}
        #: For each chunk, the numbers of the files that need it.
        self._files_of: dict[int, list[int]] = {}
        for file, plan in enumerate(plans):
            for number in plan.chunks:
                self._files_of.setdefault(number, []).append(file)
        self._shelf = Shelf[tuple[int, pa.Buffer]]()

    def __call__(self, task: tuple[Location, FilePlan]) -> tuple[str, int]:
        """As `write_file`, but only once for each file."""
        root, plan = task
        return _write(root, plan, self._batches(self._numbers[plan.target]), self._plain_encodings)

    def close(self) -> None:
        self._shelf.close()

    def _batches(self, file: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        plan = self._plans[file]
        schema = _schema(plan)
        for number, shelved in self._shelf.take(file):
            yield number, pa.ipc.read_record_batch(shelved, schema)
        for number in plan.chunks:
            files = self._files_of[number]
            # Where one file ends and the next begins, decoding again takes less memory than the shelf, and no longer.
            if len(files) <= 2:
                yield number, _read(plan, number, [plan.moves[number]], whole=False)
            elif files[0] == file:
                yield number, self._share(number, files)

    def _share(self, number: int, files: list[int]) -> pa.RecordBatch:
        """The first file's rows of a chunk. Those of the others, which have the same schema, go on the shelf."""
        moves = [self._plans[file].moves[number] for file in files]
        whole = _read(self._plans[files[0]], number, moves, whole=True)
        for file, of_file in zip(files[1:], moves[1:], strict=True):
            # A chunk may have few rows for each of many files, and Arrow's own format costs least for each.
            self._shelf.put(file, (number, whole.take(_rows(of_file)).serialize()))
        return whole.take(_rows(moves[0]))


def _schema(plan: FilePlan) -> pa.Schema:
    """The new file's schema without its absent fields."""
    return pa.schema([*plan.footer.schema, *plan.info_fields])


def _rows(moves: Array) -> Array:
    return ranges(moves["start"], moves["rows"])


def _read(plan: FilePlan, number: int, all_moves: list[Array], *, whole: bool) -> pa.RecordBatch:
    """The rows of a chunk that these moves take. With `whole` they take all, and the rows keep the chunk's order."""
    chunk, moves, schema = plan.chunks[number], np.concatenate(all_moves), plan.footer.schema
    moves = moves[np.argsort(moves["start"])] if whole else moves
    rows, stored = _rows(moves), chunk.arrow(schema.names)
    arrays = {name: stored.pop(name) if whole else stored.pop(name).take(rows) for name in list(stored)}
    arrays = {f.name: arrays[f.name].cast(f.type) if f.name in arrays else pa.nulls(len(rows), f.type) for f in schema}
    arrays[EXTRAS_COLUMN] = _only(arrays[EXTRAS_COLUMN], np.repeat(moves["is_rigid"], moves["rows"]))
    if plan.info_fields:
        infos = expand(chunk, INFO_COLUMNS, rows)
        arrays |= {f.name: cast_typed(infos.get(f.name), f.type, len(rows)) for f in plan.info_fields}
    return pa.record_batch(list(arrays.values()), schema=_schema(plan))


def write_file(task: tuple[Location, FilePlan], *, plain_encodings: bool = False) -> tuple[str, int]:
    """Writes one file, and returns its path under the root and its size. Running it again writes the same file."""
    root, plan = task
    batches = ((number, _read(plan, number, [moves], whole=False)) for number, moves in plan.moves.items())
    return _write(root, plan, batches, plain_encodings)


def _write(
    root: Location, plan: FilePlan, batches: Iterable[tuple[int, pa.RecordBatch]], plain_encodings: bool
) -> tuple[str, int]:
    buffers = encode_file(_CompactedFile(plan, batches), plain_encodings=plain_encodings)
    with store.writing(root):
        store.put(root / plan.target, buffers)
    return plan.target, sum(map(len, buffers))


def _only(array: pa.Array, kept: Array) -> pa.Array:
    """The array with nulls in the rows that are not kept."""
    return pc.if_else(kept, array, pa.scalar(None, array.type))
