"""Recording a `RolloutWorker`: its batches, corrected by what the env reported.

A batch is joined from fragments, one for each agent and episode. Each fragment is noted when RLlib postprocesses
it, the last moment at which its agent is known, and stored when the batch that holds it is written.
"""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.actor import ActorHandle
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.policy.sample_batch import MultiAgentBatch

from rlrecord import ray_compat
from rlrecord.common.hooks import around, before
from rlrecord.errors import BatchError, ConfigError, RLRecordWarning
from rlrecord.format.batch import DEFAULT_POLICY, Part
from rlrecord.format.leaves import is_sequence_state
from rlrecord.recording.env_log import EnvLog, LoggedSteps, ValueLog
from rlrecord.recording.options import LogDir, RecordOptions
from rlrecord.recording.rendering import Camera
from rlrecord.recording.rows import STEP_COLUMNS, Fragment, join_rows, part_of_fragments, rows_of
from rlrecord.rllib.batches import part_of
from rlrecord.rllib.recording import connectors
from rlrecord.rllib.recording.collectors import slice_output_columns
from rlrecord.rllib.recording.comparing import ComparingRecorder, env_shapes
from rlrecord.rllib.recording.describe import describe_policy, filter_of_policy
from rlrecord.rllib.recording.rendering import EnvMoments, Renderer

_KEY_COLUMNS = ("eps_id", "agent_index", "t")
_REARRANGED = (
    "The postprocessing of {policy_id!r} added, dropped or reordered rows, or changed their t, so they are no longer "
    "the env's steps. To store what is trained on, use rlrecord.record(config, path, source='learner')."
)
_EDITS_LEFT_OUT = (
    "on_sample_end added or dropped rows, or changed their t. The recording has each env step as it was before that "
    "callback, without any of the callback's changes."
)
_NO_SUB_ENVS = (
    "render_one_in needs envs in the worker's own process, and a {name} has none. On the old API stack, use a "
    "Gymnasium env or a MultiAgentEnv without remote_worker_envs, or leave render_one_in out."
)


@dataclass
class _SampledFragment:
    agent_id: Any
    rows: int
    #: RLlib's columns, of which the batch may lack some. None if the fragment is not to be stored.
    columns: dict[str, Any] | None = None
    #: What the env's log has of these steps, and the env's own observations and actions if those were logged.
    steps: LoggedSteps | None = None
    of_env: dict[str, Any] | None = None
    log: EnvLog | None = None


#: A fragment with its first row in its policy's batch.
_Placed = tuple[_SampledFragment, int]
#: The same for one that is to be stored, with the columns that the env's log knows better.
_Corrected = tuple[_SampledFragment, int, dict[str, Any]]


