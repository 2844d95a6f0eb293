"""Fills a replay buffer of the old API stack, which holds rows as connectors and postprocessing left them."""

import functools
import secrets
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import tree
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils import replay_buffers

from rlrecord.common.arrays import object_array
from rlrecord.dataset.env_view import with_env_actions
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.unit_view import in_same_units
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying.scenes import Scene, Stretch, StretchReader
from rlrecord.replaying.steps import rows_at
from rlrecord.rllib import runner_states
from rlrecord.rllib.prefilling import episodes
from rlrecord.rllib.prefilling.checks import action_clip, check_rewards, recurrent_error
from rlrecord.rllib.replaying.old_stack.filters import filter_of
from rlrecord.rllib.replaying.old_stack.model_inputs import ModelInputs
from rlrecord.rllib.replaying.old_stack.needs import PolicyNeeds
from rlrecord.rllib.replaying.old_stack.views import reward_clipping, with_views
from rlrecord.spaces.forms import OBSERVATION_KEYS


class RowBufferFill:
    """What a dataset adds to an algorithm's `ReplayBuffer`. It has the attributes of an `EpisodeBufferFill`.

    Its `capacity` is in steps of each policy.
    """

    def __init__(self, algorithm: Any, scans: Mapping[Id, Scan]) -> None:
        self._algorithm, self._buffer = algorithm, algorithm.local_replay_buffer
        self._policies = {policy_id: algorithm.get_policy(policy_id) for policy_id in scans}
        self._check_buffer()
        readers = {policy_id: self._reader(policy_id, of_policy) for policy_id, of_policy in scans.items()}
        by_policy = getattr(self._buffer, "replay_buffers", None)
        self.capacity: int = (self._buffer if by_policy is None else by_policy.default_factory()).capacity
        scenes = episodes.recorded_episodes(readers)
        self.newest = episodes.newest_episodes(scenes, _prepared, self.capacity, is_per_policy=True)
        stretches = [stretch for episode in self.newest.episodes for stretch in episode]
        self._filters = {policy_id: self._filter(policy_id, stretches) for policy_id in scans}
        self._batches = [(stretch.module_id, self._batch(stretch, number)) for number, stretch in enumerate(stretches)]
        steps = Counter({id_: len(self._buffer if by_policy is None else by_policy.get(id_, ())) for id_ in scans})
        for stretch in stretches:
            steps[stretch.module_id] += stretch.rows
        self.pushes_out = max(steps.values()) > self.capacity

    def commit(self) -> None:
        if filters := {policy_id: one for policy_id, one in self._filters.items() if one is not None}:
            runner_states.change_runners(self._algorithm, functools.partial(_set_filters, filters))
        self.newest.episodes.clear()
        self._batches.reverse()
        while self._batches:
            policy_id, batch = self._batches.pop()
            self._buffer.add(MultiAgentBatch({policy_id: batch}, batch.count))

    def _check_buffer(self) -> None:
        buffer, is_multi_agent = self._buffer, self._algorithm.config.is_multi_agent
        if buffer.storage_unit is not replay_buffers.StorageUnit.TIMESTEPS:
            raise ConfigError(
                f"Expected a replay buffer that stores single steps, found storage_unit={buffer.storage_unit.value!r}, "
                "whose units depend on how the algorithm samples. Leave that out of replay_buffer_config."
            )
        mode = getattr(buffer, "replay_mode", None)
        if is_multi_agent and mode is not replay_buffers.ReplayMode.INDEPENDENT:
            raise ConfigError(
                "Expected a replay buffer that keeps each policy's steps apart, found one that replays them in "
                "lockstep. Use a MultiAgentReplayBuffer, prioritized or not, with replay_mode='independent'."
            )

    def _reader(self, policy_id: Id, scan: Scan) -> StretchReader:
        """Reads steps as the policy's connectors leave them, but for its filter."""
        policy = self._policies[policy_id]
        (scan,) = in_same_units([with_env_actions(scan)], normalized=bool(policy.config["normalize_actions"]))
        if policy.is_recurrent():
            raise recurrent_error()
        check_rewards(scan, reward_clipping(policy))
        needs = PolicyNeeds({}, (), clips_actions=action_clip(self._algorithm.config, scan) is not None)
        inputs: Any = ModelInputs(scan, self._algorithm.env_runner, policy_id, needs, memory_budget=0)
        return StretchReader(policy_id, scan, inputs, episodes.BUFFERED_KEYS, scan.agents or [policy_id])

    def _filter(self, policy_id: Id, stretches: list[Stretch]) -> Any:
        """A copy of the policy's `observation_filter`, if it has one. One that has seen nothing sees these steps."""
        if (own := filter_of(self._policies[policy_id])) is None:
            return None
        learnt = own.copy()
        if not any(statistics.n for statistics in tree.flatten(own.running_stats)):
            for stretch in (stretch for stretch in stretches if stretch.module_id == policy_id):
                for row in range(stretch.rows):
                    learnt(rows_at(stretch.columns["obs"], row), update=True)
        learnt.reset_buffer()  # RLlib would add what is in there to the statistics, once for each worker.
        return learnt

    def _batch(self, stretch: Stretch, number: int) -> Any:
        """What a worker would have sampled, had it taken these steps in one go."""
        policy, rows = self._policies[stretch.module_id], stretch.rows
        columns = {key: stretch.columns[key] for key in (*OBSERVATION_KEYS, "actions")}
        if (observation_filter := self._filters[stretch.module_id]) is not None:
            columns |= {key: observation_filter(columns[key], update=False) for key in OBSERVATION_KEYS}
        rewards = stretch.columns["rewards"].astype(np.float32).reshape(-1)
        if limit := reward_clipping(policy):
            rewards = np.sign(rewards) if limit is True else np.clip(rewards, -limit, limit)
        columns |= {key: stretch.columns[key].astype(bool).reshape(-1) for key in ("terminateds", "truncateds")}
        columns |= {"rewards": rewards, "infos": object_array(episodes.infos_around(stretch)[:-1])}
        columns |= {"eps_id": np.full(rows, secrets.randbits(62)), "unroll_id": np.full(rows, number)}
        columns |= {"agent_index": np.zeros(rows, np.int64), "t": stretch.columns["env_t"]}
        batch = policy.postprocess_trajectory(with_views(columns, np.array([rows]), policy))
        # RLlib cannot join rows whose columns differ.
        for key, view in policy.view_requirements.items():
            if key in batch and not view.used_for_training:
                del batch[key]
            elif key not in batch and view.used_for_training:
                batch[key] = self._unused_column(key, view, columns)
        if compression := self._algorithm.config.compress_observations:
            batch.compress(bulk=compression == "bulk")
        return batch

    def _unused_column(self, key: str, view: Any, columns: dict[str, Any]) -> Any:
        """A column that workers keep only because the config has an output, such as `prev_actions` or `action_logp`."""
        if self._algorithm.config.output is None:
            raise ConfigError(
                f"Expected a loss that needs only transitions, but the policy's also takes {key!r} from the time of "
                "acting, which this model did not do in the recording. Compute that in the loss."
            )
        if view.data_col in columns and view.shift == -1:
            return tree.map_structure(lambda rows: np.insert(rows[:-1], 0, 0, axis=0), columns[view.data_col])
        return np.zeros((len(columns["t"]), *view.space.shape), view.space.dtype)


def _prepared(scene: Scene) -> list[Stretch]:
    return [part for stretch in scene for part in episodes.with_next_observations(stretch)]


def _set_filters(filters: Mapping[Id, Any], worker: Any) -> None:
    for policy_id, learnt in filters.items():
        if policy_id in worker.policy_map and (own := filter_of(worker.policy_map[policy_id])) is not None:
            own.sync(learnt)
