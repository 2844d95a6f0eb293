"""The endless streams of one policy's shuffled steps or trajectories behind a `ParquetReader`."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.sampling.sampler import Sampler
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.unit_view import in_same_units
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.replaying.held_out import sample_shard, warn_of_overlap
from rlrecord.replaying.mixing import draw_steps, end_to_end, mixed_trajectories, mixed_units, split_budget
from rlrecord.replaying.policies import unmasked
from rlrecord.replaying.portions import Portion, check_alike
from rlrecord.replaying.steps import ReaderShard, Unit, first_epoch, row_bounds, row_count, rows_at, stretch_lengths
from rlrecord.rllib.replaying.old_stack.evaluation import check_filter_is_shared, check_model_inputs
from rlrecord.rllib.replaying.old_stack.filters import DatasetFilter
from rlrecord.rllib.replaying.old_stack.marwil_faults import bootstrap_truncation
from rlrecord.rllib.replaying.old_stack.model_inputs import ModelInputs
from rlrecord.rllib.replaying.old_stack.needs import PolicyNeeds, policy_needs
from rlrecord.rllib.replaying.old_stack.updates import ignore_padding, train_on_every_step
from rlrecord.rllib.replaying.old_stack.views import with_states, with_views


class ReadOptions(NamedTuple):
    """What one reader is to read. See `ParquetReader`.

    Attributes:
        steps: The least number of steps in a batch.
    """

    steps: int
    shard: ReaderShard
    unit: Unit | None
    columns: tuple[str, ...]


class _EpisodeNumbering:
    """Makes `eps_id` an int that differs between neighbouring trajectories.

    RLlib wants ints, and takes neighbours with one `eps_id` for one trajectory, even those of two agents or datasets.
    """

    def __init__(self) -> None:
        self._last_id: int | None = None
        self._trajectories = 0

    def __call__(self, columns: dict[str, Any], lengths: Array | None) -> None:
        recorded = columns.get("eps_id")
        if lengths is None:
            if recorded is not None and recorded.dtype.kind not in "iu":
                columns["eps_id"] = np.array(list(map(_as_int, recorded.tolist())), np.int64)
            return
        if recorded is None:
            first_ids = np.arange(self._trajectories, self._trajectories + len(lengths))
        else:
            first_ids = recorded[np.cumsum(lengths) - lengths]
        self._trajectories += len(lengths)
        ids = []
        for number in map(_as_int, first_ids.tolist()):
            self._last_id = number ^ 2**62 if number == self._last_id else number
            ids.append(self._last_id)
        columns["eps_id"] = np.repeat(np.array(ids, np.int64), lengths)


class RecordedFeed:
    """Shuffled steps or trajectories of one policy, with the values as they were recorded.

    Attributes:
        unit: What is shuffled.
        number_episodes: Feeds whose trajectories go into one batch must share it.
    """

    def __init__(self, scan: Scan, options: ReadOptions, needs: PolicyNeeds | None = None) -> None:
        needs = needs or PolicyNeeds({}, _step_keys(scan), prefers_order=True)
        if options.unit == "step" and needs.order_needed_by:
            raise ConfigError(
                f"Expected whole trajectories, since {needs.order_needed_by} needs steps in order; found unit='step'. "
                "Leave unit out."
            )
        checks.check_columns(scan, needs.required)
        self.unit: Unit = options.unit or ("trajectory" if needs.order_needed_by or needs.prefers_order else "step")
        written = _step_keys(scan)
        wanted = [*needs.optional, "t"] if self.unit == "trajectory" else needs.optional
        optional = [key for key in wanted if key in written and not checks.steps_without(scan, key)]
        asked = scan.resolve(options.columns)
        self._names = list(dict.fromkeys([*scan.resolve([*needs.required, *optional]), *asked]))
        self.scan, self._options = scan, options
        self.number_episodes = _EpisodeNumbering()

    def next(self) -> Any:
        """A `SampleBatch` of at least the options' number of steps."""
        batches, steps = [], 0
        while steps < self._options.steps:  # An epoch's last batch may be short.
            columns = next(self._drawn)
            batches += self.sample_batches(columns)
            steps += int(columns["lengths"].sum()) if self.unit == "trajectory" else row_count(columns)
        return _one_batch(batches)

    def sampler(self, steps: int, shard: ReaderShard, epochs: int | None = None) -> Sampler:
        return Sampler(self.scan, steps, columns=self._names, unit=self.unit, epochs=epochs, **shard._asdict())

    def sample_batches(self, drawn: dict[str, Any]) -> list[Any]:
        """One of the sampler's batches, as one `SampleBatch` or several."""
        columns = dict(drawn)
        lengths = stretch_lengths(columns.pop("lengths"), columns.get("t")) if self.unit == "trajectory" else None
        self.number_episodes(columns, lengths)
        return self._batches_of(columns, lengths)

    def _batches_of(self, columns: dict[str, Any], lengths: Array | None) -> list[Any]:
        return [SampleBatch(columns)]

    @cached_property
    def _drawn(self) -> Iterator[dict[str, Any]]:
        """The sampler's batches, started by the first `next`: a reader is also built for workers that never sample."""
        return iter(self.sampler(self._options.steps, self._options.shard))


