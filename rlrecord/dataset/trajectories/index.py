"""The index of a scan's trajectories, built from key columns alone.

A trajectory is one agent's steps in one episode. A fragment is a range of adjacent rows of a chunk that
are consecutive steps of one trajectory. A stretch is as many of a trajectory's fragments as follow each
other without a gap in `t`. Nothing here keeps a value for each row.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, changes, ranges
from rlrecord.dataset.chunk import Chunk, Selection
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.fragments import Cutter, Fragments, iterations_of_parts, part_of_rows
from rlrecord.dataset.trajectories.stitching import Stitched, stitch


class RowPlaces(NamedTuple):
    """For each selected row of a chunk: its fragment, its trajectory, and how many of that one's rows precede it."""

    fragment: Array
    trajectory: Array
    position: Array


class Stretches(NamedTuple):
    """For each stretch: its trajectory, its first row's position in that, its rows, and its last fragment."""

    trajectory: Array
    position: Array
    rows: Array
    last: Array


class Trajectories:
    """Build it with `index_trajectories`. It can be pickled.

    Trajectories are numbered in the order in which a pass over the chunks finishes them.

    Attributes:
        chunks: The scan's.
        actors, writers: What the fragments' `actor` and `writer` are indices into.
        fragments: In the order of the scan's rows, each of which is in exactly one. Every `t` is filled in.
        trajectory, position: For each fragment, its trajectory and how many of that one's rows precede it.
        order, offsets: Trajectory `i` is the fragments `order[offsets[i] : offsets[i + 1]]`, in that order.
        first, last: For each trajectory, its first and its last fragment.
        length: For each trajectory, its rows.
    """

    def __init__(self, chunks: list[Chunk], cutter: Cutter, fragments: Fragments, stitched: Stitched) -> None:
        self.chunks = chunks
        self.actors, self.writers = cutter.actors, cutter.writers
        self.fragments = replace(fragments, t=stitched.t)
        self.trajectory = stitched.trajectory
        self._repeats = stitched.repeats
        self.order = np.lexsort((stitched.t, stitched.trajectory))
        self.offsets = np.append(np.flatnonzero(changes(self.trajectory[self.order])), len(fragments))
        self.first: Array = self.order[self.offsets[:-1]]
        self.last: Array = self.order[self.offsets[1:] - 1]
        before = np.append(0, np.cumsum(fragments.rows[self.order], dtype=np.int64))
        self.length = np.diff(before[self.offsets])
        self.position = np.empty(len(fragments), np.int64)
        self.position[self.order] = before[:-1] - np.repeat(before[self.offsets[:-1]], np.diff(self.offsets))

    def __len__(self) -> int:
        return len(self.length)

    @property
    def eps_id(self) -> pa.Array:
        """Null where the data has none, and text if the files disagree on its type."""
        return self.fragments.eps_id.take(self.first)

    @property
    def actor(self) -> Array:
        """An index into `actors`, which have the policy, the phase and the agent."""
        return self.fragments.actor[self.first]

    @property
    def iteration(self) -> Array:
        """Of its last step, or -1 for none."""
        return self.fragments.iteration[self.last]

    @property
    def first_t(self) -> Array:
        return self.fragments.t[self.first]

    @property
    def missing(self) -> Array:
        """How many steps between its first and its last it lacks."""
        missing: Array = self.fragments.t[self.last] + self.fragments.rows[self.last] - self.first_t - self.length
        return missing

    @property
    def terminated(self) -> Array:
        return self.fragments.terminated[self.last]

    @property
    def truncated(self) -> Array:
        return self.fragments.truncated[self.last]

    @property
    def complete(self) -> Array:
        """Whether it has every step from the first to one that ends it."""
        has_start = (self.first_t == 0) & ~self.fragments.began_earlier[self.first]
        complete: Array = has_start & (self.missing == 0) & (self.terminated | self.truncated)
        return complete

    @property
    def repeats(self) -> Array:
        """Whether it starts at a `t` that an earlier trajectory of its actor and `eps_id` had passed.

        From `t` 0 that may be a new episode under an old id. From a later `t`, steps were stored twice.
        """
        return self._repeats[self.first]

    @cached_property
    def stretches(self) -> Stretches:
        """In the order of trajectories, and then of `t`."""
        first = np.flatnonzero(self._begins_stretch)
        last = self.order[np.append(first[1:], len(self.order))[: len(first)] - 1]
        first = self.order[first]
        rows = self.position[last] + self.fragments.rows[last] - self.position[first]
        return Stretches(self.trajectory[first], self.position[first], rows, last)

    @cached_property
    def stretch(self) -> Array:
        """For each fragment, an index into `stretches`."""
        stretch = np.empty(len(self.order), np.int64)
        stretch[self.order] = np.cumsum(self._begins_stretch) - 1
        return stretch

    def fragments_of(self, trajectory: int) -> Array:
        return self.order[self.offsets[trajectory] : self.offsets[trajectory + 1]]

    def in_chunk(self, chunk: int) -> slice:
        """Which fragments lie in a chunk."""
        return slice(*np.searchsorted(self.fragments.chunk, np.array([chunk, chunk + 1], np.int32)).tolist())

    def rows_of(self, chunk: int) -> RowPlaces:
        own = self.in_chunk(chunk)
        counts = self.fragments.rows[own]
        fragment = np.repeat(np.arange(own.start, own.stop), counts)
        return RowPlaces(fragment, self.trajectory[fragment], ranges(self.position[own], counts))

    def locate(self, trajectory: Array, position: Array) -> tuple[Array, Array]:
        """The chunk, and the row among its selected ones, of each of these steps."""
        fragment = self.order[np.searchsorted(self._places, self._starts[trajectory] + position, "right") - 1]
        return self.fragments.chunk[fragment], self.fragments.start[fragment] + position - self.position[fragment]

    def scan_rows(self, trajectory: Array, position: Array, rows: Array) -> Array:
        """The scan's row numbers of ranges of steps, end to end: `rows` steps from each `position` on."""
        chunk, row = self.locate(np.repeat(trajectory, rows), ranges(position, rows))
        numbers: Array = self.chunk_starts[chunk] + row
        return numbers

    @cached_property
    def chunk_starts(self) -> Array:
        """The scan's number of each chunk's first row, and last the number of rows."""
        return np.cumsum([0, *(chunk.rows for chunk in self.chunks)])

    @property
    def _begins_stretch(self) -> Array:
        return changes(self.trajectory[self.order], (self.fragments.t - self.position)[self.order])

    @cached_property
    def _starts(self) -> Array:
        starts: Array = np.cumsum(self.length) - self.length
        return starts

    @cached_property
    def _places(self) -> Array:
        places: Array = (self._starts[self.trajectory] + self.position)[self.order]
        return places


