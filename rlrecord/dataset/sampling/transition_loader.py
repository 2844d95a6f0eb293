"""A loader whose rows are n-step transitions, or have stacks of frames, or both."""

import math
from collections.abc import Generator, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.sampling.loader import ChunkLoader, LoadedRows, Loader, RowProbe, row_bytes
from rlrecord.dataset.sampling.neighbours import Line, LinedChunk, Neighbours, gathered, most_lent_rows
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

#: The share of the budget for chunks that wait for their turn, and the same for the rows that chunks lend each other.
_CACHE_SHARE = 1 / 10
#: What a line and the sums along it take for each row.
_LINE_BYTES = 64


class _LinkedChunk(NamedTuple):
    """All that it takes to make any of a chunk's rows.

    Attributes:
        first, last: For each row, the places in the line of the earliest step that it can reach, and of its last step.
        made: The columns that n-step transitions have anew, for every row.
    """

    number: int
    arrays: dict[str, Array]
    borrowed: dict[str, Array]
    line: Line
    first: Array
    last: Array
    made: dict[str, Array]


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
        self._linked: _LinkedChunk | None = None

        step_bytes, room = steps.probe.row_bytes + _LINE_BYTES, int(_CACHE_SHARE * budget)
        lent_rows = min(most_lent_rows(index, plan.behind + plan.ahead), room // step_bytes)
        whole = max(room // (steps.chunk_rows * step_bytes), 1)
        borrowed = dict.fromkeys([*self._summed, *self._of_last, *self._stacked, *map(obs_leaf, self._stacked)])
        self._neighbours = Neighbours(self._lined, steps.starts, borrowed, whole, lent_rows)
        whole = min(self._neighbours.most_whole, len(self._in_index) - 1) if lent_rows else 0
        self.cache_bytes = ((whole + 1) * steps.chunk_rows + lent_rows) * step_bytes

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
        return RowProbe(examples, sum(map(row_bytes, examples.values())) + in_objects)

    def read_all(self, by_chunk: Iterable[tuple[Array, Array]], skip: int = 0) -> Generator[LoadedRows, None, None]:
        try:
            yield from super().read_all(by_chunk, skip)
        finally:
            self._linked = None
            self._neighbours.forget()

    def rows_of(self, number: int, kept: Array | slice) -> dict[str, Array]:
        chunk = self._link(int(np.searchsorted(self._steps.starts, self.starts[number], "right")) - 1)
        skipped = int(self.starts[number] - self._steps.starts[chunk.number])
        rows = slice(kept.start + skipped, kept.stop + skipped) if isinstance(kept, slice) else kept + skipped
        line, last = chunk.line, chunk.last[rows]
        is_whole = isinstance(rows, slice) and len(last) == len(line.places)

        def at(name: str, places: Array) -> Array:
            return gathered(chunk.arrays[name], chunk.borrowed, name, line.rows[places])

        def stack_places(newest: Array) -> Array:
            return np.maximum(newest[:, None] - np.arange(self._plan.behind, -1, -1), chunk.first[rows, None])

        arrays = {}
        for name in self.probe.examples:
            if name in self._stacked and key_of(name) == "obs":
                arrays[name] = at(name, stack_places(line.places[rows]))
            elif name in self._stacked:
                # The step after the last may be unknown, so the newest frame is the last step's own `new_obs`.
                arrays[name] = at(obs_leaf(name), np.minimum(stack_places(last + 1), last[:, None]))
                arrays[name][:, -1] = at(name, last) if self._plan.ahead else chunk.arrays[name][rows]
            elif name in self._of_last and self._plan.ahead:
                arrays[name] = at(name, last)
            else:
                column = chunk.made[name] if name in chunk.made else chunk.arrays[name]
                # A view would keep the whole chunk in memory.
                arrays[name] = column[rows].copy() if isinstance(rows, slice) and not is_whole else column[rows]
        return arrays

    def _lined(self, number: int) -> LinedChunk:
        arrays = self._steps.rows_of(number, slice(0, int(np.diff(self._steps.starts[number : number + 2])[0])))
        return LinedChunk(arrays, Line(self._index, self._in_index[number], self._plan.behind, self._plan.ahead))

    def _link(self, number: int) -> _LinkedChunk:
        """One of the scan's chunks. It is kept for its next piece."""
        if (linked := self._linked) is not None and linked.number == number:
            return linked
        self._linked = linked = None
        (arrays, line), borrowed = self._neighbours.chunk(number)
        first = np.repeat(line.bounds[:-1], np.diff(line.bounds))[line.places] if self._stacked else line.places
        last, made = line.places, {}
        if self._plan.n_step:
            names = [*self._summed, *(name for name in ("terminateds", "truncateds") if name in arrays)]
            last, made = self._n_step(line, {name: gathered(arrays[name], borrowed, name, line.rows) for name in names})
        self._linked = linked = _LinkedChunk(number, arrays, borrowed, line, first, last, made)
        return linked

    def _n_step(self, line: Line, lined: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        """The place of each row's last step, and its sums and discount, given the rewards and flags along the line."""
        examples, gamma, places = self.probe.examples, self._plan.gamma, np.arange(len(line.rows))
        flags = {n: np.ma.filled(lined[n], 0).reshape(-1).astype(bool) for n in lined if key_of(n) != "rewards"}
        is_end = flags["terminateds"] | flags.get("truncateds", False)
        is_end[line.bounds[1:] - 1] = True
        ends = np.flatnonzero(is_end)
        #: How many steps after its first each transition has.
        further = np.minimum(np.repeat(ends, np.diff(ends, prepend=-1)) - places, self._plan.ahead)
        own_further, most = further[line.places], int(further.max())
        last, made = line.places + own_further, {}
        for name in self._summed:
            rewards = np.asarray(lined[name], np.float64)
            sums, reach = rewards.copy(), further.reshape(-1, *(1,) * (rewards.ndim - 1))
            with np.errstate(invalid="ignore", over="ignore"):
                for step in range(1, most + 1 if gamma else 0):
                    # Left out, and not multiplied by 0, so that a NaN does not spread to the episode before.
                    np.add(sums[:-step], gamma**step * rewards[step:], sums[:-step], where=reach[:-step] >= step)
                made[name] = sums[line.places].astype(examples[name].dtype)
        discount = (gamma ** np.arange(1, most + 2)).astype(examples[DISCOUNT].dtype)[own_further]
        discount[flags["terminateds"][last]] = 0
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
