"""Recording an env runner of the new API stack: its episodes, corrected by what the env reported."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
from ray.rllib.utils.spaces.space_utils import unbatch

from rlrecord import ray_compat
from rlrecord.common.hooks import around, before
from rlrecord.common.trees import map_tree
from rlrecord.errors import RLRecordWarning
from rlrecord.format.batch import DEFAULT_POLICY, Id, Part
from rlrecord.recording.env_log import EnvLog, InfoLog, ValueLog, snapshot
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.rendering import VectorCamera
from rlrecord.recording.rows import DEFAULT_AGENT, Fragment, part_of_fragments
from rlrecord.rllib.episodes import episode_columns
from rlrecord.rllib.recording import connectors
from rlrecord.rllib.recording.comparing import ComparingRecorder, env_shapes
from rlrecord.rllib.recording.describe import describe_module, env_spaces
from rlrecord.rllib.recording.last_steps import rescue_last_steps
from rlrecord.rllib.recording.model_outputs import reserved_columns, returns_actions_for_env
from rlrecord.rllib.recording.rendering import Renderer

_LOST_STEPS = (
    "Some steps that an agent took are missing from the runner's episodes, so the recording has a gap in t. "
    "Check whether a callback or a connector removes them."
)
_ENDED_EARLY = (
    "RLlib ended an episode because all the agents that it knew were done, though the env had not said '__all__'. It "
    "then stepped the env without actions, and goes on under a new eps_id. That env step is no agent's step, so "
    "neither training nor the recording has it. Let a new agent observe before the last one leaves, or end the episode."
)


class NewStackRecorder(ComparingRecorder):
    """Logs what a runner's env reports, and stores each sample's episodes with those corrections.

    The callbacks call `listen`, `begin` and `record`, as do those in the first release's checkpoints.
    """

    def __init__(self, runner: Any, options: RecordOptions) -> None:
        super().__init__(runner, options)
        self._new_log: Callable[[], Any] = EnvLog if self.is_multi_agent else InfoLog
        #: By episode id, RLlib's latest object and the log of each episode that may have steps to store.
        self._open: dict[str, tuple[Any, EnvLog | InfoLog]] = {}
        #: By sub-env, the log of its current episode.
        self._logs: defaultdict[int, Any] = defaultdict(self._new_log)
        #: By episode and agent, a last step that RLlib left out of the episode.
        self._rescued: defaultdict[str, dict[Any, Any]] = defaultdict(dict)
        self._reserved: dict[Id, dict[str, Any]] = {}
        self._is_in_info = False
        self._probe = connectors.Probe(runner)
        #: By module, whether it returns `actions_for_env`, once that has been tried.
        self._chooses_for_env: dict[Id, bool] = {}
        #: The env whose observations and actions are being logged, if it has a single agent.
        self._logged_env: Any = None
        self._camera: VectorCamera | None = None
        before(runner, "sample", self._before_sample)

    def describe_stored(self, part: Part) -> dict[str, Any]:
        return describe_module(self.runner, part.policy_id, self._an_agent(part), part.columns["obs"])

    def env_observation_space(self, part: Part) -> Any:
        return env_spaces(self.runner, self._an_agent(part))[0]

    def doubts(self) -> connectors.Doubts:
        return connectors.doubts_of_runner(self.runner)

    def known_changes(self, part: Part) -> connectors.Changes:
        rewriters, suspects = self._probe.rewriters_and_suspects(part.policy_id, self._an_agent(part))
        if part.policy_id not in self._chooses_for_env:
            module, ready = self._module_and_input(part.policy_id)
            self._chooses_for_env[part.policy_id] = connectors.may_choose_for_env(
                self.runner, module
            ) and returns_actions_for_env(module, ready, part.columns["obs"])
        return connectors.Changes(rewriters, suspects, self._chooses_for_env[part.policy_id])

    def take_frames(self, env_ids: list[Any]) -> list[str]:
        return self._camera_of_env().frames(env_ids) if env_ids else []

    def check_render_mode(self) -> None:
        self._camera_of_env()

    def listen(self) -> None:
        """Attach to the runner's env, which it makes anew after a failure."""
        env, self._camera = self.runner.env, None
        if self.renderer:
            around(env, "step", functools.partial(self._step_and_render, self.renderer))
        if self.is_multi_agent:
            around(env, "reset", self._reset)
            around(env, "step", self._step)
        elif hasattr(env.unwrapped, ray_compat.ADD_INFO):
            around(env.unwrapped, ray_compat.ADD_INFO, self._add_info)
        for episode, log in self._open.values():
            if not episode.is_reset:
                log.clear()  # A reset failed half way, and is tried again.

    def begin(self, episode: Any, env_index: int) -> None:
        """Give a sub-env's new episode a log of its own."""
        earlier, log = self._logs[env_index], self._new_log()
        if isinstance(earlier, EnvLog) and not earlier.is_over:
            log.env_t = earlier.env_t  # Unless a reset follows, the env's own episode goes on.
        if any(self.logging):
            log.values = ValueLog()
            self._start_logging_values()
        self._logs[env_index] = log
        self._open[episode.id_] = episode, log

    def record(self, samples: list[Any]) -> None:
        """Store the steps since the last call. They are copied, for a local learner changes the episodes."""
        self._probe.stop()
        returned = {episode.id_ for episode in samples}
        # When it is asked for whole episodes, or an env fails, a runner throws away the episodes under way.
        dropped = [episode for key, (episode, log) in self._open.items() if key not in returned and log.has_steps]
        groups: defaultdict[tuple[Any, ...], list[Fragment]] = defaultdict(list)
        env_steps = 0
        for episode in (*samples, *dropped):
            if episode.id_ not in self._open:
                self._open[episode.id_] = episode, self._new_log()
            log = self._open[episode.id_][1]
            by_module = self._of_only_agent(episode, log) if isinstance(log, InfoLog) else self._of_agents(episode, log)
            if by_module and self.keeps(log, self.phase):
                env_steps += episode.env_steps()
                for module_id, fragment in by_module:
                    groups[module_id, tuple(fragment.columns), env_shapes(fragment.columns)].append(fragment)
        self._open = {
            episode.id_: (episode, self._open[episode.id_][1])
            for episode in ray_compat.ongoing_episodes(self.runner)
            if episode is not None and episode.id_ in self._open
        }
        parts = [part_of_fragments(module_id, fragments) for (module_id, *_), fragments in groups.items()]
        for part in parts:
            part.reserved = self._reserved_for(part)
        self.store(parts, env_steps)
        if not any(self.logging):
            self._stop_logging_values()

    def _an_agent(self, part: Part) -> Any:
        """One of a part's agents, or None in a single-agent env."""
        if not self.is_multi_agent:
            return None
        return part.agent_id[0] if isinstance(part.agent_id, list) else part.agent_id

    def _module_and_input(self, module_id: Id) -> tuple[Any, Any]:
        """A module, and the batch that the runner has ready for it, if any."""
        module, ready = self.runner.module, ray_compat.next_module_input(self.runner) or None
        if self.is_multi_agent and module is not None:
            return module[module_id], (ready or {}).get(module_id)
        return module, ready

    def _reserved_for(self, part: Part) -> dict[str, Any]:
        if part.policy_id not in self._reserved:
            module, ready = self._module_and_input(part.policy_id)
            self._reserved[part.policy_id] = reserved_columns(module, ready, part.columns["obs"])
        return self._reserved[part.policy_id]

    def _of_only_agent(self, episode: Any, log: InfoLog) -> list[tuple[Id, Fragment]]:
        """A single-agent episode's new steps, with the env's own infos."""
        rows = len(episode)
        if not rows:
            return []
        columns, first_t = self._columns(episode, episode.id_, rows), log.taken
        # A vector env with no sub-envs of its own has no other infos than those in the episode.
        if infos := log.take(rows):
            in_episode = [*columns["infos"], columns["new_infos"][-1]]
            if any(in_episode):
                # Keep what a callback, or a wrapper of the vector env, added to the env's infos.
                for info, edited in zip(infos, in_episode, strict=True):
                    for key in edited.keys() - info.keys():
                        info[key] = edited[key]
            columns["infos"], columns["new_infos"] = infos[:-1], infos[1:]
            if first_t != episode.t_started:
                columns["t"] = columns["env_t"] = np.arange(first_t, first_t + rows)
        if log.values is not None:
            columns |= log.values.take(DEFAULT_AGENT, range(columns["t"][0], columns["t"][-1] + 2))
        if self.renderer:
            columns |= self.renderer.columns(log, range(columns["t"][0], columns["t"][-1] + 2), columns)
        return [(DEFAULT_POLICY, Fragment(DEFAULT_AGENT, rows, columns))]

    def _of_agents(self, episode: Any, log: EnvLog) -> list[tuple[Id, Fragment]]:
        """Each agent's new steps with its module's id. The infos, `t` and `env_t` are the log's."""
        by_module = []
        for agent_id, agent_episode in (episode.agent_episodes | self._rescued.pop(episode.id_, {})).items():
            rows = len(agent_episode)
            if log.skip(agent_id, keep=rows):
                warnings.warn(_LOST_STEPS, RLRecordWarning, stacklevel=2)
            if not rows:
                continue
            columns = self._columns(agent_episode, episode.id_, rows)
            if steps := log.take(agent_id, rows):
                columns |= steps.columns()
                if log.values is not None:
                    columns |= self.still_logged(log.values.take(agent_id, steps.times, steps.is_observed))
                if steps.is_truncated:
                    # Older Rays call an episode terminated as well once all its agents are truncated.
                    columns["terminateds"][-1] = False
                if self.renderer:
                    columns |= self.renderer.columns(log, steps.times, columns)
            by_module.append((agent_episode.module_id, Fragment(agent_id, rows, columns)))
        return by_module

    def _columns(self, episode: Any, eps_id: str, rows: int) -> dict[str, Any]:
        columns = episode_columns(episode, eps_id)
        # The multi-agent runner leaves this out for a module that has no other outputs.
        if "weights_seq_no" not in columns:
            columns["weights_seq_no"] = np.full(rows, ray_compat.weights_seq_no(self.runner))
        if "action_logp" in columns:
            columns["action_logp"] = _one_logp_a_step(columns["action_logp"])
        return columns

    def _add_info(self, add_info: Callable[..., Any], vector_infos: Any, info: Any, env_index: int) -> Any:
        """Log a sub-env's own info before the vector env casts it. The calls for the dicts inside it pass through."""
        if self._is_in_info:
            return add_info(vector_infos, info, env_index)
        if not info:
            self._logs[env_index].infos.append({})
            return add_info(vector_infos, info, env_index)
        self._logs[env_index].infos.append(snapshot(info))
        self._is_in_info = True
        try:
            return add_info(vector_infos, info, env_index)
        finally:
            self._is_in_info = False

    def _reset(self, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = reset(*args, **kwargs)
        for index, (obs, infos) in enumerate(zip(*result, strict=True)):
            log = self._logs[index]
            log.env_t = -1
            log.add_joint(obs, infos, {}, {})
            if log.values is not None and self.logging.observations:
                log.values.add_observations(0, obs)
        return result

    def _step(self, step: Callable[[Any], Any], actions: Any) -> Any:
        if self.logging.actions:
            for index, by_agent in enumerate(actions):
                if (log := self._logs[index]).values is not None:
                    log.values.add_actions(log.env_t, by_agent)
        result = step(actions)
        for index, (obs, _, terminateds, truncateds, infos) in enumerate(zip(*result, strict=True)):
            log = self._logs[index]
            if log.env_t >= 0 and log.is_empty:
                warnings.warn(_ENDED_EARLY, RLRecordWarning, stacklevel=2)
            log.add_joint(obs, infos, terminateds, truncateds)
            if log.values is not None and self.logging.observations:
                log.values.add_observations(log.env_t, obs)
            if any(terminateds.values()):
                rescue_last_steps(ray_compat.ongoing_episodes(self.runner), index, obs, terminateds, self._rescued)
        return result

    def _camera_of_env(self) -> VectorCamera:
        self._camera = self._camera or VectorCamera(self.runner.env, self.options.render_size)
        return self._camera

    def _step_and_render(self, renderer: Renderer, step: Callable[[Any], Any], actions: Any) -> Any:
        """A sub-env whose episode has ended only resets in this step, so it still showed its last frame before."""
        moments = {}
        for index, episode in enumerate(ray_compat.ongoing_episodes(self.runner)):
            log = self._logs[index]
            if (env_t := log.env_t if self.is_multi_agent else episode.t if episode.is_reset else -1) >= 0:
                moments[index] = log, env_t
        renderer.before_step(moments, self.phase)
        result = step(actions)
        renderer.render({index: (log, env_t + 1) for index, (log, env_t) in moments.items()})
        return result

    def _before_sample(self, *_: Any, random_actions: bool = False, **__: Any) -> None:
        """Random actions bypass the connectors, so they are in the env's units whatever the footer says of others."""
        if not random_actions or self.logging.actions:
            return
        self.logging = self.logging._replace(actions=True)
        self._start_logging_values()
        for episode, log in self._open.values():
            if log.values is None:
                log.values = ValueLog()
                if isinstance(log, InfoLog) and episode.is_reset:
                    log.values.env_t = episode.t

    def _start_logging_values(self) -> None:
        """A single-agent env is wrapped only while its values are logged, so that it costs nothing otherwise."""
        self._probe.start()
        if not self.is_multi_agent and self._logged_env is not self.runner.env:
            self._logged_env = self.runner.env
            around(self._logged_env, "reset", self._reset_only_agent)
            around(self._logged_env, "step", self._step_only_agent)

    def _stop_logging_values(self) -> None:
        for log in self._logs.values():
            log.values = None
        # A wrapper that someone put around ours keeps it in place, where it then finds nothing to log.
        wrappers = [getattr(getattr(self._logged_env, name, None), "func", None) for name in ("reset", "step")]
        if wrappers == [self._reset_only_agent, self._step_only_agent]:
            env, self._logged_env = self._logged_env, None
            env.reset, env.step = env.reset.args[0], env.step.args[0]

    def _reset_only_agent(self, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = reset(*args, **kwargs)
        for log in self._logs.values():
            if log.values is not None:
                log.values.env_t = -1
        self._add_observations(result[0])
        return result

    def _step_only_agent(self, step: Callable[[Any], Any], actions: Any) -> Any:
        if self.logging.actions:
            for index, log in self._logs.items():
                if log.values is not None:
                    log.values.add_actions(log.values.env_t, {DEFAULT_AGENT: map_tree(itemgetter(index), actions)})
        result = step(actions)
        self._add_observations(result[0])
        return result

    def _add_observations(self, of_all_envs: Any) -> None:
        by_env = unbatch(of_all_envs) if self.logging.observations else None
        for index, log in self._logs.items():
            if log.values is not None:
                log.values.env_t += 1
                if by_env is not None:
                    log.values.add_observations(log.values.env_t, {DEFAULT_AGENT: by_env[index]})


def _one_logp_a_step(logp: Any) -> Any:
    """`action_logp` as one float for each step.

    Without exploration RLlib gives zeros in the action's own dtype and shape, which would split the schema.
    """
    if isinstance(logp, np.ndarray) and (logp.ndim > 1 or logp.dtype.kind != "f") and not logp.any():
        return np.zeros(len(logp), np.float32)
    return logp
