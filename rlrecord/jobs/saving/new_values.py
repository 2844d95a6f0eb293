"""The values that a transform changed: put aside in the draft by trajectory, and read back by chunk."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.dataset.trajectories.shelf import Shelf
from rlrecord.errors import ConfigError, ReadError
from rlrecord.format.codecs.base import LeafBuffers
from rlrecord.format.columns import Column
from rlrecord.format.layout import NOTES_PREFIX
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location

#: How much is gathered before it is divided among the chunks, and again before it is written as a file.
_GATHERED_BYTES = 4 * 2**20
#: The memory of the objects around one leaf's values, and of the place of each of its rows.
_LEAF_BYTES, _PLACE_BYTES = 400, 48
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class NewRows(NamedTuple):
    """Where some new values of one column of one chunk are: in an Arrow stream, each with its row in the row group."""

    file: Location
    start: int
    size: int
    rows: int


class NewValues:
    """Takes the new leaves of an index's trajectories in any order, and writes them by chunk into a folder."""

    def __init__(self, index: Trajectories, folder: Location) -> None:
        self._index, self._folder = index, folder
        #: For each column, the leaves that are not on the shelf yet, with the numbers of their trajectories.
        self._gathered: dict[Column, list[tuple[int, LeafBuffers]]] = {}
        self._gathered_bytes = 0
        self._shelf = Shelf[tuple[Column, pa.Buffer]]()

    def add(self, trajectory: int, column: Column, leaf: LeafBuffers) -> None:
        _, rows, buffers = leaf
        self._gathered.setdefault(column, []).append((trajectory, leaf))
        self._gathered_bytes += _LEAF_BYTES + _PLACE_BYTES * rows + sum(map(len, buffers))
        if self._gathered_bytes >= _GATHERED_BYTES:
            self._shelve()

    def write(self) -> dict[tuple[Any, str], list[NewRows]]:
        """Write all that was added, and say where it is, by each chunk's `key` and each column's name."""
        self._shelve()
        written: dict[tuple[Any, str], list[NewRows]] = {}
        files = (self._folder / f"{number}.arrows" for number in itertools.count())
        file, streams, size = next(files), [], 0
        for number, chunk in enumerate(self._index.chunks):
            for name, table in self._tables_of(number):
                streams.append(_stream(table))
                written.setdefault((chunk.key, name), []).append(NewRows(file, size, len(streams[-1]), len(table)))
                size += len(streams[-1])
            if streams and (size >= _GATHERED_BYTES or number == len(self._index.chunks) - 1):
                with store.writing(self._folder):
                    store.put(file, streams)
                file, streams, size = next(files), [], 0
        return written

    def close(self) -> None:
        self._shelf.close()

    def _shelve(self) -> None:
        index = self._index
        while self._gathered:
            column, gathered = self._gathered.popitem()
            numbers, leaves = zip(*gathered, strict=True)
            lengths = index.length[list(numbers)]
            places = index.scan_rows(np.array(numbers), np.zeros_like(lengths), lengths)
            order = np.argsort(places)
            chunks = np.searchsorted(index.chunk_starts, places[order], "right") - 1
            arrays = column.codec.assemble(column, list(leaves), None)
            table = pa.table([array.cast(column.arrow_type) for array in arrays], ["values", "notes"][: len(arrays)])
            for start, stop in itertools.pairwise(run_bounds(chunks).tolist()):
                number, taken = int(chunks[start]), order[start:stop]
                rows = _selected_rows(index.chunks[number])[places[taken] - index.chunk_starts[number]]
                self._shelf.put(number, (column, _stream(table.take(taken).append_column("row", [rows]), None)))
        self._gathered_bytes = 0

    def _tables_of(self, chunk: int) -> Iterator[tuple[str, pa.Table]]:
        """A chunk's new values, in a table for each column and type."""
        by_column: dict[Column, list[pa.Table]] = {}
        for column, stream in self._shelf.take(chunk):
            by_column.setdefault(column, []).append(pa.ipc.open_stream(stream).read_all())
        return ((column.name, pa.concat_tables(tables)) for column, tables in by_column.items())


def read_new_values(column: Column, places: Sequence[NewRows], chunk: Chunk) -> list[pa.Array]:
    """A column's selected rows, and their notes if it has any. A row without a new value has its old one."""
    tables = []
    for file, start, size, _ in places:
        with file.driver_errors(ReadError, "read", "Choose a destination that all nodes share."):
            stream = file.fs.cat_file(file.path, start=start, end=start + size)
        tables.append(pa.ipc.open_stream(stream).read_all().combine_chunks())
    by_kind = [[table[kind].chunk(0) for table in tables] for kind in tables[0].column_names[:-1]]
    rows = np.concatenate([table["row"].to_numpy() for table in tables])
    order = np.arange(len(rows), len(rows) + chunk.rows)
    order[np.searchsorted(_selected_rows(chunk), rows)] = np.arange(len(rows))
    if len(rows) < chunk.rows:
        for arrays, old in zip(by_kind, chunk.arrow([column.name, NOTES_PREFIX + column.name]).values(), strict=True):
            arrays.append(old)
    try:
        return [pa.concat_arrays([each.cast(column.arrow_type) for each in arrays]).take(order) for arrays in by_kind]
    except pa.ArrowInvalid as error:
        raise ConfigError(
            f"The transform left {column.name!r} as {column.dtype} in some trajectories, which cannot hold its values "
            f"in others ({error}). Give it one dtype in all."
        ) from error


def _selected_rows(chunk: Chunk) -> Array:
    """The row of its row group that each of a chunk's rows is."""
    mask = chunk.mask
    return (np.arange(chunk.rows) if mask is None else np.flatnonzero(mask)).astype(np.int32)


def _stream(table: pa.Table, options: pa.ipc.IpcWriteOptions | None = _COMPRESSED) -> pa.Buffer:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()
