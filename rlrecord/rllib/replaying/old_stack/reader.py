"""`ParquetReader`: a dataset as the input of RLlib's old API stack."""

import contextlib
import itertools
import math
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.offline import InputReader, IOContext
from ray.rllib.policy.sample_batch import MultiAgentBatch, concat_samples

from rlrecord.dataset.dataset import Dataset
from rlrecord.dataset.sampling.sampler import MEMORY_BUDGET, Folder, Shuffle
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.replaying.policies import check_pools_are_used
from rlrecord.replaying.portions import Portion
from rlrecord.replaying.source import PolicyNames, Replayable, ReplaySource
from rlrecord.replaying.steps import ReaderShard, Unit
from rlrecord.rllib.batches import to_rllib
from rlrecord.rllib.ray_check import check_ray
from rlrecord.rllib.replaying.old_stack.feeds import PolicyFeed, ReadOptions, RecordedFeed
from rlrecord.rllib.replaying.old_stack.marwil_faults import check_policy_count
from rlrecord.rllib.replaying.old_stack.validation import start_validating
from rlrecord.rllib.replaying.refusing import refuse_offline_evaluation
from rlrecord.spaces.forms import UNITS_KEY

_OPTIONS = ("path", "storage_options", "seed", "memory_budget", "shuffle", "scratch_dir", "unit", "columns", "policies")
#: The sources that a training worker of this process has checked.
_CHECKED: "weakref.WeakSet[ReplaySource]" = weakref.WeakSet()


