"""The endless streams of one policy's shuffled steps or trajectories behind a `ParquetReader`."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.sampling.sampler import Sampler
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.replaying.policies import unmasked
from rlrecord.replaying.steps import ReaderShard, Unit, row_bounds, row_count, rows_at, stretch_lengths
from rlrecord.rllib.replaying.old_stack.evaluation import check_model_inputs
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


class RecordedFeed:
    """Shuffled steps or trajectories of one policy, with the values as they were recorded."""

    def __init__(self, scan: Scan, options: ReadOptions, needs: PolicyNeeds | None = None) -> None:
        needs = needs or PolicyNeeds({}, _step_keys(scan), prefers_order=True)
        if options.unit == "step" and needs.order_needed_by:
            raise ConfigError(
                f"Expected whole trajectories, since {needs.order_needed_by} needs steps in order; found unit='step'. "
                "Leave unit out."
            )
        checks.check_columns(scan, needs.required)
        self._unit: Unit = options.unit or ("trajectory" if needs.order_needed_by or needs.prefers_order else "step")
        written = _step_keys(scan)
        wanted = [*needs.optional, "t"] if self._unit == "trajectory" else needs.optional
        optional = [key for key in wanted if key in written and not checks.steps_without(scan, key)]
        asked = scan.resolve(options.columns)
        self._names = list(dict.fromkeys([*scan.resolve([*needs.required, *optional]), *asked]))
        self._scan, self._options = scan, options
        self._last_id: int | None = None
        self._trajectories = 0

    def next(self) -> Any:
        """A `SampleBatch` of at least the options' number of steps."""
        batches, steps = [], 0
        while steps < self._options.steps:  # An epoch's last batch may be short.
            columns = dict(next(self._drawn))
            lengths = stretch_lengths(columns.pop("lengths"), columns.get("t")) if self._unit == "trajectory" else None
            self._number_episodes(columns, lengths)
            batches += self._batches_of(columns, lengths)
            steps += row_count(columns) if lengths is None else int(lengths.sum())
        return batches[0] if len(batches) == 1 else concat_samples(batches)

    def _batches_of(self, columns: dict[str, Any], lengths: Array | None) -> list[Any]:
        return [SampleBatch(columns)]

    @cached_property
    def _drawn(self) -> Iterator[dict[str, Any]]:
        """The sampler's batches, started by the first `next`: a reader is also built for workers that never sample."""
        steps, shard = self._options.steps, self._options.shard._asdict()
        return iter(Sampler(self._scan, steps, columns=self._names, unit=self._unit, epochs=None, **shard))

    def _number_episodes(self, columns: dict[str, Any], lengths: Array | None) -> None:
        """Make `eps_id` an int that differs between neighbouring trajectories.

        RLlib wants ints, and takes neighbours with one `eps_id` for one trajectory, even those of two agents.
        """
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


class PolicyFeed(RecordedFeed):
    """What a policy's own sampler would have given it, had it taken the recorded steps."""

    def __init__(self, scan: Scan, options: ReadOptions, worker: Any, policy_id: Id) -> None:
        self._policy = policy = worker.policy_map[policy_id]
        self._needs = needs = policy_needs(policy, scan)
        if needs.sums_rewards:
            checks.check_one_step(scan, needs.sums_rewards)
        if needs.order_needed_by:
            checks.check_in_order(scan, needs.sums_rewards or needs.order_needed_by)
        scan = unmasked(scan)
        super().__init__(scan, options, needs)
        self._inputs = ModelInputs(scan, worker, policy_id, needs, options.shard.memory_budget)
        bootstrap_truncation(policy)
        if needs.is_offline:
            train_on_every_step(policy)
            ignore_padding(policy)
        if needs.complete_only:
            self._scan = scan_of(Dataset(scan).filter(complete=True))
            if not self._scan.rows:
                raise ConfigError(
                    f"Expected complete episodes for the off-policy estimators, but {scan.name} has only parts of "
                    "episodes. Record for longer, or set ope_split_batch_by_episode=False."
                )
        check_model_inputs(self._scan, worker.config, policy)

    def _batches_of(self, columns: dict[str, Any], lengths: Array | None) -> list[Any]:
        columns = self._filled(self._inputs(columns), lengths)
        if lengths is None:
            return [SampleBatch(columns)]
        columns = with_states(columns, lengths, self._policy, final=self._needs.postprocess)
        if not self._needs.postprocess:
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
        return columns | {key: defaults[key]() for key in self._needs.optional if key in defaults.keys() - columns}


def _step_keys(scan: Scan) -> tuple[str, ...]:
    """The top-level columns that were written with a row for each step."""
    per_step = (column for column in scan.written_columns if column.per == "step")
    return tuple(dict.fromkeys(str(column.path[0]) for column in per_step if not column.name.startswith("user.")))


def _as_int(eps_id: Any) -> int:
    """The id itself if int64 holds it, or else a hash of its text."""
    if isinstance(eps_id, int) and abs(eps_id) < 2**63:
        return eps_id
    return int.from_bytes(hashlib.blake2b(str(eps_id).encode(), digest_size=8).digest(), "big") >> 1
