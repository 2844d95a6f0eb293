"""One shard's batches, drawn from a shuffle buffer.

Each step that is loaded gets a row of the buffer. A unit is then known by its buffer rows: one for a step, a row of
`window` of them for a window, and an array of them for a trajectory. Only these numbers are shuffled, on a
`ShuffledStack`. A batch is the units on top of the stack, whose steps are copied out of the buffer.

A shard that fits the budget, decoded or compressed, is loaded once, and each epoch shuffles all of its units. A larger
one is streamed in each epoch: its groups of units are loaded in a random order, and whenever the next group does not
fit, batches are drawn until enough buffer rows are free. For an exact shuffle those groups are random `Buckets`.
Otherwise they are the units as they were written.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.dataset.sampling.buffer import PADDING_ROW, ShuffleBuffer, ShuffledStack
from rlrecord.dataset.sampling.loader import ChunkLoader, LoadedRows
from rlrecord.dataset.sampling.prefetch import ahead
from rlrecord.dataset.sampling.preparing import Preparation, release_memory
from rlrecord.dataset.sampling.units import SequenceUnits, StepUnits
from rlrecord.dataset.scratch import NoRoomError
from rlrecord.dataset.trajectories.windows import MASK
from rlrecord.errors import RLRecordWarning

LENGTHS = "lengths"

#: Batches, by column name. A None between them gives `ahead` a moment to stop.
_FlatBatches = Generator[dict[str, Array] | None, None, None]
#: Turns rows as a buffer holds them into the columns of a batch.
_Finish = Callable[[dict[str, Array]], dict[str, Array]]
#: Smaller batches take less time to gather than to hand from one thread to another.
_THREAD_BYTES = 2**20
#: The share of the budget that batches may take beside buckets. Fewer are made ahead if they would take more.
_BATCH_SHARE = 0.4
#: A trajectory that takes this share of the budget is half a bucket.
_LONG_SHARE = 1 / 24
#: How many times its decoded size a row group takes while it is read and decoded, with what allocators hold back.
_DECODING_FACTOR = 11
#: The same for a row group of frames, which Parquet stores as plain bytes.
_WIDE_DECODING_FACTOR = 3


class BatchPlan(NamedTuple):
    """The checked arguments of `Dataset.sampler` that say how units become batches."""

    batch_size: int
    window: int | None
    drop_last: bool
    memory_budget: int
    prefetch: int
    shuffle: Literal["exact", "stream"]
    scratch_dir: str | None


class _HeldShard(NamedTuple):
    """A buffer with all the shard's steps, and the buffer rows of each unit."""

    buffer: ShuffleBuffer
    units: Array


class _StreamedShard(NamedTuple):
    """Groups of units that go through a buffer with these `examples` and this `capacity` in each epoch."""

    examples: dict[str, Array]
    capacity: int
    #: The numbers of the groups, none of which is empty.
    groups: Array
    #: Given such a number, the rows in each of the group's units, or None for steps, and its rows.
    read: Callable[[int], tuple[Array | None, list[LoadedRows]]]