class PortionFeed(RecordedFeed):
    """What a policy's own sampler would have given it, had it taken the steps of one dataset."""

    def __init__(self, scan: Scan, options: ReadOptions, worker: Any, policy_id: Id) -> None:
        self._policy = policy = worker.policy_map[policy_id]
        self.needs = needs = policy_needs(policy, scan)
        if needs.sums_rewards:
            checks.check_one_step(scan, needs.sums_rewards)
        if needs.order_needed_by:
            checks.check_in_order(scan, needs.sums_rewards or needs.order_needed_by)
        (scan,) = in_same_units([unmasked(scan)], normalized=bool(policy.config["normalize_actions"]))
        super().__init__(scan, options, needs)
        self.inputs = ModelInputs(scan, worker, policy_id, needs, options.shard.memory_budget)
        if needs.complete_only:
            self.scan = scan_of(Dataset(scan).filter(complete=True))
            if not self.scan.rows:
                raise ConfigError(
                    f"Expected complete episodes for the off-policy estimators, but {scan.name} has only parts of "
                    "episodes. Record for longer, or set ope_split_batch_by_episode=False."
                )
        check_model_inputs(self.scan, worker.config, policy)

    def _batches_of(self, columns: dict[str, Any], lengths: Array | None) -> list[Any]:
        columns = self._filled(self.inputs(columns), lengths)
        if lengths is None:
            return [SampleBatch(columns)]
        columns = with_states(columns, lengths, self._policy, final=self.needs.postprocess)
        if not self.needs.postprocess:
            return [with_views(columns, lengths, self._policy)]
        trajectories = (
            with_views(rows_at(columns, slice(start, stop)), np.array([stop - start]), self._policy)
            for start, stop in row_bounds(lengths)
        )
        return list(map(self._policy.postprocess_trajectory, trajectories))

    def _filled(self, columns: dict[str, Any], lengths: Array | None) -> dict[str, Any]:
        """The columns in RLlib's dtypes, with defaults for those that it takes for granted and the dataset lacks."""
        steps = row_count(columns["obs"])
        for key in columns.keys() & {"rewards", "action_logp", "action_prob"}:
            columns[key] = columns[key].astype(np.float32, copy=False)
        for key in columns.keys() & {"terminateds", "truncateds"}:
            columns[key] = columns[key].astype(bool, copy=False)
        defaults: dict[str, Callable[[], Array]] = {
            "truncateds": lambda: np.zeros(steps, bool),
            "weights": lambda: np.ones(steps, np.float32),
            "infos": lambda: np.array([{} for _ in range(steps)]),
            "agent_index": lambda: np.zeros(steps, np.int64),
        }
        if "action_logp" in columns:
            defaults["action_prob"] = lambda: np.exp(columns["action_logp"])
        if lengths is not None:
            defaults["unroll_id"] = lambda: np.repeat(np.arange(len(lengths)), lengths)
            defaults["t"] = lambda: ranges(np.zeros_like(lengths), lengths)
        return columns | {key: defaults[key]() for key in self.needs.optional if key in defaults.keys() - columns}


