"""Steps as batches of nested arrays: sampled in the form that a module's learner takes, counted, cut and regrouped."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import tree

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.sampling.loader import Derive
from rlrecord.dataset.sampling.sampler import Sampler, Shuffle
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.dataset.trajectories.returns import Returns, rewards_of
from rlrecord.dataset.trajectories.windows import cut_windows
from rlrecord.format.decode import nest
from rlrecord.replaying.checks import steps_without
from rlrecord.spaces.forms import Converter

#: A step's value target is `RETURNS + DISCOUNT * V(observation number END of ValueTargets.observations)`.
RETURNS, DISCOUNT, END = "value_targets", "_discount", "_end"
#: In a batch of windows that overlap, true for the steps that only warm up the module's state.
BURN_IN = "_burn_in"
_BEGINS_STRETCH = "_begins_stretch"
_DTYPES = {"rewards": np.float32, "terminateds": np.bool_, "truncateds": np.bool_}
BatchColumns = dict[str, Any]
Unit = Literal["step", "trajectory"]


class ReaderShard(NamedTuple):
    """Which units one learner or worker reads, in which order and in how much memory, as `Sampler`'s options."""

    rank: int
    world_size: int
    seed: int | None
    memory_budget: int
    shuffle: Shuffle
    scratch_dir: str | None


class ModuleNeeds(NamedTuple):
    """What one module of the new API stack needs from a dataset.

    Attributes:
        algorithm: Its algorithm's name, for messages.
        required: The columns without which it cannot train.
        read, optional: The columns that go into its batches; the optional ones if every step has them.
        returns: Whether it learns from discounted returns.
        values_actions: Whether it learns what actions are worth, so that they must be those that the env got.
        episodes: Whether whole trajectories must go through RLlib's learner connectors.
    """

    algorithm: str
    required: tuple[str, ...]
    read: tuple[str, ...]
    optional: tuple[str, ...]
    returns: bool
    values_actions: bool
    episodes: bool


