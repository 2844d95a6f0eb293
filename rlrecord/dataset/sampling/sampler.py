"""Shuffled batches of steps, windows or trajectories, for a learner."""

import contextlib
import copy
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable
from functools import cached_property
from typing import Any, ClassVar, Literal, cast, get_args

import numpy as np

from rlrecord.common.arguments import ColumnNames, whole_number
from rlrecord.common.arrays import Array
from rlrecord.dataset.sampling.batcher import BatchPlan
from rlrecord.dataset.sampling.loader import Derive
from rlrecord.dataset.sampling.source import Batcher, UnitKind, UnitPlan, Units, UnitSource
from rlrecord.dataset.sampling.transitions import checked_plan
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.decode import nest
from rlrecord.storage.files.location import redact

Shuffle = Literal["exact", "stream"]
Folder = str | os.PathLike[str]

MEMORY_BUDGET = 2**30
#: Buckets serve every epoch, so the key of their seed begins with a number that no epoch has.
NO_EPOCH = 2**32 - 1


class Sampler:
    """An iterable of shuffled batches, in which each step comes once in each epoch. `Dataset.sampler` makes one.

    A batch is a nested dict of new NumPy arrays. Each iteration goes on with the epochs after those of the one
    before, so it has a new order. `len(sampler)` is the number of batches in an iteration; a sampler of trajectories
    or without end has none. A sampler can be pickled, and then leaves the steps that it holds behind.

    The docstring of `Dataset.sampler` explains the arguments. The others are for rlrecord itself: `scan`, `derive`
    (see `Derive`), and `stride`, with which windows overlap.

    Attributes:
        in_memory: Whether the shard fits the budget.

    Example:
        >>> sampler = rlrecord.open("runs/demo").sampler(2, columns="obs")
        >>> len(sampler), [batch["obs"].shape for batch in sampler]
        (3, [(2, 2), (2, 2), (1, 2)])
    """

    #: What a copy works out anew, as it may be of another shard.
    _CACHES: ClassVar[tuple[str, ...]] = ("_shard", "_batcher")

    def __init__(
        self,
        scan: Scan,
        batch_size: int,
        *,
        seed: int | None = 0,
        columns: ColumnNames = None,
        unit: Literal["step", "trajectory"] = "step",
        window: int | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        frame_stack: int | None = None,
        epochs: int | None = 1,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        memory_budget: float = MEMORY_BUDGET,
        prefetch: int = 2,
        shuffle: Shuffle = "exact",
        scratch_dir: Folder | None = None,
        derive: Derive | None = None,
        stride: int | None = None,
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
            bool(drop_last),
            int(min(memory_budget, 2**62)),
            whole_number("prefetch", prefetch, 0),
            *checked_shuffle(shuffle, scratch_dir),
        )
        self._unit: UnitKind = "trajectories" if unit == "trajectory" else "steps" if window is None else "windows"
        transitions = checked_plan(n_step, gamma, frame_stack, self._unit)
        self._source = self._open(scan, columns, UnitPlan(self._unit, self._plan.window, stride, transitions, derive))

    @property
    def in_memory(self) -> bool:
        """Whether the shard fits `memory_budget`. If only its compressed frames may, this loads them to find out.

        Returns:
            True if it is held in memory for all epochs, and False if each epoch reads a scratch file or the dataset.

        Example:
            >>> rlrecord.open("runs/demo").sampler(2).in_memory
            True
        """
        return self._batcher.in_memory

    def set_epoch(self, epoch: int) -> None:
        """Begin the next iteration with this epoch, counted from 0, as when training is resumed.

        Example:
            >>> sampler = rlrecord.open("runs/demo").sampler(5)
            >>> (first,), (second,) = sampler, sampler
            >>> sampler.set_epoch(1)
            >>> np.array_equal(next(iter(sampler))["obs"], second["obs"])
            True
        """
        self._epoch = whole_number("epoch", epoch, 0)

    def to_torch(self) -> Any:
        """These batches for a torch `DataLoader`, which must be given `batch_size=None`. Imports torch.

        The loader's workers split the shard and the budget between them.

        Returns:
            An `IterableDataset` of whole batches, which also has `set_epoch`. Numbers are tensors. Text, objects and
            times are lists, and so is a column that some steps of the batch lack, with None for those.

        Example:
            >>> from torch.utils.data import DataLoader
            >>> loader = DataLoader(rlrecord.open("runs/demo").sampler(4).to_torch(), batch_size=None)
            >>> [batch["obs"].shape for batch in loader]
            [torch.Size([4, 2]), torch.Size([1, 2])]
        """
        from rlrecord.dataset.sampling.torch_dataset import TorchDataset

        return TorchDataset(self, self._epoch, self._epochs or 1)

    def __iter__(self) -> Generator[dict[str, Any], None, None]:
        first = self._epoch
        self._epoch += self._epochs or 1
        return self._batches(first)

    def __len__(self) -> int:
        """The batches in one iteration."""
        return self._fixed_epochs() * min(self._epoch_batches, len(self._shard))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        rank, ranks = self._splits[0]
        shard = f", rank {rank} of {ranks}" if ranks > 1 else ""
        return f"<rlrecord sampler of {self._source.name!r}: {len(self._shard):,} {self._unit}{shard}>"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in self._CACHES}

    def _fixed_epochs(self) -> int:
        """The epochs of an iteration that has a length."""
        if self._epochs is None or self._unit == "trajectories":
            raise TypeError("A sampler of trajectories, or one with epochs=None, has no fixed number of batches.")
        return self._epochs

    def _for_worker(self, worker: int, workers: int) -> "Sampler":
        """The sampler of one of a `DataLoader`'s workers, with its share of the units and of the budget."""
        sampler = copy.copy(self)
        sampler._splits = [*self._splits, (worker, workers)]
        sampler._plan = self._plan._replace(memory_budget=self._plan.memory_budget // workers)
        return sampler

    def _open(self, scan: Scan, columns: ColumnNames, plan: UnitPlan) -> UnitSource:
        return UnitSource(scan, chosen_names(scan, columns), plan, columns is None, scan)

    @cached_property
    def _shard(self) -> Units:
        return self._shard_of(self._source.units)

    def _shard_of(self, units: Units, *, may_share: bool = False) -> Units:
        """This sampler's units. With `may_share`, units that are fewer than the shards go to several."""
        for split, (rank, shards) in enumerate(self._splits):
            if (count := min(shards, len(units)) if may_share else shards) > 1:
                # An update has a batch of every rank, and so of every row group. But it has that of only one worker.
                units = units.shard(rank % count, count, of_every_group=split > 0 and self._plan.shuffle == "exact")
        return units

    @property
    def _shards(self) -> int:
        return math.prod(shards for _, shards in self._splits)

    @property
    def _epoch_batches(self) -> int:
        """The batches of steps or windows in an epoch: the same for all shards, which differ by at most one unit."""
        units, in_all_shards = len(self._source.units), self._plan.batch_size * self._shards
        return units // in_all_shards if self._plan.drop_last else -(-units // in_all_shards)

    @cached_property
    def _batcher(self) -> Batcher:
        epoch_batches = None if self._unit == "trajectories" else self._epoch_batches
        return self._source.batcher(self._shard, self._plan, epoch_batches, self._seed_of(NO_EPOCH))

    def _seed_of(self, epoch: int) -> np.random.SeedSequence:
        shard = [rank for rank, shards in self._splits if shards > 1]
        return np.random.SeedSequence(self._seed, spawn_key=(epoch, *shard))

    def _batches(self, first: int, convert: Callable[[Any], Any] | None = None) -> Generator[Any, None, None]:
        """One iteration, from the epoch `first` on. `convert` is applied to each nested batch."""
        if self._is_empty:
            if self._epochs is None:
                raise ConfigError(self._why_empty())
            return
        epochs = itertools.count(first) if self._epochs is None else range(first, first + self._epochs)
        build = _builder(nest({name: name for name in self._source.batch_names}, self._source.columns))
        with contextlib.closing(self._flat_batches(epochs)) as flat_batches:
            batches = map(build, flat_batches)
            yield from batches if convert is None else map(convert, batches)

    @property
    def _is_empty(self) -> bool:
        return self._batcher.is_empty

    def _flat_batches(self, epochs: Iterable[int]) -> Generator[dict[str, Array], None, None]:
        return self._batcher.batches(map(np.random.default_rng, map(self._seed_of, epochs)))

    def _why_empty(self) -> str:
        if not len(self._source.units):
            return f"There are no steps in {self._source.name} to sample. Check the path and the filters."
        shards = " x ".join(str(shards) for _, shards in self._splits)
        other_remedies = ", a smaller batch_size or drop_last=False" if self._plan.drop_last else ""
        return (
            f"Split into {shards} shards, the {len(self._source.units)} {self._unit} of {self._source.name} leave "
            f"this one {len(self._shard)}, which make no batch of {self._plan.batch_size}. "
            f"Use fewer ranks or workers{other_remedies}."
        )


def checked_shuffle(shuffle: Any, scratch_dir: Any) -> tuple[Shuffle, str | None]:
    """The arguments `shuffle` and `scratch_dir`, checked, with the folder as an absolute path."""
    if not isinstance(shuffle, str) or shuffle not in get_args(Shuffle):
        raise ConfigError(f"shuffle is {shuffle!r}; expected 'exact' or 'stream'.")
    if scratch_dir is None:
        return cast(Shuffle, shuffle), None
    folder = os.fspath(scratch_dir) if isinstance(scratch_dir, str | os.PathLike) else None
    if not folder or not isinstance(folder, str) or "://" in folder:
        found = repr(redact(folder) if isinstance(folder, str) else scratch_dir)
        raise ConfigError(f"scratch_dir is {found}; expected the path of a local folder, or None for the default.")
    return cast(Shuffle, shuffle), os.path.abspath(os.path.expanduser(folder))


def chosen_names(scan: Scan, columns: ColumnNames) -> list[str]:
    if columns is None:
        return scan.step_names
    if not (names := scan.resolve(columns)):
        raise ConfigError("columns is empty; expected at least one name, or None for the default.")
    return names


def _builder(template: Any) -> Callable[[dict[str, Any]], Any]:
    """A function that nests a flat batch like this template, whose leaves are column names.

    It looks at the template only once, as small batches would otherwise spend much of their time on that.
    """
    if isinstance(template, str):
        return lambda flat: flat[template]
    if isinstance(template, tuple):
        items = list(map(_builder, template))
        return lambda flat: tuple(item(flat) for item in items)
    if type(template) is dict and all(key == name for key, name in template.items()):
        return lambda flat: {name: flat[name] for name in template}
    children = {key: _builder(child) for key, child in template.items()}
    return lambda flat: type(template)({key: child(flat) for key, child in children.items()})
