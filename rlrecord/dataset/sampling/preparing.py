"""Prepares a shard that is too large to hold decoded for an exact shuffle, in one pass over its row groups.

With its wide columns compressed the shard may fit in memory after all. Otherwise it goes into `Buckets`.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Iterator

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.sampling.buckets import Buckets
from rlrecord.dataset.sampling.buffer import PADDING_ROW, ShuffleBuffer
from rlrecord.dataset.sampling.compression import Compressor
from rlrecord.dataset.sampling.loader import Loader
from rlrecord.dataset.sampling.prefetch import ahead
from rlrecord.dataset.sampling.scratch import ScratchFile
from rlrecord.dataset.sampling.units import SequenceUnits, StepUnits

#: The share of the budget for a bucket. A stream holds two in its buffer, and two more while it loads.
_BUCKET_SHARE = 1 / 12
#: The share of the budget for rows that wait to be written. The larger it is, the fewer extents a bucket has.
_HELD_SHARE = 1 / 6
#: However small the budget, buckets are no smaller than this or than a row group, whose decoding needs more anyway.
_LEAST_BYTES = 8 * 2**20
#: What a row takes in numbers that say where it is, while it waits or is loaded.
_PLACE_BYTES = 16
#: A budget of this many decoded row groups has room to decode the next while one is put away.
_OVERLAPPING_GROUPS = 12
#: The seconds before progress is first shown, and between its updates: on a terminal, and in a log.
_TERMINAL_SECONDS, _LOG_SECONDS = 1.0, 30.0


class Preparation:
    """Reads a shard for one of the two ways of holding it."""

    def __init__(self, loader: Loader, units: StepUnits | SequenceUnits, budget: int, prefetch: int) -> None:
        self._loader, self._units, self._budget = loader, units, budget
        self._rows = int(units.group_rows.sum())
        self._overlaps = bool(prefetch) and _OVERLAPPING_GROUPS * loader.chunk_bytes <= budget
        self.compressor = Compressor(loader)

    def in_buffer(self, room: int) -> ShuffleBuffer | None:
        """The shard's rows, one unit after the other. None as soon as they are on course to take more than `room`."""
        room -= self._rows * self.compressor.fixed_bytes
        if not self.compressor or room <= 0:
            return None
        buffer, done, used = ShuffleBuffer(self.compressor.examples, self._rows), 0, 0
        with contextlib.closing(self._compressed_rows()) as chunks:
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
        least = min(self._loader.chunk_bytes, _LEAST_BYTES)
        bucket_bytes, held_bytes = (int(max(self._budget * share, least)) for share in (_BUCKET_SHARE, _HELD_SHARE))
        # Buckets are sized as if nothing compressed, since frames later in the run may not.
        loaded_bytes = self._loader.probe.row_bytes + int(numbering_bytes) + _PLACE_BYTES
        count = -(-self._rows // max(bucket_bytes // loaded_bytes, 1))
        held_rows = min(max(held_bytes // (self.compressor.fixed_bytes + _PLACE_BYTES), 1), self._rows)
        file = ScratchFile(folder)
        try:
            buckets = Buckets(file, self.compressor.examples, self._units.length, self._rows, count, held_rows, rng)
            held = 0
            with contextlib.closing(self._compressed_rows()) as chunks:
                for places, arrays, size in chunks:
                    if held >= held_bytes:
                        buckets.flush()
                        held = 0
                    buckets.add(places, arrays)
                    held += size + len(places) * self.compressor.fixed_bytes if self.compressor else 0
                    del arrays
            buckets.finish()
        except BaseException:
            file.close()  # A traceback that is kept, as a notebook keeps one, would otherwise keep the disk full.
            raise
        return buckets

    def _compressed_rows(self) -> Generator[tuple[Array, dict[str, Array], int], None, None]:
        """Each chunk's rows: their places among the shard's, and what `Compressor.compress` makes of them."""
        chunks = ahead(self._loader.read_all(self._units.sections(self._budget)), int(self._overlaps))
        with contextlib.closing(chunks), _progress(self._rows) as advance:
            for places, arrays in chunks:
                arrays, size = self.compressor.compress(arrays)
                yield places, arrays, size
                del arrays
                advance(len(places))
        self.compressor.forget()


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