class OldStackRecorder(ComparingRecorder):
    """Listens to a worker's env and callbacks. Its `ParquetWriter` calls `record` with each sample."""

    def __init__(self, worker: Any, options: RecordOptions, workers_log_dir: LogDir | None) -> None:
        super().__init__(worker, options)
        self._workers_log_dir = workers_log_dir
        self.is_multi_agent |= isinstance(worker.env, MultiAgentEnv)
        self._logs: defaultdict[Any, EnvLog] = defaultdict(self._new_log)
        #: The fragments that are postprocessed and not yet in a sample, by the `_KEY_COLUMNS` of their first rows.
        self._fragments: dict[tuple[Any, ...], deque[_SampledFragment]] = {}
        #: The latest sample, and by policy its fragments and its number of rows.
        self._sampled: Any = None
        self._placed: dict[Any, list[_Placed]] = {}
        self._rows: dict[Any, int] = {}
        #: By policy, which step each row was before the user's `on_sample_end`.
        self._keys: dict[Any, Any] = {}
        #: By policy, what its observations lose by their space alone, and what it was last seen to give doubt of.
        self._rounders: dict[Any, list[str]] = {}
        self._doubts: dict[Any, connectors.Doubts] = {}
        before(worker.callbacks, "on_create_policy", self._on_create_policy)
        before(worker.callbacks, "on_episode_created", slice_output_columns)
        if worker.async_env is not None:
            around(worker.async_env, "send_actions", self._send_actions)
            around(worker.async_env, "poll", self._poll)
            around(worker.async_env, "try_reset", self._try_reset)
        around(worker.callbacks, "on_postprocess_trajectory", self._on_postprocess_trajectory)
        around(worker.callbacks, "on_sample_end", self._on_sample_end)

    def log_dir(self) -> LogDir | None:
        if self.notice.log_dir or not self._workers_log_dir:
            return self.notice.log_dir
        return ray_compat.posted(self._workers_log_dir.path) or self._opened_in or self._workers_log_dir

    def describe_stored(self, part: Part) -> dict[str, Any]:
        return describe_policy(self.runner.policy_map[part.policy_id])

    def env_observation_space(self, part: Part) -> Any:
        env, of_policy = self.runner.env, self.runner.policy_map[part.policy_id].observation_space
        if isinstance(env, MultiAgentEnv):
            space = env.get_observation_space(part.agent_id[0] if isinstance(part.agent_id, list) else part.agent_id)
        else:
            space = None if self.is_multi_agent else getattr(env, "observation_space", None)
        return getattr(of_policy, "original_space", of_policy) if space is None else space

    def doubts(self) -> connectors.Doubts:
        # Looking at a policy may load it from disk, so only new ones and those that have just acted are looked at.
        for policy_id in self.runner.policy_map.keys():  # noqa: SIM118
            if policy_id not in self._doubts or policy_id in self._rows:
                policy = self.runner.policy_map[policy_id]
                changes_actions = bool(connectors.users_of_policy(policy, policy.action_connectors))
                self._doubts[policy_id] = connectors.Doubts(any(self._changes(policy_id)), changes_actions)
        of_policies = self._doubts.values()
        return connectors.Doubts(any(d.observations for d in of_policies), any(d.actions for d in of_policies))

    def known_changes(self, part: Part) -> connectors.Changes:
        return self._changes(part.policy_id)

    def take_frames(self, env_ids: list[Any]) -> list[str]:
        return [self._camera_of(env_id).frame() for env_id in env_ids]

    def check_render_mode(self) -> None:
        self._camera_of(0)

    def is_from_env(self, batch: Any) -> bool:
        """Whether this is the batch just sampled, and none of it came from an offline input."""
        return batch is self._sampled and all(
            sum(fragment.rows for fragment, _ in self._placed[policy_id]) == rows
            for policy_id, rows in self._rows.items()
        )

    def record(self, batch: Any) -> None:
        """Store the steps of the batch just sampled that came from the env."""
        placed, self._placed, self._sampled = self._placed, {}, None
        parts = []
        for policy_id, fragments in placed.items():
            sample_batch = _policy_batches(batch).get(policy_id)
            edited = part_of(sample_batch, policy_id) if sample_batch is not None else Part({})
            groups, n_step = defaultdict(list), None
            for fragment, row in fragments:
                if fragment.columns is not None:
                    n_step = n_step or self.runner.policy_map[policy_id].config.get("n_step") or 1
                    of_env = self.still_logged(fragment.of_env) if fragment.of_env else {}
                    corrections = _corrections(fragment, of_env, n_step)
                    # Only now, since a fragment may wait for a later sample while other agents need its frames.
                    if self.renderer:
                        corrections |= _frame_columns(self.renderer, fragment, fragment.columns | corrections)
                    groups[env_shapes(of_env)].append((fragment, row, corrections))
            for kept in groups.values():
                by_step = {name: value for name, value in edited.columns.items() if not is_sequence_state(name)}
                parts.append(_part(policy_id, kept, _in_sampled_order(by_step, self._keys[policy_id])))
                parts[-1].extras = {key: value for key, value in edited.extras.items() if key == "max_seq_len"}
        self.store(parts, batch.env_steps() if self.options.one_in == 1 else _count_env_steps(parts))

    def _changes(self, policy_id: Any) -> connectors.Changes:
        policy = self.runner.policy_map[policy_id]
        if policy_id not in self._rounders:
            self._rounders[policy_id] = connectors.rounders_of_policy(policy)
        rewriters = [*self._rounders[policy_id], *filter(None, [filter_of_policy(policy)])]
        return connectors.Changes(rewriters, connectors.users_of_policy(policy, policy.agent_connectors))

    def _camera_of(self, env_id: Any) -> Camera:
        """It is not kept, since RLlib replaces a sub-env that has failed."""
        base_env = self.runner.async_env
        sub_envs = base_env.get_sub_environments()
        if not sub_envs or isinstance(sub_envs[0], ActorHandle):
            raise ConfigError(_NO_SUB_ENVS.format(name=type(base_env).__name__))
        return Camera(sub_envs[env_id], self.options.render_size)

    def _moments(self, env_ids: Iterable[Any]) -> EnvMoments:
        return {env_id: (self._logs[env_id], self._logs[env_id].env_t) for env_id in env_ids}

    def _new_log(self) -> EnvLog:
        log = EnvLog(awaits_observations=True)
        log.values = ValueLog() if any(self.logging) else None
        return log

    def _on_create_policy(self, **_: Any) -> None:
        """Nothing is known of a policy that is added later, so the next sample is logged as the first was."""
        self.logging = connectors.Doubts(observations=True, actions=True)
        for log in self._logs.values():
            log.values = log.values or ValueLog()

    def _send_actions(self, send_actions: Callable[[Any], Any], action_dict: Any) -> Any:
        if self.logging.actions:
            self._add_actions(action_dict)
        if self.renderer:
            self.renderer.before_step(self._moments(action_dict), self.phase)
        return send_actions(action_dict)

    def _add_actions(self, by_env: Mapping[Any, Any]) -> None:
        for env_id, by_agent in by_env.items():
            if (log := self._logs[env_id]).values is not None:
                log.values.add_actions(log.env_t, by_agent)

    def _add_observations(self, env_id: Any, by_agent: Mapping[Any, Any]) -> None:
        if (log := self._logs[env_id]).values is not None:
            log.values.add_observations(log.env_t, by_agent)

    def _poll(self, poll: Callable[[], Any]) -> Any:
        result = observations, _, terminateds, truncateds, infos, off_policy_actions = poll()
        states = getattr(self.runner.async_env, "env_states", None)
        for env_id, obs in observations.items():
            if isinstance(obs, Exception):
                continue
            terminated, truncated = terminateds[env_id], truncateds[env_id]
            if states:  # A multi-agent env's poll holds back the flags of agents that have no observation.
                state = states[env_id]
                terminated, truncated = state.last_terminateds | terminated, state.last_truncateds | truncated
            self._logs[env_id].add_joint(obs, infos.get(env_id), terminated, truncated)
            if self.logging.observations:
                self._add_observations(env_id, obs)
        if self.renderer:
            stepped = (env_id for env_id, obs in observations.items() if not isinstance(obs, Exception))
            self.renderer.render(self._moments(stepped))
        if off_policy_actions and self.logging.actions:
            self._add_actions(off_policy_actions)
        return result

    def _try_reset(self, try_reset: Callable[..., Any], env_id: Any = None, **kwargs: Any) -> Any:
        result = observations, infos = try_reset(env_id, **kwargs)
        self._logs.pop(env_id, None)
        # A remote env resets in the background, and its first observation comes with a later poll.
        if isinstance(observations, Mapping):
            for reset_id, obs in observations.items():
                if isinstance(obs, Mapping):
                    self._logs[reset_id] = self._new_log()
                    self._logs[reset_id].add_joint(obs, infos.get(reset_id), {}, {})
                    if self.logging.observations:
                        self._add_observations(reset_id, obs)
        return result

    def _on_postprocess_trajectory(self, callback: Callable[..., None], /, **kwargs: Any) -> None:
        callback(**kwargs)
        agent_id, episode = kwargs["agent_id"], kwargs["episode"]
        columns = dict(dict.items(kwargs["postprocessed_batch"]))
        fragment = _SampledFragment(agent_id, len(columns["t"]))
        log = self._logs[episode.env_id]
        if log.env_t != episode.length:
            return  # The episode began before the writer did.
        self._fragments.setdefault(_key(columns, 0), deque()).append(fragment)
        if not (waiting := log.waiting(agent_id)):
            return  # RLlib emits a finished agent's last fragment again in each later sample.
        if waiting > fragment.rows:  # RLlib leaves out fragments that an info marks as not for training.
            log.skip(agent_id, keep=fragment.rows)
        steps = log.take(agent_id, fragment.rows)
        of_env = log.values.take(agent_id, steps.times, steps.is_observed) if steps and log.values else {}
        if not self.keeps(log, self.phase):
            return
        if steps is None or not _matches_log(steps, columns["t"]):
            self.fail(BatchError(_REARRANGED.format(policy_id=kwargs["policy_id"])))
            return
        # The rest is left to `record`, where it runs for all fragments in a row, and so from the processor's caches.
        fragment.columns, fragment.steps, fragment.of_env, fragment.log = columns, steps, of_env, log

    def _on_sample_end(self, callback: Callable[..., None], /, **kwargs: Any) -> None:
        self._sampled = kwargs["samples"]
        batches = _policy_batches(self._sampled)
        self._rows = {policy_id: rows.count for policy_id, rows in batches.items()}
        by_policy = {policy_id: dict(dict.items(rows)) for policy_id, rows in batches.items()}
        self._placed = {policy_id: self._place(columns) for policy_id, columns in by_policy.items()}
        self._keys = {policy_id: _keys(columns) for policy_id, columns in by_policy.items()}
        callback(**kwargs)

    def _place(self, columns: dict[str, Any]) -> list[_Placed]:
        """The fragments that a policy's batch was joined from."""
        if not self._fragments or not all(name in columns for name in _KEY_COLUMNS):
            return []
        placed, row = [], 0
        while row < len(columns["t"]):
            key = _key(columns, row)
            if key not in self._fragments:
                row += 1
                continue
            fragment = self._fragments[key].popleft()
            if not self._fragments[key]:
                del self._fragments[key]
            placed.append((fragment, row))
            row += fragment.rows
        return placed


