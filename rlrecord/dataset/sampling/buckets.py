"""A shard's units in random buckets of a scratch file, each of which is small enough to be loaded whole.

Every unit is as likely to be in one bucket as in any other, wherever it was written. So a stream of buckets through a
shuffle buffer gives a uniformly random order, where a stream of row groups only mixes those that the buffer holds.

Rows arrive in the order of the scan and wait in a table. When that is full, each bucket's rows go to the end of the
file as an *extent*, which also tells where that bucket's previous extent is. Memory therefore holds one place for each
bucket, and none for each extent.
"""

import itertools
import pickle
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.dataset.sampling.buffer import masked_rows, with_masked_rows
from rlrecord.dataset.sampling.loader import LoadedRows
from rlrecord.dataset.scratch import ScratchFile
from rlrecord.dataset.trajectories.fragments import run_bounds

#: An extent begins with its number of rows, their size as stored, and the offset and size of the extent before. Its
#: rows follow as structs, which are compressed if that size is less than theirs, and then the pickle of their objects.
_HEAD = struct.Struct("4q")
#: Compressing pays if it leaves less than this share, as it does where each `new_obs` lies beside the same `obs`.
_COMPRESSED_SHARE = 0.7
_LZ4 = pa.Codec("lz4_raw")
#: A bucket's rows beyond this size make more extents, so that copies on their way stay small and in the cache.
_EXTENT_BYTES = 2**20

#: A chunk's rows: their places in the shard, their columns, and their memory besides a fixed size for each.
SizedRows = tuple[Array, dict[str, Array], int]


class _Table(NamedTuple):
    """Rows: a struct for each, and an array for each column of objects."""

    records: Array
    objects: dict[str, Array]


