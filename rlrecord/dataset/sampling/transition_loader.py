"""A loader whose rows are n-step transitions, or have stacks of frames, or both."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.sampling.loader import ChunkLoader, LoadedRows, Loader, RowProbe, row_bytes
from rlrecord.dataset.sampling.neighbours import (
    CacheRoom,
    DecodedChunk,
    Line,
    Neighbours,
    Strands,
    gathered,
    most_lent_rows,
)
from rlrecord.dataset.sampling.transitions import (
    DISCOUNT,
    LAST_STEP_KEYS,
    TransitionPlan,
    key_of,
    obs_leaf,
    stacked_names,
)
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.format.dtypes import promote

#: The shares of the budget for chunks that wait for their turn, and for the rows that chunks lend each other.
_WAITING_SHARE, _LENT_SHARE = 1 / 10, 1 / 6
#: More chunks than this seldom lie between a step and the next.
_MOST_WAITING = 8
#: What strands, a line and the sums along it take for each row.
_LINE_BYTES = 64

#: Gives a column at places in a line.
_ColumnAt = Callable[[str, Array], Array]


class _LinedChunk(NamedTuple):
    number: int
    decoded: DecodedChunk
    line: Line


class TransitionLoader(ChunkLoader):
    """Makes each row of the steps around it. To its users, a chunk is a piece of one of the scan's: see `piece_starts`.

    Args:
        steps: Gives the single steps, with the columns of `names_to_read`.
        unasked: Those of its columns that were not chosen.
        budget: The sampler's bytes.

    Attributes:
        cache_bytes: How many of those it takes, besides the chunk that any loader has in hand.
    """

    def __init__(
        self,
        steps: Loader,
        index: Trajectories,
        plan: TransitionPlan,
        unasked: Sequence[str],
        starts: Array,
        budget: int,
    ) -> None:
        self._steps, self._index, self._plan, self.starts = steps, index, plan, starts
        self._names = [name for name in steps.probe.examples if name not in unasked]
        self._stacked = stacked_names(self._names) if plan.frame_stack else []
        self._summed = [name for name in self._names if plan.n_step and key_of(name) == "rewards"]
        self._of_last = [name for name in steps.probe.examples if plan.n_step and key_of(name) in LAST_STEP_KEYS]
        self.follows, self.lead = steps.follows, plan.ahead + 1
        #: The index also counts the chunks without rows.
        self._in_index = np.flatnonzero(np.diff(index.chunk_starts)).tolist()
        self._in_hand: _LinedChunk | None = None

        borrowed = dict.fromkeys([*self._summed, *map(obs_leaf, self._stacked), *(self._of_last if plan.ahead else ())])
        step_bytes = steps.probe.row_bytes + _LINE_BYTES
        unlent_bytes = sum(row_bytes(rows) for name, rows in steps.probe.examples.items() if name not in borrowed)
        lent_bytes = steps.probe.row_bytes - unlent_bytes + 8  # With its row's number.
        room = CacheRoom(
            min(max(int(_WAITING_SHARE * budget) // (steps.chunk_rows * step_bytes), 1), _MOST_WAITING),
            min(most_lent_rows(index, plan.behind + plan.ahead), int(_LENT_SHARE * budget) // lent_bytes),
        )
        self._neighbours = Neighbours(self._decode, steps.starts, borrowed, (plan.behind, plan.ahead), room)
        chunks = 1 + (min(room.chunks, len(self._in_index) - 1) if room.lent_rows else 0)
        self.cache_bytes = chunks * steps.chunk_rows * step_bytes + room.lent_rows * lent_bytes

    @cached_property
    def probe(self) -> RowProbe:
        steps = self._steps.probe
        examples = {name: steps.examples[name] for name in self._names}
        for name in self._stacked:
            examples[name] = np.empty((0, self._plan.behind + 1, *examples[name].shape[1:]), examples[name].dtype)
        for name in self._summed:
            examples[name] = examples[name].astype(promote(examples[name].dtype, np.dtype(np.float32)))
        if self._plan.n_step:
            dtype = examples["rewards"].dtype if "rewards" in examples else np.float32
            examples[DISCOUNT] = np.empty(steps.examples["terminateds"].shape, dtype)
        in_objects = steps.row_bytes - sum(map(row_bytes, steps.examples.values()))
        if any(examples[name].dtype.hasobject for name in self._stacked):
            in_objects *= self._plan.behind + 1  # Stacks that come back from a scratch file share no objects.
        return RowProbe(examples, sum(map(row_bytes, examples.values())) + in_objects)

    def read_all(self, by_chunk: Iterable[tuple[Array, Array]], skip: int = 0) -> Generator[LoadedRows, None, None]:
        try:
            yield from super().read_all(by_chunk, skip)
        finally:
            self._in_hand = None
            self._neighbours.forget()

    def rows_of(self, number: int, kept: Array | slice) -> dict[str, Array]:
        chunk = self._lined(int(np.searchsorted(self._steps.starts, self.starts[number], "right")) - 1)
        skipped = int(self.starts[number] - self._steps.starts[chunk.number])
        rows = slice(kept.start + skipped, kept.stop + skipped) if isinstance(kept, slice) else kept + skipped
        own, line, plan = chunk.decoded.arrays, chunk.line, self._plan
        places = line.places[rows]
        strand = np.repeat(np.arange(len(line.bounds) - 1), np.diff(line.bounds))[places]
        # The places of the earliest and the latest step that each row may need.
        first = np.maximum(places - plan.behind, line.bounds[strand])
        latest = np.minimum(places + plan.ahead, line.bounds[strand + 1] - 1)
        at = self._reader(chunk, first, latest)
        last, arrays = self._n_step(at, len(line.rows), places, latest) if plan.n_step else (places, {})
        back = np.arange(plan.behind, -1, -1)
        for name in self.probe.examples:
            if name in self._stacked and key_of(name) == "obs":
                arrays[name] = at(name, np.maximum(places[:, None] - back, first[:, None]))
            elif name in self._stacked:
                # The step after the last may be unknown, so the newest frame is the last step's own `new_obs`.
                arrays[name] = at(obs_leaf(name), np.clip(last[:, None] + 1 - back, first[:, None], last[:, None]))
                arrays[name][:, -1] = at(name, last) if plan.ahead else own[name][rows]
            elif name in self._of_last and plan.ahead:
                arrays[name] = at(name, last)
            elif name not in arrays:
                is_view_of_part = isinstance(rows, slice) and len(places) < len(line.places)  # It would keep the rest.
                arrays[name] = own[name][rows].copy() if is_view_of_part else own[name][rows]
        return arrays

    def _decode(self, number: int) -> DecodedChunk:
        return DecodedChunk(self._steps.whole(number), Strands(self._index, self._in_index[number]))

    def _lined(self, number: int) -> _LinedChunk:
        """One of the scan's chunks. It stays in hand for its next piece."""
        if (chunk := self._in_hand) is None or chunk.number != number:
            self._in_hand = chunk = None
            decoded = self._neighbours.chunk(number)
            line = Line(self._index, decoded.strands, self._plan.behind, self._plan.ahead)
            self._in_hand = chunk = _LinedChunk(number, decoded, line)
        return chunk

    def _reader(self, chunk: _LinedChunk, first: Array, last: Array) -> _ColumnAt:
        """What reads a column at places within these ranges. Only the chunks that have those are decoded for it."""
        own, line, count = chunk.decoded.arrays, chunk.line, len(chunk.line.places)
        is_needed = np.ones(len(line.borrowed), bool)
        if len(first) < count:
            opened, closed = (np.bincount(ends, minlength=len(line.rows) + 1) for ends in (first, last + 1))
            is_needed = np.cumsum(opened - closed)[:-1][line.rows >= count] > 0
        rows = line.rows.copy()
        is_borrowed = rows >= count
        needed = line.borrowed[rows[is_borrowed][is_needed] - count]
        # A place that no row needs reads the chunk's first row, and what it reads is not used.
        rows[is_borrowed] = np.where(is_needed, count - 1 + np.cumsum(is_needed), 0)
        borrowed = self._neighbours.borrow(needed, chunk.number, chunk.decoded) if len(needed) else {}
        return lambda name, places: gathered(own[name], borrowed.get(name, own[name][:0]), rows[places])

    def _n_step(self, at: _ColumnAt, length: int, places: Array, latest: Array) -> tuple[Array, dict[str, Array]]:
        """The place of the last step of the transition from each of these places, and its sums and its discount."""
        examples, gamma, line = self.probe.examples, self._plan.gamma, np.arange(length)

        def flags(name: str) -> Array:
            return np.asarray(np.ma.filled(at(name, line), 0), bool).reshape(-1)

        terminated = flags("terminateds")
        is_end = terminated | flags("truncateds") if "truncateds" in self._of_last else terminated.copy()
        is_end[-1] = True
        ends = np.flatnonzero(is_end)
        last = np.minimum(np.repeat(ends, np.diff(ends, prepend=-1))[places], latest)
        further, made = last - places, {}
        most = int(further.max())
        for name in self._summed:
            rewards = np.asarray(at(name, line), np.float64)
            sums, reach = rewards[places], further.reshape(-1, *(1,) * (rewards.ndim - 1))
            with np.errstate(invalid="ignore", over="ignore"):
                for step in range(1, most + 1 if gamma else 0):
                    # Left out, and not multiplied by 0, so that a NaN does not spread to the episode before.
                    sums += np.where(reach >= step, gamma**step * rewards.take(places + step, 0, mode="clip"), 0)
                made[name] = sums.astype(examples[name].dtype)
        discount = (gamma ** np.arange(1, most + 2)).astype(examples[DISCOUNT].dtype)[further]
        discount[terminated[last]] = 0
        return last, made | {DISCOUNT: discount.reshape(-1, *examples[DISCOUNT].shape[1:])}


def piece_starts(steps: Loader, plan: TransitionPlan) -> Array:
    """`Loader.starts`, with chunks cut into pieces that take about as much memory stacked as the largest did before."""
    if not plan.behind or not steps.starts[-1]:
        return steps.starts
    probe = steps.probe
    stacked_bytes = sum(row_bytes(probe.examples[name]) for name in stacked_names(list(probe.examples)))
    most_rows = math.ceil(steps.chunk_rows / round(1 + plan.behind * stacked_bytes / max(probe.row_bytes, 1)))
    rows = np.diff(steps.starts)
    pieces = -(-rows // most_rows)
    before = ranges(np.zeros_like(pieces), pieces) * np.repeat(rows, pieces) // np.repeat(pieces, pieces)
    return np.append(np.repeat(steps.starts[:-1], pieces) + before, steps.starts[-1])