def _policy_batches(batch: Any) -> dict[Any, Any]:
    return batch.policy_batches if isinstance(batch, MultiAgentBatch) else {DEFAULT_POLICY: batch}


def _key(columns: Mapping[str, Any], row: int) -> tuple[Any, ...]:
    eps_id, agent_index, t = _KEY_COLUMNS
    return columns[eps_id][row], columns[agent_index][row], columns[t][row]


def _keys(columns: Mapping[str, Any]) -> Any:
    """A copy of the key columns, as one array. None if some are missing."""
    keys = [columns.get(name, ()) for name in _KEY_COLUMNS]
    is_whole = all(type(key) is np.ndarray and key.shape == keys[0].shape for key in keys)
    return np.array(keys) if is_whole else None


def _matches_log(steps: LoggedSteps, t: Any) -> bool:
    """Whether rows with this `t` are these steps. RLlib's `t` counts the env's steps before the one that ends a row."""
    return bool(np.asarray(t).tolist() == [end - 1 for end in steps.times[1:]])


def _in_sampled_order(columns: Mapping[str, Any], sampled: Any) -> Mapping[str, Any]:
    """A batch's columns as the user's `on_sample_end` left them, or none if its rows are not the sampled ones."""
    keys = _keys(columns)
    if keys is not None and keys.shape == np.shape(sampled):
        if np.array_equal(keys, sampled):
            return columns
        now, before = np.lexsort(keys), np.lexsort(sampled)
        if np.array_equal(keys[:, now], sampled[:, before]):
            rows = now[np.argsort(before)]
            return {name: rows_of(value, rows) for name, value in columns.items()}
        if np.array_equal(keys[1:], sampled[1:]):
            return columns  # The episodes were renamed.
    warnings.warn(_EDITS_LEFT_OUT, RLRecordWarning, stacklevel=2)
    return {}


