"""Shuffled batches of steps, windows or trajectories, for a learner."""

import copy
import itertools
from collections.abc import Callable, Generator
from functools import cached_property
from typing import Any, Literal

import numpy as np

from rlrecord.common.arguments import ColumnNames, whole_number
from rlrecord.dataset.sampling.loader import Derive, Loader
from rlrecord.dataset.sampling.mixing import LENGTHS, BatchPlan, Mixer
from rlrecord.dataset.sampling.units import Spans, StepUnits
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.dataset.trajectories.windows import MASK, cut_windows, step_names
from rlrecord.errors import ConfigError
from rlrecord.format.decode import nest

MEMORY_BUDGET = 2**30


class Sampler:
    """An iterable of nested dicts of new NumPy arrays, in which each step comes once in each epoch.

    Each iteration goes on with the epochs after those of the one before, so it has a new order. A
    sampler can be pickled, and then leaves what it holds in memory behind.

    Args:
        batch_size: The steps or windows in a batch. For trajectories, the least number of steps.
        seed: With the epoch and the other arguments it decides the order. None draws one.
        columns: By default, all that was written for each step except infos.
        unit: With `"trajectory"`, a batch is whole trajectories end to end, and has their `lengths`.
        window: Cut trajectories into windows of this many steps. Columns are then `[windows, steps, ...]`,
            padded at the end, and `mask` is true for the real steps.
        epochs: How many an iteration lasts, or None for no end.
        rank, world_size: Which of how many disjoint shards to sample. All have the same number of
            batches of steps or windows, as long as a batch has more than one.
        drop_last: Leave out what does not fill a batch at the end of an epoch.
        memory_budget: In bytes. A shard that fits is kept in memory and shuffled perfectly. A larger one
            is read in every epoch, a row group at a time in random order, and mixed within the budget.
        prefetch: How many large batches are made ahead. With 0 no thread is started.
        derive: For rlrecord's own use. See `Derive`.
    """

    def __init__(
        self,
        scan: Scan,
        batch_size: int,
        *,
        seed: int | None = 0,
        columns: ColumnNames = None,
        unit: Literal["step", "trajectory"] = "step",
        window: int | None = None,
        epochs: int | None = 1,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        memory_budget: float = MEMORY_BUDGET,
        prefetch: int = 2,
        derive: Derive | None = None,
    ) -> None:
        if unit not in ("step", "trajectory"):
            raise ConfigError(f"unit is {unit!r}; expected 'step' or 'trajectory'. For windows, give window=steps.")
        if unit == "trajectory" and window is not None:
            raise ConfigError("unit='trajectory' gives whole trajectories and window cuts them. Give one of the two.")
        if not isinstance(memory_budget, int | float | np.integer | np.floating) or not memory_budget > 0:
            raise ConfigError(f"memory_budget is {memory_budget!r}; expected a number of bytes above 0.")
        self._seed = np.random.SeedSequence(None if seed is None else whole_number("seed", seed, 0)).entropy
        self._epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        self._epoch = 0
        #: Each split that led to this shard: a rank among ranks, then perhaps a worker among workers.
        self._splits = [(whole_number("rank", rank, 0), whole_number("world_size", world_size, 1))]
        if rank >= world_size:
            raise ConfigError(f"rank is {rank}; expected a number below world_size, which is {world_size}.")
        self._plan = BatchPlan(
            whole_number("batch_size", batch_size, 1),
            None if window is None else whole_number("window", window, 1),
            None,
            bool(drop_last),
            int(min(memory_budget, 2**62)),
            whole_number("prefetch", prefetch, 0),
        )
        self._name = scan.name
        self._unit = "trajectories" if unit == "trajectory" else "steps" if window is None else "windows"
        self._loader = Loader(scan, _chosen(scan, columns, self._unit), derive)
        self._units: StepUnits | Spans = (
            StepUnits.of(self._loader.starts) if self._unit == "steps" else _spans(scan, window)
        )

    @property
    def in_memory(self) -> bool:
        """Whether the shard fits the budget."""
        return self._mixer.in_memory

    def set_epoch(self, epoch: int) -> None:
        """Begin the next iteration with this epoch, as when training is resumed."""
        self._epoch = whole_number("epoch", epoch, 0)

    def to_torch(self) -> Any:
        """A torch `IterableDataset` of these batches, for a `DataLoader` with `batch_size=None`. Imports torch.

        The loader's workers split the shard and the budget between them.
        """
        from rlrecord.dataset.sampling.torch_dataset import TorchDataset

        return TorchDataset(self, self._epoch, self._epochs or 1)

    def __iter__(self) -> Generator[dict[str, Any], None, None]:
        first = self._epoch
        self._epoch += self._epochs or 1
        return self._batches(first)

    def __len__(self) -> int:
        """The batches in one iteration."""
        if self._epochs is None or self._unit == "trajectories":
            raise TypeError("A sampler of trajectories, or one with epochs=None, has no fixed number of batches.")
        return self._epochs * min(self._epoch_batches, len(self._shard))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        rank, ranks = self._splits[0]
        shard = f", rank {rank} of {ranks}" if ranks > 1 else ""
        return f"<rlrecord sampler of {self._name!r}: {len(self._shard):,} {self._unit}{shard}>"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_shard", "_mixer")}

    def _for_worker(self, worker: int, workers: int) -> "Sampler":
        part = copy.copy(self)
        part._splits = [*self._splits, (worker, workers)]
        part._plan = self._plan._replace(memory_budget=self._plan.memory_budget // workers)
        return part

    @cached_property
    def _shard(self) -> StepUnits | Spans:
        units = self._units
        for rank, shards in self._splits:
            units = units.shard(rank, shards) if shards > 1 else units
        return units

    @property
    def _epoch_batches(self) -> int:
        """The same for all shards, which differ by at most one unit."""
        each = self._plan.batch_size
        for _, shards in self._splits:
            each *= shards
        return len(self._units) // each if self._plan.drop_last else -(-len(self._units) // each)

    @cached_property
    def _mixer(self) -> Mixer:
        batches = None if self._unit == "trajectories" else self._epoch_batches
        return Mixer(self._loader, self._shard, self._plan._replace(batches=batches))

    def _batches(self, first: int) -> Generator[dict[str, Any], None, None]:
        mixer = self._mixer
        if mixer.is_empty:
            if self._epochs is None:
                raise ConfigError(self._why_empty())
            return
        epochs = itertools.count(first) if self._epochs is None else range(first, first + self._epochs)
        shard = [rank for rank, shards in self._splits if shards > 1]
        rngs = (np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(e, *shard))) for e in epochs)
        added = {"windows": [MASK], "trajectories": [LENGTHS]}.get(self._unit, [])
        build = _builder(nest({name: name for name in (*self._loader.examples, *added)}, self._loader.columns))
        batches = mixer.batches(rngs)
        try:
            yield from map(build, batches)
        finally:
            batches.close()

    def _why_empty(self) -> str:
        if not len(self._units):
            return f"There are no steps in {self._name} to sample. Check the path and the filters."
        shards = " x ".join(str(shards) for _, shards in self._splits)
        remedy = "Use fewer ranks or workers" + (
            ", a smaller batch_size or drop_last=False" if self._plan.drop_last else ""
        )
        return (
            f"Split into {shards} shards, the {len(self._units)} {self._unit} of {self._name} leave this one "
            f"{len(self._shard)}, which make no batch of {self._plan.batch_size}. {remedy}."
        )


