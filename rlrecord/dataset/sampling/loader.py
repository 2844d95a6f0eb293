"""Reads any of a scan's rows for a sampler, and tells how much memory they take."""

import abc
import itertools
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.sampling.buffer import as_slice
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.errors import ConfigError
from rlrecord.format.columns import Column
from rlrecord.format.decode import missing_rows

#: Given a chunk and its chosen columns, returns more columns, or ones to replace those. It must be
#: picklable. It may run on another thread, and more than once for a chunk.
Derive = Callable[[Chunk, dict[str, Array]], Mapping[str, Array]]
#: Some of the rows that were asked for: their places among those, and their columns.
LoadedRows = tuple[Array, dict[str, Array]]


class RowProbe(NamedTuple):
    """For each column an array without rows, and the bytes of a decoded row, which for objects are an estimate."""

    examples: dict[str, Array]
    row_bytes: int


class ChunkLoader(abc.ABC):
    """Gives any of some numbered rows, which it can only make a chunk at a time.

    Attributes:
        starts: The first row of each chunk, and last the number of rows.
        follows, lead: The columns that mostly repeat another, as `new_obs` does `obs`, and from how many rows on.
    """

    starts: Array
    follows: Mapping[str, str] = MappingProxyType({})
    lead = 1

    @cached_property
    @abc.abstractmethod
    def probe(self) -> RowProbe:
        """What its rows are like."""

    @abc.abstractmethod
    def rows_of(self, number: int, kept: Array | slice) -> dict[str, Array]:
        """These rows of the chunk with this number, counted from its first. They may be read-only."""

    def read(self, rows: Array) -> Iterator[LoadedRows]:
        """These rows, one chunk at a time. Where windows overlap, a row is asked for more than once."""
        return self._read(self._by_chunk(rows, np.arange(len(rows))))

    def read_all(self, by_chunk: Iterable[tuple[Array, Array]], skip: int = 0) -> Generator[LoadedRows, None, None]:
        """The rows that a shard's `by_chunk` gives, with their places in the shard, but for the first `skip` chunks."""
        wanted = itertools.chain.from_iterable(itertools.starmap(self._by_chunk, by_chunk))
        yield from self._read(itertools.islice(wanted, skip, None))

    @property
    def chunk_rows(self) -> int:
        """The rows of the largest chunk."""
        return int(np.diff(self.starts).max())

    @property
    def chunk_bytes(self) -> int:
        """The memory of the largest chunk, once it is decoded."""
        return self.chunk_rows * self.probe.row_bytes

    def _by_chunk(self, rows: Array, places: Array) -> Iterator[tuple[int, Array | slice, Array]]:
        """For each chunk with any of these rows: its number, which of its rows they are, and their places."""
        order = np.argsort(rows, kind="stable")
        ordered = rows[order]
        bounds = np.searchsorted(ordered, self.starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            first, end = bounds[number : number + 2]
            yield number, as_slice(ordered[first:end] - self.starts[number]), places[order[first:end]]

    def _read(self, wanted: Iterable[tuple[int, Array | slice, Array]]) -> Iterator[LoadedRows]:
        for number, kept, places in wanted:
            yield places, self.rows_of(number, kept)


class Loader(ChunkLoader):
    """Decodes the chosen columns of any rows, which are numbered through the whole scan, in its order.

    Args:
        columns: The dtypes and shapes to give them, by default those that fit all the scan's files.
    """

    def __init__(
        self, scan: Scan, names: Sequence[str], derive: Derive | None, columns: Mapping[str, Column] | None = None
    ) -> None:
        columns = tables.common_columns(scan, names) if columns is None else columns
        self.columns = {name: column for name, column in columns.items() if name in names}
        self.follows = {name: column.follows for name, column in self.columns.items() if column.follows}
        self._chunks = scan.filled_chunks
        self.starts = np.cumsum([0, *(chunk.rows for chunk in self._chunks)])
        self._names = names
        self._derive = derive

    def rows_of(self, number: int, kept: Array | slice) -> dict[str, Array]:
        arrays = self.whole(number)
        if not isinstance(kept, slice):
            return {name: array[kept] for name, array in arrays.items()}
        if kept.stop - kept.start == self._chunks[number].rows:
            return arrays
        return {name: array[kept].copy() for name, array in arrays.items()}  # A view would keep the whole chunk.

    @cached_property
    def probe(self) -> RowProbe:
        """What decoded rows are like. If the footers cannot tell, the first and the last chunk are decoded."""
        columns = self.columns.values()
        is_plain = not any(column.holds_objects or column.is_ragged for column in columns)
        if is_plain and self._derive is None and len(columns) == len(self._names):
            examples = {column.name: np.asarray(missing_rows(column, 0)) for column in columns}
            return RowProbe(examples, sum(map(row_bytes, examples.values())))
        # Infos tend to grow during a run, and may begin late.
        size = 0
        for number in {0, len(self._chunks) - 1}:
            arrays = self.whole(number)
            size = max(size, sum(map(row_bytes, arrays.values())))
        return RowProbe({name: np.empty((0, *array.shape[1:]), array.dtype) for name, array in arrays.items()}, size)

    def whole(self, number: int) -> dict[str, Array]:
        """All the rows of the chunk with this number."""
        chunk = self._chunks[number]
        arrays = tables.chunk_arrays(chunk, self.columns, self._names)
        if self._derive is not None:
            for name, array in self._derive(chunk, dict(arrays)).items():
                if len(array) != chunk.rows:
                    raise ConfigError(f"derive gave {len(array)} rows of {name!r}; expected the chunk's {chunk.rows}.")
                arrays[name] = array
        return arrays


def row_bytes(array: Array) -> int:
    """The memory of one of a column's rows. For objects it is an estimate."""
    size: int = array.dtype.itemsize * math.prod(array.shape[1:])
    if array.dtype == object and len(array):
        # Every row counts, since most of the bytes may be in the few that end an episode.
        size += sum(map(_object_bytes, array.flat)) // len(array)
    return size


def _object_bytes(value: Any) -> int:
    """The memory of an object with all that it contains."""
    size = sys.getsizeof(value)
    if isinstance(value, np.ndarray):
        size += 0 if value.flags.owndata else value.nbytes
        return size + (sum(map(_object_bytes, value.flat)) if value.dtype == object else 0)
    if isinstance(value, dict):
        return size + sum(map(_object_bytes, value.values()))
    return size + (sum(map(_object_bytes, value)) if isinstance(value, list | tuple | set | frozenset) else 0)