class ParquetReader(InputReader):
    """Reads a dataset in place of RLlib's `JsonReader`, for ever.

    On a worker, it gives each policy that is trained shuffled steps or whole trajectories of the worker's own
    shard, in the form that the policy expects. Without a worker, it gives the batches as they were written.

    Args:
        path: A folder, a file, a glob or an fsspec URL, a list of those, a `Dataset`, which may be filtered, or on a
            worker a `Mix`. Without it, the path and these options come from the config's `input_config`.
        ioctx: What RLlib passes to an input function.
        storage_options: Options for the URL's file system.
        seed: Decides the order. By default it is the config's.
        memory_budget: Bytes of steps that the reader may hold.
        shuffle: For more than that: `"exact"`, the default, or `"stream"`, as for `Dataset.sampler`.
        scratch_dir: The folder for scratch files on the reader's machine, by default its temporary one.
        unit: What to shuffle. By default steps, unless the algorithm or its model needs them in order.
        columns: Columns to deliver besides those that the algorithm needs, as for a custom loss.
        policies: For a policy that is fed, the recorded policy or policies whose steps it gets, as for `replay`.

    Attributes:
        ioctx: The reader's `IOContext`, which is an empty one by default.

    Raises:
        ConfigError: If the dataset does not fit the worker's policies.

    Example:
        >>> first_episode = rlrecord.open("runs/demo").filter(iteration=1)
        >>> batch = rlrecord.ParquetReader(first_episode, unit="trajectory").next()
        >>> batch["obs"].shape, batch["actions"].tolist()
        ((3, 2), [0, 1, 0])
    """

    def __init__(
        self,
        path: Replayable | None = None,
        ioctx: IOContext | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
        memory_budget: int | None = None,
        shuffle: Shuffle | None = None,
        scratch_dir: Folder | None = None,
        unit: Unit | None = None,
        columns: Sequence[str] | None = None,
        policies: PolicyNames | None = None,
    ) -> None:
        self.ioctx = ioctx or IOContext()
        config, worker = self.ioctx.config, self.ioctx.worker
        given = (path, storage_options, seed, memory_budget, shuffle, scratch_dir, unit, columns, policies)
        arguments = dict(zip(_OPTIONS, given, strict=True))
        options = _from_input_config(self.ioctx.input_config) if path is None else {}
        options |= {name: value for name, value in arguments.items() if value is not None}
        unit, columns = checked_choices(options.pop("unit", None), options.pop("columns", None))
        self._source = options["path"] if isinstance(path, ReplaySource) else ReplaySource.of(**options)
        # Only the local worker has the weights that are trained.
        validates = worker is not None and not self.ioctx.worker_index and not worker.config.in_evaluation
        portions = self._source.portions(with_held_out=validates)
        self._scans = [portion.scan for portion in portions if not portion.is_held_out]
        fed = _policies_without_worker(portions) if worker is None else _policies_to_feed(worker)
        if worker is not None:
            refuse_offline_evaluation(worker.config)
            check_pools_are_used(self._source.policies or {}, worker.config.policies)
        matched = [portion.match(fed) for portion in portions]
        scans = {policy_id: [of_portion[policy_id] for of_portion in matched] for policy_id in fed}
        workers = config.get("num_env_runners") or 0
        # The local worker samples only when it is asked to directly, so no rows are set aside for it.
        shards = max(workers, 1) if self.ioctx.worker_index else 1
        seed = config.get("seed") if self._source.seed is None else self._source.seed
        budget = max((self._source.memory_budget or MEMORY_BUDGET) // len(scans), 1)
        rank = (self.ioctx.worker_index - 1) % shards
        shard = ReaderShard(rank, shards, seed, budget, self._source.shuffle, self._source.scratch_dir)
        steps = max(math.ceil((config.get("train_batch_size") or 1) / max(workers, 1)), 1)
        self._options = ReadOptions(steps, shard, unit, columns)
        self._written = _written_batches(self._scans[0], shard)
        self._feeds: Mapping[Id, RecordedFeed | PolicyFeed] = {}
        if worker is not None:
            check_policy_count(worker)
            with _warning_once(self._source, worker):
                feeds = {name: PolicyFeed(portions, scans[name], self._options, worker, name) for name in fed}
            self._feeds = feeds
            if weights := [portion.weight for portion in portions if portion.is_held_out]:
                start_validating(worker, feeds, weights)
            # BC and MARWIL fail on a MultiAgentBatch, and give a SampleBatch their one policy's name themselves.
            is_named_later = isinstance(config, MARWILConfig) or DEFAULT_POLICY in self._feeds
            self._is_single = len(worker.policy_map) == 1 and is_named_later
        elif config.get("postprocess_inputs"):
            raise ConfigError(
                "postprocess_inputs needs a policy, but this reader's IOContext has no worker. Give the config "
                "input_=rlrecord.input_from(path), or turn postprocess_inputs off."
            )
        elif unit or self._source.policies or _has_episode_objects(self._scans[0]):
            # An InputReader may not return episode objects, so those are never given as they were written.
            self._feeds = {name: RecordedFeed(scan, self._options) for name, (scan,) in scans.items()}
            self._is_single = list(scans) == [DEFAULT_POLICY]

    def next(self) -> Any:
        """The next batch, of at least `train_batch_size / num_env_runners` steps. The dataset repeats for ever.

        Returns:
            A `SampleBatch`, whose columns are `[steps, ...]`, or a `MultiAgentBatch` with one for each policy.

        Example:
            >>> reader = rlrecord.ParquetReader("runs/demo")
            >>> [reader.next().count for _ in range(3)]
            [3, 2, 3]
        """
        if not self._feeds:
            batches, steps = [], 0
            while steps < self._options.steps:
                batches.append(next(self._written))
                steps += max(batches[-1].count, 1)
            return batches[0] if len(batches) == 1 else concat_samples(batches)
        by_policy = {policy_id: feed.next() for policy_id, feed in self._feeds.items()}
        if self._is_single:
            return next(iter(by_policy.values()))
        return MultiAgentBatch(by_policy, max(batch.count for batch in by_policy.values()))

    def read_all_files(self) -> Iterator[Any]:
        """Each batch of the whole dataset once, whatever the worker's shard.

        Returns:
            An iterator of the batches as they were written, as `Dataset.batches` gives them.

        Example:
            >>> [batch["t"].tolist() for batch in rlrecord.ParquetReader("runs/demo").read_all_files()]
            [[0, 1, 2], [0, 1]]
        """
        return itertools.chain.from_iterable(Dataset(scan).batches() for scan in self._scans)

    def __repr__(self) -> str:
        return f"<rlrecord.ParquetReader of {self._source}>"


def open_input(source: Any, unit: Unit | None, columns: Sequence[str], ioctx: IOContext) -> ParquetReader:
    """A worker's reader of a `ReplaySource`, for the `input_` that `input_from` gives or `replay` sets."""
    check_ray("old replay")
    return ParquetReader(source, ioctx, unit=unit, columns=columns)


@contextlib.contextmanager
def _warning_once(source: ReplaySource, worker: Any) -> Iterator[None]:
    """Leaves warnings to the local worker, which is in the user's process, and to the first that reads a source."""
    if worker.worker_index or (worker.config.in_evaluation and source in _CHECKED):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RLRecordWarning)
            yield
    else:
        yield
        if not worker.config.in_evaluation:
            _CHECKED.add(source)


