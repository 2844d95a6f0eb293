"""`open` and the `Dataset` that it returns.

Each query imports its own modules, so that what footers answer, as for `rlrecord info`, comes sooner.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array
from rlrecord.dataset import filters
from rlrecord.dataset.scan import Scan, warn_of_damage
from rlrecord.errors import QueryError
from rlrecord.format.batch import Id
from rlrecord.format.decode import nest
from rlrecord.old_names import plain_of_old_scan
from rlrecord.storage.listing import Paths

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

    from rlrecord.dataset.sampling.sampler import Sampler
    from rlrecord.dataset.trajectories.episodes import Trajectory
    from rlrecord.dataset.trajectories.joint import JointEpisode


def open(path: Paths, *, storage_options: Mapping[str, Any] | None = None, skip_damaged: bool = False) -> "Dataset":
    """Open a recording, which may still be running. The result holds what had been written by now.

    Args:
        path: A folder, a file, a glob or an fsspec URL, or a list of those.
        storage_options: For the URL's file system.
        skip_damaged: Check every checksum now, and leave out what fails, with a warning. Otherwise
            damage raises `DamageError` when it is read.
    """
    return Dataset(Scan.open(path, storage_options, warn_of_damage if skip_damaged else None))


class Dataset:
    """The steps of a recording. It is lazy: nothing but footers is read until rows are asked for.

    Wherever columns are chosen, a name such as `obs` stands for all of its leaves.
    """

    def __init__(self, scan: Scan) -> None:
        vars(self)["_scan"] = scan

    @cached_property
    def _scan(self) -> Scan:
        """An unpickled dataset opens its files when it is first used, so that a config loads without them."""
        from rlrecord.dataset.plain_scan import scan_from_plain

        return scan_from_plain(vars(self)["plain"])

    def __getstate__(self) -> dict[str, Any]:
        from rlrecord.dataset.plain_scan import scan_to_plain

        return {"plain": vars(self).get("plain") or scan_to_plain(self._scan)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self)["plain"] = state["plain"] if "plain" in state else plain_of_old_scan(state["_scan"])

    def __len__(self) -> int:
        return self._scan.rows

    def __repr__(self) -> str:
        facts = [f"{len(self):,} steps"]
        for one, many, ids in (("policy", "policies", self.policies), ("agent", "agents", self.agents)):
            if len(ids) > 4:
                facts.append(f"{len(ids):,} {many}")
            elif ids:
                facts.append(f"{many} {ids}" if len(ids) > 1 else f"{one} {ids[0]!r}")
        if found := self.iterations:
            facts.append(f"iterations {found[0]} to {found[-1]}" if len(found) > 1 else f"iteration {found[0]}")
        return f"<rlrecord.Dataset {self._scan.name!r}: {', '.join(facts)}>"

    @property
    def columns(self) -> list[str]:
        """The columns that were written, then the context columns. Infos count as one each."""
        return list(self._scan.names)

    @property
    def policies(self) -> list[Id]:
        return list(self._scan.policies)

    @property
    def agents(self) -> list[Id]:
        return list(self._scan.agents)

    @property
    def iterations(self) -> list[int]:
        return filters.iterations_of(self._scan)

    @property
    def metadata(self) -> dict[str, Any]:
        """What the newest file says of the run, and under `policies` each one's spaces and transforms."""
        newest = max((source.footer for source in self._scan.sources), key=lambda own: own.segment, default=None)
        described = {policy_id: self._scan.describe_policy(policy_id) for policy_id in self.policies}
        return copy.deepcopy((newest.run if newest else {}) | {"policies": described})

    def filter(
        self,
        *,
        policy_id: Id | Iterable[Id] | None = None,
        agent_id: Id | Iterable[Id] | None = None,
        phase: str | Iterable[str] | None = None,
        iteration: int | Iterable[int] | None = None,
        eps_id: Id | Iterable[Id] | None = None,
        complete: bool | None = None,
        min_return: float | None = None,
        max_return: float | None = None,
        final_info: Mapping[str, Any] | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """The steps that meet every condition. They apply in this order, each to what the earlier ones left.

        The first four are decided by footers. The others read the columns that they need, now.

        Args:
            policy_id, agent_id, phase, iteration, eps_id: One value or several. Iteration -1 is the newest.
            complete, min_return, max_return: Keep whole trajectories by these columns of `summary`.
            final_info: Keep whole trajectories by keys of their final info, with conditions as in `where`.
            where: Keep steps by columns of `to_pandas`. Each condition is a value, a list of values, or a
                function from the column's Series to one of bools.
        """
        scan = filters.by_context(self._scan, policy_id, agent_id, phase, iteration)
        of_trajectories = any(own is not None for own in (complete, min_return, max_return, final_info))
        if eps_id is None and where is None and not of_trajectories:
            return Dataset(scan)
        from rlrecord.dataset import value_filters

        if eps_id is not None:
            scan = value_filters.by_eps_id(scan, eps_id)
        if of_trajectories:
            scan = value_filters.by_trajectories(scan, complete, min_return, max_return, final_info)
        return Dataset(scan if where is None else value_filters.by_steps(scan, where))

    def split(self, validation: float = 0.1, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """A training set, and a validation set with this share of the episodes. An episode's agents stay together."""
        from rlrecord.dataset import value_filters

        train, held_out = value_filters.split_episodes(self._scan, validation, seed)
        return Dataset(train), Dataset(held_out)

    def to_arrow(self, columns: ColumnNames = None) -> pa.Table:
        """A row for each step, in the types that the files hold."""
        from rlrecord.dataset.tables import tables

        return tables.to_arrow(self._scan, self._scan.resolve(columns))

    def to_numpy(self, columns: ColumnNames = None) -> dict[str, Any]:
        """An array for each column, in its real dtype, shape and nesting.

        A column that some rows lack is a masked array, or has None there if it holds objects.
        """
        from rlrecord.dataset.tables import tables

        names = self._scan.resolve(columns)
        return nest(tables.to_arrays(self._scan, names), tables.common_columns(self._scan, names))

    def to_pandas(self, columns: ColumnNames = None) -> "pd.DataFrame":
        """A row for each step, with a typed column for each key of the infos, such as `new_infos.outcome.score`."""
        from rlrecord.dataset.tables import frames

        return frames.to_pandas(self._scan, columns)

    def to_polars(self, columns: ColumnNames = None) -> "pl.LazyFrame":
        """The columns of `to_pandas`, lazily. The chosen infos are read once now, to find their keys."""
        from rlrecord.dataset.tables.polars_frame import to_polars

        frame: pl.LazyFrame = to_polars(self._scan, columns)
        return frame

    def to_ray(self, columns: ColumnNames = None) -> Any:
        """A Ray Data dataset that reads a row group in each task. Imports Ray."""
        from rlrecord.ray_data.datasource import to_ray

        return to_ray(self._scan, self._scan.resolve(columns))

    def summary(self, *, gamma: float | None = None) -> "pd.DataFrame":
        """A row for each trajectory, with its length, its return, how it ended and its final info.

        Args:
            gamma: Add the column `discounted_return`.
        """
        from rlrecord.dataset.trajectories import summary

        return summary.summarize(self._scan, gamma)

    def episodes(self, columns: ColumnNames = None) -> "Iterator[Trajectory]":
        """The trajectories, one for each episode and agent, in the order of `summary`. It streams."""
        from rlrecord.dataset.trajectories import episodes

        return episodes.episodes(self._scan, columns)

    def joint(self, eps_id: Id, columns: ColumnNames = None) -> "JointEpisode":
        """One episode as arrays of steps by agents, with a mask of who acted."""
        from rlrecord.dataset.trajectories import joint

        return joint.joint(self._scan, eps_id, columns)

    def windows(self, length: int, *, stride: int | None = None, columns: ColumnNames = None) -> dict[str, Any]:
        """Arrays of `[windows, length, ...]` and their `mask`, which is false for the padding at a window's end.

        No window crosses an episode, an agent or a gap in the steps.

        Args:
            stride: The steps from one window's start to the next; by default `length`.
            columns: By default, all that was written for each step except infos.
        """
        from rlrecord.dataset.trajectories import windows

        return windows.read_windows(self._scan, length, stride, columns)

    def discounted_returns(self, gamma: float) -> Array:
        """For each row, the discounted rewards from its step to the last that follows it without a gap."""
        from rlrecord.dataset.trajectories import returns

        return returns.row_returns(self._scan, gamma)

    def action_probs(self, *, env_units: bool = False) -> Any:
        """The policy's distribution in each row.

        Discrete actions give `[rows, actions]`; MultiDiscrete ones have their components side by side.
        Gaussian ones give a named tuple `(mean, std)`. Dict and Tuple actions give a dict or tuple of those.

        Args:
            env_units: Scale a Gaussian as its actions were scaled for the env. A squashed one, which is
                otherwise given before its tanh, then has the mean and deviation after it.
        """
        from rlrecord.dataset import actions

        return actions.action_probs(self._scan, env_units=env_units)

    def env_actions(self) -> Any:
        """Each row's action as the env got it: in its units and nesting, and clipped if RLlib clipped it."""
        from rlrecord.dataset import actions

        return actions.env_actions(self._scan)

    def sampler(
        self,
        batch_size: int,
        seed: int | None = 0,
        *,
        columns: ColumnNames = None,
        unit: Literal["step", "trajectory"] = "step",
        window: int | None = None,
        epochs: int | None = 1,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        memory_budget: float = 2**30,
        prefetch: int = 2,
    ) -> "Sampler":
        """Shuffled batches of steps, windows or trajectories. `Sampler` explains the arguments."""
        from rlrecord.dataset.sampling.sampler import Sampler

        return Sampler(
            self._scan,
            batch_size,
            seed=seed,
            columns=columns,
            unit=unit,
            window=window,
            epochs=epochs,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            memory_budget=memory_budget,
            prefetch=prefetch,
        )

    def batches(self, columns: ColumnNames = None, *, plain: bool = False) -> Iterator[Any]:
        """Each written batch once, in order, exactly as it was written. Imports RLlib.

        Args:
            columns: Only these top-level keys of each batch.
            plain: Give the steps of the dataset's one policy as `SampleBatch`es, whatever held them.
        """
        from rlrecord.rllib.batches import sample_batch_of, to_rllib

        keys = None
        if columns is not None:
            names = set(self._scan.resolve(columns))
            written = (column for source in self._scan.sources for column in source.footer.columns.values())
            keys = {str(column.path[0]) for column in written if column.name in names}
        if not plain:
            return map(to_rllib, self._scan.batches(keys))
        if len(self.policies) > 1:
            raise QueryError(
                f"Plain batches are of one policy, but the dataset has {', '.join(map(repr, self.policies))}. "
                "Choose one with filter(policy_id=...)."
            )
        parts = (part for batch in self._scan.narrow(policies=self.policies).batches(keys) for part in batch.parts)
        return (batch for batch in map(sample_batch_of, parts) if batch.count)


def scan_of(source: "Paths | Dataset", storage_options: Mapping[str, Any] | None = None) -> Scan:
    """The scan behind a dataset, or a new one of paths."""
    return source._scan if isinstance(source, Dataset) else Scan.open(source, storage_options)
