"""Joining fragments whose rows lie between those of others, as a vector env's do when it is written a step at a time.

Cutting gives such data a fragment for each row. Here those are joined while the chunks are read, so that stitching
sees about one for each trajectory, and an `Interleaving` keeps where their rows are.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, changes, ranges
from rlrecord.dataset.trajectories.fragments import NO_T, Fragments
from rlrecord.dataset.trajectories.stitching import episode_codes

#: A block is as many whole chunks as reach this many rows. Only a block at a time has a value for each row.
_BLOCK_ROWS = 2**17
#: Joining pays once this many fragments are unfinished, if they have fewer than `_SHORT_ROWS` rows on average.
_LEAST_FRAGMENTS = 2**16
_SHORT_ROWS = 8


class _Legs(NamedTuple):
    """A leg is a fragment's rows in one block. Each field has an element for each leg.

    Attributes:
        fragment, skipped, rows: Its fragment, how many of that one's rows precede it, and how many it has.
        first, stride: Its first row in the scan, and how far each is from the next. Where that varies, as when agents
            come and go, `stride` is 0 and `first` is where a list of its rows begins in the `Interleaving`.
    """

    fragment: Array
    skipped: Array
    rows: Array
    first: Array
    stride: Array


class Interleaving:
    """Where the rows of joined fragments lie among the scan's rows.

    Args:
        blocks: The legs of each block.
        listed: The rows of the legs without a stride, end to end.
        rows: How many rows each fragment has.
    """

    def __init__(self, blocks: list[_Legs], listed: Array, rows: Array) -> None:
        self._legs, self._listed = _Legs(*map(np.concatenate, zip(*blocks, strict=True))), listed
        self._block_legs = np.cumsum([0, *(len(legs.rows) for legs in blocks)])
        self._block_starts = np.cumsum([0, *(int(legs.rows.sum()) for legs in blocks)])
        # With all fragments laid end to end: where each begins, and the legs in that order with where those begin.
        self._fragment_places = np.cumsum(rows) - rows
        places = self._fragment_places[self._legs.fragment] + self._legs.skipped
        self._in_order = _narrowed(np.argsort(places))
        self._leg_places = places[self._in_order]
        #: The block that was last asked for, since its other chunks tend to come next, with the answers for its rows.
        self._last_block: tuple[int, Array, Array] = -1, np.empty(0), np.empty(0)

    def scan_rows(self, fragment: Array, skipped: Array) -> Array:
        """The scan's number of the row that follows `skipped` others in each of these fragments."""
        places = self._fragment_places[fragment] + skipped
        found = np.searchsorted(self._leg_places, places, "right") - 1
        return self._rows_of(self._in_order[found], places - self._leg_places[found])

    def fragments_at(self, start: int, stop: int) -> tuple[Array, Array]:
        """The reverse of `scan_rows`, for the scan's rows `start:stop`, which are those of one chunk."""
        block = int(np.searchsorted(self._block_starts, start, "right")) - 1
        first_row, (known, fragment, skipped) = self._block_starts[block], self._last_block
        if known != block:
            numbers = np.arange(*self._block_legs[block : block + 2])
            counts = self._legs.rows[numbers]
            leg, in_leg = np.repeat(numbers, counts), ranges(np.zeros(len(counts), int), counts)
            rows = self._rows_of(leg, in_leg) - first_row
            fragment, skipped = np.empty((2, len(rows)), np.int64)
            fragment[rows], skipped[rows] = self._legs.fragment[leg], self._legs.skipped[leg] + in_leg
            self._last_block = block, fragment, skipped
        return fragment[start - first_row : stop - first_row], skipped[start - first_row : stop - first_row]

    def _rows_of(self, leg: Array, in_leg: Array) -> Array:
        stride = self._legs.stride[leg]
        rows: Array = self._legs.first[leg] + in_leg * np.maximum(stride, 1)
        rows[stride == 0] = self._listed[rows[stride == 0]]
        return rows


class Tally:
    """Counts the fragments of some chunks, to tell whether they are worth joining."""

    def __init__(self) -> None:
        self.rows = self.unfinished = 0

    def add(self, *cuts: Fragments) -> None:
        self.rows += sum(int(cut.rows.sum()) for cut in cuts)
        self.unfinished += sum(int(np.count_nonzero(~cut.ended)) for cut in cuts)

    @property
    def is_interleaved(self) -> bool:
        return self.unfinished >= _LEAST_FRAGMENTS and self.rows < _SHORT_ROWS * self.unfinished


def join_cuts(cuts: Iterable[Fragments]) -> tuple[Fragments, Interleaving | None]:
    """The fragments of a scan, given those of each chunk. With None they are as they were cut."""
    joiner, tally = _FragmentJoiner(), Tally()
    waiting: list[list[Fragments]] = []
    for block in _blocks(cuts):
        waiting.append(block)
        tally.add(*block)
        # Each round sorts the joined fragments again, so it waits for as many new ones.
        if tally.is_interleaved and tally.unfinished >= len(joiner.fragments):
            joiner.add(waiting)
            waiting, tally = [], Tally()
    if not len(joiner.fragments):
        return Fragments.join([cut for block in waiting for cut in block]), None
    if waiting:
        joiner.add(waiting)
    return joiner.finish()