def _chosen(scan: Scan, columns: ColumnNames, unit: str) -> list[str]:
    written = {name: column for source in scan.sources for name, column in source.footer.columns.items()}
    if columns is None:
        names = step_names(scan)
    elif not (names := scan.resolve(columns)):
        raise ConfigError("columns is empty; expected at least one name, or None for the default.")
    added = {"windows": MASK, "trajectories": LENGTHS}.get(unit)
    if any(written[name].path[0] == added for name in names if name in written):
        raise ConfigError(
            f"Batches of {unit} have their own {added!r}, and the dataset has a column of that name. "
            "Give columns=[...] without it."
        )
    return names


def _spans(scan: Scan, window: int | None) -> Spans:
    index = index_trajectories(scan)
    if window is None:
        return Spans.of(index, np.arange(len(index)), np.zeros_like(index.length), index.length, by_steps=True)
    return Spans.of(index, *cut_windows(index, int(window)), by_steps=False)


def _builder(template: Any) -> Callable[[dict[str, Any]], Any]:
    """A function that nests a flat batch like this template, whose leaves are column names."""
    if isinstance(template, str):
        return lambda flat: flat[template]
    if isinstance(template, tuple):
        items = list(map(_builder, template))
        return lambda flat: tuple(item(flat) for item in items)
    if type(template) is dict and all(key == name for key, name in template.items()):
        return lambda flat: {name: flat[name] for name in template}
    children = {key: _builder(child) for key, child in template.items()}
    return lambda flat: type(template)({key: child(flat) for key, child in children.items()})