class Buckets:
    """Takes all of a shard's rows through `fill`, and then gives any bucket through `read`.

    Args:
        examples: For each column, an array with its dtype and the shape of its rows.
        lengths: The rows in each unit, or None for steps.
        rows, bucket_rows: How many rows the shard has, and about how many a bucket may have.

    Attributes:
        group_rows: The rows in each bucket.
    """

    def __init__(
        self,
        file: ScratchFile,
        examples: Mapping[str, Array],
        lengths: Array | None,
        rows: int,
        bucket_rows: int,
        rng: np.random.Generator,
    ) -> None:
        self._file, self._rng, self._rows = file, rng, rows
        self._sequences = None if lengths is None else _DealtSequences(lengths, bucket_rows, rng)
        count = -(-rows // bucket_rows) if self._sequences is None else len(self._sequences)
        self.group_rows = np.zeros(count, np.int64)
        #: The offset and size of each bucket's last extent.
        self._last = [(0, 0)] * count
        self._examples = examples
        self._fields = {n: f"f{i}" for i, (n, rows) in enumerate(examples.items()) if not rows.dtype.hasobject}
        fields = [(field, examples[name].dtype, examples[name].shape[1:]) for name, field in self._fields.items()]
        fields += [("missing", np.dtype(bool), (len(examples),))]
        fields += [] if lengths is None else [("place", np.dtype(np.int64), ())]
        self._record = np.dtype(fields, align=True)

    def fill(self, chunks: Iterable[SizedRows], row_bytes: int, table_bytes: int) -> None:
        """Write the shard, or raise `NoRoomError` as soon as it is on course not to fit.

        Args:
            row_bytes, table_bytes: The fixed size of a row that waits, and how much may wait.
        """
        self._file.check_room(self._record.itemsize * self._rows)
        table = self._table(min(-(-table_bytes // row_bytes), self._rows))
        buckets = np.empty(len(table.records), np.min_scalar_type(len(self.group_rows)))
        held, room = 0, table_bytes
        for places, arrays, size in chunks:
            each, done = row_bytes + size // len(places), 0
            while done < len(places):
                count = min(len(places) - done, -(-room // each))
                given, rows = slice(done, done + count), slice(held, held + count)
                buckets[rows] = self._put(table, rows, places[given], {n: array[given] for n, array in arrays.items()})
                done, held, room = done + count, held + count, room - count * each
                if room <= 0:
                    self._write(table, buckets[:held])
                    self._file.check_room(self._file.size * self._rows // int(self.group_rows.sum()))
                    held, room = 0, table_bytes
                    # Arrow's threads are slow to reuse what this one has freed, so several chunks' worth piles up.
                    pa.default_memory_pool().release_unused()
            del arrays
        self._write(table, buckets[:held])

    def read(self, bucket: int) -> tuple[Array | None, list[LoadedRows]]:
        """The rows in each of a bucket's units, or None for steps, and its rows with their places among those."""
        end = int(self.group_rows[bucket])
        # Tables of one size reuse each other's memory. Others leave gaps, which the C library does not give back.
        table = self._table(int(self.group_rows.max()))
        records, objects = table.records[:end], {name: column[:end] for name, column in table.objects.items()}
        structs, width = records.view(np.uint8), self._record.itemsize
        for count, rows, pickled in self._extents(bucket):
            start = end - count
            structs[start * width : end * width] = np.frombuffer(rows, np.uint8)
            for column, items in zip(objects.values(), pickle.loads(pickled), strict=True):
                column[start:end] = np.fromiter(items, object, len(items)).reshape(count, *column.shape[1:])
            end = start
        arrays = objects | {name: records[field] for name, field in self._fields.items()}
        if records["missing"].any():
            arrays = {n: with_masked_rows(arrays[n], records["missing"][:, i]) for i, n in enumerate(self._examples)}
        if self._sequences is None:
            return None, [(np.arange(len(records)), arrays)]
        return self._sequences.lengths_in(bucket), [(records["place"], arrays)]

    def _put(self, table: _Table, rows: slice, places: Array, arrays: Mapping[str, Array]) -> Array:
        """Copy steps to these rows of a table, and return their buckets."""
        records = table.records[rows]
        records["missing"] = False
        for number, name in enumerate(self._examples):
            column = records[self._fields[name]] if name in self._fields else table.objects[name][rows]
            column[...] = np.asarray(arrays[name])
            if (missing := masked_rows(arrays[name])) is not None:
                records["missing"][:, number] = missing
        if self._sequences is None:
            # One float for each step, so that its bucket does not depend on where a table ends.
            return (self._rng.random(len(places)) * len(self.group_rows)).astype(np.int64)
        buckets, records["place"] = self._sequences.locate(places)
        return buckets

    def _write(self, table: _Table, buckets: Array) -> None:
        """Append the table's first rows to these buckets, and let go of their objects."""
        order = np.argsort(buckets, kind="stable")
        structs = table.records.view(np.uint8).reshape(len(table.records), -1)
        most = max(_EXTENT_BYTES // self._record.itemsize, 1)
        shrinks = True  # Until one of the table's extents does not.
        for start, stop in itertools.pairwise(run_bounds(buckets[order]).tolist()):
            bucket = int(buckets[order[start]])
            self.group_rows[bucket] += stop - start
            for first in range(start, stop, most):
                rows = order[first : min(first + most, stop)]
                stored = structs.take(rows, 0).reshape(-1)
                if shrinks:
                    compressed = np.frombuffer(_LZ4.compress(stored), np.uint8)
                    shrinks = len(compressed) < _COMPRESSED_SHARE * len(stored)
                    stored = compressed if shrinks else stored
                objects = pickle.dumps([column[rows].ravel().tolist() for column in table.objects.values()], protocol=5)
                extent = b"".join([_HEAD.pack(len(rows), len(stored), *self._last[bucket]), stored.data, objects])
                self._last[bucket] = self._file.append(extent), len(extent)
        for column in table.objects.values():
            column[: len(buckets)] = None

    def _extents(self, bucket: int) -> Iterator[tuple[int, memoryview, memoryview]]:
        """For each of a bucket's extents, from the last to the first: its number of rows, structs and pickle."""
        offset, size = self._last[bucket]
        while size:
            extent = memoryview(self._file.read(offset, size))
            count, stored, offset, size = _HEAD.unpack_from(extent)
            rows, whole = extent[_HEAD.size : _HEAD.size + stored], count * self._record.itemsize
            yield count, rows if stored == whole else _LZ4.decompress(rows, whole), extent[_HEAD.size + stored :]

    def _table(self, rows: int) -> _Table:
        objects = {
            n: np.empty((rows, *like.shape[1:]), object) for n, like in self._examples.items() if n not in self._fields
        }
        return _Table(np.empty(rows, self._record), objects)


class _DealtSequences:
    """Windows or trajectories in a random order, cut into buckets of up to about `bucket_rows` rows."""

    def __init__(self, lengths: Array, bucket_rows: int, rng: np.random.Generator) -> None:
        order = rng.permutation(len(lengths))
        self._lengths = lengths[order]
        before = np.cumsum(self._lengths) - self._lengths
        # A bucket has the units that begin within so many rows, which leaves room for the last to reach beyond those.
        self._bounds = run_bounds(before // max(bucket_rows - int(lengths.max()), bucket_rows // 2, 1))
        buckets = np.repeat(np.arange(len(self), dtype=np.min_scalar_type(len(self))), np.diff(self._bounds))
        #: By unit: where its rows end among the shard's, its bucket, and what takes a place there to one in the bucket.
        self._ends = np.cumsum(lengths)
        self._buckets, self._shifts = np.empty_like(buckets), np.empty_like(before)
        self._buckets[order] = buckets
        self._shifts[order] = before - before[self._bounds[:-1]][buckets]
        self._shifts -= self._ends - lengths

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def locate(self, places: Array) -> tuple[Array, Array]:
        """The bucket of the rows with these places in the shard, and their places in it."""
        units = np.searchsorted(self._ends, places, "right")
        return self._buckets[units], places + self._shifts[units]

    def lengths_in(self, bucket: int) -> Array:
        return self._lengths[self._bounds[bucket] : self._bounds[bucket + 1]]
