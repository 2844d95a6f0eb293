"""Reading a few steps of one trajectory at a time, so that a long one is never held whole."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.common.trees import map_tree
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.described import Meaning, ReadColumns, describe_sources, join_values
from rlrecord.dataset.memo import identity_of
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.format.decode import decode_column
from rlrecord.format.layout import NOTES_PREFIX
from rlrecord.storage.cache import BoundedCache
from rlrecord.viewer.values import all_masked, holds_numbers

#: What some rows of a file hold, by what the file says of them.
ReadRows = Callable[[Meaning, ReadColumns], Any]

#: The columns that were read last, by whether they have large tensors. Two games can play side by side from those.
_columns = {
    True: BoundedCache[dict[str, pa.Array]](100 * 2**20),
    False: BoundedCache[dict[str, pa.Array]](24 * 2**20),
}
_LARGE_ROW_BYTES = 2**10
_reading = threading.Lock()


class StepReader:
    """The steps of the trajectory with this number in a scan's index, by their positions.

    Attributes:
        files: What each of the files with its steps says of them.
        samples: The position of one step for each way in which its steps are laid out and described.
    """

    def __init__(self, scan: Scan, index: Trajectories, number: int) -> None:
        self.length = int(index.length[number])
        self._chunk_of, self._row_of = index.locate(np.full(self.length, number), np.arange(self.length))
        self._chunks = {number: index.chunks[number] for number in np.unique(self._chunk_of).tolist()}
        meanings = describe_sources(scan, self._chunks.values())
        self._files = {number: meanings[id(chunk.source)] for number, chunk in self._chunks.items()}
        self._identities = {number: identity_of(chunk) for number, chunk in self._chunks.items()}
        self.files = list(meanings.values())
        self.footers = list({id(chunk.footer): chunk.footer for chunk in self._chunks.values()}.values())
        self.samples = self._unlike_steps()

    def has(self, key: str) -> bool:
        """Whether any of its files has this top-level column."""
        return any(column.path[0] == key for file in self.files for column in file.columns.values())

    def shares(self, positions: Array) -> Iterator[tuple[Meaning, ReadColumns, int]]:
        """For each run of these positions that lies in one chunk: its file, what reads its rows, and how many."""
        chunks = self._chunk_of[positions]
        for share in np.split(positions, run_bounds(chunks)[1:-1]):
            number = int(self._chunk_of[share[0]])
            yield self._files[number], partial(self._read, number, self._row_of[share]), len(share)

    def read(self, read_rows: ReadRows, positions: Array, noun: str) -> Any:
        """Nested arrays with a row for each position. Raises `QueryError` if the files' shapes differ."""
        by_chunk = np.argsort(self._chunk_of[positions], kind="stable")
        values = [read_rows(file, read_columns) for file, read_columns, _ in self.shares(positions[by_chunk])]
        if len(values) == 1:
            return values[0]
        in_order = np.argsort(by_chunk)
        return map_tree(lambda rows: rows[in_order], join_values(values, [self.files[0].policy_id] * len(values), noun))

    def scalars(self, name: str) -> Array | None:
        """A column with one number for each step, masked where a step has none. None if no step has."""
        if not any(name in footer.columns for footer in self.footers):
            return None
        by_chunk, pieces = np.argsort(self._chunk_of, kind="stable"), []
        for _, read_columns, count in self.shares(by_chunk):
            rows = read_columns([name]).get(name)
            is_scalar = rows is not None and holds_numbers(rows) and rows.size == count
            pieces.append(rows.reshape(count) if rows is not None and is_scalar else all_masked(count, bool))
        joined = tables.concatenate(pieces)[np.argsort(by_chunk)]
        return None if np.ma.getmaskarray(joined).all() else joined

    def _unlike_steps(self) -> Array:
        looks = {id(file): repr((file.policy, file.columns)) for file in self.files}
        positions: dict[tuple[str, str], int] = {}
        by_chunk = np.argsort(self._chunk_of, kind="stable")
        for share in np.split(by_chunk, run_bounds(self._chunk_of[by_chunk])[1:-1]):
            number = self._chunk_of[share[0]]
            chunk, file = self._chunks[number], self._files[number]
            parts = chunk.part_of_rows()[self._row_of[share]] if len(chunk.footer.layouts) > 1 else [0]
            for part, first in zip(*np.unique(parts, return_index=True), strict=True):
                leaves = chunk.footer.layouts[chunk.all_entries[part].layout].leaves
                positions.setdefault((looks[id(file)], repr(leaves)), share[first])
        return np.sort(list(positions.values()))

    def _read(self, number: int, rows: Array, names: list[str]) -> dict[str, Array]:
        """As `Chunk.numpy`, but it decodes only these rows."""
        chunk, decoded = self._chunks[number], {}
        for name in filter(chunk.footer.columns.__contains__, names):
            stored = _stored(chunk, self._identities[number], name)
            taken = {key: array.take(rows) for key, array in stored.items()}
            decoded[name] = decode_column(taken, chunk.footer.columns[name])
        return decoded


def _stored(chunk: Chunk, identity: Any, name: str) -> dict[str, pa.Array]:
    """A column of a chunk, with its notes."""
    cache = _columns[chunk.footer.columns[name].row_bytes >= _LARGE_ROW_BYTES]
    if (arrays := cache.get((identity, name))) is None:
        # The page asks for many frames at once, and each thread would decode their row group for itself.
        with _reading:
            arrays = cache.get((identity, name)) or chunk.arrow([name, NOTES_PREFIX + name])
            cache.put((identity, name), arrays, sum(array.nbytes for array in arrays.values()))
    return arrays
