"""The sampler of a mix: each dataset has a batcher of its own, and a batch takes its share from each."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array
from rlrecord.dataset.reconciling import all_together, reconciled_mix
from rlrecord.dataset.sampling.batcher import LENGTHS
from rlrecord.dataset.sampling.buffer import new_rows
from rlrecord.dataset.sampling.sampler import NO_EPOCH, Sampler, chosen_names
from rlrecord.dataset.sampling.shares import Shares
from rlrecord.dataset.sampling.source import Batcher, UnitPlan, Units, UnitSource
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables

_Columns = dict[str, Array]
#: Rows of this size are copied once, each to its place. Narrower ones are quicker to join and then gather.
_WIDE_BYTES = 512
#: A dataset's batcher gives about this much at once if its share of a batch is less, since each call takes time.
_DRAWN_BYTES = 2**18


class MixSampler(Sampler):
    """What `Mix.sampler` gives. Its docstring says what an epoch is.

    Args:
        scans, weights: Of the datasets whose weight is not 0. The scans come by their numbers in the mix.
        options: Those of `Sampler`.
    """

    _CACHES = (*Sampler._CACHES, "_shards_of_sources", "_batchers")

    def __init__(self, scans: Mapping[int, Scan], weights: Sequence[float], batch_size: int, **options: Any) -> None:
        self._scans, self._weights = scans, weights
        super().__init__(all_together(scans), batch_size, **options)

    @property
    def in_memory(self) -> bool:
        """Whether this shard of every dataset is held in memory."""
        return all(batcher.in_memory for batcher in self._batchers)

    def __len__(self) -> int:
        return self._fixed_epochs() * -(-self._epoch_units // self._plan.batch_size)

    def __repr__(self) -> str:
        rank, ranks = self._splits[0]
        names = ", ".join(repr(source.name) for source in self._sources)
        shard = f", rank {rank} of {ranks}" if ranks > 1 else ""
        return f"<rlrecord sampler of a mix of {names}: {self._epoch_units:,} {self._unit} an epoch{shard}>"

    def _open(self, scan: Scan, columns: ColumnNames, plan: UnitPlan) -> UnitSource:
        """The first dataset's source. It speaks for all, as they have the same columns in the same forms."""
        self._scans, names = reconciled_mix(self._scans, None if columns is None else chosen_names(scan, columns))
        self._sources = [UnitSource(each, names, plan, columns is None, scan) for each in self._scans.values()]
        return self._sources[0]

    @cached_property
    def _shards_of_sources(self) -> list[Units]:
        """Every shard needs units of every dataset, so those of one that has too few are shared."""
        return [self._shard_of(source.units, may_share=True) for source in self._sources]

    @property
    def _unit_weights(self) -> Sequence[float]:
        """Each dataset's share of the units. It takes more of short trajectories to give a share of the steps."""
        if self._unit != "trajectories":
            return self._weights
        shards = self._shards_of_sources
        return [w * len(units) / int(units.group_rows.sum()) for w, units in zip(self._weights, shards, strict=True)]

    @property
    def _epoch_units(self) -> int:
        """How many units an epoch of this shard has. Of steps or windows, every shard has as many."""
        if self._unit == "trajectories":
            steps = sum(scan.rows for scan in self._scans.values()) / self._shards
            return max(round(steps * sum(self._unit_weights)), 1)
        units, size = sum(len(source.units) for source in self._sources), self._plan.batch_size
        return units // (size * self._shards) * size if self._plan.drop_last else -(-units // self._shards)

    @property
    def _is_empty(self) -> bool:
        if self._unit == "trajectories" and self._plan.drop_last:
            return sum(scan.rows for scan in self._scans.values()) < self._plan.batch_size * self._shards
        return not self._epoch_units

    def _why_empty(self) -> str:
        return (
            f"The datasets of the mix are too small for a batch of {self._plan.batch_size} in each of {self._shards} "
            "shards. Use fewer ranks or workers, a smaller batch_size or drop_last=False."
        )

    @cached_property
    def _batchers(self) -> list[Batcher]:
        """One for each dataset, whose batches are at least its share of a mixed one, or one trajectory."""
        plan, is_whole = self._plan._replace(drop_last=False), self._unit == "trajectories"
        unit_bytes = (plan.window or 1) * max(1, *(source.row_bytes for source in self._sources))
        least = min(_DRAWN_BYTES, plan.memory_budget // (64 * len(self._sources))) // unit_bytes
        sizes = [1 if is_whole else max(math.ceil(weight * plan.batch_size), least) for weight in self._weights]
        plans = [plan._replace(batch_size=size) for size in sizes]
        seeds = self._seed_of(NO_EPOCH).spawn(len(plans))
        parts = list(zip(self._sources, self._shards_of_sources, plans, seeds, strict=True))
        needs = [source.held_bytes(shard, plan, seed) for source, shard, plan, seed in parts]
        # Beside what the datasets' batchers count, there is a mixed batch in the making, and one with the caller.
        budgets = _divided(max(plan.memory_budget - 2 * plan.batch_size * unit_bytes, plan.memory_budget // 2), needs)
        batchers = []
        for (source, shard, plan, seed), budget in zip(parts, budgets, strict=True):
            batches = None if is_whole else -(-len(shard) // plan.batch_size)
            batchers.append(source.batcher(shard, plan._replace(memory_budget=budget), batches, seed))
        return batchers

    def _flat_batches(self, epochs: Iterable[int]) -> Generator[_Columns, None, None]:
        weights, units = self._unit_weights, self._epoch_units
        mixed = self._of_trajectories if self._unit == "trajectories" else self._of_equal_units
        for epoch in epochs:
            rng, *rngs = map(np.random.default_rng, self._seed_of(epoch).spawn(1 + len(weights)))
            with contextlib.ExitStack() as stack:
                feeds = [
                    stack.enter_context(contextlib.closing(batcher.batches(itertools.repeat(of_source))))
                    for batcher, of_source in zip(self._batchers, rngs, strict=True)
                ]
                yield from mixed(feeds, Shares(weights, epoch * units), units, rng)

    def _of_equal_units(
        self, feeds: Sequence[Iterator[_Columns]], shares: Shares, units: int, rng: np.random.Generator
    ) -> Iterator[_Columns]:
        """An epoch's batches of steps or windows."""
        cutters = list(map(_BatchCutter, feeds))
        for done in range(0, units, self._plan.batch_size):
            size = min(self._plan.batch_size, units - done)
            counts = zip(cutters, shares.split(size), strict=True)
            yield _scattered([piece for cutter, count in counts for piece in cutter.take(count)], rng.permutation(size))

    def _of_trajectories(
        self, feeds: Sequence[Iterator[_Columns]], shares: Shares, units: int, rng: np.random.Generator
    ) -> Iterator[_Columns]:
        drawn: list[_Columns] = []
        steps = 0
        for left in reversed(range(units)):
            drawn.append(next(feeds[shares.split(1).index(1)]))
            steps += int(drawn[-1][LENGTHS][0])
            if steps >= self._plan.batch_size or not (left or self._plan.drop_last):
                order = rng.permutation(len(drawn)).tolist()
                yield {name: tables.concatenate([drawn[number][name] for number in order]) for name in drawn[0]}
                drawn, steps = [], 0


class _BatchCutter:
    """Gives the units of endless batches in any amounts."""

    def __init__(self, batches: Iterator[_Columns]) -> None:
        self._batches = batches
        self._batch: _Columns = {}
        self._used = self._size = 0

    def take(self, count: int) -> Iterator[_Columns]:
        """Views with `count` units in all."""
        while count:
            if self._used == self._size:
                self._batch = next(self._batches)
                self._used, self._size = 0, len(next(iter(self._batch.values())))
            units = slice(self._used, min(self._used + count, self._size))
            self._used, count = units.stop, count - (units.stop - units.start)
            yield {name: column[units] for name, column in self._batch.items()}


def _scattered(pieces: Sequence[_Columns], places: Array) -> _Columns:
    """One batch that has the units of all the pieces, end to end, at these places."""
    ends = list(itertools.accumulate(len(next(iter(piece.values()))) for piece in pieces))
    of_pieces = [places[start:end] for start, end in itertools.pairwise([0, *ends])]
    order, batch = np.argsort(places), {}
    for name, first in pieces[0].items():
        columns = [piece[name] for piece in pieces]
        if any(type(column) is not np.ndarray for column in columns):
            batch[name] = tables.concatenate(columns)[order]
        elif first[:1].nbytes < _WIDE_BYTES:
            batch[name] = np.concatenate(columns).take(order, 0)
        else:
            batch[name] = new_rows(places.shape, first)
            for column, where in zip(columns, of_pieces, strict=True):
                batch[name][where] = column
    return batch


def _divided(budget: int, needs: Sequence[int]) -> list[int]:
    """Each one's share of a budget: what it needs, smallest first, or else an equal share of what is left."""
    shares = [0] * len(needs)
    for done, number in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        shares[number] = min(needs[number], budget // (len(needs) - done))
        budget -= shares[number]
    return [share + budget // len(needs) for share in shares]