def index_trajectories(scan: Scan) -> Trajectories:
    """Reads `eps_id`, `t`, the agent and the flags that end an episode, one chunk at a time."""
    if needs_unselected_rows(scan):
        return _index_within_whole(scan)
    return _index(scan, Cutter())


def _index(scan: Scan, cutter: Cutter) -> Trajectories:
    fragments = Fragments.join([cutter.cut(chunk, number) for number, chunk in each_chunk(scan.chunks, "Stitching")])
    return Trajectories(scan.chunks, cutter, fragments, stitch(fragments))


def needs_unselected_rows(scan: Scan) -> bool:
    """Without `eps_id` or `t`, only the rows that a filter left out show where it cut a trajectory."""
    selection = scan.selection
    may_cut = selection.iterations is not None or bool(selection.row_filters)
    return may_cut and not all({"eps_id", "t"} <= source.footer.columns.keys() for source in scan.sources)


def _index_within_whole(scan: Scan) -> Trajectories:
    cutter = Cutter()
    whole = _index(Scan(scan.groups, Selection(scan.selection.policies), scan.name), cutter)
    numbers = {(id(chunk.source), chunk.group): number for number, chunk in enumerate(whole.chunks)}
    pieces, labels = [], [np.empty(0, np.int64)]
    for number, chunk in each_chunk(scan.chunks, "Stitching"):
        fragment = whole.rows_of(numbers[id(chunk.source), chunk.group]).fragment
        mask = chunk.mask
        row = np.arange(len(fragment)) if mask is None else np.flatnonzero(mask)
        start = np.flatnonzero(changes(fragment[row], row - np.arange(len(row))))
        rows = np.diff(start, append=len(row))
        cut = whole.fragments.take(fragment[row[start]])
        skipped = row[start] - cut.start
        has_end = skipped + rows == cut.rows
        pieces.append(
            replace(
                cut,
                chunk=np.full(len(cut), number, np.int32),
                start=start.astype(np.int32),
                rows=rows.astype(np.int32),
                t=cut.t + skipped,
                iteration=iterations_of_parts(chunk)[part_of_rows(chunk)[start + rows - 1]],
                terminated=cut.terminated & has_end,
                truncated=cut.truncated & has_end,
            )
        )
        labels.append(whole.trajectory[fragment[row[start]]])
    fragments = Fragments.join(pieces)
    stitched = stitch(replace(fragments, eps_id=pa.array(np.concatenate(labels))))
    return Trajectories(scan.chunks, cutter, fragments, stitched)
