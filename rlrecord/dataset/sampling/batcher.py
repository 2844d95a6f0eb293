"""One shard's batches, drawn from a shuffle buffer.

Each step that is loaded gets a row of the buffer. A unit is then known by its buffer rows: one for a step, a row of
`window` of them for a window, and an array of them for a trajectory. Only these numbers are shuffled, on a
`ShuffledStack`. A batch is the units on top of the stack, whose steps are copied out of the buffer.

A shard that fits the budget is loaded once, and each epoch shuffles all of its units. A larger one is streamed in each
epoch: its groups of units are loaded in a random order, and whenever the next group does not fit, batches are drawn
until enough buffer rows are free.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.dataset.sampling.buffer import PADDING_ROW, ShuffleBuffer, ShuffledStack
from rlrecord.dataset.sampling.loader import LoadedRows, Loader
from rlrecord.dataset.sampling.prefetch import ahead
from rlrecord.dataset.sampling.units import SequenceUnits, StepUnits, UnitGroup
from rlrecord.dataset.trajectories.windows import MASK

LENGTHS = "lengths"

#: Batches, by column name. A None between them gives `ahead` a moment to stop.
_FlatBatches = Generator[dict[str, Array] | None, None, None]
#: Smaller batches take less time to gather than to hand from one thread to another.
_THREAD_BYTES = 2**20
#: How many times its decoded size a row group takes while it is read and decoded, with what allocators hold back.
_DECODING_FACTOR = 11


class BatchPlan(NamedTuple):
    """The checked arguments of `Dataset.sampler` that say how units become batches."""

    batch_size: int
    window: int | None
    drop_last: bool
    memory_budget: int
    prefetch: int


class ShardBatcher:
    """Makes the batches of one shard, and keeps the shard in memory between epochs if it fits.

    Args:
        epoch_batches: How many batches an epoch has, in every shard. None for trajectories, where it varies.
    """

    def __init__(
        self, loader: Loader, units: StepUnits | SequenceUnits, plan: BatchPlan, epoch_batches: int | None
    ) -> None:
        self._loader, self._units, self._plan, self._epoch_batches = loader, units, plan, epoch_batches
        self._rows = int(units.group_rows.sum())
        #: The most rows that a batch can have, padding included.
        self._batch_rows = plan.batch_size * (plan.window or 1)
        if isinstance(units, SequenceUnits) and plan.window is None:
            self._batch_rows += int(units.length.max(initial=0))

    @property
    def is_empty(self) -> bool:
        """Whether an epoch has no batch."""
        too_few_rows = self._plan.drop_last and self._rows < self._plan.batch_size
        return not self._rows or self._epoch_batches == 0 or too_few_rows

    @cached_property
    def capacity(self) -> int:
        """How many steps the buffer holds: what the budget leaves after those that are being loaded and drawn."""
        if self.is_empty:
            return self._rows
        plan, largest_group = self._plan, int(self._units.group_rows.max())
        loading = _DECODING_FACTOR * int(np.diff(self._loader.starts).max()) + 2 * largest_group
        # The order of a stream depends on the capacity, and should be the same with prefetch turned off.
        drawing = (max(plan.prefetch, 2) + 2) * self._batch_rows
        # The free list and the stack take a few words for each step, and for each step of padding.
        padded_share = max(self._rows, len(self._units) * (plan.window or 1)) / self._rows
        fitting = int(plan.memory_budget // (self._loader.probe.row_bytes + 8 + 24 * padded_share))
        if self._rows + max(loading, drawing) <= fitting:  # Held whole, it is loaded before any batch is drawn.
            return self._rows
        return min(self._rows, max(fitting - loading - drawing, fitting // 4, largest_group + self._batch_rows))

    @property
    def in_memory(self) -> bool:
        return self.capacity == self._rows

    def batches(self, rngs: Iterable[np.random.Generator]) -> Generator[dict[str, Array], None, None]:
        """An epoch for each of the generators, with a flat dict for each batch. The shard must not be empty."""
        is_large = self._batch_rows * self._loader.probe.row_bytes >= _THREAD_BYTES
        if self.in_memory:
            batches = self._from_memory(*self._whole_shard, rngs)
        else:
            batches = self._from_stream(ShuffleBuffer(self._loader.probe.examples, self.capacity), rngs)
        return ahead(batches, self._plan.prefetch if is_large else 0)

    @cached_property
    def _whole_shard(self) -> tuple[ShuffleBuffer, Array]:
        """A buffer with all the shard's steps, and the buffer rows of each unit."""
        buffer = ShuffleBuffer(self._loader.probe.examples, self._rows)
        units, first_free = [], PADDING_ROW + 1
        for group in self._units.all_groups():
            rows = np.arange(first_free, first_free + len(group.rows))
            first_free += len(rows)
            units.append(self._put(buffer, rows, group, self._loader.read(group.rows)))
        return buffer, np.concatenate(units)

    def _from_memory(self, buffer: ShuffleBuffer, units: Array, rngs: Iterable[np.random.Generator]) -> _FlatBatches:
        for rng in rngs:
            stack = ShuffledStack(rng)
            stack.add(units)
            for rows, added in self._draws(stack):
                yield buffer.take(rows) | added

    def _from_stream(self, buffer: ShuffleBuffer, rngs: Iterable[np.random.Generator]) -> _FlatBatches:
        """Groups come in a random order, and each takes the rows of the units that were drawn to make room for it."""
        for rng in rngs:
            # The free buffer rows are `free[:available]`.
            free, available = np.arange(PADDING_ROW + 1, PADDING_ROW + 1 + self.capacity), self.capacity
            stack = ShuffledStack(rng)
            draws = self._draws(stack)
            order = rng.permutation(len(self._units.group_rows))
            with contextlib.closing(ahead(self._read(order), min(self._plan.prefetch, 1))) as groups:
                for group, loaded in groups:
                    needed = len(group.rows)
                    while available < needed:
                        # With drop_last the epoch may be over, but only once every group is in the buffer.
                        rows, added = next(draws)
                        freed = rows[rows != PADDING_ROW]
                        free[available : available + len(freed)] = freed
                        available += len(freed)
                        yield buffer.take(rows) | added
                    available -= needed
                    stack.add(self._put(buffer, np.sort(free[available : available + needed]), group, loaded))
                    del loaded
                    yield None
            for rows, added in draws:
                yield buffer.take(rows) | added

    def _read(self, numbers: Array) -> Generator[tuple[UnitGroup, list[LoadedRows]] | None, None, None]:
        for group in map(self._units.group, numbers.tolist()):
            yield group, list(self._loader.read(group.rows))

    def _put(self, buffer: ShuffleBuffer, rows: Array, group: UnitGroup, loaded: Iterable[LoadedRows]) -> Array:
        """Store a group's steps in these buffer rows, and return the rows of each of its units."""
        for places, arrays in loaded:
            buffer.put(rows[places], arrays)
            del arrays
        if group.lengths is None:
            return rows
        if self._plan.window is None:
            # Copies, so that a trajectory that waits long does not keep the row numbers of its whole group.
            return object_array([trajectory.copy() for trajectory in np.split(rows, np.cumsum(group.lengths)[:-1])])
        windows = np.full((len(group.lengths), self._plan.window), PADDING_ROW)
        windows[np.arange(self._plan.window) < group.lengths[:, None]] = rows
        return windows

    def _draws(self, stack: ShuffledStack) -> Iterator[tuple[Array, dict[str, Array]]]:
        """The buffer rows of each batch of an epoch, with the column that is added to it: a mask, or lengths."""
        plan = self._plan
        if self._epoch_batches is not None:
            for rows in map(stack.draw, self._batch_sizes(self._epoch_batches)):
                yield rows, {} if plan.window is None else {MASK: rows != PADDING_ROW}
            return
        while stack:
            trajectories, steps = [], 0
            while stack and steps < plan.batch_size:
                trajectories.append(stack.draw(1)[0])
                steps += len(trajectories[-1])
            if steps >= plan.batch_size or not plan.drop_last:
                yield np.concatenate(trajectories), {LENGTHS: np.array(list(map(len, trajectories)), np.int64)}

    def _batch_sizes(self, batches: int) -> Iterator[int]:
        """How many steps or windows each of an epoch's batches has."""
        size = self._plan.batch_size
        if self._plan.drop_last:
            return itertools.repeat(size, batches)
        full, rest = divmod(len(self._units), size)
        last = [rest] if rest else []
        if full + len(last) < batches and size > 1:
            # Another shard has one unit more, and with it one batch more.
            full, last = full - 1, [size - size // 2, size // 2]
        return itertools.chain(itertools.repeat(size, full), last)
