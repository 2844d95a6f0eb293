"""Prepares a shard that is too large to hold decoded for an exact shuffle, in one pass over its row groups.

With its wide columns compressed the shard may fit in memory after all. Otherwise it goes into `Buckets`.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Iterator

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.dataset.sampling.buckets import Buckets, SizedRows
from rlrecord.dataset.sampling.buffer import PADDING_ROW, ShuffleBuffer
from rlrecord.dataset.sampling.compression import Compressor
from rlrecord.dataset.sampling.loader import ChunkLoader, LoadedRows
from rlrecord.dataset.sampling.prefetch import ahead
from rlrecord.dataset.sampling.units import SequenceUnits, StepUnits
from rlrecord.dataset.scratch import ScratchFile

#: The share of the budget for a bucket. A stream holds two in its buffer, and two more while it loads.
_BUCKET_SHARE = 1 / 12
#: The share of the budget for the table in which rows wait. The larger it is, the fewer extents a bucket has.
_TABLE_SHARE = 1 / 8
#: However small the budget, buckets are no smaller than this or than a row group, whose decoding needs more anyway.
_LEAST_BYTES = 8 * 2**20
#: What a row takes in numbers that say where it is, while it waits or is loaded.
_PLACE_BYTES = 16
#: A budget of this many decoded chunks has room to decode the next while one is put away: in a buffer, which should
#: have most of the budget, and in buckets.
_OVERLAPPING_BUFFER, _OVERLAPPING_BUCKETS = 12, 4
#: What the numbers of a window or a trajectory take in all: in the index, among the units, and to find its bucket.
_UNIT_BYTES = 128
#: The seconds before progress is first shown, and between its updates: on a terminal, and in a log.
_TERMINAL_SECONDS, _LOG_SECONDS = 1.0, 30.0


class Preparation:
    """Reads a shard for one of the two ways of holding it."""

    def __init__(self, loader: ChunkLoader, units: StepUnits | SequenceUnits, budget: int, prefetch: int) -> None:
        self._loader, self._units, self._budget = loader, units, budget
        self._rows = int(units.group_rows.sum())
        self._has_threads = bool(prefetch)
        #: The shard's first chunk, from when the compressor has tried it until a pass begins with it.
        self._tried: list[LoadedRows] = []
        self.compressor = Compressor(loader, self._try_first_chunk)

    def in_buffer(self, room: int) -> ShuffleBuffer | None:
        """The shard's rows, one unit after the other. None as soon as they are on course to take more than `room`."""
        room -= self._rows * self.compressor.fixed_bytes
        if not self.compressor or room <= 0:
            return None
        buffer, done, used = ShuffleBuffer(self.compressor.examples, self._rows), 0, 0
        with contextlib.closing(self._compressed_rows(_OVERLAPPING_BUFFER, 1)) as chunks:
            for places, arrays, size in chunks:
                done, used = done + len(places), used + size
                if used * self._rows > room * done:
                    return None
                buffer.put(PADDING_ROW + 1 + places, arrays)
                del arrays
        return buffer

    def in_buckets(self, folder: str | None, numbering_bytes: float, rng: np.random.Generator) -> Buckets:
        """Raises `NoRoomError` if the folder cannot take the shard.

        Args:
            numbering_bytes: What a stream takes for each row besides its columns, which is much for padded windows.
        """
        # Up to a point, the numbers of many short units take their memory from the buckets.
        numbers = 0 if self._units.length is None else _UNIT_BYTES * len(self._units)
        room, least = max(self._budget - numbers, self._budget // 2), min(self._loader.chunk_bytes, _LEAST_BYTES)
        bucket_bytes, table_bytes = (int(max(room * share, least, 1)) for share in (_BUCKET_SHARE, _TABLE_SHARE))
        # Buckets are sized as if nothing compressed, since frames later in the run may not.
        loaded_bytes = self._loader.probe.row_bytes + int(numbering_bytes) + _PLACE_BYTES
        bucket_rows = max(bucket_bytes // loaded_bytes, 1)
        release_memory()
        file = ScratchFile(folder)
        try:
            buckets = Buckets(file, self.compressor.examples, self._units.length, self._rows, bucket_rows, rng)
            row_bytes = self.compressor.fixed_bytes + _PLACE_BYTES
            # With a table's worth of chunks ahead, decoding goes on while a table is written.
            depth = max((table_bytes - numbers) // max(self._loader.chunk_bytes, 1), 1)
            with contextlib.closing(self._compressed_rows(_OVERLAPPING_BUCKETS, depth)) as chunks:
                buckets.fill(chunks, row_bytes, table_bytes)
        except BaseException:
            file.close()  # A traceback that is kept, as a notebook keeps one, would otherwise keep the disk full.
            raise
        return buckets

    def _compressed_rows(self, overlapping: int, depth: int) -> Generator[SizedRows, None, None]:
        """One pass over the shard, compressed. It decodes `depth` chunks ahead, if the budget has `overlapping`."""
        depth = depth if self._has_threads and overlapping * self._loader.chunk_bytes <= self._budget else 0
        try:
            with contextlib.closing(ahead(self._chunks(), depth)) as chunks, _progress(self._rows) as advance:
                for places, arrays in chunks:
                    arrays, size = self.compressor.compress(arrays)
                    yield places, arrays, size
                    del arrays
                    advance(len(places))
        finally:
            self.compressor.forget()

    def _try_first_chunk(self) -> dict[str, Array]:
        self._tried = [next(self._chunks())]
        return self._tried[0][1]

    def _chunks(self) -> Generator[LoadedRows, None, None]:
        tried, self._tried = self._tried, []
        skip = len(tried)
        if tried:
            yield tried.pop()
        yield from self._loader.read_all(self._units.by_chunk(), skip)


def release_memory() -> None:
    """Give back what one phase has freed. The next allocates on other threads, which would not reuse it."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()  # That is the C library's, which NumPy uses.


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """Tells standard error how far a long pass is. A log gets lines, since that is all that a remote learner has."""
    stream, done, width = sys.stderr, 0, 0
    is_terminal = stream is not None and stream.isatty()
    pause = _TERMINAL_SECONDS if is_terminal else _LOG_SECONDS
    shown = started = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, shown, width
        done += rows
        if stream is not None and (now := time.monotonic()) - shown >= pause:
            line = f"Preparing to shuffle: {done / total:.0%}, {(now - started) * (total - done) / done:,.0f} s left"
            shown, width = now, max(width, len(line))
            print(line.ljust(width), end="\r" if is_terminal else "\n", file=stream, flush=True)

    try:
        yield advance
    finally:
        if is_terminal and width:
            print(" " * width, end="\r", file=stream, flush=True)