class ShardBatcher:
    """Makes the batches of one shard, and keeps the shard in memory between epochs if it fits.

    Args:
        epoch_batches: How many batches an epoch has, in every shard. None for trajectories, where it varies.
        seed: Decides which bucket each unit is in.
    """

    def __init__(
        self,
        loader: ChunkLoader,
        units: StepUnits | SequenceUnits,
        plan: BatchPlan,
        epoch_batches: int | None,
        seed: np.random.SeedSequence,
    ) -> None:
        self._loader, self._units, self._plan, self._epoch_batches = loader, units, plan, epoch_batches
        self._seed = seed
        self._rows = int(units.group_rows.sum())
        #: The most rows that a batch can have, padding included.
        self.batch_rows = plan.batch_size * (plan.window or 1)
        if isinstance(units, SequenceUnits) and plan.window is None:
            self.batch_rows += int(units.length.max(initial=0))

    @property
    def is_empty(self) -> bool:
        """Whether an epoch has no batch."""
        too_few_rows = self._plan.drop_last and self._rows < self._plan.batch_size
        return not self._rows or self._epoch_batches == 0 or too_few_rows

    @cached_property
    def capacity(self) -> int:
        """How many decoded steps a buffer may hold: what the budget leaves after those being loaded and drawn."""
        if self.is_empty:
            return self._rows
        if self.held_bytes <= self._plan.memory_budget:
            return self._rows
        fitting = int(self._plan.memory_budget // (self._loader.probe.row_bytes + self._numbering_bytes))
        least = int(self._units.group_rows.max()) + self.batch_rows
        return min(self._rows, max(fitting - self._loading_rows - self._drawing_rows, fitting // 4, least))

    @property
    def held_bytes(self) -> int:
        """The budget in which the shard is held decoded. It is then loaded before any batch is drawn."""
        rows = self._rows + max(self._loading_rows, self._drawing_rows)
        return math.ceil(rows * (self._loader.probe.row_bytes + self._numbering_bytes))

    @property
    def batch_bytes(self) -> int:
        return self.batch_rows * self._loader.probe.row_bytes

    @property
    def in_memory(self) -> bool:
        """Whether the shard is held whole. Only preparing it can tell whether it fits compressed."""
        if self.capacity == self._rows:
            return True
        return self._plan.shuffle == "exact" and self._compressed_shard is not None

    def batches(self, rngs: Iterable[np.random.Generator]) -> Generator[dict[str, Array], None, None]:
        """An epoch for each of the generators, with a flat dict for each batch. The shard must not be empty."""
        shard, finish = self._shard
        batch_bytes, prefetch = self.batch_bytes, self._plan.prefetch
        if isinstance(shard, _HeldShard):
            batches = self._from_memory(shard, finish, rngs)
        else:
            batches = self._from_stream(shard, finish, rngs)
            if self._plan.shuffle == "exact":
                release_memory()  # Each iteration has threads of its own.
                affordable = int(_BATCH_SHARE * self._plan.memory_budget / max(batch_bytes, 1))
                prefetch = min(prefetch, max(affordable - 2, 0))  # Two are in the caller's hands.
        return prefetched(batches, batch_bytes, prefetch)

    def take(self, rows: Array) -> dict[str, Array]:
        """The steps in these buffer rows of a shard that is `in_memory`. It holds each at its place, from 1 on."""
        shard, finish = self._shard
        assert isinstance(shard, _HeldShard)
        return finish(shard.buffer.take(rows))

    @property
    def _loading_rows(self) -> int:
        """What decoding a chunk and loading a group take, in rows."""
        return _DECODING_FACTOR * self._loader.chunk_rows + 2 * int(self._units.group_rows.max())

    @property
    def _drawing_rows(self) -> int:
        """The rows of the batches that exist at once. It is the same with prefetch turned off, and so is the order."""
        return (max(self._plan.prefetch, 2) + 2) * self.batch_rows

    @property
    def _numbering_bytes(self) -> float:
        """For each step, the few words that the free list and the stack take for it and its share of padding."""
        return 8 + 24 * (max(self._rows, len(self._units) * (self._plan.window or 1)) / self._rows)

    @cached_property
    def _shard(self) -> tuple[_HeldShard | _StreamedShard, _Finish]:
        """The shard in the best form that there is room for, and what turns that form's rows into a batch's."""
        examples = self._loader.probe.examples
        if self.capacity == self._rows:
            buffer = ShuffleBuffer(examples, self._rows)
            for places, arrays in self._loader.read_all(self._units.by_chunk()):
                buffer.put(PADDING_ROW + 1 + places, arrays)
                del arrays
            return self._held(buffer), _unchanged
        if self._plan.shuffle == "exact" and (prepared := self._compressed_shard or self._bucketed_shard()):
            release_memory()
            return prepared, self._preparation.compressor.decompress
        groups = np.arange(len(self._units.group_rows))
        return _StreamedShard(examples, self.capacity, groups, self._read_group), _unchanged

    @cached_property
    def _preparation(self) -> Preparation:
        return Preparation(self._loader, self._units, self._plan.memory_budget, self._plan.prefetch)

    @cached_property
    def _compressed_shard(self) -> _HeldShard | None:
        loading = _WIDE_DECODING_FACTOR * self._loader.chunk_bytes
        passing = max(loading, self._drawing_rows * self._loader.probe.row_bytes)
        buffer = self._preparation.in_buffer(
            int(self._plan.memory_budget - passing - self._rows * self._numbering_bytes)
        )
        return None if buffer is None else self._held(buffer)

    def _bucketed_shard(self) -> _StreamedShard | None:
        """None, after a warning, if there is no room for it. No batch has been drawn yet, so a stream can take over."""
        rng = np.random.default_rng(self._seed)
        try:
            buckets = self._preparation.in_buckets(self._plan.scratch_dir, self._numbering_bytes, rng)
        except NoRoomError as error:
            message = (
                f"The data is too large to shuffle within memory_budget, and {error}. It is streamed instead, so a "
                "batch mixes only a few row groups, which may harm training. Give a scratch_dir that can take "
                "it or a larger memory_budget, or shuffle='stream' to accept that."
            )
            warnings.warn(message, RLRecordWarning, stacklevel=2)
            return None
        longest = 1 if self._units.length is None else int(self._units.length.max())
        # The buffer holds two buckets, so that epochs mix them differently, unless a trajectory may fill one by itself.
        is_long = longest * self._loader.probe.row_bytes > _LONG_SHARE * self._plan.memory_budget
        held = 1 if is_long and self._epoch_batches is None else 2
        # It also holds enough rows to make a batch, whose padding takes none.
        drawn = self._plan.batch_size * (1 if self._plan.window is None else longest)
        capacity = min(held * int(buckets.group_rows.max()) + drawn, self._rows)
        examples = self._preparation.compressor.examples
        return _StreamedShard(examples, capacity, np.flatnonzero(buckets.group_rows), buckets.read)

    def _held(self, buffer: ShuffleBuffer) -> _HeldShard:
        return _HeldShard(buffer, self._unit_rows(PADDING_ROW + 1 + np.arange(self._rows), self._units.length))

    def _read_group(self, number: int) -> tuple[Array | None, list[LoadedRows]]:
        group = self._units.group(number)
        return group.lengths, list(self._loader.read(group.rows))

    def _from_memory(self, shard: _HeldShard, finish: _Finish, rngs: Iterable[np.random.Generator]) -> _FlatBatches:
        for rng in rngs:
            stack = ShuffledStack(rng)
            stack.add(shard.units)
            for rows, added in self._draws(stack):
                yield finish(shard.buffer.take(rows)) | added

    def _from_stream(self, shard: _StreamedShard, finish: _Finish, rngs: Iterable[np.random.Generator]) -> _FlatBatches:
        """Groups come in a random order, and each takes the rows of the units that were drawn to make room for it."""
        buffer = ShuffleBuffer(shard.examples, shard.capacity)
        for rng in rngs:
            # The free buffer rows are `free[:available]`.
            free, available = np.arange(PADDING_ROW + 1, PADDING_ROW + 1 + shard.capacity), shard.capacity
            stack = ShuffledStack(rng)
            draws = self._draws(stack)
            reads = (shard.read(number) for number in rng.permutation(shard.groups).tolist())
            with contextlib.closing(ahead(reads, min(self._plan.prefetch, 1))) as groups:
                for lengths, loaded in groups:
                    needed = sum(len(places) for places, _ in loaded)
                    while available < needed:
                        # With drop_last the epoch may be over, but only once every group is in the buffer.
                        rows, added = next(draws)
                        freed = rows[rows != PADDING_ROW]
                        free[available : available + len(freed)] = freed
                        available += len(freed)
                        yield finish(buffer.take(rows)) | added
                    available -= needed
                    rows = np.sort(free[available : available + needed])
                    while loaded:
                        places, arrays = loaded.pop()
                        buffer.put(rows[places], arrays)
                        del places, arrays
                    stack.add(self._unit_rows(rows, lengths))
                    yield None
            for rows, added in draws:
                yield finish(buffer.take(rows)) | added

    def _unit_rows(self, rows: Array, lengths: Array | None) -> Array:
        """The buffer rows of each unit, given those of units of these lengths end to end."""
        if lengths is None:
            return rows
        if self._plan.window is None:
            # Copies, so that a trajectory that waits long does not keep the row numbers of its whole group.
            return object_array([trajectory.copy() for trajectory in np.split(rows, np.cumsum(lengths)[:-1])])
        windows = np.full((len(lengths), self._plan.window), PADDING_ROW)
        windows[np.arange(self._plan.window) < lengths[:, None]] = rows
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


def prefetched(batches: _FlatBatches, batch_bytes: int, depth: int) -> Generator[dict[str, Array], None, None]:
    """The batches, made ahead on a thread if they are large enough for that to pay."""
    return ahead(batches, depth if batch_bytes >= _THREAD_BYTES else 0)


def _unchanged(batch: dict[str, Array]) -> dict[str, Array]:
    return batch
