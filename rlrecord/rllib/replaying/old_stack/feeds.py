"""The endless streams of batches behind a `ParquetReader`."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import tree
from gymnasium import spaces
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples

from rlrecord import ray_compat
from rlrecord.common.arrays import Array
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.sampling.sampler import Sampler
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.replaying import checks as replay_checks
from rlrecord.rllib.batches import to_rllib
from rlrecord.rllib.replaying.old_stack.marwil_faults import bootstrap_truncation
from rlrecord.rllib.replaying.old_stack.needs import PolicyNeeds, policy_needs
from rlrecord.rllib.replaying.old_stack.views import with_views
from rlrecord.spaces import forms as replay_values
from rlrecord.spaces.forms import OLD_STACK_ACTIONS, OLD_STACK_OBSERVATIONS, Converter, ValueForm

Unit = Literal["step", "trajectory"]


class Reading(NamedTuple):
    """What one reader is to read. See `ParquetReader`.

    Attributes:
        steps: The least number in a batch.
    """

    steps: int
    seed: int | None
    rank: int
    world_size: int
    memory_budget: int | None
    unit: Unit | None
    columns: tuple[str, ...]


class WrittenBatches:
    """A shard of the batches as they were written: in order, or shuffled if there is a seed."""

    def __init__(self, scan: Scan, reading: Reading) -> None:
        self._scan = scan
        self._reading = reading
        self._batches = self._stream()

    @property
    def has_episodes(self) -> bool:
        """Whether episode objects were written, which an `InputReader` may not return."""
        return any(entry.kind.endswith("Episode") for chunk in self._scan.chunks for entry in chunk.entries)

    def next(self) -> list[Any]:
        batches, steps = [], 0
        while steps < self._reading.steps:
            batches.append(next(self._batches))
            steps += max(batches[-1].count, 1)
        return batches

    def _stream(self) -> Iterator[Any]:
        seed, rank, world_size = self._reading.seed, self._reading.rank, self._reading.world_size
        shares, total = [], 0
        for segment in self._scan.segments():
            numbers = sorted({entry.batch_id for chunk in segment.chunks for entry in chunk.entries})
            if own := set(numbers[(rank - total) % world_size :: world_size]):
                shares.append((segment, own))
            total += len(numbers)
        if total < world_size:
            raise ConfigError(
                f"Expected a batch for each of {world_size} workers, but {self._scan.name} has {total}. "
                "Pass unit='step' or unit='trajectory', which split batches."
            )
        random = None if seed is None else np.random.default_rng([seed, rank])
        while True:
            for share in range(len(shares)) if random is None else random.permutation(len(shares)):
                segment, own = shares[share]
                batches = (batch for batch in segment.batches() if batch.batch_id in own)
                if random is None:
                    yield from map(to_rllib, batches)
                else:
                    held = list(batches)
                    yield from (to_rllib(held[index]) for index in random.permutation(len(held)))


class ReaderFeed:
    """Shuffled steps or trajectories of one policy, with the values as they were recorded."""

    def __init__(self, scan: Scan, reading: Reading, needs: PolicyNeeds | None = None) -> None:
        needs = needs or PolicyNeeds({}, _step_keys(scan), prefers_order=True)
        if reading.unit == "step" and needs.order_user:
            raise ConfigError(
                f"Expected whole trajectories, since {needs.order_user} needs steps in order; found unit='step'. "
                "Leave unit out."
            )
        replay_checks.check_columns(scan, needs.required)
        self._unit: Unit = reading.unit or ("trajectory" if needs.order_user or needs.prefers_order else "step")
        written = _step_keys(scan)
        wanted = [*needs.optional, "t"] if self._unit == "trajectory" else needs.optional
        optional = [key for key in wanted if key in written and not replay_checks.steps_without(scan, key)]
        asked = scan.resolve(reading.columns)
        self._names = list(dict.fromkeys([*scan.resolve([*needs.required, *optional]), *asked]))
        self._scan = scan
        self._reading = reading
        self._last_id: int | None = None
        self._trajectories = 0

    def next(self) -> Any:
        pieces, steps = [], 0
        while steps < self._reading.steps:  # An epoch's last batch may be short.
            columns = dict(next(self._drawn))
            lengths = _cut_at_gaps(columns.pop("lengths"), columns.get("t")) if self._unit == "trajectory" else None
            self._number_episodes(columns, lengths)
            pieces += self._batches_of(columns, lengths)
            steps += len(tree.flatten(columns)[0]) if lengths is None else int(lengths.sum())
        return pieces[0] if len(pieces) == 1 else concat_samples(pieces)

    def _batches_of(self, columns: dict[str, Any], lengths: Array | None) -> list[Any]:
        return [SampleBatch(columns)]

    @cached_property
    def _drawn(self) -> Iterator[dict[str, Any]]:
        """Started by the first `next`, since a reader is also built for workers that never sample."""
        reading = self._reading
        budget: dict[str, Any] = {"memory_budget": reading.memory_budget} if reading.memory_budget else {}
        sampler = Sampler(
            self._scan,
            reading.steps,
            seed=reading.seed,
            columns=self._names,
            unit=self._unit,
            epochs=None,
            rank=reading.rank,
            world_size=reading.world_size,
            **budget,
        )
        return iter(sampler)

    def _number_episodes(self, columns: dict[str, Any], lengths: Array | None) -> None:
        """RLlib wants ints, and takes neighbours with one `eps_id` for one trajectory, even those of two agents."""
        recorded = columns.get("eps_id")
        if lengths is None:
            if recorded is not None and recorded.dtype.kind not in "iu":
                columns["eps_id"] = np.array(list(map(_as_int, recorded.tolist())), np.int64)
            return
        counted = np.arange(self._trajectories, self._trajectories + len(lengths))
        self._trajectories += len(lengths)
        ids = []
        for found in (counted if recorded is None else recorded[np.cumsum(lengths) - lengths]).tolist():
            number = _as_int(found)
            self._last_id = number ^ 2**62 if number == self._last_id else number
            ids.append(self._last_id)
        columns["eps_id"] = np.repeat(np.array(ids, np.int64), lengths)


class PolicyFeed(ReaderFeed):
    """What a policy's own sampler would have given it, had it taken the recorded steps."""

    def __init__(self, scan: Scan, reading: Reading, policy: Any) -> None:
        self._policy = policy
        self._needs = needs = policy_needs(policy, scan)
        if needs.sums_rewards:
            replay_checks.check_one_step(scan, needs.sums_rewards)
        if needs.order_user:
            replay_checks.check_in_order(scan, needs.sums_rewards or needs.order_user)
        scan = replay_checks.unmasked(scan)
        self._converter = _converter(scan, policy)
        super().__init__(scan, reading, needs)
        bootstrap_truncation(policy)
        if needs.complete_only:
            self._scan = scan_of(Dataset(scan).filter(complete=True))
            if not self._scan.rows:
                raise ConfigError(
                    f"Expected complete episodes for the off-policy estimators, but {scan.name} has only parts of "
                    "episodes. Record for longer, or set ope_split_batch_by_episode=False."
                )

    def _batches_of(self, columns: dict[str, Any], lengths: Array | None) -> list[Any]:
        columns = self._filled(self._converted(columns), lengths)
        if lengths is None:
            return [SampleBatch(columns)]
        if not self._needs.postprocess:
            return [with_views(columns, lengths, self._policy)]
        trajectories = (
            with_views(_rows(columns, start, stop), np.array([stop - start]), self._policy)
            for start, stop in itertools.pairwise([0, *np.cumsum(lengths).tolist()])
        )
        return list(map(self._policy.postprocess_trajectory, trajectories))

    def _converted(self, columns: dict[str, Any]) -> dict[str, Any]:
        columns, config = self._converter(columns), self._policy.config
        space = self._converter.stored.action_space
        for key in columns.keys() & replay_values.ACTION_KEYS:
            if self._needs.clips_actions:
                columns[key] = replay_values.map_leaves(self._clipped, columns[key], space)
            if replay_values.is_nested(space) and ray_compat.flattens_actions(config):
                columns[key] = replay_values.flatten(columns[key], space, OLD_STACK_ACTIONS)
        return columns

    def _clipped(self, rows: Array, leaf: Any) -> Array:
        if not isinstance(leaf, spaces.Box):
            return rows
        if self._converter.wanted.normalized_actions and replay_values.is_scaled(leaf):
            return rows.clip(-1, 1) if leaf.dtype.kind == "f" else rows.clip(0, leaf.high - leaf.low)
        return rows.clip(leaf.low, leaf.high)

    def _filled(self, columns: dict[str, Any], lengths: Array | None) -> dict[str, Any]:
        """With the columns that RLlib takes for granted, where another source did not record them."""
        steps = len(tree.flatten(columns["obs"])[0])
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
            sizes = lengths
            defaults["unroll_id"] = lambda: np.repeat(np.arange(len(sizes)), sizes)
            defaults["t"] = lambda: np.arange(steps) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return columns | {key: defaults[key]() for key in self._needs.optional if key in defaults.keys() - columns}


