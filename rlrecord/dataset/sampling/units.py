"""What a sampler shuffles (steps, windows or trajectories), and how that is split into shards.

Units are loaded in blocks of about a row group. Shards never depend on a seed, so they are disjoint
however each rank is seeded. A shard's blocks are spread over the whole recording.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, changes
from rlrecord.dataset.trajectories.index import Trajectories

#: With fewer blocks than this for each shard, every shard takes a share of every block. That mixes
#: better, but each shard then has to decode all the row groups.
_BLOCKS_TO_DEAL = 16


class Block(NamedTuple):
    #: The rows of its units, one unit after the other, numbered through the whole scan.
    rows: Array
    #: The rows in each unit. None if they are steps.
    lengths: Array | None


@dataclass(frozen=True)
class StepUnits:
    """Each block is the rows `low:high` of a fixed permutation of the chunk with the rows `start:end`."""

    start: Array
    end: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, starts: Array) -> "StepUnits":
        return cls(starts[:-1], starts[1:], np.zeros_like(starts[1:]), np.diff(starts))

    def __len__(self) -> int:
        return int(self.block_rows.sum())

    @property
    def block_rows(self) -> Array:
        rows: Array = self.high - self.low
        return rows

    def shard(self, rank: int, shards: int) -> "StepUnits":
        """The first `len(self) % shards` shards have one step more than the others."""
        order = _dealt(np.arange(len(self.start)), shards)
        sizes = self.block_rows[order]
        end = np.cumsum(sizes)
        low, high = (np.empty_like(self.low) for _ in range(2))
        for bound, ranks in ((low, rank), (high, rank + 1)):
            if len(order) < _BLOCKS_TO_DEAL * shards:
                before = _share(end, ranks, shards) - _share(end - sizes, ranks, shards)
            else:
                before = np.clip(_share(end[-1], ranks, shards) - (end - sizes), 0, sizes)
            bound[order] = self.low[order] + before
        kept = low < high
        return StepUnits(self.start[kept], self.end[kept], low[kept], high[kept])

    def block(self, number: int) -> Block:
        start, end, low, high = (int(field[number]) for field in (self.start, self.end, self.low, self.high))
        if high - low == end - start:
            return Block(np.arange(start, end), None)
        return Block(start + np.sort(np.random.default_rng(start).permutation(end - start)[low:high]), None)

    def sweep(self) -> Sequence[Any]:
        """The arguments for `block` that load everything with the least decoding."""
        return range(len(self.start))


@dataclass(frozen=True)
class Spans:
    """Windows or whole trajectories, in the order of their first rows.

    Attributes:
        position: How many of its trajectory's rows precede each span.
        bounds: Block `i` is the spans `bounds[i] : bounds[i + 1]`.
        by_steps: Whether shards should have equally many steps, rather than equally many spans.
    """

    index: Trajectories
    trajectory: Array
    position: Array
    length: Array
    bounds: Array
    by_steps: bool

    @classmethod
    def of(cls, index: Trajectories, trajectory: Array, position: Array, length: Array, *, by_steps: bool) -> "Spans":
        chunk_rows = np.array([chunk.rows for chunk in index.chunks], np.int64)
        chunk, row = index.locate(trajectory, position)
        order = np.lexsort((row, chunk))
        chunk, length = chunk[order], length[order]
        # Many long trajectories may begin in one chunk, and a block has to stay small.
        before = np.cumsum(length) - length
        in_chunk = before - before[np.searchsorted(chunk, chunk)]
        bounds = _bounds(chunk, in_chunk // chunk_rows.max(initial=1))
        return cls(index, trajectory[order], position[order], length, bounds, by_steps)

    def __len__(self) -> int:
        return len(self.length)

    @property
    def block_rows(self) -> Array:
        return np.diff(np.append(0, np.cumsum(self.length))[self.bounds])

    def shard(self, rank: int, shards: int) -> "Spans":
        """Shards differ by at most one span, or with `by_steps` by about the steps of one or two."""
        count, blocks = len(self), len(self.bounds) - 1
        block = np.repeat(np.arange(blocks), np.diff(self.bounds))
        few = blocks < _BLOCKS_TO_DEAL * shards
        order = np.random.default_rng(0).permutation(count) if few else _dealt(block, shards)
        ranks = np.arange(shards + 1)
        cuts = _share(count, ranks, shards)
        if self.by_steps and count > shards:
            lengths = self.length[order]
            cuts = np.searchsorted(np.cumsum(lengths) - lengths / 2, ranks * (lengths.sum() / shards))
            # A long trajectory must not leave a shard empty.
            cuts = np.minimum(np.maximum.accumulate(cuts - ranks), count - shards) + ranks
        own = np.sort(order[cuts[rank] : cuts[rank + 1]])
        return replace(
            self,
            trajectory=self.trajectory[own],
            position=self.position[own],
            length=self.length[own],
            bounds=_bounds(block[own]),
        )

    def block(self, numbers: int | range) -> Block:
        first, end = (numbers.start, numbers.stop) if isinstance(numbers, range) else (numbers, numbers + 1)
        own = slice(self.bounds[first], self.bounds[end])
        return Block(self.index.scan_rows(self.trajectory[own], self.position[own], self.length[own]), self.length[own])

    def sweep(self) -> Sequence[Any]:
        """The arguments for `block` that load everything with the least decoding.

        Spans reach into later chunks, which neighbouring blocks share.
        """
        rows = self.block_rows
        bounds = _bounds((np.cumsum(rows) - rows) // 2**16).tolist()
        return list(map(range, bounds[:-1], bounds[1:]))


def _share(count: Any, ranks: Any, shards: int) -> Any:
    """How many of `count` things, dealt in turn, go to the first `ranks` shards."""
    return count // shards * ranks + np.minimum(count % shards, ranks)


def _dealt(blocks: Array, shards: int) -> Array:
    """An order in which each `1 / shards` of it has blocks from all over the recording."""
    return np.argsort(blocks % shards, kind="stable")


def _bounds(*labels: Array) -> Array:
    return np.append(np.flatnonzero(changes(*labels)), len(labels[0]))
