"""A shard's units in random buckets of a scratch file, each of which is small enough to be loaded whole.

Every unit is as likely to be in one bucket as in any other, wherever it was written. So a stream of buckets through a
shuffle buffer gives a uniformly random order, where a stream of row groups only mixes those that the buffer holds.

Rows arrive in the order of the scan and are held until they fill their share of the budget. Then each bucket's rows go
to the end of the file as one *extent*, which also tells where that bucket's previous extent is. Memory therefore holds
one place for each bucket, and none for each extent.
"""

import itertools
import pickle
import struct
from collections.abc import Iterator, Mapping

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.sampling.buffer import masked_rows, with_masked_rows
from rlrecord.dataset.sampling.loader import LoadedRows
from rlrecord.dataset.sampling.scratch import ScratchFile
from rlrecord.dataset.trajectories.fragments import run_bounds

#: An extent begins with its number of rows, and the offset and size of the one before. Its rows follow as structs, and
#: then the pickle of their objects.
_HEAD = struct.Struct("3q")


class Buckets:
    """Takes all of a shard's rows through `add` and `flush`, and then gives any bucket through `read`.

    Args:
        examples: For each column, an array with its dtype and the shape of its rows.
        lengths: The rows in each unit, or None for steps.
        rows, count: How many rows the shard has, and how many buckets they should make.
        held_rows: The most rows that wait to be written.

    Attributes:
        group_rows: The rows in each bucket so far.
    """

    def __init__(
        self,
        file: ScratchFile,
        examples: Mapping[str, Array],
        lengths: Array | None,
        rows: int,
        count: int,
        held_rows: int,
        rng: np.random.Generator,
    ) -> None:
        self._file, self._rng, self._rows = file, rng, rows
        self._sequences = None if lengths is None else _DealtSequences(lengths, count, rng)
        count = count if self._sequences is None else len(self._sequences)
        self.group_rows = np.zeros(count, np.int64)
        #: The offset and size of each bucket's last extent.
        self._last = [(0, 0)] * count
        self._examples = examples
        self._fields = {n: f"f{i}" for i, (n, rows) in enumerate(examples.items()) if not rows.dtype.hasobject}
        fields = [(field, examples[name].dtype, examples[name].shape[1:]) for name, field in self._fields.items()]
        fields += [("missing", np.dtype(bool), (len(examples),))]
        fields += [] if lengths is None else [("place", np.dtype(np.int64), ())]
        self._record = np.dtype(fields, align=True)
        self._held_records, self._held_objects = self._table(held_rows)
        self._held_buckets = np.empty(held_rows, np.min_scalar_type(count))
        self._held = 0

    def add(self, places: Array, arrays: Mapping[str, Array]) -> None:
        """Take rows, given their places among those of all the shard's units, end to end."""
        done = 0
        while done < len(places):
            if self._held == len(self._held_buckets):
                self.flush()
            count = min(len(places) - done, len(self._held_buckets) - self._held)
            given, held = slice(done, done + count), slice(self._held, self._held + count)
            records = self._held_records[held]
            if self._sequences is None:
                # One float for each step, so that its bucket does not depend on when rows were flushed.
                self._held_buckets[held] = self._rng.random(count) * len(self.group_rows)
            else:
                self._held_buckets[held], records["place"] = self._sequences.locate(places[given])
            records["missing"] = False
            for number, name in enumerate(self._examples):
                rows = arrays[name][given]
                column = records[self._fields[name]] if name in self._fields else self._held_objects[name][held]
                column[...] = np.asarray(rows)
                if (missing := masked_rows(rows)) is not None:
                    records["missing"][:, number] = missing
            done, self._held = done + count, self._held + count

    def flush(self) -> None:
        """Write the rows that are held. It first checks that there is room for all that are still to come."""
        if written := int(self.group_rows.sum()):
            self._file.check_room(self._file.size * self._rows // written)
        else:
            self._file.check_room(self._record.itemsize * self._rows)
        buckets = self._held_buckets[: self._held]
        order = np.argsort(buckets, kind="stable")
        structs = self._held_records.view(np.uint8).reshape(len(self._held_records), -1)
        for start, stop in itertools.pairwise(run_bounds(buckets[order]).tolist()):
            rows, offset = order[start:stop], self._file.size
            bucket = int(buckets[rows[0]])
            objects = [column[rows].tolist() for column in self._held_objects.values()]
            head = _HEAD.pack(len(rows), *self._last[bucket])
            self._file.append(head, structs.take(rows, 0).reshape(-1), pickle.dumps(objects, pickle.HIGHEST_PROTOCOL))
            self._last[bucket] = offset, self._file.size - offset
            self.group_rows[bucket] += len(rows)
        for column in self._held_objects.values():
            column[: self._held] = None
        self._held = 0

    def finish(self) -> None:
        """Write the last rows, and give up the memory in which rows waited."""
        self.flush()
        del self._held_records, self._held_objects, self._held_buckets

    def read(self, bucket: int) -> tuple[Array | None, list[LoadedRows]]:
        """The rows in each of a bucket's units, or None for steps, and its rows with their places among those."""
        end = int(self.group_rows[bucket])
        records, objects = self._table(end)
        structs, width = records.view(np.uint8), self._record.itemsize
        for count, extent in self._extents(bucket):
            start = end - count
            structs[start * width : end * width] = extent[: count * width]
            for column, items in zip(objects.values(), pickle.loads(extent[count * width :]), strict=True):
                column[start:end] = np.fromiter(items, object, count)
            end = start
        arrays = objects | {name: records[field] for name, field in self._fields.items()}
        if records["missing"].any():
            arrays = {n: with_masked_rows(arrays[n], records["missing"][:, i]) for i, n in enumerate(self._examples)}
        if self._sequences is None:
            return None, [(np.arange(len(records)), arrays)]
        return self._sequences.lengths_in(bucket), [(records["place"], arrays)]

    def _extents(self, bucket: int) -> Iterator[tuple[int, memoryview]]:
        """The number of rows and the contents of each of a bucket's extents, from the last to the first."""
        offset, size = self._last[bucket]
        while size:
            extent = memoryview(self._file.read(offset, size))
            count, offset, size = _HEAD.unpack_from(extent)
            yield count, extent[_HEAD.size :]

    def _table(self, rows: int) -> tuple[Array, dict[str, Array]]:
        """Room for rows: a struct for each, and an array for each column of objects."""
        objects = {name: np.empty(rows, object) for name in self._examples if name not in self._fields}
        return np.empty(rows, self._record), objects


class _DealtSequences:
    """Windows or trajectories in a random order, cut into at most `count` buckets of about equally many rows."""

    def __init__(self, lengths: Array, count: int, rng: np.random.Generator) -> None:
        order = rng.permutation(len(lengths))
        self._lengths = lengths[order]
        before = np.cumsum(self._lengths) - self._lengths
        self._bounds = run_bounds(before // -(-int(lengths.sum()) // count))
        buckets = np.repeat(np.arange(len(self), dtype=np.min_scalar_type(count)), np.diff(self._bounds))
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