def _blocks(cuts: Iterable[Fragments]) -> Iterator[list[Fragments]]:
    block, rows = [], 0
    for cut in cuts:
        block.append(cut)
        rows += int(cut.rows.sum())
        if rows >= _BLOCK_ROWS:
            yield block
            block, rows = [], 0
    if block:
        yield block


class _FragmentJoiner:
    """Joins blocks of fragments to those before them.

    Attributes:
        fragments: Those so far, in the order of their first rows, so that each keeps its number as it grows.
    """

    def __init__(self) -> None:
        self.fragments = Fragments.join([])
        self._blocks: list[_Legs] = []
        self._listed: list[Array] = []
        self._rows = self._listed_rows = 0

    def add(self, blocks: list[list[Fragments]]) -> None:
        """Join these blocks, and empty each, so that their fragments are not held twice meanwhile."""
        bounds = np.cumsum([len(self.fragments), *(sum(map(len, block)) for block in blocks)]).tolist()
        cut = Fragments.join([self.fragments, *(cut for block in blocks for cut in block)])
        for block in blocks:
            block.clear()
        self.fragments, fragment, skipped = _join(cut, bounds[0])
        rows = cut.rows
        del cut
        for start, stop in itertools.pairwise(bounds):
            self._add_legs(fragment[start:stop], skipped[start:stop], rows[start:stop])

    def finish(self) -> tuple[Fragments, Interleaving]:
        """The fragments in the order of their last rows, and where their rows are."""
        order = np.lexsort((self.fragments.stop, self.fragments.chunk))
        fragments, numbers = self.fragments.take(order), _narrowed(np.argsort(order))
        blocks = [legs._replace(fragment=numbers[legs.fragment]) for legs in self._blocks]
        return fragments, Interleaving(blocks, np.concatenate(self._listed), fragments.rows)

    def _add_legs(self, fragment: Array, skipped: Array, counts: Array) -> None:
        """Add the next block, given the fragment that each of its cut ones became a part of, and where in that."""
        order = np.argsort(fragment, kind="stable")
        rows = ranges((self._rows + np.cumsum(counts) - counts)[order], counts[order])
        begins = changes(fragment[order])
        starts = (np.cumsum(counts[order]) - counts[order])[begins]
        lengths = np.diff(starts, append=len(rows))
        first = rows[starts]
        stride = np.where(lengths > 1, rows[starts + (lengths > 1)] - first, 1)
        expected = np.repeat(first, lengths) + np.repeat(stride, lengths) * ranges(np.zeros_like(lengths), lengths)
        is_listed = np.logical_or.reduceat(rows != expected, starts)
        listed = lengths[is_listed]
        first[is_listed], stride[is_listed] = self._listed_rows + np.cumsum(listed) - listed, 0
        leading = order[begins]
        self._blocks.append(_Legs(*map(_narrowed, (fragment[leading], skipped[leading], lengths, first, stride))))
        self._listed.append(_narrowed(rows[np.repeat(is_listed, lengths)]))
        self._rows += len(rows)
        self._listed_rows += int(listed.sum())


def _join(cut: Fragments, settled: int) -> tuple[Fragments, Array, Array]:
    """The joined fragments; and for each given one, the one that it is in and how many rows precede it there.

    A fragment is joined to the one that its writer wrote last for its actor and id, if it holds the very next steps.
    Stitching would decide the same. The first `settled` are joined to none before them.
    """
    keys = (cut.writer, cut.actor, episode_codes(cut))
    order = np.lexsort(keys)
    t, rows = cut.t[order], cut.rows[order]
    begins = changes(*(key[order] for key in (*keys, cut.stays_with_writer, cut.began_earlier))) | (order < settled)
    begins[1:] |= t[1:] != np.where(t[:-1] == NO_T, NO_T, t[:-1] + rows[:-1])
    begins[1:] |= cut.ended[order[:-1]] | (np.diff(cut.written_at[order]) < 0)
    bounds = np.append(np.flatnonzero(begins), len(cut))
    before = np.append(0, np.cumsum(rows, dtype=np.int64))
    del t, rows
    by_first = np.argsort(order[begins])
    fragment, skipped = np.empty((2, len(cut)), np.int64)
    fragment[order] = np.repeat(np.argsort(by_first), np.diff(bounds))
    skipped[order] = before[:-1] - np.repeat(before[bounds[:-1]], np.diff(bounds))
    first = cut.take(order[begins][by_first])
    joined = replace(
        cut.take(order[bounds[1:] - 1][by_first]),
        rows=np.diff(before[bounds])[by_first],
        t=first.t,
        written_at=first.written_at,
    )
    return joined, fragment, skipped


def _narrowed(numbers: Array) -> Array:
    """Numbers from 0 up, in 32 bits if they fit."""
    return numbers.astype(np.int32) if numbers.max(initial=0) < 2**31 else numbers
