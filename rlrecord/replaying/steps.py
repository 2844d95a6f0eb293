"""One module's steps as batches of NumPy arrays, in the form that its learner takes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tree

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.sampling.sampler import Sampler
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.dataset.trajectories.returns import Returns, rewards_of
from rlrecord.dataset.trajectories.windows import cut_windows
from rlrecord.format.decode import nest
from rlrecord.replaying.checks import steps_without
from rlrecord.spaces.forms import Converter, is_scaled, map_leaves

BatchColumns = dict[str, Any]

#: A step's value target is `RETURNS + DISCOUNT * V(observation number END of ValueTargets.observations)`.
RETURNS, DISCOUNT, END = "value_targets", "_discount", "_end"
_DTYPES = {"rewards": np.float32, "terminateds": np.bool_, "truncateds": np.bool_}


class ModuleNeeds(NamedTuple):
    """For one module.

    Attributes:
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
        self._numbers = {chunk.key: number for number, chunk in enumerate(scan.chunks)}
        self._starts = index.chunk_starts
        self._has_new_obs = not steps_without(scan, "new_obs")
        fragments, last = index.fragments, index.stretches.last
        last = np.sort(last[~fragments.terminated[last]])
        numbers, rows = fragments.chunk[last], fragments.start[last] + fragments.rows[last] - 1
        #: The scan's number of the last row of each such trajectory, in rising order.
        self._ends = self._starts[numbers] + rows
        self.observations = self._last_rewards = None
        if len(last):
            key = "new_obs" if self._has_new_obs else "obs"
            names = scan.resolve(key)
            columns = tables.common_columns(scan, names)
            pieces = []
            for number, own in zip(
                np.unique(numbers), np.split(rows, np.flatnonzero(np.diff(numbers)) + 1), strict=True
            ):
                arrays = tables.chunk_arrays(scan.chunks[number], columns, names)
                if not self._has_new_obs:
                    arrays["rewards"] = rewards_of(scan.chunks[number])
                pieces.append({name: array[own] for name, array in arrays.items()})
            found = nest({name: tables.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}, columns)
            self.observations, self._last_rewards = found[key], found.get("rewards")

    def __call__(self, chunk: Chunk, arrays: Mapping[str, Array]) -> dict[str, Array]:
        returns, discount, last_chunk, last_row = self._returns.of_chunk(self._numbers[chunk.key])
        end = np.where(discount > 0, np.searchsorted(self._ends, self._starts[last_chunk] + last_row), 0)
        if self._last_rewards is not None and self._gamma:
            # What followed the last step is unknown, so the value of its own observation stands in for it.
            discount = discount / self._gamma
            returns = returns - discount * self._last_rewards[end]
        return {RETURNS: returns.astype(np.float32), DISCOUNT: discount.astype(np.float32), END: end.astype(np.int32)}


class ModuleSteps:
    """Picklable. An item is a step, or for a recurrent module a window of steps.

    Attributes:
        items: How many the dataset has.
        batch_items: How many make about `batch_steps` steps, padding aside.
    """

    def __init__(
        self,
        scan: Scan,
        needs: ModuleNeeds,
        converter: Converter,
        *,
        gamma: float,
        batch_steps: int,
        window: int | None,
    ) -> None:
        self.scan, self.needs, self._converter = scan, needs, converter
        self.window = None if needs.episodes else window
        self._keys = list(dict.fromkeys([*needs.read, *(k for k in needs.optional if not steps_without(scan, k))]))
        self.targets = ValueTargets(scan, gamma) if needs.returns and not needs.episodes else None
        self.items = len(cut_windows(index_trajectories(scan), self.window).rows) if self.window else scan.rows
        self.batch_items = max(1, batch_steps * self.items // scan.rows)

    def batches(
        self, *, seed: int | None, memory_budget: int, rank: int = 0, world_size: int = 1
    ) -> Iterator[BatchColumns]:
        """Without end, and each item once in each epoch. For `needs.episodes` they hold whole trajectories."""
        sampler = Sampler(
            self.scan,
            self.batch_items,
            seed=seed,
            columns=self._keys,
            unit="trajectory" if self.needs.episodes else "step",
            window=self.window,
            epochs=None,
            rank=rank,
            world_size=world_size,
            memory_budget=memory_budget,
            derive=self.targets,
        )
        return map(self._converted, sampler if self.needs.episodes else full_batches(sampler, self.batch_items))

    def items_of(self, chunk: Chunk, seed: int) -> BatchColumns:
        """All of one row group's, shuffled. A window ends where the row group does; a return does not."""
        scan = Scan([(chunk.source, chunk.group)], chunk.selection, self.scan.name)
        options: dict[str, Any] = {"columns": self._keys, "window": self.window, "derive": self.targets}
        (items,) = Sampler(scan, chunk.rows, seed=seed, prefetch=0, **options)
        return self._converted(items)

    def final_observations(self) -> Any:
        """What `END` points into, or None."""
        stored = None if self.targets is None else self.targets.observations
        return None if stored is None else self._converter.observations(stored)

    def _converted(self, batch: BatchColumns) -> BatchColumns:
        lengths = {key: batch.pop(key) for key in ["lengths"] if key in batch}
        if self.window:
            batch = tree.map_structure(lambda rows: rows.reshape(-1, *rows.shape[2:]), batch)
        batch = self._converter(batch)
        batch |= {
            key: batch[key].astype(dtype, copy=False).reshape(-1) for key, dtype in _DTYPES.items() if key in batch
        }
        if self.needs.values_actions and self._converter.wanted.normalized_actions:
            batch["actions"] = map_leaves(_clipped, batch["actions"], self._converter.wanted.action_space)
        if self.window:
            batch = tree.map_structure(lambda rows: rows.reshape(-1, self.window, *rows.shape[1:]), batch)
        return batch | lengths


def full_batches(batches: Iterable[BatchColumns], size: int) -> Iterator[BatchColumns]:
    """Fills an epoch's short last batch from the next epoch, so that no update rests on a few steps."""
    held: list[BatchColumns] = []
    count = 0
    for batch in batches:
        held.append(batch)
        count += len(tree.flatten(batch)[0])
        if count >= size:
            leaves = [np.concatenate(x) if len(x) > 1 else x[0] for x in zip(*map(tree.flatten, held), strict=True)]
            for start in range(0, count - size + 1, size):
                yield tree.unflatten_as(batch, [rows[start : start + size] for rows in leaves])
            count %= size
            held = [tree.unflatten_as(batch, [rows[-count:] for rows in leaves])] if count else []


def _clipped(rows: Array, leaf: Any) -> Array:
    """A Gaussian policy's actions are recorded before RLlib clips them for the env."""
    return np.clip(rows, -1, 1) if is_scaled(leaf) and leaf.dtype.kind == "f" else rows
