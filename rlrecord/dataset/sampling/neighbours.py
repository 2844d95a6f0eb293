"""Which steps come before and after a chunk's, wherever they were written, and a cache from which to get them."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, changes, ranges
from rlrecord.dataset.sampling.buffer import take_rows
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.index import Trajectories

#: How many chunks that were decoded before their turn are kept whole, at most.
_MOST_WHOLE = 8


class Line:
    """A chunk's steps in the order of their trajectories, with the steps of other chunks that they need in between.

    A *leg* is as many consecutive steps of a stretch as the chunk has. The line has each leg, with up to `behind`
    steps before it and `ahead` after it, as far as its stretch goes. So a step's neighbours are beside it in the line.

    Attributes:
        rows: For each place in the line, its row among the chunk's rows followed by the `borrowed` ones.
        borrowed: The scan's number of each row that is in the line as another's neighbour.
        places: For each of the chunk's rows, its place.
        bounds: The places where each leg begins, with its neighbours, and last the length of the line.
        lent: The chunk's rows that the lines of any chunks borrow, in rising order.
    """

    def __init__(self, index: Trajectories, chunk: int, behind: int, ahead: int) -> None:
        spans, stretches = index.spans(chunk), index.stretches
        stretch = index.stretch[spans.fragment]
        position = index.position[spans.fragment] + spans.skipped
        order = np.argsort((stretch << 32) + position)
        stretch, position, span_rows = stretch[order], position[order], spans.rows[order].astype(np.int64)
        own_rows, own_before = ranges(spans.start[order], span_rows), np.cumsum(span_rows) - span_rows
        # From here on, each array has an element for each leg.
        firsts = np.flatnonzero(changes(stretch, position - own_before))
        stretch, position, own_before = stretch[firsts], position[firsts], own_before[firsts]
        steps, earlier = np.add.reduceat(span_rows, firsts), position - stretches.position[stretch]
        later = stretches.rows[stretch] - earlier - steps
        before, after = np.minimum(earlier, behind), np.minimum(later, ahead)
        self.bounds = np.append(0, np.cumsum(before + steps + after))
        begin = self.bounds[:-1]

        counts, trajectory = np.append(before, after), np.tile(stretches.trajectory[stretch], 2)
        self.borrowed = index.scan_rows(trajectory, np.append(position - before, position + steps), counts)
        own_places = ranges(begin + before, steps)
        self.rows, self.places = np.empty(self.bounds[-1], np.intp), np.empty(len(own_rows), np.intp)
        self.rows[own_places], self.places[own_rows] = own_rows, own_places
        borrowed_places = ranges(np.append(begin, begin + before + steps), counts)
        self.rows[borrowed_places] = len(own_rows) + np.arange(len(self.borrowed))

        heads, tails = np.minimum(steps, ahead) * (earlier > 0), np.minimum(steps, behind) * (later > 0)
        is_lent = np.zeros(len(own_rows), bool)
        is_lent[own_rows[ranges(np.append(own_before, own_before + steps - tails), np.append(heads, tails))]] = True
        self.lent = np.flatnonzero(is_lent)


class LinedChunk(NamedTuple):
    """A chunk's decoded rows, and its line."""

    arrays: dict[str, Array]
    line: Line


class _LentRows(NamedTuple):
    rows: Array
    arrays: dict[str, Array]


class Neighbours:
    """Decodes chunks and the rows that they borrow, and within its room keeps what saves decoding a chunk again.

    In a pass over the scan, a chunk that was decoded for its first rows is kept whole until its own turn. Of any
    chunk, the few rows that it lends are kept for longer. With too little room the answers are the same, but slower.

    Args:
        decode: Gives the chunk with this number.
        starts: The scan's number of each chunk's first row.
        names: The columns that are borrowed.
        whole, lent_rows: The room, in chunks that wait for their turn and in rows that are lent.
    """

    def __init__(
        self, decode: Callable[[int], LinedChunk], starts: Array, names: Collection[str], whole: int, lent_rows: int
    ) -> None:
        self._decode, self._starts, self._names = decode, starts, names
        self.most_whole, self._most_lent_rows = min(whole, _MOST_WHOLE), lent_rows
        # Both are oldest first. Two iterators may share them, so each use is one operation, or works on a copy.
        self._whole: dict[int, LinedChunk] = {}
        self._lent: dict[int, _LentRows] = {}

    def chunk(self, number: int) -> tuple[LinedChunk, dict[str, Array]]:
        """A chunk, and the columns of the rows that it borrows, if it borrows any."""
        chunk = self._whole.pop(number, None) or self._decode(number)
        own, borrowed = self._lent_by(chunk), chunk.line.borrowed
        order = np.argsort(borrowed, kind="stable")
        bounds = np.searchsorted(borrowed[order], self._starts)
        pieces = []
        for lender in np.flatnonzero(np.diff(bounds)).tolist():
            lent = own if lender == number else self._lent_from(lender)
            found = np.searchsorted(
                lent.rows, borrowed[order[bounds[lender] : bounds[lender + 1]]] - self._starts[lender]
            )
            pieces.append({name: array[found] for name, array in lent.arrays.items()})
        self._keep(number, own)
        back = np.argsort(order)
        return chunk, {n: tables.concatenate([piece.pop(n) for piece in pieces])[back] for n in self._names if pieces}

    def forget(self) -> None:
        """Let go of everything, after a pass."""
        self._whole, self._lent = {}, {}

    def _lent_from(self, number: int) -> _LentRows:
        if (lent := self._lent.get(number)) is None:
            if (chunk := self._whole.get(number)) is None:
                for oldest in list(self._whole)[: max(len(self._whole) + 1 - self.most_whole, 0)]:
                    self._whole.pop(oldest, None)
                chunk = self._whole[number] = self._decode(number)
            lent = self._lent_by(chunk)
        self._keep(number, lent)
        return lent

    def _lent_by(self, chunk: LinedChunk) -> _LentRows:
        return _LentRows(chunk.line.lent, {name: chunk.arrays[name][chunk.line.lent] for name in self._names})

    def _keep(self, number: int, lent: _LentRows) -> None:
        self._lent.pop(number, None)
        if len(lent.rows):
            self._lent[number] = lent
        kept = list(self._lent.items())
        excess = sum(len(rows) for _, (rows, _) in kept) - self._most_lent_rows
        for oldest, (rows, _) in kept:
            if excess <= 0:
                break
            self._lent.pop(oldest, None)
            excess -= len(rows)


def most_lent_rows(index: Trajectories, reach: int) -> int:
    """At most how many rows all the chunks lend, if each step needs `reach` others."""
    rows = int(index.length.sum())
    return rows if index.interleaving else min((len(index.fragments) - len(index.stretches.rows)) * reach, rows)


def gathered(own: Array, borrowed: Mapping[str, Array], name: str, rows: Array) -> Array:
    """These rows of a chunk's column, where the borrowed ones follow its own, without copying the others."""
    others = borrowed.get(name, own[:0])
    if np.ma.isMaskedArray(own) or np.ma.isMaskedArray(others) or own.ndim == 1:
        return np.asanyarray(tables.concatenate([own, others])[rows])
    taken = take_rows(own, rows)
    if len(others):
        is_borrowed = rows >= len(own)
        taken[is_borrowed] = others[rows[is_borrowed] - len(own)]
    return taken