class ValueTargets:
    """Each step's discounted return, and what it takes to complete one whose episode did not terminate.

    Attributes:
        observations: Where each such trajectory stopped, as stored. None if all of them terminated.
    """

    def __init__(self, scan: Scan, gamma: float) -> None:
        index = index_trajectories(scan)
        self._returns, self._gamma = Returns(index, gamma), gamma
        self._chunk_numbers = {chunk.key: number for number, chunk in enumerate(scan.chunks)}
        self._chunk_starts = index.chunk_starts
        fragments, last = index.fragments, index.stretches.last
        unfinished = np.sort(last[~fragments.terminated[last]])
        chunk_numbers = fragments.chunk[unfinished]
        last_rows = fragments.last_row(unfinished)
        #: The scan's number of the last row of each such trajectory, in rising order.
        self._ends = self._chunk_starts[chunk_numbers] + last_rows
        self.observations = self._last_rewards = None
        if len(unfinished):
            self.observations, self._last_rewards = _read_ends(scan, chunk_numbers, last_rows)

    def __call__(self, chunk: Chunk, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The columns `RETURNS`, `DISCOUNT` and `END` for a chunk's rows, as a sampler's `derive` gives them."""
        returns, discount, last_chunk, last_row = self._returns.of_chunk(self._chunk_numbers[chunk.key])
        end = np.where(discount > 0, np.searchsorted(self._ends, self._chunk_starts[last_chunk] + last_row), 0)
        if self._last_rewards is not None and self._gamma:
            # What followed the last step is unknown, so the value of its own observation stands in for it.
            discount = discount / self._gamma
            returns = returns - discount * self._last_rewards[end]
        return {RETURNS: returns.astype(np.float32), DISCOUNT: discount.astype(np.float32), END: end.astype(np.int32)}


def _read_ends(scan: Scan, chunk_numbers: Array, rows: Array) -> tuple[Any, Array | None]:
    """The `new_obs` of these rows of these chunks, and None. If some steps lack it, their `obs` and their rewards."""
    key = "obs" if steps_without(scan, "new_obs") else "new_obs"
    names = scan.resolve(key)
    columns = tables.common_columns(scan, names)
    rows_by_chunk = np.split(rows, np.flatnonzero(np.diff(chunk_numbers)) + 1)
    taken = []
    for number, chunk_rows in zip(np.unique(chunk_numbers), rows_by_chunk, strict=True):
        arrays = tables.chunk_arrays(scan.chunks[number], columns, names)
        if key == "obs":
            arrays["rewards"] = rewards_of(scan.chunks[number])
        taken.append({name: array[chunk_rows] for name, array in arrays.items()})
    ends = nest({name: tables.concatenate([arrays[name] for arrays in taken]) for name in taken[0]}, columns)
    return ends[key], ends.get("rewards")


class _StretchStarts:
    """A sampler's `derive` that marks the first step of each stretch, and adds the columns of another."""

    def __init__(self, scan: Scan, other: Derive | None) -> None:
        index, self._other = index_trajectories(scan), other
        numbers, rows = index.locate(index.stretches.trajectory, index.stretches.position)
        order = np.argsort(numbers, kind="stable")
        by_chunk = np.split(rows[order], np.searchsorted(numbers[order], np.arange(1, len(scan.chunks))))
        self._rows = {chunk.key: chunk_rows for chunk, chunk_rows in zip(scan.chunks, by_chunk, strict=True)}

    def __call__(self, chunk: Chunk, arrays: dict[str, Array]) -> dict[str, Array]:
        begins = np.zeros(chunk.rows, bool)
        begins[self._rows[chunk.key]] = True
        return {**(self._other(chunk, arrays) if self._other else {}), _BEGINS_STRETCH: begins}


class ModuleSteps:
    """Samples and converts one module's steps. It is picklable.

    Its unit is a step, or for a recurrent module a window of steps.

    Attributes:
        burn_in: How many steps of the window before it each window begins with.
        units: How many units the dataset has.
        batch_units: How many units make about `batch_steps` steps, padding aside.
    """

    def __init__(
        self,
        scan: Scan,
        needs: ModuleNeeds,
        converter: Converter,
        gamma: float,
        batch_steps: int,
        window: int | None,
        burn_in: int = 0,
    ) -> None:
        self.scan, self.needs, self._converter = scan, needs, converter
        self.window, self.burn_in = None if needs.episodes else window, burn_in
        self._stride = self.window - burn_in if self.window and burn_in else None
        self._keys = list(dict.fromkeys([*needs.read, *(k for k in needs.optional if not steps_without(scan, k))]))
        self.targets = ValueTargets(scan, gamma) if needs.returns and not needs.episodes else None
        windows = cut_windows(index_trajectories(scan), self.window, self._stride) if self.window else None
        self.units = scan.rows if windows is None else len(windows.rows)
        self.batch_units = max(1, batch_steps * self.units // scan.rows)

    def batches(self, shard: ReaderShard) -> Iterator[BatchColumns]:
        """Endless batches, with each unit once in each epoch. For `needs.episodes` they hold whole trajectories."""
        if 0 < self.units < shard.world_size:  # Every learner needs batches, so some must share a unit.
            shard = shard._replace(rank=shard.rank % self.units, world_size=self.units)
        sampler = self._sampler(self.scan, self.batch_units, epochs=None, **shard._asdict())
        return map(self._converted, sampler if self.needs.episodes else full_batches(sampler, self.batch_units))

    def same_batches(self, shard: ReaderShard) -> Callable[[], Iterator[BatchColumns]]:
        """A function that gives one epoch of a shard, in the same batches each time."""
        sampler = self._sampler(self.scan, self.batch_units, **shard._asdict())
        return lambda: map(self._converted, first_epoch(sampler))

    def units_of(self, chunk: Chunk, seed: int) -> BatchColumns:
        """All the units of one chunk, shuffled. A window ends where the chunk does; a return does not."""
        scan = Scan([(chunk.source, chunk.group)], chunk.selection, self.scan.name)
        (units,) = self._sampler(scan, chunk.rows, seed=seed, prefetch=0, shuffle="stream")
        return self._converted(units)

    @cached_property
    def final_observations(self) -> Any:
        """The converted observations that `END` points into, or None if every trajectory terminated."""
        stored = None if self.targets is None else self.targets.observations
        return None if stored is None else self._converter.observations(stored)

    def _sampler(self, scan: Scan, size: int, **options: Any) -> Sampler:
        unit: Unit = "trajectory" if self.needs.episodes else "step"
        derive = _StretchStarts(scan, self.targets) if self._stride else self.targets
        options |= {"window": self.window, "stride": self._stride, "derive": derive}
        return Sampler(scan, size, columns=self._keys, unit=unit, **options)

    def _converted(self, batch: BatchColumns) -> BatchColumns:
        lengths = {key: batch.pop(key) for key in ["lengths"] if key in batch}
        if self.window:  # The converter takes a row for each step.
            batch = tree.map_structure(lambda rows: rows.reshape(-1, *rows.shape[2:]), batch)
        batch = self._converter(batch)
        for key in batch.keys() & _DTYPES:
            batch[key] = batch[key].astype(_DTYPES[key], copy=False).reshape(-1)
        if self.window:
            batch = tree.map_structure(lambda rows: rows.reshape(-1, self.window, *rows.shape[1:]), batch)
        if self.window and self._stride:
            batch[BURN_IN] = ~batch.pop(_BEGINS_STRETCH)[:, :1] & (np.arange(self.window) < self.burn_in)
        return batch | lengths


def first_epoch(sampler: Sampler) -> Iterator[BatchColumns]:
    sampler.set_epoch(0)
    return iter(sampler)


def row_count(value: Any) -> int:
    return len(tree.flatten(value)[0])


def rows_at(value: Any, rows: int | slice | Array) -> Any:
    """`value[rows]`, also for a nested value."""
    return value[rows] if isinstance(value, np.ndarray) else tree.map_structure(lambda leaf: leaf[rows], value)


def stretch_lengths(lengths: Array, t: Array | None) -> Array:
    """The lengths of trajectories that lie end to end, after cutting them at each gap in `t`.

    Where a filter left steps out, neither a return nor a model's memory may reach across.
    """
    if t is None:
        return lengths
    return np.diff(np.union1d(np.cumsum(lengths), np.flatnonzero(np.diff(t) != 1) + 1), prepend=0)


def row_bounds(lengths: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each of the stretches that lie end to end."""
    return itertools.pairwise([0, *np.cumsum(lengths).tolist()])


def full_batches(batches: Iterable[BatchColumns], size: int) -> Iterator[BatchColumns]:
    """Fills an epoch's short last batch from the next epoch, so that no update rests on a few steps."""
    held: list[BatchColumns] = []
    count = 0
    for batch in batches:
        held.append(batch)
        count += row_count(batch)
        if count >= size:
            leaves = [np.concatenate(x) if len(x) > 1 else x[0] for x in zip(*map(tree.flatten, held), strict=True)]
            for start in range(0, count - size + 1, size):
                yield tree.unflatten_as(batch, [rows[start : start + size] for rows in leaves])
            count %= size
            held = [tree.unflatten_as(batch, [rows[-count:] for rows in leaves])] if count else []
