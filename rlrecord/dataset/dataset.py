"""`open` and the `Dataset` that it returns.

Each query imports its own modules, so that what footers answer, as for `rlrecord info`, comes sooner.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

import pyarrow as pa

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array
from rlrecord.dataset import filters, runs
from rlrecord.dataset.meanings import warn_if_mixed
from rlrecord.dataset.scan import Scan, warn_of_damage
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.format.decode import nest
from rlrecord.old_names import plain_of_old_scan
from rlrecord.storage.listing import Paths

if TYPE_CHECKING:
    from os import PathLike

    import pandas as pd
    import polars as pl

    from rlrecord.dataset.sampling.sampler import Sampler
    from rlrecord.dataset.statistics import Statistics
    from rlrecord.dataset.trajectories.episodes import Trajectory
    from rlrecord.dataset.trajectories.joint import JointEpisode


def open(
    path: "PathLike[str] | str | Dataset | Sequence[PathLike[str] | str | Dataset]",
    *,
    storage_options: Mapping[str, Any] | None = None,
    skip_damaged: bool = False,
) -> "Dataset":
    """Open a recording, which may still be running.

    Args:
        path: A folder, a file, a glob or an fsspec URL, or a list of those. The list may have `Dataset`s too, filtered
            or not. Steps that several of them share come once, and steps of different datasets never share an episode.
        storage_options: Options for the URLs' file systems. A `Dataset` keeps its own.
        skip_damaged: Check every checksum while opening, and leave out what fails, with a warning. Otherwise
            damage raises `DamageError` when it is read.

    Returns:
        A `Dataset` of the steps that had been written when it was opened.
        Open the recording again to see newer ones.

    Example:
        >>> rlrecord.open("runs/demo")
        <rlrecord.Dataset '...demo': 5 steps, policy 'default_policy', agent 'player', iterations 1 to 2>
    """
    on_damage = warn_of_damage if skip_damaged else None
    inputs: list[Any] = list(path) if isinstance(path, list | tuple) else [path]
    if not any(isinstance(each, Dataset) for each in inputs):
        return Dataset(Scan.open(inputs, storage_options, on_damage))
    from rlrecord.dataset.union import unite

    scans = []
    for each in inputs:
        if isinstance(each, Dataset):
            scans.append(each._scan.without_damage(on_damage) if on_damage else each._scan)
        else:
            scans.append(Scan.open([each], storage_options, on_damage))
    return Dataset(unite(scans))


class Dataset:
    """The steps of a recording, as `rlrecord.open` gives them. Nothing but footers is read until rows are asked for.

    `len(data)` counts steps. Every table and array has them in the same order: by policy, then by file, then as
    written. Wherever a method takes `columns`, that is one name or several, a name such as `obs` stands for all of
    its leaves, and None for all columns unless the method says otherwise. Tables and arrays also take `run`, for
    each step's run. A dataset can be pickled, with its filters.

    Attributes:
        columns, policies, agents, iterations, runs, metadata: What the footers say of the selected steps.

    Example:
        >>> data = rlrecord.open("runs/demo")
        >>> len(data), len(data.filter(iteration=2))
        (5, 2)
    """

    def __init__(self, scan: Scan) -> None:
        self._scan = scan

    def __getstate__(self) -> dict[str, Any]:
        from rlrecord.dataset.plain_scan import scan_to_plain

        return {"plain": scan_to_plain(self._scan)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from rlrecord.dataset.plain_scan import scan_from_plain

        self._scan = scan_from_plain(state["plain"] if "plain" in state else plain_of_old_scan(state["_scan"]))

    def __len__(self) -> int:
        return self._scan.rows

    def __repr__(self) -> str:
        facts = [f"{len(self):,} steps"]
        for singular, plural, ids in (("policy", "policies", self.policies), ("agent", "agents", self.agents)):
            if len(ids) > 4:
                facts.append(f"{len(ids):,} {plural}")
            elif ids:
                facts.append(f"{plural} {ids}" if len(ids) > 1 else f"{singular} {ids[0]!r}")
        # Each run counts its own iterations, so no one range describes several.
        if len(run_ids := {chunk.footer.run_id for chunk in self._scan.chunks if chunk.rows}) > 1:
            facts.append(f"{len(run_ids):,} runs")
        elif numbers := filters.iterations_of(self._scan.narrow(runs=run_ids or None)):
            facts.append(f"iterations {numbers[0]} to {numbers[-1]}" if len(numbers) > 1 else f"iteration {numbers[0]}")
        return f"<rlrecord.Dataset {self._scan.name!r}: {', '.join(facts)}>"

    @property
    def columns(self) -> list[str]:
        """The names of the columns. A nested value has one for each leaf, but infos count as one each.

        Returns:
            A list of the columns that were written, then the context columns.

        Example:
            >>> rlrecord.open("runs/demo").columns
            ['eps_id', 't', 'obs', ..., 'new_infos', 'policy_id', 'agent_id', ..., 'written_at']
        """
        return list(self._scan.names)

    @property
    def policies(self) -> list[Id]:
        """The policies that have steps, as far as footers tell.

        Returns:
            A list of their ids, each a str or an int as it was written.

        Example:
            >>> rlrecord.open("runs/demo").policies
            ['default_policy']
        """
        return list(self._scan.policies)

    @property
    def agents(self) -> list[Id]:
        """The agents that have steps, as far as footers tell.

        Returns:
            A list of their ids, each a str or an int as it was written. It is empty if the data names no agent.

        Example:
            >>> rlrecord.open("runs/demo").agents
            ['player']
        """
        return list(self._scan.agents)

    @property
    def iterations(self) -> list[int]:
        """The training iterations that have steps, as far as footers tell. It warns if the runs differ in them.

        Returns:
            A sorted list of ints. It is empty if the data names no iteration.

        Example:
            >>> rlrecord.open("runs/demo").iterations
            [1, 2]
        """
        by_run = {tuple(filters.iterations_of(scan)) for scan in runs.runs_of(self._scan).values()}
        if len(by_run) > 1:
            message = (
                "The dataset's runs have different iterations, and `iterations` lists those of any of them. "
                "See `runs`, and choose one first, as in filter(run=-1)."
            )
            warnings.warn(message, RLRecordWarning, stacklevel=2)
        return sorted(set().union(*by_run))

    @property
    def runs(self) -> "pd.DataFrame":
        """The runs that have steps, oldest first by when each last wrote. The last is what `filter(run=-1)` keeps.

        Returns:
            A `pandas.DataFrame` with a row for each run: its id under `run`, then `trial`, `started`, `steps`, `env`,
            `algorithm`, `seed`, and a column such as `config.lr` for each setting. Files that name neither a run nor
            a trial are the run `unnamed`.

        Example:
            >>> rlrecord.open("runs/demo").runs[["run", "steps"]]
                   run  steps
            0  unnamed      5
        """
        return runs.runs_frame(self._scan)

    @property
    def metadata(self) -> dict[str, Any]:
        """What the newest run's newest file says of it. It warns if there are other runs, which `runs` lists.

        Returns:
            A new dict, with the user's metadata under `user`, and each policy's spaces and transforms under `policies`.

        Example:
            >>> rlrecord.open("runs/demo").metadata["user"]
            {'note': 'a demo'}
        """
        # Filters that leave no step still leave files to describe.
        every_step = Scan(self._scan.groups).narrow(runs=self._scan.selection.runs)
        ids = list(runs.runs_of(self._scan) or runs.runs_of(every_step))
        if len(ids) > 1:
            message = (
                f"The dataset has {len(ids):,} runs, and `metadata` describes only the newest, {ids[-1]!r}. "
                "See `runs` for all of them, or choose one with filter(run=...)."
            )
            warnings.warn(message, RLRecordWarning, stacklevel=2)
        return runs.metadata_of(self._scan, ids)

    def filter(
        self,
        *,
        run: Id | Iterable[Id] | None = None,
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

        The first five are decided by footers. The others read the columns that they need during this call.

        Args:
            run: One id or several. A negative int counts from the end of `runs`, so -1 is the run that wrote last.
            policy_id, agent_id, phase, iteration, eps_id: One value or several. Iteration -1 is the newest of the
                run that wrote last, and -2 the one before it. Any negative iteration keeps only that run.
            complete, min_return, max_return: Keep whole trajectories by these columns of `summary`.
            final_info: Keep whole trajectories by keys of their final info, with conditions as in `where`.
            where: Keep steps by columns of `to_pandas`. Each condition is a value, a list of values, or a
                function from the column's Series to one of bools.

        Returns:
            A new `Dataset`, which may be empty.

        Example:
            >>> data = rlrecord.open("runs/demo")
            >>> len(data.filter(final_info={"won": True})), len(data.filter(where={"t": lambda t: t > 0}))
            (3, 3)
        """
        scan = filters.by_context(self._scan, policy_id, agent_id, phase, iteration, run)
        of_trajectories = any(value is not None for value in (complete, min_return, max_return, final_info))
        if eps_id is None and where is None and not of_trajectories:
            return Dataset(scan)
        from rlrecord.dataset import value_filters

        filters.check_where(scan, where, iteration)
        if eps_id is not None:
            scan = value_filters.by_eps_id(scan, eps_id)
        if of_trajectories:
            scan = value_filters.by_trajectories(scan, complete, min_return, max_return, final_info)
        return Dataset(scan if where is None else value_filters.by_steps(scan, where))

    def split(self, validation: float = 0.1, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Split the episodes at random. An episode's agents stay together.

        Args:
            validation: The fraction of the episodes to hold out. Each side gets at least one.
            seed: Decides the split, together with the episodes' ids.

        Returns:
            Two `Dataset`s: the training set and the validation set.

        Example:
            >>> train, validation = rlrecord.open("runs/demo").split(0.5)
            >>> len(train.summary()), len(validation.summary())
            (1, 1)
        """
        from rlrecord.dataset import value_filters

        train, held_out = value_filters.split_episodes(self._scan, validation, seed)
        return Dataset(train), Dataset(held_out)

    def to_arrow(self, columns: ColumnNames = None) -> pa.Table:
        """Read the steps in the types that the files hold, so with infos as JSON text.

        Returns:
            A `pyarrow.Table` with a row for each step.

        Example:
            >>> rlrecord.open("runs/demo").to_arrow(["eps_id", "t"]).to_pydict()
            {'eps_id': [0, 0, 0, 1, 1], 't': [0, 1, 2, 0, 1]}
        """
        from rlrecord.dataset.tables import tables

        return tables.to_arrow(self._scan, self._scan.resolve(self._checked(columns), with_run=True))

    def to_numpy(self, columns: ColumnNames = None) -> dict[str, Any]:
        """Read the steps in their real dtypes, shapes and nesting.

        Returns:
            A nested dict of `[steps, ...]` arrays. A column that some rows lack is a masked array, or has None
            there if it holds objects.

        Example:
            >>> obs = rlrecord.open("runs/demo").to_numpy("obs")["obs"]
            >>> obs.shape, obs.dtype
            ((5, 2), dtype('float32'))
        """
        from rlrecord.dataset.tables import tables

        names = self._scan.resolve(self._checked(columns), with_run=True)
        return nest(tables.to_arrays(self._scan, names), tables.common_columns(self._scan, names))

    def to_pandas(self, columns: ColumnNames = None) -> "pd.DataFrame":
        """Read the steps with a typed column for each key of the infos. `columns` may name such keys too.

        Returns:
            A `pandas.DataFrame` with a row for each step. A column of vectors has an array in each cell.

        Example:
            >>> rlrecord.open("runs/demo").to_pandas(["t", "new_infos.won"]).tail(2)
               t  new_infos.won
            3  0          False
            4  1          False
        """
        from rlrecord.dataset.tables import frames

        return frames.to_pandas(self._scan, self._checked(columns))

    def to_polars(self, columns: ColumnNames = None) -> "pl.LazyFrame":
        """The columns of `to_pandas`, lazily. This call reads the chosen infos once, to find their keys.

        Returns:
            A `polars.LazyFrame` with a row for each step.

        Example:
            >>> rlrecord.open("runs/demo").to_polars().filter("new_infos.won").collect()["t"].to_list()
            [0, 1, 2]
        """
        from rlrecord.dataset.tables.polars_frame import to_polars

        return cast("pl.LazyFrame", to_polars(self._scan, self._checked(columns)))

    def to_ray(self, columns: ColumnNames = None) -> Any:
        """The steps for Ray Data, which reads a row group in each task. Imports Ray.

        Returns:
            A `ray.data.Dataset` with a row for each step.

        Example:
            >>> rlrecord.open("runs/demo").to_ray(["eps_id", "t"]).count()
            5
        """
        from rlrecord.ray_data.datasource import to_ray

        return to_ray(self._scan, self._scan.resolve(self._checked(columns), with_run=True))

    def summary(self, *, gamma: float | None = None, info_keys: ColumnNames = None) -> "pd.DataFrame":
        """Each trajectory's length, its return, how it ended and its final info.

        Args:
            gamma: Add the column `discounted_return`, with this discount.
            info_keys: Only these keys of the final info, such as `outcome.score`, however few trajectories have them.

        Returns:
            A `pandas.DataFrame` with a row for each trajectory. docs/querying.md lists its columns.

        Example:
            >>> rlrecord.open("runs/demo").summary()[["eps_id", "length", "return", "final_info.won"]]
               eps_id  length  return  final_info.won
            0       0       3     3.0            True
            1       1       2     2.0           False
        """
        from rlrecord.dataset.trajectories import summary

        return summary.summarize(self._scan, gamma, info_keys)

    def episodes(self, columns: ColumnNames = None) -> "Iterator[Trajectory]":
        """Stream the trajectories, one for each episode and agent. By default they have no context columns.

        Returns:
            An iterator of `Trajectory`, in the order of `summary`.

        Example:
            >>> [trajectory["obs"].shape for trajectory in rlrecord.open("runs/demo").episodes()]
            [(3, 2), (2, 2)]
        """
        from rlrecord.dataset.trajectories import episodes

        return episodes.episodes(self._scan, self._checked(columns))

    def joint(self, eps_id: Id, columns: ColumnNames = None) -> "JointEpisode":
        """Read one episode with all of its agents side by side. By default it has no context columns.

        Returns:
            A `JointEpisode`: arrays of `[steps, agents, ...]`, and a mask of who acted.

        Example:
            >>> rlrecord.open("runs/demo").joint(eps_id=1).mask.tolist()
            [[True], [True]]
        """
        from rlrecord.dataset.trajectories import joint

        return joint.joint(self._scan, eps_id, columns)

    def windows(self, length: int, *, stride: int | None = None, columns: ColumnNames = None) -> dict[str, Any]:
        """Cut the trajectories into windows of `length` steps. None crosses an episode, an agent or a gap in `t`.

        Args:
            stride: The steps from one window's start to the next; by default `length`.
            columns: By default, all that was written for each step except infos.

        Returns:
            A nested dict of `[windows, length, ...]` arrays, and under `mask` a `[windows, length]` array that is
            false for the padding at a window's end.

        Example:
            >>> windows = rlrecord.open("runs/demo").windows(2)
            >>> windows["obs"].shape, windows["mask"].tolist()
            ((3, 2, 2), [[True, True], [True, False], [True, True]])
        """
        from rlrecord.dataset.trajectories import windows

        return windows.read_windows(self._scan, length, stride, self._checked(columns))

    def discounted_returns(self, gamma: float) -> Array:
        """For each row, the discounted rewards from its step to the last that follows it without a gap.

        Returns:
            A float64 array of `[steps]`. Nothing is bootstrapped.

        Example:
            >>> rlrecord.open("runs/demo").discounted_returns(0.5).tolist()
            [1.75, 1.5, 1.0, 1.5, 1.0]
        """
        from rlrecord.dataset.trajectories import returns

        return returns.row_returns(self._scan, gamma)

    def action_probs(self, *, env_units: bool = False) -> Any:
        """The policy's distribution in each row, from the column `action_dist_inputs`.

        Args:
            env_units: Scale a Gaussian as its actions were scaled for the env. A squashed one, which is
                otherwise given before its tanh, then has the mean and deviation after it.

        Returns:
            For Discrete actions an array of `[steps, actions]`; MultiDiscrete ones have their components side by side.
            For Gaussian ones a named tuple `(mean, std)`. For Dict and Tuple actions a dict or tuple of those.

        Example:
            >>> rlrecord.open("runs/demo").action_probs()[0].tolist()
            [0.5, 0.5]
        """
        from rlrecord.dataset import actions

        return actions.action_probs(self._scan, env_units=env_units)

    def env_actions(self) -> Any:
        """Each row's action as the env got it: in its units and nesting, and clipped if RLlib clipped it.

        Returns:
            An array of `[steps, ...]`, or for Dict and Tuple actions a dict or tuple of those.

        Example:
            >>> rlrecord.open("runs/demo").env_actions().tolist()
            [0, 1, 0, 0, 1]
        """
        from rlrecord.dataset import actions

        return actions.env_actions(self._scan)

    def env_observations(self, *, new: bool = False) -> Any:
        """Each row's observation as the env gave it: in its nesting, and before any filter or preprocessor.

        Args:
            new: Give the observation that followed each row's action.

        Returns:
            An array of `[steps, ...]`, or for Dict and Tuple observations a dict or tuple of those.

        Raises:
            QueryError: The observations were rewritten for good, and the env's own were not stored.

        Example:
            >>> rlrecord.open("runs/demo").env_observations().shape
            (5, 2)
        """
        from rlrecord.dataset import observations

        return observations.env_observations(self._scan, new=new)

    def sampler(
        self,
        batch_size: int,
        seed: int | None = 0,
        *,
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
        memory_budget: float = 2**30,
        prefetch: int = 2,
        shuffle: Literal["exact", "stream"] = "exact",
        scratch_dir: "str | PathLike[str] | None" = None,
    ) -> "Sampler":
        """Shuffled batches of steps, windows or trajectories, in which each step comes once in each epoch.

        Args:
            batch_size: The steps or windows in a batch. For trajectories, the least number of steps.
            seed: With the epoch and the other arguments it decides the order. None draws one.
            columns: By default, all that was written for each step except infos.
            unit: With `"trajectory"`, a batch is whole trajectories end to end, and has their `lengths`.
            window: Cut trajectories into windows of this many steps. Columns are then `[windows, steps, ...]`,
                padded at the end, and `mask` is true for the real steps.
            n_step, gamma: Make each step a transition over up to this many steps, with its discounted `rewards`, the
                `new_obs` and end flags of the last of them, and the `discount` for the value of that `new_obs`.
            frame_stack: Give `obs` and `new_obs` as stacks of this many observations, oldest first.
            epochs: How many epochs one loop over the sampler lasts, or None for no end.
            rank, world_size: Which of how many disjoint shards to sample. All have the same number of
                batches of steps or windows, as long as a batch has more than one.
            drop_last: Leave out what does not fill a batch at the end of an epoch.
            memory_budget: The bytes that it may hold. A shard that fits, if need be with compressed frames, is kept.
            prefetch: How many large batches are made ahead. With 0 no thread is started.
            shuffle: For a larger shard. `"exact"` copies it once to a scratch file, and shuffles it perfectly.
                `"stream"` needs no disk and starts at once, but a batch mixes only a few row groups.
            scratch_dir: The folder for that file, by default the temporary one. With too little room it warns and
                streams.

        Returns:
            A `Sampler`, which yields a nested dict of `[batch_size, ...]` arrays for each batch of steps.

        Example:
            >>> [batch["obs"].shape for batch in rlrecord.open("runs/demo").sampler(2, window=2)]
            [(2, 2, 2), (1, 2, 2)]
        """
        arguments = dict(locals())  # First, while the arguments are the only locals. `Sampler` takes them all.
        from rlrecord.dataset.sampling.sampler import Sampler

        arguments["columns"] = self._checked(columns)
        return Sampler(arguments.pop("self")._scan, **arguments)

    def stats(self, columns: ColumnNames = None) -> "dict[str, Statistics]":
        """The count, mean, standard deviation, minimum and maximum of each component, in one pass and little memory.

        Args:
            columns: By default, all numbers that were written for each step.

        Returns:
            A dict of `Statistics` by the name of each leaf.

        Example:
            >>> rlrecord.open("runs/demo").stats("obs")["obs"].mean.tolist()
            [0.4, 0.8]
        """
        from rlrecord.dataset.statistics import statistics_of

        return statistics_of(self._scan, self._checked(columns))

    def save(
        self,
        path: "str | PathLike[str]",
        transform: "Callable[[Trajectory], Mapping[str, Any] | None] | None" = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        ray: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> "Dataset":
        """Write the selected steps as a new dataset that means the same. It appears whole or not at all.

        Args:
            path: A folder or a URL that does not exist yet, or is empty, outside the sources' datasets.
            transform: Called with each `Trajectory`. It returns the columns to add or replace, with a row for each
                step, or None to drop the trajectory.
            storage_options: Options for the destination's file system.
            ray: Write the files on the Ray cluster, a task for each.
            progress: Called with the work that is done, and the total.

        Returns:
            The new `Dataset`, whose `metadata` says what it came from.

        Example:
            >>> doubled = rlrecord.open("runs/demo").save("doubled", lambda steps: {"rewards": 2 * steps["rewards"]})
            >>> doubled.summary()["return"].tolist()
            [6.0, 4.0]
        """
        from rlrecord.jobs.saving.save import save

        save(self._scan, path, transform, storage_options=storage_options, ray=ray, progress=progress)
        return open(path, storage_options=storage_options)

    def batches(self, columns: ColumnNames = None, *, plain: bool = False) -> Iterator[Any]:
        """Each written batch once, in order, exactly as it was written. Imports RLlib.

        Args:
            columns: Only these top-level keys of each batch.
            plain: Give the steps of the dataset's one policy as `SampleBatch`es, whatever held them.

        Returns:
            An iterator of RLlib's batches or episodes, each of the class that was written.

        Example:
            >>> [batch["t"].tolist() for batch in rlrecord.open("runs/demo").batches(plain=True)]
            [[0, 1, 2], [0, 1]]
        """
        from rlrecord.rllib.batches import hand_out, hand_out_plain

        keys = None
        if columns is not None:
            names = set(self._scan.resolve(columns))
            keys = {str(column.path[0]) for column in self._scan.written_columns if column.name in names}
        if not plain:
            return map(hand_out, self._scan.batches(keys))
        if len(self.policies) > 1:
            raise QueryError(
                f"Plain batches are of one policy, but the dataset has {', '.join(map(repr, self.policies))}. "
                "Choose one with filter(policy_id=...)."
            )
        return hand_out_plain(self._scan.narrow(policies=self.policies).batches(keys))

    def _checked(self, columns: ColumnNames) -> ColumnNames:
        """The `columns` of a method that gives several files' rows together, after a warning if those disagree."""
        columns = list(columns) if isinstance(columns, Iterator) else columns
        warn_if_mixed(self._scan, columns)
        return columns


def scan_of(source: "Paths | Dataset", storage_options: Mapping[str, Any] | None = None) -> Scan:
    """The scan behind a dataset, or a new one of paths."""
    return source._scan if isinstance(source, Dataset) else Scan.open(source, storage_options)
