"""What a sampler shuffles (steps, windows or trajectories), and how that is split into shards.

Units are loaded in groups, each of which has about the rows of one row group. `StepUnits` and `SequenceUnits` answer
the same questions: how many units there are, which of them make a shard, and which rows of the scan make a group.

A whole shard is read `by_chunk` instead, so that each chunk is decoded once in any layout. Each row then comes with its
*place* among the rows of all the shard's units, end to end.

Shards never depend on a seed, so they are disjoint however each rank is seeded. A shard's groups are spread over the
whole recording.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.dataset.trajectories.windows import cut_windows

#: With fewer groups than this for each shard, every shard takes some units `of_every_group`. That mixes
#: better, but each shard then has to decode all the row groups.
_LEAST_GROUPS = 16


class UnitGroup(NamedTuple):
    """Units that are loaded together."""

    #: The rows of its units, one unit after the other, numbered through the whole scan.
    rows: Array
    #: The rows in each unit. None if they are steps.
    lengths: Array | None


@dataclass(frozen=True)
class StepUnits:
    """Single steps. Each field has an element for each group.

    A group is taken from the chunk with the scan's rows `start:end`: it is `low:high` of a fixed permutation of those.
    """

    start: Array
    end: Array
    low: Array
    high: Array
    #: In place of `SequenceUnits.length`, as every unit is one row.
    length = None

    @classmethod
    def of(cls, starts: Array) -> "StepUnits":
        """All the steps of the chunks with these `Loader.starts`."""
        return cls(starts[:-1], starts[1:], np.zeros_like(starts[1:]), np.diff(starts))

    def __len__(self) -> int:
        return int(self.group_rows.sum())

    @property
    def group_rows(self) -> Array:
        return np.asarray(self.high - self.low)

    def shard(self, rank: int, shards: int, *, of_every_group: bool = False) -> "StepUnits":
        """One rank's steps. The first `len(self) % shards` shards have one step more than the others."""
        order = _interleaved(np.arange(len(self.start)), shards)
        sizes = self.group_rows[order]
        end = np.cumsum(sizes)
        low, high = (np.empty_like(self.low) for _ in range(2))
        # In each group, this shard's steps begin after those of the earlier ranks and end where the next rank's begin.
        for bound, ranks in ((low, rank), (high, rank + 1)):
            if of_every_group or len(order) < _LEAST_GROUPS * shards:
                before = _in_first_shards(end, ranks, shards) - _in_first_shards(end - sizes, ranks, shards)
            else:
                before = np.clip(_in_first_shards(end[-1], ranks, shards) - (end - sizes), 0, sizes)
            bound[order] = self.low[order] + before
        kept = low < high
        return StepUnits(self.start[kept], self.end[kept], low[kept], high[kept])

    def group(self, number: int) -> UnitGroup:
        start, end, low, high = (int(field[number]) for field in (self.start, self.end, self.low, self.high))
        if high - low == end - start:
            return UnitGroup(np.arange(start, end), None)
        return UnitGroup(start + np.sort(np.random.default_rng(start).permutation(end - start)[low:high]), None)

    def by_chunk(self) -> Iterator[tuple[Array, Array]]:
        """For each chunk that has any of these steps, their rows in the scan and their places."""
        for number, end in enumerate(np.cumsum(self.group_rows).tolist()):
            rows = self.group(number).rows
            yield rows, np.arange(end - len(rows), end)