class PolicyFeed:
    """One policy's batches, from one dataset or from those of a mix, and its held-out ones.

    Args:
        scans: Its steps in each of the portions, of which the held-out ones come last.

    Attributes:
        is_offline: As in `PolicyNeeds`.
    """

    def __init__(
        self, portions: Sequence[Portion], scans: Sequence[Scan], options: ReadOptions, worker: Any, policy_id: Id
    ) -> None:
        policy, feeds = worker.policy_map[policy_id], [PortionFeed(scan, options, worker, policy_id) for scan in scans]
        check_alike(scans, [feed.inputs.stored for feed in feeds], policy.config, "rewards" in feeds[0].needs.required)
        warn_of_overlap(portions, [feed.scan for feed in feeds])
        self._weights = [portion.weight for portion in portions if not portion.is_held_out]
        self._options, self._feeds = options, feeds[: len(self._weights)]
        for feed in self._feeds:
            feed.number_episodes = feeds[0].number_episodes
        self._held_out: list[tuple[PortionFeed, Sampler]] = []
        for portion, feed in zip(portions, feeds, strict=True):
            if portion.is_held_out:
                shard = sample_shard(feed.scan, portion.weight, options.shard)
                self._held_out.append((feed, feed.sampler(policy.config["train_batch_size"], shard, epochs=1)))
        self.is_offline = feeds[0].needs.is_offline
        if feeds[0].inputs.needs_filter:
            check_filter_is_shared(worker)
            dataset_filter = DatasetFilter(worker, policy_id, self._weighted_observations)
            for feed in feeds:
                feed.inputs.filter = dataset_filter
        bootstrap_truncation(policy)
        if self.is_offline:
            train_on_every_step(policy)
            ignore_padding(policy)

    def next(self) -> Any:
        """A `SampleBatch` of at least the options' number of steps."""
        return self._feeds[0].next() if len(self._feeds) == 1 else next(self._mixed)

    def held_out_batches(self) -> Iterator[tuple[int, Any]]:
        """The same held-out steps each time, in batches that each come with their dataset's number."""
        for number, (feed, sampler) in enumerate(self._held_out):
            yield from ((number, _one_batch(feed.sample_batches(drawn))) for drawn in first_epoch(sampler))

    @cached_property
    def _mixed(self) -> Iterator[Any]:
        feeds, weights, (steps, shard, *_) = self._feeds, self._weights, self._options
        are_trajectories = feeds[0].unit == "trajectory"
        shards = split_budget([shard] * len(feeds), [feed.scan.rows for feed in feeds])
        sources = [
            iter(feed.sampler(draw_steps(steps, weight, are_trajectories), of_feed))
            for feed, weight, of_feed in zip(feeds, weights, shards, strict=True)
        ]
        if are_trajectories:
            for draws in mixed_trajectories(sources, weights, steps):
                yield _one_batch([batch for number, drawn in draws for batch in feeds[number].sample_batches(drawn)])
        rng = np.random.default_rng(None if shard.seed is None else [shard.seed, shard.rank])
        for draws in mixed_units(sources, [weight * steps for weight in weights]):
            batch = end_to_end([dict(one) for number, drawn in draws for one in feeds[number].sample_batches(drawn)])
            # RLlib takes its minibatches in order, and each of them must be mixed too.
            yield SampleBatch(rows_at(batch, rng.permutation(steps)))

    def _weighted_observations(self) -> Iterator[tuple[Any, float]]:
        rows = [feed.scan.rows for feed in self._feeds]
        for feed, weight, of_feed in zip(self._feeds, self._weights, rows, strict=True):
            yield from ((batch, weight * sum(rows) / of_feed) for batch in feed.inputs.all_observations())


def _one_batch(batches: list[Any]) -> Any:
    """One `SampleBatch` of the columns that all of these have, which in a mix may not be all of theirs."""
    if len(batches) == 1:
        return batches[0]
    shared = set.intersection(*map(set, batches))
    for batch in batches:
        for key in batch.keys() - shared:
            del batch[key]
    return concat_samples(batches)


def _step_keys(scan: Scan) -> tuple[str, ...]:
    """The top-level columns that were written with a row for each step."""
    per_step = (column for column in scan.written_columns if column.per == "step")
    return tuple(dict.fromkeys(str(column.path[0]) for column in per_step if not column.name.startswith("user.")))


def _as_int(eps_id: Any) -> int:
    """The id itself if int64 holds it, or else a hash of its text."""
    if isinstance(eps_id, int) and abs(eps_id) < 2**63:
        return eps_id
    return int.from_bytes(hashlib.blake2b(str(eps_id).encode(), digest_size=8).digest(), "big") >> 1
