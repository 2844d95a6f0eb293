"""Writing `compact`'s files from their plans.

Rows move in two ways. Wide columns, such as frames, are copied to their place in the file, since their cost is their
bytes. The others move as Arrow batches, whose cost is their number, with a bool for whether each wide value is there.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.tables.infos import expand
from rlrecord.dataset.tables.typed import cast_typed
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.shelf import Shelf
from rlrecord.format.codecs.arrays import byte_rows, unrepeated_rows
from rlrecord.format.codecs.base import validity_buffer
from rlrecord.format.layout import EXTRAS_COLUMN
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.jobs.compaction.plan import MOVE, FilePlan
from rlrecord.jobs.compaction.repeated_obs import RecentSteps
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location
from rlrecord.storage.parquet.writing import encode_file

#: For each wide column, some places in a file, and their rows as `[rows, width]` bytes.
_Wide = dict[str, tuple[Array, Array]]
#: Some places in a file, and a batch of the other columns in Arrow's own format, which costs least to put aside.
_Serialized = tuple[Array, pa.Buffer]
#: How much of the other columns is gathered from chunks before it is divided among the files.
_GATHERED_BYTES = 4 * 2**20


class _CompactedFile:
    """The content of one planned file. It is given its rows in any order, with the place of each in the file."""

    def __init__(self, plan: FilePlan) -> None:
        self.plan = plan
        self.footer = replace(plan.footer)
        # The copy's cached schema ends with the typed infos and the absent fields, which only other programs read.
        vars(self.footer)["schema"] = pa.schema([*plan.footer.schema, *plan.info_fields, *plan.absent_fields])
        self._group_starts = np.cumsum([0, *self.footer.group_rows])
        self._wide = {f.name: np.empty((self._group_starts[-1], f.type.byte_width), np.uint8) for f in _wide(plan)}
        self._follows = _follows(plan)
        self._is_given = {name: np.zeros(len(rows), bool) for name, rows in self._wide.items()}
        #: For each row group, its rows from each batch, with their places.
        self._groups: list[list[tuple[pa.RecordBatch, Array]]] = [[] for _ in self.footer.row_groups]

    def read(self, number: int) -> None:
        """Add the file's rows of a chunk."""
        moves = self.plan.moves[number]
        places, rows, batch, wide = _read(self.plan, number, moves)
        self.add(places, batch)
        self.add_wide({name: (places, column[rows]) for name, column in wide.items()})

    def add(self, places: Array, batch: pa.RecordBatch) -> None:
        """The places must rise."""
        cuts = np.searchsorted(places, self._group_starts)
        for group in np.flatnonzero(np.diff(cuts)):
            rows = slice(cuts[group], cuts[group + 1])
            self._groups[group].append((batch[rows], places[rows]))

    def add_wide(self, wide: _Wide) -> None:
        """A row of `obs` may be left out if it repeats the row of `new_obs` before it."""
        for name, (places, rows) in wide.items():
            self._wide[name][places], self._is_given[name][places] = rows, True

    def assemble(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        batches, places = zip(*self._groups[group], strict=True)
        table = pa.Table.from_batches(batches).take(np.argsort(np.concatenate(places)))
        absent = {field.name: pa.nulls(len(table), field.type) for field in self.plan.absent_fields}
        arrays = {name: absent[name] if name in absent else table[name].combine_chunks() for name in names}
        start, stop = self._group_starts[group : group + 2]
        wide = {name: rows[start:stop] for name, rows in self._wide.items()}
        present = {name: table[name].to_numpy() for name in wide}
        part_ends = np.cumsum([entry.rows for entry in self.footer.row_groups[group]])
        for name, rows in wide.items():
            kept = present[name]
            if followed := self._follows.get(name):
                self._restore(followed, name, start, stop)
                differs = unrepeated_rows(rows, wide[followed])
                # A row cannot be refilled from a null, nor from another part.
                differs[:-1] |= ~present[followed][1:]
                differs[part_ends - 1] = True
                kept = kept & differs
            buffers = [validity_buffer(None if kept.all() else kept), pa.py_buffer(rows)]
            arrays[name] = pa.Array.from_buffers(pa.binary(rows.shape[1]), len(rows), buffers)
        return arrays

    def _restore(self, obs: str, new_obs: str, start: int, stop: int) -> None:
        """Fill in the rows of the column `obs` that were left out between these places."""
        edges = np.diff(~self._is_given[obs][start:stop], prepend=False, append=False)
        for first, last in (start + np.flatnonzero(edges)).reshape(-1, 2).tolist():
            self._wide[obs][first:last] = self._wide[new_obs][first - 1 : last - 1]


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
        self._shelf = Shelf[_Wide | _Serialized]()

    def __call__(self, task: tuple[Location, FilePlan]) -> tuple[str, int]:
        """As `write_file`, but only once for each file."""
        root, plan = task
        file, content, schema = self._numbers[plan.target], _CompactedFile(plan), _batch_schema(plan)

        def add(rows: _Wide | _Serialized) -> None:
            if isinstance(rows, dict):
                content.add_wide(rows)
            else:
                content.add(rows[0], pa.ipc.read_record_batch(rows[1], schema))

        for shelved in self._shelf.take(file):
            add(shelved)
        shared = []
        for number in plan.chunks:
            # Where one file ends and the next begins, decoding again takes less memory than the shelf, and no longer.
            if len(self._files_of[number]) <= 2:
                content.read(number)
            elif self._files_of[number][0] == file:
                shared.append(number)
        for owner, rows in self._divide(plan, shared):
            if owner == file:
                add(rows)
            else:
                self._shelf.put(owner, rows)
        return _write(root, content, self._plain_encodings)

    def close(self) -> None:
        self._shelf.close()

    def _divide(self, plan: FilePlan, numbers: list[int]) -> Iterator[tuple[int, _Wide | _Serialized]]:
        """The rows of these chunks of a plan, by the number of their file. Those files all have one schema."""
        recent = {(name, followed): RecentSteps() for name, followed in _follows(plan).items()}
        gathered, size = [], 0
        for number in numbers:
            files = self._files_of[number]
            moves = [self._plans[file].moves[number] for file in files]
            all_moves = np.concatenate(moves, dtype=MOVE)
            owners = np.repeat(np.repeat(np.array(files, np.int64), list(map(len, moves))), all_moves["rows"])
            places, rows, batch, wide = _read(plan, number, all_moves)
            is_needed = {name: np.ones(len(rows), bool) for name in wide}
            for (name, followed), steps in recent.items():
                is_needed[followed] = ~steps.add((owners << 32) + places, rows, wide[followed], wide[name])
            for owner, own in _runs(owners) if wide else ():
                needed = {name: own.start + np.flatnonzero(mask[own]) for name, mask in is_needed.items()}
                yield owner, {name: (places[at], wide[name][rows[at]]) for name, at in needed.items() if len(at)}
            del wide
            gathered.append((owners, places, batch))
            size += batch.nbytes
            if size >= _GATHERED_BYTES or number == numbers[-1]:
                if len(gathered) > 1:
                    all_owners, all_places, batches = zip(*gathered, strict=True)
                    owners, places = np.concatenate(all_owners), np.concatenate(all_places)
                    order = np.lexsort((places, owners))
                    owners, places, batch = owners[order], places[order], pa.concat_batches(batches).take(order)
                # Copies, which do not keep the other files' rows.
                yield from ((owner, (places[own].copy(), batch[own].serialize())) for owner, own in _runs(owners))
                gathered, size = [], 0


def _runs(owners: Array) -> Iterator[tuple[int, slice]]:
    """Each number in a sorted array, and where it is."""
    return ((int(owners[start]), slice(start, stop)) for start, stop in itertools.pairwise(run_bounds(owners).tolist()))


def _wide(plan: FilePlan) -> list[pa.Field]:
    return [field for field in plan.footer.schema if pa.types.is_fixed_size_binary(field.type)]


def _follows(plan: FilePlan) -> dict[str, str]:
    """For each wide `new_obs`, the `obs` whose next row it tends to be."""
    types = {field.name: field.type for field in _wide(plan)}
    follows = {name: plan.footer.columns[name].follows or "" for name in types}
    return {name: followed for name, followed in follows.items() if types.get(followed) == types[name]}


def _batch_schema(plan: FilePlan) -> pa.Schema:
    """The new file's schema without its absent fields, and with a bool for each wide one."""
    flags = {field.name: pa.field(field.name, pa.bool_()) for field in _wide(plan)}
    return pa.schema([*(flags.get(field.name, field) for field in plan.footer.schema), *plan.info_fields])


def _read(plan: FilePlan, number: int, moves: Array) -> tuple[Array, Array, pa.RecordBatch, dict[str, Array]]:
    """For the rows that these moves take: their places, their rows in the chunk, and a batch of them.

    Last come the wide columns of the whole chunk, which are not copied.
    """
    chunk, schema = plan.chunks[number], plan.footer.schema
    rows, stored = ranges(moves["start"], moves["rows"]), chunk.arrow(schema.names)
    wide = {}
    for name, kind in ((field.name, field.type) for field in _wide(plan)):
        column = stored[name].cast(kind) if name in stored else pa.nulls(chunk.rows, kind)
        wide[name], stored[name] = byte_rows(column), column.is_valid()
    arrays = {
        field.name: stored.pop(field.name).take(rows).cast(field.type)
        if field.name in stored
        else pa.nulls(len(rows), field.type)
        for field in _batch_schema(plan)
    }
    arrays[EXTRAS_COLUMN] = _only(arrays[EXTRAS_COLUMN], np.repeat(moves["is_rigid"], moves["rows"]))
    if plan.info_fields:
        infos = expand(chunk, INFO_COLUMNS, rows)
        arrays |= {f.name: cast_typed(infos.get(f.name), f.type, len(rows)) for f in plan.info_fields}
    places = ranges(moves["place"].astype(np.int64), moves["rows"])
    return places, rows, pa.record_batch(list(arrays.values()), schema=_batch_schema(plan)), wide


def write_file(task: tuple[Location, FilePlan], *, plain_encodings: bool = False) -> tuple[str, int]:
    """Writes one file, and returns its path under the root and its size. Running it again writes the same file."""
    root, plan = task
    content = _CompactedFile(plan)
    for number in plan.chunks:
        content.read(number)
    return _write(root, content, plain_encodings)


def _write(root: Location, content: _CompactedFile, plain_encodings: bool) -> tuple[str, int]:
    buffers = encode_file(content, plain_encodings=plain_encodings)
    with store.writing(root):
        store.put(root / content.plan.target, buffers)
    return content.plan.target, sum(map(len, buffers))


def _only(array: pa.Array, kept: Array) -> pa.Array:
    """The array with nulls in the rows that are not kept."""
    return pc.if_else(kept, array, pa.scalar(None, array.type))
