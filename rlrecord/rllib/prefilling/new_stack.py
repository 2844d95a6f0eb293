"""Fills a replay buffer of the new API stack, which holds episodes as the env-to-module connectors left them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils import replay_buffers

from rlrecord import ray_compat
from rlrecord.dataset.env_view import with_env_actions
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.unit_view import in_same_units
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.replaying.policies import SpacePair
from rlrecord.replaying.scenes import Scene, Stretch, StretchReader
from rlrecord.replaying.steps import rows_at
from rlrecord.rllib import runner_states
from rlrecord.rllib.prefilling import episodes
from rlrecord.rllib.prefilling.checks import action_clip, check_rewards, recurrent_error
from rlrecord.rllib.replaying.adopting import configured_spaces
from rlrecord.rllib.replaying.new_stack import probing, specs
from rlrecord.rllib.replaying.new_stack.connected import ConnectedSteps, in_form
from rlrecord.rllib.replaying.new_stack.connecting import plan_connecting
from rlrecord.rllib.replaying.new_stack.inputs import takes_flattened
from rlrecord.rllib.replaying.new_stack.pipeline import FittedConnectors, flattens
from rlrecord.rllib.replaying.new_stack.rerun import Rerun
from rlrecord.rllib.replaying.new_stack.untrained import UntrainedModule
from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS
from rlrecord.spaces.forms import Converter


class EpisodeBufferFill:
    """What a dataset adds to an algorithm's `EpisodeReplayBuffer`. Only `commit` changes the algorithm.

    Args:
        scans: The steps for each module.

    Attributes:
        capacity: The env steps that the buffer holds.
        newest: What is to be added.
        pushes_out: Whether steps that the buffer holds already have to make room.
    """

    def __init__(self, algorithm: Any, scan: Scan, scans: Mapping[Id, Scan]) -> None:
        self._algorithm, self._config, self._buffer = algorithm, algorithm.config, algorithm.local_replay_buffer
        self._check_algorithm()
        config = self._config
        env_spaces = configured_spaces(config)[0]
        factory = FittedConnectors(ray_compat.users_env_to_module_connector(config), config.is_multi_agent)
        self._rerun = Rerun(factory, env_spaces, list(scans), bool(config.explore))
        readers = {module_id: self._reader(module_id, of_module) for module_id, of_module in scans.items()}
        #: The statistics that the dataset gives connectors which had none.
        self._new_states: dict[int, Any] = {}
        #: By agent, the space that the connectors gave its episode. With frame stacking it is not the module's.
        self._left_spaces: dict[Id | None, Any] = {}
        self._connected = None if all(map(self._is_converted, readers.values())) else self._connect(scan, readers)
        # Connectors that look at several agents have a scene for each episode, in which those go through together.
        self._are_joint = self._connected is not None and len(self._connected.scenes) < sum(map(len, readers.values()))
        scenes = self._connected.scenes if self._connected and self._are_joint else episodes.recorded_episodes(readers)
        self.capacity: int = self._buffer.capacity
        self.newest = episodes.newest_episodes(scenes, self._prepared, self.capacity, is_per_policy=False)
        added = sum(len(episodes.env_times(episode)) for episode in self.newest.episodes)
        self.pushes_out = self._buffer.get_num_timesteps() + added > self.capacity
        self._check_priorities()

    def commit(self) -> None:
        """Move the episodes into the buffer, which copies each."""
        runner_states.set_connector_states(self._algorithm, self._new_states)
        waiting = self.newest.episodes
        waiting.reverse()
        while waiting:
            stretches = waiting.pop()
            episode = self._joint_episode(stretches) if self._config.is_multi_agent else self._episode(*stretches)
            self._buffer.add(episode.to_numpy() if self._config.episodes_to_numpy else episode)

    def _check_algorithm(self) -> None:
        is_multi_agent = self._config.is_multi_agent
        if is_multi_agent != isinstance(self._buffer, replay_buffers.MultiAgentEpisodeReplayBuffer):
            kind = "MultiAgentPrioritizedEpisodeReplayBuffer" if is_multi_agent else "PrioritizedEpisodeReplayBuffer"
            raise ConfigError(
                f"Expected a replay buffer for {'several agents' if is_multi_agent else 'one agent'}, found "
                f"{type(self._buffer).__name__}. Use config.training(replay_buffer_config={{'type': {kind!r}}})."
            )
        if runner_states.ask_runner(self._algorithm, _is_stateful):
            raise recurrent_error()

    def _reader(self, module_id: Id, scan: Scan) -> StretchReader:
        """Reads the env's observations, flattened if that is all that the connectors do, and the module's actions."""
        config, rerun = self._config, self._rerun
        check_rewards(scan, False)
        agents: list[Any] = [None]
        if config.is_multi_agent:
            agents = specs.agents_of(config, module_id, scan, list(rerun.env_spaces.action_space.spaces))
        if not agents:
            raise ConfigError(
                f"Expected steps of the env's agents, {checks.listed(rerun.env_spaces.action_space.spaces)}, but "
                f"{checks.subject_of(scan)} has {checks.listed(scan.agents) or 'no agent ids'}. Use the env that was "
                "recorded, or a policy_mapping_fn that needs no episode."
            )
        is_default = specs.is_default_module(specs.module_spec(config, module_id))
        if is_default and ray_compat.users_module_to_env_connector(config) is None:
            scan = with_env_actions(scan)
        (scan,) = in_same_units([scan], normalized=bool(config.normalize_actions))
        pair = rerun.spaces_of(agents[0])
        stored = checks.stored_form(scan, *pair)
        given = rerun.output_space(agents[0]) if self._only_flattens(agents[0]) else pair.observation_space
        flat = NEW_STACK_OBSERVATIONS if takes_flattened(given, stored.observation_space) else None
        converter = Converter.for_config(config, stored, action_clip(config, scan), flat_observations=flat)
        return StretchReader(module_id, scan, converter, episodes.BUFFERED_KEYS, agents)

    def _only_flattens(self, agent: Id | None) -> bool:
        """Whether the connectors just flatten the observations of a single-agent env, and leave out no key."""
        rerun = self._rerun
        if agent is not None or not all(map(flattens, rerun.unconnected)):
            return False
        return takes_flattened(rerun.output_space(agent), rerun.env_spaces.observation_space)

    def _is_converted(self, reader: StretchReader) -> bool:
        """Whether a reader's steps are as the connectors would leave them."""
        return not self._rerun.unconnected or self._only_flattens(reader.agents[0])

    def _connect(self, scan: Scan, readers: Mapping[Id, StretchReader]) -> ConnectedSteps:
        """Plan to run the connectors with the runners' statistics, or with the dataset's if those have seen nothing."""
        rerun = self._rerun
        if not rerun.is_plain:
            given = runner_states.ask_runner(self._algorithm, _module_spaces)
            rerun = replace(rerun, untrained=UntrainedModule.of(self._config, given))
        places = probing.stateful_places(rerun)
        states = runner_states.connector_states(self._algorithm) if places else {}
        learnt = {
            at: states[at] for at in places if not probing.are_equal(states[at], rerun.connectors[at].get_state())
        }
        connected = plan_connecting(probing.with_states(rerun, learnt), scan, readers, dict)
        self._new_states = {at: state for at, state in connected.rerun.fitted.states.items() if at not in learnt}
        return connected

    def _prepared(self, scene: Scene) -> list[Stretch]:
        if self._connected is None:
            return [part for stretch in scene for part in episodes.with_next_observations(stretch)]
        connected, prepared = self._connected, []
        parts = [(stretch.t, part) for stretch in scene for part in episodes.with_next_observations(stretch)]
        stretches = [part._replace(offset=part.offset + part.t - first_t) for first_t, part in parts]
        seen = connected.rerun(stretches) if self._are_joint else [connected.rerun([one])[0] for one in stretches]
        for (first_t, part), of_part in zip(parts, seen, strict=True):
            # A step whose input the connectors make of steps that the dataset lacks is left out.
            unknown = connected.skipped[part.module_id][part.number] if part.t == first_t else connected.memory
            if unknown < part.rows:
                self._left_spaces[part.agent] = of_part.episode.observation_space
                left = part._replace(columns=part.columns | in_form("left", part, of_part, connected.rerun))
                prepared.append(left.part(int(unknown), part.rows))
        return prepared

    def _check_priorities(self) -> None:
        """Raise where RLlib would fail halfway: it has a fixed number of priorities for each module's steps."""
        if not isinstance(self._buffer, replay_buffers.MultiAgentPrioritizedEpisodeReplayBuffer):
            return
        steps: Counter[Id] = Counter()
        for stretch in (stretch for episode in self.newest.episodes for stretch in episode):
            steps[stretch.module_id] += stretch.rows
        limit = 2 * 2 ** math.ceil(math.log2(self.capacity))
        for module_id, count in steps.items():
            if not self.pushes_out:
                count += self._buffer.get_num_timesteps(module_id)
            if count > limit:
                raise ConfigError(
                    f"Expected at most {limit:,} steps of the policy {module_id!r}, for which RLlib's buffer has "
                    f"priorities however many agents share it; found {count:,}. Raise the buffer's capacity, or use "
                    "MultiAgentEpisodeReplayBuffer."
                )

    def _episode(self, stretch: Stretch, **ids: Any) -> Any:
        """One agent's steps under a new id, so that the buffer takes them for no other episode's continuation."""
        columns, rows, agent = stretch.columns, range(stretch.rows), stretch.agent
        return SingleAgentEpisode(
            observations=[*(rows_at(columns["obs"], row) for row in rows), rows_at(columns["new_obs"], -1)],
            actions=[rows_at(columns["actions"], row) for row in rows],
            rewards=list(columns["rewards"].astype(np.float64).reshape(-1)),
            infos=episodes.infos_around(stretch),
            terminated=bool(columns["terminateds"][-1]),
            truncated=bool(columns["truncateds"][-1]),
            observation_space=self._left_spaces[agent] if self._connected else self._rerun.output_space(agent),
            action_space=self._rerun.spaces_of(agent).action_space,
            len_lookback_buffer=0,
            **ids,
        )

    def _joint_episode(self, stretches: Scene) -> Any:
        module_of = {stretch.agent: stretch.module_id for stretch in stretches}
        episode = MultiAgentEpisode(
            agent_module_ids=module_of, agent_to_module_mapping_fn=self._config.policy_mapping_fn
        )
        times = episodes.env_times(stretches)
        episode.env_t = len(times)
        for stretch in stretches:
            ids = {"agent_id": stretch.agent, "module_id": stretch.module_id, "multi_agent_episode_id": episode.id_}
            episode.agent_episodes[stretch.agent] = self._episode(stretch, **ids)
            acted_at = np.flatnonzero(np.isin(times, stretch.columns["env_t"])).tolist()
            agent_t = {env_t: t for t, env_t in enumerate([*acted_at, acted_at[-1] + 1])}
            clock = [agent_t.get(env_t, episode.SKIP_ENV_TS_TAG) for env_t in range(len(times) + 1)]
            episode.env_t_to_agent_t[stretch.agent] = InfiniteLookbackBuffer(clock)
        if all(of_agent.is_done for of_agent in episode.agent_episodes.values()):
            episode.is_truncated = any(of_agent.is_truncated for of_agent in episode.agent_episodes.values())
            episode.is_terminated = not episode.is_truncated
        return episode


def _is_stateful(runner: Any) -> bool:
    return bool(runner.module.is_stateful())


def _module_spaces(runner: Any) -> dict[Id, SpacePair]:
    return {module_id: SpacePair.of(module) for module_id, module in runner.module.as_multi_rl_module().items()}