def _converter(scan: Scan, policy: Any) -> Converter:
    """To nested actions, so that they can be clipped before they are flattened."""
    seen = policy.observation_space
    original = getattr(seen, "original_space", seen)
    # Only RLlib's own preprocessor can flatten a space such as Repeated, so those must come flattened.
    has_shape = all(leaf.shape is not None for _, leaf in replay_values.leaves(original))
    stored = replay_checks.stored_form(scan, original if has_shape else seen, policy.action_space)
    own = stored.observation_space
    is_flat = isinstance(seen, spaces.Box) and not (isinstance(own, spaces.Box) and own.shape == seen.shape)
    flattening = OLD_STACK_OBSERVATIONS if is_flat else None
    wanted = ValueForm(own, stored.action_space, flattening, None, bool(policy.config["normalize_actions"]))
    return Converter(stored, wanted, bool(policy.config["actions_in_input_normalized"]))


def _step_keys(scan: Scan) -> tuple[str, ...]:
    columns = (column for source in scan.sources for column in source.footer.columns.values())
    return tuple(dict.fromkeys(str(c.path[0]) for c in columns if c.per == "step" and not c.name.startswith("user.")))


def _cut_at_gaps(lengths: Array, t: Array | None) -> Array:
    """Where a filter left steps out, neither a return nor a model's memory may reach across."""
    if t is None:
        return lengths
    return np.diff(np.union1d(np.cumsum(lengths), np.flatnonzero(np.diff(t) != 1) + 1), prepend=0)


def _rows(columns: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    rows: dict[str, Any] = tree.map_structure(lambda values: values[start:stop], columns)
    return rows


def _as_int(eps_id: Any) -> int:
    if isinstance(eps_id, int) and abs(eps_id) < 2**63:
        return eps_id
    return int.from_bytes(hashlib.blake2b(str(eps_id).encode(), digest_size=8).digest()) >> 1
