"""Which steps come before and after a chunk's, wherever they were written, and a cache from which to get them."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, changes, ranges
from rlrecord.dataset.sampling.buffer import take_rows
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.index import Trajectories


class Strands:
    """A chunk's rows in the order of their trajectories. A strand is as many consecutive steps as the chunk has.

    Attributes:
        rows: The chunk's rows, one strand after the other. The other attributes have an element for each strand.
        steps, skipped: How many rows it has, and how many of `rows` precede it.
        trajectory, position: Its trajectory, and how many of that one's rows precede it.
        earlier, later: How many steps its stretch has before it and after it.
    """

    def __init__(self, index: Trajectories, chunk: int) -> None:
        spans, stretches = index.spans(chunk), index.stretches
        stretch = index.stretch[spans.fragment]
        position = index.position[spans.fragment] + spans.skipped
        order = np.argsort((stretch << 32) + position)
        stretch, position, span_rows = stretch[order], position[order], spans.rows[order].astype(np.int64)
        self.rows, skipped = ranges(spans.start[order], span_rows), np.cumsum(span_rows) - span_rows
        firsts = np.flatnonzero(changes(stretch, position - skipped))
        stretch, self.position, self.skipped = stretch[firsts], position[firsts], skipped[firsts]
        self.steps, self.trajectory = np.add.reduceat(span_rows, firsts), stretches.trajectory[stretch]
        self.earlier = self.position - stretches.position[stretch]
        self.later = stretches.rows[stretch] - self.earlier - self.steps

    def lent(self, behind: int, ahead: int) -> Array:
        """The rows that other strands need, in rising order, if a step needs so many before it and after it."""
        heads = np.minimum(self.steps, ahead) * (self.earlier > 0)
        tails = np.minimum(self.steps, behind) * (self.later > 0)
        starts = np.append(self.skipped, self.skipped + self.steps - tails)
        is_lent = np.zeros(len(self.rows), bool)
        is_lent[self.rows[ranges(starts, np.append(heads, tails))]] = True
        return np.flatnonzero(is_lent)


class Line:
    """A chunk's strands end to end, each with up to `behind` steps before it and `ahead` after it from its stretch.

    So a step's neighbours are beside it in the line, wherever they were written.

    Attributes:
        rows: For each place in the line, its row among the chunk's rows followed by the `borrowed` ones.
        borrowed: The scan's number of each row that is in the line as a strand's neighbour.
        places: For each of the chunk's rows, its place.
        bounds: The place where each strand's neighbours begin, and last the length of the line.
    """

    def __init__(self, index: Trajectories, strands: Strands, behind: int, ahead: int) -> None:
        before, after = np.minimum(strands.earlier, behind), np.minimum(strands.later, ahead)
        self.bounds = np.append(0, np.cumsum(before + strands.steps + after))
        begin, own, counts = self.bounds[:-1], len(strands.rows), np.append(before, after)
        positions = np.append(strands.position - before, strands.position + strands.steps)
        self.borrowed = index.scan_rows(np.tile(strands.trajectory, 2), positions, counts)
        own_places = ranges(begin + before, strands.steps)
        self.rows, self.places = np.empty(self.bounds[-1], np.intp), np.empty(own, np.intp)
        self.rows[own_places], self.places[strands.rows] = strands.rows, own_places
        borrowed_places = ranges(np.append(begin, begin + before + strands.steps), counts)
        self.rows[borrowed_places] = np.arange(own, own + len(self.borrowed))


class DecodedChunk(NamedTuple):
    arrays: dict[str, Array]
    strands: Strands


class _LentRows(NamedTuple):
    rows: Array
    arrays: dict[str, Array]


class CacheRoom(NamedTuple):
    """How much `Neighbours` may keep: chunks that wait for their turn, and rows that are lent."""

    chunks: int
    lent_rows: int


class Neighbours:
    """Decodes chunks and the rows that they borrow, and within its room keeps what saves decoding a chunk again.

    In a pass over the scan, a chunk that was decoded for its first rows is kept whole until its own turn. Of any
    chunk, the few rows that it lends are kept for longer. With too little room the answers are the same, but slower.

    Args:
        decode: Gives the chunk with this number.
        starts: The scan's number of each chunk's first row.
        names: The columns that are borrowed.
        reach: How many steps before it and after it a step needs.
    """

    def __init__(
        self,
        decode: Callable[[int], DecodedChunk],
        starts: Array,
        names: Collection[str],
        reach: tuple[int, int],
        room: CacheRoom,
    ) -> None:
        self._decode, self._starts, self._names, self._reach, self._room = decode, starts, names, reach, room
        # Both are oldest first. Two iterators may share them, so each use is one operation, or works on a copy.
        self._waiting: dict[int, DecodedChunk] = {}
        self._lent: dict[int, _LentRows] = {}

    def chunk(self, number: int) -> DecodedChunk:
        """A chunk whose turn has come."""
        chunk = self._waiting.pop(number, None) or self._decode(number)
        self._keep(number, self._lent.get(number) or self._lent_by(chunk))
        return chunk

    def borrow(self, rows: Array, number: int, chunk: DecodedChunk) -> dict[str, Array]:
        """Some of the rows that the line of a chunk borrows, by their numbers in the scan. There must be any."""
        order = np.argsort(rows)
        bounds = np.searchsorted(rows[order], self._starts)
        pieces = []
        for lender in np.flatnonzero(np.diff(bounds)).tolist():
            found, arrays = rows[order[bounds[lender] : bounds[lender + 1]]] - self._starts[lender], chunk.arrays
            if lender != number:
                lent_rows, arrays = self._lent_from(lender)
                found = np.searchsorted(lent_rows, found)
            pieces.append({name: arrays[name][found] for name in self._names})
        back = np.argsort(order)
        return {name: tables.concatenate([piece.pop(name) for piece in pieces])[back] for name in self._names}

    def forget(self) -> None:
        """Let go of everything, after a pass."""
        self._waiting, self._lent = {}, {}

    def _lent_from(self, number: int) -> _LentRows:
        if (lent := self._lent.get(number)) is None:
            if (chunk := self._waiting.get(number)) is None:
                for oldest in list(self._waiting)[: max(len(self._waiting) + 1 - self._room.chunks, 0)]:
                    self._waiting.pop(oldest, None)
                chunk = self._waiting[number] = self._decode(number)
            lent = self._lent_by(chunk)
        self._keep(number, lent)
        return lent

    def _lent_by(self, chunk: DecodedChunk) -> _LentRows:
        rows = chunk.strands.lent(*self._reach)
        return _LentRows(rows, {name: chunk.arrays[name][rows] for name in self._names})

    def _keep(self, number: int, lent: _LentRows) -> None:
        self._lent.pop(number, None)
        if len(lent.rows):
            self._lent[number] = lent
        kept = list(self._lent.items())
        excess = sum(len(rows) for _, (rows, _) in kept) - self._room.lent_rows
        for oldest, (rows, _) in kept:
            if excess <= 0:
                break
            self._lent.pop(oldest, None)
            excess -= len(rows)


def most_lent_rows(index: Trajectories, reach: int) -> int:
    """At most how many rows all the chunks lend, if each step needs `reach` others."""
    rows = int(index.length.sum())
    return rows if index.interleaving else min((len(index.fragments) - len(index.stretches.rows)) * reach, rows)


def gathered(own: Array, borrowed: Array, rows: Array) -> Array:
    """These rows of a column whose `borrowed` rows follow its `own`, without copying the others."""
    if np.ma.isMaskedArray(own) or np.ma.isMaskedArray(borrowed) or own.ndim == 1:
        return np.asanyarray(tables.concatenate([own, borrowed])[rows])
    taken = take_rows(own, rows)
    if len(borrowed):
        is_borrowed = rows >= len(own)
        taken[is_borrowed] = borrowed[rows[is_borrowed] - len(own)]
    return taken
