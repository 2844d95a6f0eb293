"""What a sampler shuffles (steps, windows or trajectories), and how that is split into shards.

Units are loaded in groups, each of which has about the rows of one row group. `StepUnits` and `SequenceUnits` answer
the same questions: how many units there are, which of them make a shard, and which rows of the scan make a group.

A whole shard is read in *sections* instead: the rows that its units have in some adjacent chunks, each with its *place*
among the rows of all those units, end to end. A chunk is in one section, so it is decoded once in any layout.

Shards never depend on a seed, so they are disjoint however each rank is seeded. A shard's groups are spread over the
whole recording.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.dataset.trajectories.windows import cut_windows

#: With fewer groups than this for each shard, every shard takes some units of every group. That mixes
#: better, but each shard then has to decode all the row groups.
_LEAST_GROUPS = 16
#: The rows of sequences are looked up about so many at a time.
_JOINED_ROWS = 2**15
#: A section has about this many rows of the scan, or more if units reach further and the budget allows.
_SECTION_ROWS = 2**18
#: The bytes of budget that allow a section one more row, whose numbers take a tenth of them.
_BUDGET_PER_SECTION_ROW = 512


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

    def shard(self, rank: int, shards: int) -> "StepUnits":
        """One rank's steps. The first `len(self) % shards` shards have one step more than the others."""
        order = _interleaved(np.arange(len(self.start)), shards)
        sizes = self.group_rows[order]
        end = np.cumsum(sizes)
        low, high = (np.empty_like(self.low) for _ in range(2))
        # In each group, this shard's steps begin after those of the earlier ranks and end where the next rank's begin.
        for bound, ranks in ((low, rank), (high, rank + 1)):
            if len(order) < _LEAST_GROUPS * shards:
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

    def sections(self, budget: int) -> Iterator[tuple[Array, Array]]:
        """The rows and the places of each section, which for steps is a group."""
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
    def of(cls, scan: Scan, window: int | None, stride: int | None = None) -> "SequenceUnits":
        """All of a scan's windows of this length, or with None its trajectories."""
        index = index_trajectories(scan)
        whole = np.arange(len(index)), np.zeros_like(index.length), index.length
        trajectory, position, length = whole if window is None else cut_windows(index, window, stride)
        chunk, row = index.locate(trajectory, position)
        order = np.lexsort((row, chunk))
        chunk, length = chunk[order], length[order]
        # Many long trajectories may begin in one chunk, and a group has to stay small.
        before = np.cumsum(length) - length
        in_chunk = before - before[np.searchsorted(chunk, chunk)]
        bounds = run_bounds(chunk, in_chunk // np.diff(index.chunk_starts).max(initial=1))
        return cls(index, trajectory[order], position[order], length, bounds, by_steps=window is None)

    def __len__(self) -> int:
        return len(self.length)

    @property
    def group_rows(self) -> Array:
        return np.diff(np.append(0, np.cumsum(self.length))[self.bounds])

    def shard(self, rank: int, shards: int) -> "SequenceUnits":
        """One rank's units. Shards differ by at most one unit, or with `by_steps` by about the steps of one or two."""
        count, groups = len(self), len(self.bounds) - 1
        group = np.repeat(np.arange(groups), np.diff(self.bounds))
        are_few = groups < _LEAST_GROUPS * shards
        order = np.random.default_rng(0).permutation(count) if are_few else _interleaved(group, shards)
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

    def group(self, first: int, stop: int | None = None) -> UnitGroup:
        """The group with this number, or as one group all those from it up to `stop`."""
        units = slice(self.bounds[first], self.bounds[stop or first + 1])
        rows = self.index.scan_rows(self.trajectory[units], self.position[units], self.length[units])
        return UnitGroup(rows, self.length[units])

    def sections(self, budget: int) -> Iterator[tuple[Array, Array]]:
        """The rows and the places of each section.

        The index only tells the rows of a unit, and not the unit of a row. So a first pass finds how far each group
        reaches, and each section looks up the groups that reach into it.
        """
        starts, before = self.index.chunk_starts, np.append(0, np.cumsum(self.group_rows))
        if starts[-1] <= _SECTION_ROWS:
            yield self.group(0, len(before) - 1).rows, np.arange(before[-1])
            return
        joined = list(itertools.pairwise(run_bounds(before[:-1] // _JOINED_ROWS).tolist()))
        low, high = np.array([(rows.min(), rows.max()) for rows, _ in itertools.starmap(self.group, joined)]).T
        size = max(_SECTION_ROWS, min(int((high - low).max()), budget // _BUDGET_PER_SECTION_ROW))
        for start, end in itertools.pairwise(starts[run_bounds(starts[:-1] // size)].tolist()):
            rows, places = [], []
            for number in np.flatnonzero((low < end) & (high >= start)):
                first, stop = joined[number]
                of_groups = self.group(first, stop).rows
                inside = np.flatnonzero((of_groups >= start) & (of_groups < end))
                rows.append(of_groups[inside])
                places.append(before[first] + inside)
            if rows:
                yield _joined(rows), _joined(places)


def _joined(arrays: list[Array]) -> Array:
    """The arrays end to end. The list is emptied, so that they are not held twice."""
    whole = np.concatenate(arrays)
    arrays.clear()
    return whole


def _in_first_shards(count: Any, ranks: Any, shards: int) -> Any:
    """How many of `count` units, handed to the shards in turn, go to the first `ranks` of them."""
    return count // shards * ranks + np.minimum(count % shards, ranks)


def _interleaved(groups: Array, shards: int) -> Array:
    """An order of these group numbers in which each `1 / shards` of it has groups from all over the recording."""
    return np.argsort(groups % shards, kind="stable")
