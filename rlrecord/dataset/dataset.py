"""`open` and the `Dataset` that it returns.

The methods that give tables and trajectories are written in `tables/methods.py` and `trajectories/methods.py`. The
class's body names them, so that `help` and type checkers see one class.

Each query imports its own modules, so that what footers answer, as for `rlrecord info`, comes sooner.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from rlrecord.common.arguments import ColumnNames
from rlrecord.dataset import filters, runs
from rlrecord.dataset.env_spaces import env_space
from rlrecord.dataset.meanings import warn_if_mixed
from rlrecord.dataset.scan import Scan, warn_of_damage
from rlrecord.dataset.tables import methods as table_methods
from rlrecord.dataset.trajectories import methods as trajectory_methods
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.old_names import plain_of_old_scan
from rlrecord.storage.listing import Paths

if TYPE_CHECKING:
    from os import PathLike

    import pandas as pd

    from rlrecord.dataset.sampling.sampler import Sampler
    from rlrecord.dataset.statistics import Statistics
    from rlrecord.dataset.trajectories.trajectory import Trajectory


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
    written, so that the episodes of a vector env take turns. With `order="episode"` they all have the trajectories of
    `summary` one after another instead.

    Wherever a method takes `columns`, that is one name or several, a name such as `obs` stands for all of its leaves,
    and None for all columns unless the method says otherwise. Tables and arrays also take `run`, for each step's run.
    A dataset can be pickled, with its filters.

    Attributes:
        columns, policies, agents, iterations, runs, metadata: What the footers say of the selected steps.
        observation_space, action_space: The env's spaces, if the footers state them and agree.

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
        from rlrecord.dataset.display import one_line

        return one_line(self._scan)

    def _repr_html_(self) -> str:
        from rlrecord.dataset.display import as_html

        return as_html(self)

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

    @property
    def observation_space(self) -> Any:
        """The env's observation space, which is that of `env_observations`. `obs` may be flattened or filtered.

        Returns:
            A new `gymnasium.Space`.

        Raises:
            QueryError: The files do not state it, or policies or runs differ in it. It is an `AttributeError` too.

        Example:
            >>> from gymnasium.spaces import Discrete
            >>> with rlrecord.Writer("runs/grid", observation_space=Discrete(9)) as writer:
            ...     writer.write({"obs": [0, 4]})
            >>> rlrecord.open("runs/grid").observation_space
            Discrete(9)
        """
        return env_space(self._scan, "observation_space")

    @property
    def action_space(self) -> Any:
        """The env's action space, which is that of `env_actions`. RLlib stores a Box's `actions` scaled to [-1, 1].

        Returns:
            A new `gymnasium.Space`.

        Raises:
            QueryError: The files do not state it, or policies or runs differ in it. It is an `AttributeError` too.

        Example:
            >>> hasattr(rlrecord.open("runs/demo"), "action_space")  # Its writer was given none.
            False
        """
        return env_space(self._scan, "action_space")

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
        trajectories: Any = None,
    ) -> "Dataset":
        """The steps that meet every condition. They apply in the order below, each to what the earlier ones left.

        Those from `run` to `iteration` are decided by footers. The others read what they need during this call.

        Args:
            trajectories: Keep those that these rows of `summary` describe: a frame of pandas, polars or Arrow, or one
                row. A row that matches no trajectory, or several, raises `QueryError`.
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
            >>> len(data.filter(trajectories=data.summary().nsmallest(1, "return")))
            2
        """
        scan = self._scan
        if trajectories is not None:
            from rlrecord.dataset.value_filters import by_summary_rows

            scan = by_summary_rows(scan, trajectories)
        scan = filters.by_context(scan, policy_id, agent_id, phase, iteration, run)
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

    to_arrow = table_methods.to_arrow
    to_numpy = table_methods.to_numpy
    to_pandas = table_methods.to_pandas
    to_polars = table_methods.to_polars
    head = table_methods.head
    discounted_returns = table_methods.discounted_returns
    action_probs = table_methods.action_probs
    env_actions = table_methods.env_actions
    env_observations = table_methods.env_observations

    summary = trajectory_methods.summary
    episodes = trajectory_methods.episodes
    episode = trajectory_methods.episode
    joint = trajectory_methods.joint
    windows = trajectory_methods.windows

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

    def to_tensordict(self, *, one_hot: bool = True) -> Any:
        """The steps in TorchRL's layout, an episode after another, as the env had them. Imports torch.

        It warns of what it leaves out or changes, such as an unfinished episode that it marks as truncated.

        Args:
            one_hot: Encode Discrete and MultiDiscrete actions and observations as TorchRL's `GymEnv` does by default.
                With False they are the env's own numbers, as with its `categorical_action_encoding=True`.

        Returns:
            A `tensordict.TensorDict` with a row for each step. docs/exporting.md lists its keys.

        Raises:
            QueryError: The rows are not single steps, the env's own values are not stored, or the spaces differ.

        Example:
            >>> steps = rlrecord.open("runs/demo").to_tensordict(one_hot=False)
            >>> steps["collector", "traj_ids"].tolist(), steps["next", "reward"].shape
            ([0, 0, 0, 1, 1], torch.Size([5, 1]))
        """
        from rlrecord.interchange.exporting.torchrl_layout import to_tensordict

        return to_tensordict(self._scan, one_hot=one_hot)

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

        Where files hold the actions of one space both normalised and in the env's units, all come in the env's units.

        Args:
            batch_size: The steps or windows in a batch. For trajectories, the least number of steps.
            seed: With the epoch and the other arguments it decides the order. None draws one.
            columns: By default, all that was written for each step except infos.
            unit: With `"trajectory"`, a batch is whole trajectories end to end, and has their `lengths`.
            window: Cut trajectories into windows of this many steps. Columns are then `[windows, steps, ...]`,
                padded at the end, and `mask` is true for the real steps.
            n_step, gamma: Make each step a transition over up to this many steps, with its discounted `rewards`, the
                `new_obs` and end flags of the last of them, and the `discount` for the value of that `new_obs`, which
                is 0 after termination.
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
        from rlrecord.dataset.reconciling import reconciled
        from rlrecord.dataset.sampling.sampler import Sampler

        arguments["columns"] = columns = list(columns) if isinstance(columns, Iterator) else columns
        return Sampler(reconciled(arguments.pop("self")._scan, columns), **arguments)

    def stats(self, columns: ColumnNames = None) -> "dict[str, Statistics]":
        """The count, mean, standard deviation, minimum and maximum of each component, in one pass and little memory.

        Args:
            columns: By default, all numbers that were written for each step. NaN and infinities are left out, with
                a warning.

        Returns:
            A dict with a `Statistics` under each name that was asked for. That of a nested column such as `obs` is
            nested too, and can be indexed: `["obs"].mean["camera"]` is `["obs"]["camera"].mean`.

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

        if transform is not None:  # It gets every file's columns, as `episodes` gives them.
            self._checked(None)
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
    """The scan behind a dataset, or behind what `open` makes of anything else."""
    return (source if isinstance(source, Dataset) else open(source, storage_options=storage_options))._scan