@dataclass(frozen=True)
class SequenceUnits:
    """Windows or whole trajectories, in the order of their first rows.

    Attributes:
        trajectory, position, length: For each unit, its trajectory in `index`, how many of that one's rows precede
            it, and its steps.
        bounds: Group `i` is the units `bounds[i] : bounds[i + 1]`.
        by_steps: Whether shards should have equally many steps, rather than equally many units.
    """

    index: Trajectories
    trajectory: Array
    position: Array
    length: Array
    bounds: Array
    by_steps: bool

    @classmethod
    def of(cls, index: Trajectories, window: int | None, stride: int | None, group_rows: int) -> "SequenceUnits":
        """All of a scan's windows of this length, or with None its trajectories, in groups of about `group_rows`."""
        whole = np.arange(len(index)), np.zeros_like(index.length), index.length
        trajectory, position, length = whole if window is None else cut_windows(index, window, stride)
        chunk, row = index.locate(trajectory, position)
        order = np.lexsort((row, chunk))
        chunk, length = chunk[order], length[order]
        # Many long trajectories may begin in one chunk, and a group has to stay small.
        before = np.cumsum(length) - length
        in_chunk = before - before[np.searchsorted(chunk, chunk)]
        bounds = run_bounds(chunk, in_chunk // group_rows)
        return cls(index, trajectory[order], position[order], length, bounds, by_steps=window is None)

    def __len__(self) -> int:
        return len(self.length)

    @property
    def group_rows(self) -> Array:
        return np.diff(np.append(0, np.cumsum(self.length))[self.bounds])

    def shard(self, rank: int, shards: int, *, of_every_group: bool = False) -> "SequenceUnits":
        """One rank's units. Shards differ by at most one unit, or with `by_steps` by about the steps of one or two."""
        count, groups = len(self), len(self.bounds) - 1
        group = np.repeat(np.arange(groups), np.diff(self.bounds))
        is_mixed = of_every_group or groups < _LEAST_GROUPS * shards
        order = np.random.default_rng(0).permutation(count) if is_mixed else _interleaved(group, shards)
        ranks = np.arange(shards + 1)
        cuts = _in_first_shards(count, ranks, shards)
        if self.by_steps and count > shards:
            lengths = self.length[order]
            cuts = np.searchsorted(np.cumsum(lengths) - lengths / 2, ranks * (lengths.sum() / shards))
            # A long trajectory must not leave a shard empty.
            cuts = np.minimum(np.maximum.accumulate(cuts - ranks), count - shards) + ranks
        kept = np.sort(order[cuts[rank] : cuts[rank + 1]])
        trajectory, position, length = self.trajectory[kept], self.position[kept], self.length[kept]
        return SequenceUnits(self.index, trajectory, position, length, run_bounds(group[kept]), self.by_steps)

    def group(self, number: int) -> UnitGroup:
        units = slice(*self.bounds[number : number + 2])
        rows = self.index.scan_rows(self.trajectory[units], self.position[units], self.length[units])
        return UnitGroup(rows, self.length[units])

    def by_chunk(self) -> Iterator[tuple[Array, Array]]:
        """For each chunk that has rows of these units, those rows in the scan and their places.

        With all the index's trajectories laid end to end, each unit is a range of steps, and so is each span of a
        chunk. The rows are where those ranges overlap.
        """
        index = self.index
        trajectory_starts = np.cumsum(index.length) - index.length
        fragment_starts = trajectory_starts[index.trajectory] + index.position
        starts = trajectory_starts[self.trajectory] + self.position
        # No window lies inside another's middle, so this order sorts their ends too.
        order = np.argsort(starts)
        to_place = (np.cumsum(self.length) - self.length - starts)[order]
        starts, ends = starts[order], (starts + self.length)[order]
        del order
        for chunk, first_row in enumerate(index.chunk_starts[:-1].tolist()):
            spans = index.spans(chunk)
            low = fragment_starts[spans.fragment] + spans.skipped
            high, to_row = low + spans.rows, first_row + spans.start - low
            first_unit = np.searchsorted(ends, low, "right")
            counts = np.searchsorted(starts, high) - first_unit
            if counts.any():
                span, unit = np.repeat(np.arange(len(counts)), counts), ranges(first_unit, counts)
                begin = np.maximum(low[span], starts[unit])
                rows = np.minimum(high[span], ends[unit]) - begin
                yield ranges(begin + to_row[span], rows), ranges(begin + to_place[unit], rows)


def _in_first_shards(count: Any, ranks: Any, shards: int) -> Any:
    """How many of `count` units, handed to the shards in turn, go to the first `ranks` of them."""
    return count // shards * ranks + np.minimum(count % shards, ranks)


def _interleaved(groups: Array, shards: int) -> Array:
    """An order of these group numbers in which each `1 / shards` of it has groups from all over the recording."""
    return np.argsort(groups % shards, kind="stable")