def _corrections(fragment: _SampledFragment, of_env: dict[str, Any], n_step: int) -> dict[str, Any]:
    """The columns of a fragment that the env's log knows better."""
    steps = fragment.steps
    assert steps is not None and fragment.columns is not None
    corrections = steps.columns() | of_env
    if n_step > 1:
        ahead = np.minimum(np.arange(fragment.rows) + n_step - 1, fragment.rows - 1)
        for name in corrections.keys() & {"new_infos", "new_env_obs"}:
            corrections[name] = rows_of(corrections[name], ahead)
    if not steps.is_observed:
        corrections |= _true_ending(fragment.columns, steps.is_truncated, min(n_step, fragment.rows))
    return corrections


def _frame_columns(renderer: Renderer, fragment: _SampledFragment, columns: Mapping[str, Any]) -> dict[str, Any]:
    """The last frame of an agent that ended unobserved is of that moment, though RLlib waits for the episode's end."""
    log, steps = fragment.log, fragment.steps
    assert log is not None and steps is not None
    end = steps.times[-1] if steps.is_observed else log.left_at[fragment.agent_id]
    return renderer.columns(log, [*steps.times[:-1], end], columns)


def _part(policy_id: Any, fragments: list[_Corrected], edited: Mapping[str, Any]) -> Part:
    """The fragments' rows, with the batch's values where it has them and the env's log does not know better."""
    whole = {}
    if sum(fragment.rows for fragment, _, _ in fragments) == len(edited.get("eps_id", ())):
        # Cutting these up would only be undone.
        corrected = {name for _, _, corrections in fragments for name in corrections}
        whole = {name: value for name, value in edited.items() if type(value) is np.ndarray and name not in corrected}
    to_cut = edited.keys() - whole.keys()
    corrected_fragments = []
    for fragment, row, corrections in fragments:
        columns = {name: value for name, value in (fragment.columns or {}).items() if name not in whole}
        for name in to_cut.difference(corrections):
            columns[name] = rows_of(edited[name], slice(row, row + fragment.rows))
        corrected_fragments.append(Fragment(fragment.agent_id, fragment.rows, columns | corrections))
    part = part_of_fragments(policy_id, corrected_fragments)
    columns = {**part.columns, **whole}
    # Training and evaluation policies order their columns differently, and files must agree.
    names = [*(name for name in STEP_COLUMNS if name in columns), *sorted(columns.keys() - STEP_COLUMNS)]
    part.columns = {name: columns[name] for name in names}
    return part


def _true_ending(columns: Mapping[str, Any], is_truncated: bool, rows: int) -> dict[str, Any]:
    """The corrected columns of an agent that got no last observation.

    RLlib draws a random one and says `terminated`. These repeat the agent's latest instead, as the new API stack does,
    and tell how the episode really ended.

    Args:
        rows: How many of the last rows lead to the ending, which with `n_step` is more than one.
    """
    ending = {}
    if "new_obs" in columns:
        ending["new_obs"] = join_rows(
            [rows_of(columns["new_obs"], slice(-rows)), rows_of(columns["obs"], np.full(rows, -1))]
        )
    if is_truncated:
        ending["terminateds"] = np.append(columns["terminateds"][:-rows], [False] * rows)
        ending["truncateds"] = np.append(columns["truncateds"][:-rows], [True] * rows)
    return ending


def _count_env_steps(parts: list[Part]) -> int:
    return len({step for part in parts for step in zip(part.columns["eps_id"], part.columns["env_t"], strict=True)})
