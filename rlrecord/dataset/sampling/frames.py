"""Frame stacks from frames that are held once: steps hold only their frames' numbers, and a batch gathers them.

The frames of a scan are numbered chunk by chunk: first each row's `obs`, and then each row's `new_obs`.
"""

import contextlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.sampling.batcher import ShardBatcher, prefetched
from rlrecord.dataset.sampling.buffer import PADDING_ROW
from rlrecord.dataset.sampling.loader import ChunkLoader, Derive, Loader, RowProbe
from rlrecord.dataset.sampling.transitions import key_of, obs_leaf
from rlrecord.dataset.sampling.units import StepUnits, UnitGroup


class FrameLoader(ChunkLoader):
    """Has a row for each frame, under the names of the leaves of `obs`.

    Args:
        steps: Gives the leaves of `obs`, and for two `keys` the same leaves of `new_obs`.
        keys: `obs`, and perhaps `new_obs`. Each makes a chunk of each of the scan's.
    """

    def __init__(self, steps: Loader, keys: Sequence[str]) -> None:
        self._steps, self._keys = steps, keys
        self.starts = np.append(0, np.cumsum(np.repeat(np.diff(steps.starts), len(keys))))
        #: The scan's chunk that was last decoded, until its last key has been given.
        self._decoded: dict[int, dict[str, Array]] = {}

    @cached_property
    def probe(self) -> RowProbe:
        examples, size = self._steps.probe
        return RowProbe({n: rows for n, rows in examples.items() if key_of(n) == "obs"}, size // len(self._keys))

    def rows_of(self, number: int, kept: Array | slice) -> dict[str, Array]:
        chunk, key = divmod(number, len(self._keys))
        arrays = self._decoded.pop(chunk, None)
        self._decoded = {}
        arrays = arrays or self._steps.whole(chunk)
        if key + 1 < len(self._keys):
            self._decoded = {chunk: arrays}
        return {obs_leaf(name): array[kept] for name, array in arrays.items() if key_of(name) == self._keys[key]}


@dataclass(frozen=True)
class FrameNumbers:
    """A `Derive` that gives the rows in which a buffer holds each step's frames, in place of the frames themselves.

    Attributes:
        first_rows: By `Chunk.key`, the scan's number of each chunk's first row.
        held_rows: For each frame its buffer row, or None if all frames are held.
        other: Its columns are added.
    """

    keys: Sequence[str]
    first_rows: Mapping[Any, int]
    dtype: type
    held_rows: Array | None
    other: Derive | None

    def __call__(self, chunk: Chunk, arrays: dict[str, Array]) -> dict[str, Array]:
        first, count = len(self.keys) * self.first_rows[chunk.key], len(self.keys) * chunk.rows
        rows: Array = np.arange(first, first + count, dtype=self.dtype)
        rows = rows + (PADDING_ROW + 1) if self.held_rows is None else self.held_rows[rows]
        by_key = dict(zip(self.keys, rows.reshape(len(self.keys), -1), strict=True))
        return {**(self.other(chunk, arrays) if self.other else {}), **by_key}


@dataclass(frozen=True)
class NeededFrames(StepUnits):
    """The frames that one shard's stacks have, as a `FrameLoader` numbers them."""

    is_needed: Array

    @classmethod
    def among(cls, starts: Array, is_needed: Array) -> "NeededFrames":
        counts = np.array([np.count_nonzero(of_chunk) for of_chunk in np.split(is_needed, starts[1:-1])])
        kept = counts > 0
        return cls(starts[:-1][kept], starts[1:][kept], np.zeros_like(counts[kept]), counts[kept], is_needed)

    def group(self, number: int) -> UnitGroup:
        return UnitGroup(
            self.start[number] + np.flatnonzero(self.is_needed[self.start[number] : self.end[number]]), None
        )


class StackingBatcher:
    """Makes batches of steps whose `obs` and `new_obs` are stacks of buffer rows, and puts the frames in their place.

    Args:
        frames: It holds them in memory.
        names: The leaves of `obs` and `new_obs` that a batch has.
    """

    def __init__(self, steps: ShardBatcher, frames: ShardBatcher, names: Sequence[str], prefetch: int) -> None:
        self._steps, self._frames, self._prefetch = steps, frames, prefetch
        self._names = {key: [n for n in names if key_of(n) == key] for key in dict.fromkeys(map(key_of, names))}
        self.is_empty = steps.is_empty

    @property
    def in_memory(self) -> bool:
        return self._steps.in_memory

    def batches(self, rngs: Iterable[np.random.Generator]) -> Generator[dict[str, Array], None, None]:
        self._frames.take(np.array([PADDING_ROW]))  # They are loaded on the caller's thread, as any held shard is.
        return prefetched(self._stacked(self._steps.batches(rngs)), self._frames.batch_bytes, self._prefetch)

    def _stacked(
        self, batches: Generator[dict[str, Array], None, None]
    ) -> Generator[dict[str, Array] | None, None, None]:
        with contextlib.closing(batches):
            for batch in batches:
                for key, names in self._names.items():
                    frames = self._frames.take(batch.pop(key))
                    batch |= {name: frames[obs_leaf(name)] for name in names}
                yield batch
                del batch, frames