def _policies_without_worker(portions: Sequence[Portion]) -> list[Id]:
    if len(portions) > 1:
        raise ConfigError(
            "Expected a worker for a ParquetReader of a mix, since its policies say which form the datasets are "
            "converted to; found none. Use the mix's own sampler(), or give it to rlrecord.replay."
        )
    return list(portions[0].pools or portions[0].scan.policies)


def _has_episode_objects(scan: Scan) -> bool:
    return any(entry.kind.endswith("Episode") for chunk in scan.chunks for entry in chunk.entries)


def _policies_to_feed(worker: Any) -> list[Id]:
    """The policies that the worker trains, or all of them if it trains none."""
    trained = worker.get_policies_to_train()
    return [policy_id for policy_id in worker.policy_map if policy_id in trained or not trained]


def _from_input_config(input_config: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(input_config or {})
    options.pop(UNITS_KEY, None)
    if "paths" in options:  # As RLlib's own DatasetReader calls it.
        options.setdefault("path", options.pop("paths"))
    if "path" not in options or options.keys() - _OPTIONS:
        raise ConfigError(
            f"Expected a path, or an input_config with 'path' and any of {', '.join(map(repr, _OPTIONS[1:]))}; found "
            f"an input_config with the keys {list(options)}. Pass input_config={{'path': ...}} to offline_data()."
        )
    return options


def checked_choices(unit: Any, columns: Any) -> tuple[Unit | None, tuple[str, ...]]:
    """The arguments `unit` and `columns`, checked, with the columns as a tuple."""
    if unit not in (None, "step", "trajectory"):
        raise ConfigError(f"unit is {unit!r}; expected 'step', 'trajectory' or None.")
    names = [columns] if isinstance(columns, str) else () if columns is None else columns
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"columns is {columns!r}; expected a list of column names.")
    return unit, tuple(names)


def _written_batches(scan: Scan, shard: ReaderShard) -> Iterator[Any]:
    """A shard of the batches, for ever: in order, or shuffled if there is a seed."""
    rank, world_size, seed, *_ = shard
    segments, total = [], 0
    for segment in scan.segments():
        all_ids = sorted({entry.batch_id for chunk in segment.chunks for entry in chunk.entries})
        if batch_ids := set(all_ids[(rank - total) % world_size :: world_size]):
            segments.append((segment, batch_ids))
        total += len(all_ids)
    if total < world_size:
        raise ConfigError(
            f"Expected a batch for each of {world_size} workers, but {scan.name} has {total}. "
            "Pass unit='step' or unit='trajectory', which split batches."
        )
    random = None if seed is None else np.random.default_rng([seed, rank])
    while True:
        for position in range(len(segments)) if random is None else random.permutation(len(segments)):
            segment, batch_ids = segments[position]
            batches = (batch for batch in segment.batches() if batch.batch_id in batch_ids)
            if random is None:
                yield from map(to_rllib, batches)
            else:
                held = list(batches)
                yield from (to_rllib(held[index]) for index in random.permutation(len(held)))
