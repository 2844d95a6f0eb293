"""One shard's batches, from memory if it fits the budget and otherwise through a shuffle buffer."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.dataset.sampling.loader import LoadedRows, Loader
from rlrecord.dataset.sampling.pool import BLANK, Deck, Pool
from rlrecord.dataset.sampling.prefetch import ahead
from rlrecord.dataset.sampling.units import Block, Spans, StepUnits
from rlrecord.dataset.trajectories.windows import MASK

LENGTHS = "lengths"

#: Smaller batches take less time to gather than to hand from one thread to another.
_THREAD_BYTES = 2**20
#: How many times its decoded size a row group takes while it is read and decoded, with what allocators hold back.
_DECODING = 11


class BatchPlan(NamedTuple):
    """How units become batches.

    Attributes:
        batches: How many an epoch has, in every shard. None for trajectories, where it varies.
    """

    batch_size: int
    window: int | None
    batches: int | None
    drop_last: bool
    memory_budget: int
    prefetch: int


class Mixer:
    """A card stands for a unit in the pool: a step's slot, a window's row of slots, or a trajectory's array of them."""

    def __init__(self, loader: Loader, units: StepUnits | Spans, plan: BatchPlan) -> None:
        self._loader = loader
        self._units = units
        self._plan = plan
        self._count = len(units)
        self._block_rows = units.block_rows
        self._rows = int(self._block_rows.sum())
        self._batch_rows = plan.batch_size * (plan.window or 1)
        if isinstance(units, Spans) and plan.window is None:
            self._batch_rows += int(units.length.max(initial=0))

    @property
    def is_empty(self) -> bool:
        plan = self._plan
        return not self._rows or plan.batches == 0 or (plan.drop_last and self._rows < plan.batch_size)

    @cached_property
    def capacity(self) -> int:
        """The rows that the pool holds."""
        plan, loader = self._plan, self._loader
        if self.is_empty:
            return self._rows
        block = int(self._block_rows.max())
        # The order of a stream depends on the capacity, and should be the same with prefetch turned off.
        batches = max(plan.prefetch, 2) + 2
        loading = _DECODING * int(np.diff(loader.starts).max()) + 2 * block
        drawing = batches * self._batch_rows
        # Slots and cards take a few words for each row, and for each step of padding.
        slots = max(self._rows, self._count * (plan.window or 1)) / self._rows
        row_bytes = loader.row_bytes + 8 + 24 * slots
        fitting = int(plan.memory_budget // row_bytes)
        if self._rows + max(loading, drawing) <= fitting:  # Held whole, it is loaded before any batch is drawn.
            return self._rows
        return min(self._rows, max(fitting - loading - drawing, fitting // 4, block + self._batch_rows))

    @property
    def in_memory(self) -> bool:
        return self.capacity == self._rows

    def batches(self, rngs: Iterable[np.random.Generator]) -> Generator[dict[str, Array], None, None]:
        """An epoch for each of the generators, with a flat dict for each batch."""
        if self.is_empty:
            return
        is_large = self._batch_rows * self._loader.row_bytes >= _THREAD_BYTES
        if self.in_memory:
            batches = self._from_memory(*self._resident, rngs)
        else:
            batches = self._from_stream(Pool(self._loader.examples, self.capacity), rngs)
        yield from ahead(batches, self._plan.prefetch if is_large else 0)

    @cached_property
    def _resident(self) -> tuple[Pool, Array]:
        pool = Pool(self._loader.examples, self._rows)
        cards, first = [], BLANK + 1
        for block in map(self._units.block, self._units.sweep()):
            slots = np.arange(first, first + len(block.rows))
            first += len(slots)
            cards.append(self._put(pool, slots, block, self._loader.read(block.rows)))
        return pool, np.concatenate(cards)

    def _from_memory(
        self, pool: Pool, cards: Array, rngs: Iterable[np.random.Generator]
    ) -> Generator[dict[str, Array] | None, None, None]:
        for rng in rngs:
            deck = Deck(rng)
            deck.add(cards)
            for slots, extra in self._draws(deck):
                yield pool.take(slots) | extra

    def _from_stream(
        self, pool: Pool, rngs: Iterable[np.random.Generator]
    ) -> Generator[dict[str, Array] | None, None, None]:
        """Blocks come in a random order, and each takes the slots of the units that were drawn to make room for it."""
        for rng in rngs:
            free, available = np.arange(BLANK + 1, BLANK + 1 + self.capacity), self.capacity
            deck = Deck(rng)
            draws = self._draws(deck)
            blocks = ahead(self._read(rng.permutation(len(self._block_rows))), min(self._plan.prefetch, 1))
            try:
                for block, pieces in blocks:
                    while available < len(block.rows):
                        # With drop_last the epoch may be over, but only once every block is in the pool.
                        slots, extra = next(draws)
                        freed = slots[slots != BLANK]
                        free[available : available + len(freed)] = freed
                        available += len(freed)
                        yield pool.take(slots) | extra
                    available -= len(block.rows)
                    deck.add(self._put(pool, np.sort(free[available : available + len(block.rows)]), block, pieces))
                    del pieces
                    yield None
            finally:
                blocks.close()
            for slots, extra in draws:
                yield pool.take(slots) | extra

    def _read(self, numbers: Array) -> Generator[tuple[Block, list[LoadedRows]] | None, None, None]:
        for block in map(self._units.block, numbers.tolist()):
            yield block, list(self._loader.read(block.rows))

    def _put(self, pool: Pool, slots: Array, block: Block, pieces: Iterable[LoadedRows]) -> Array:
        """Fills the slots, and returns the block's cards."""
        for places, arrays in pieces:
            pool.put(slots[places], arrays)
            del arrays
        if block.lengths is None:
            return slots
        if self._plan.window is None:
            # Copies, so that a trajectory that waits long does not keep its whole block's slots.
            return object_array([own.copy() for own in np.split(slots, np.cumsum(block.lengths)[:-1])])
        cards = np.full((len(block.lengths), self._plan.window), BLANK)
        cards[np.arange(self._plan.window) < block.lengths[:, None]] = slots
        return cards

    def _draws(self, deck: Deck) -> Iterator[tuple[Array, dict[str, Array]]]:
        """The slots of each batch of an epoch, with its mask or its lengths."""
        plan = self._plan
        if plan.batches is None:
            yield from self._trajectory_draws(deck)
            return
        for size in self._sizes(plan.batches):
            slots = deck.draw(size)
            yield slots, {} if plan.window is None else {MASK: slots != BLANK}

    def _sizes(self, batches: int) -> Iterator[int]:
        size = self._plan.batch_size
        if self._plan.drop_last:
            return itertools.repeat(size, batches)
        full, rest = divmod(self._count, size)
        last = [rest] if rest else []
        if full + len(last) < batches and size > 1:
            # Another shard has one unit more, and with it one batch more.
            full, last = full - 1, [size - size // 2, size // 2]
        return itertools.chain(itertools.repeat(size, full), last)

    def _trajectory_draws(self, deck: Deck) -> Iterator[tuple[Array, dict[str, Array]]]:
        while deck:
            drawn, steps = [], 0
            while deck and steps < self._plan.batch_size:
                drawn.append(deck.draw(1)[0])
                steps += len(drawn[-1])
            if steps >= self._plan.batch_size or not self._plan.drop_last:
                yield np.concatenate(drawn), {LENGTHS: np.array(list(map(len, drawn)), np.int64)}
