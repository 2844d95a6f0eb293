"""Recording PettingZoo's parallel and AEC envs. Only an env of that library leads to this module's import."""

from collections.abc import Mapping
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from rlrecord.errors import BatchError, ConfigError
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.recording.env_log import COMMON, info_of, snapshot
from rlrecord.recording.envs.describe import AgentSpaces, describe_env
from rlrecord.recording.envs.recorder import EnvRecorder
from rlrecord.recording.envs.steps import parts_of_steps
from rlrecord.recording.envs.turns import TurnLog
from rlrecord.recording.envs.wrapper import OUTSIDE_EPISODE, RecordingWrapper
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.rendering import Camera, random_streams_kept
from rlrecord.spaces.structure import same_space

_CANNOT_ACT = "An agent acted before its first observation or after its end. Such actions are not recorded."


class _RecordedGame(RecordingWrapper):
    """What both kinds share: their footers, and each agent's policy."""

    def __init__(self, env: Any, options: RecordOptions, policy_id: Any) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._camera = Camera(env, options.render_size) if options.render_one_in else None
        name = getattr(env, "metadata", {}).get("name") or type(env.unwrapped).__name__
        self._recorder = EnvRecorder(options, describe_env(options, name, None, True), {}, parts_of_steps)
        agents = getattr(env, "possible_agents", ())
        self._policy_id = self._default_policies(agents) if policy_id is None else policy_id
        if not callable(self._policy_id):  # A function may draw, and so is called only for agents that act.
            for agent_id in agents:
                self._policy_of(agent_id)
        self._recorder.open()

    def _spaces_of(self, agent_id: Any) -> AgentSpaces:
        return AgentSpaces(self.env.observation_space(agent_id), self.env.action_space(agent_id))

    def _default_policies(self, agents: Any) -> Any:
        spaces = list(map(self._spaces_of, agents))
        if all(same_space(a, b, bounds=True) for other in spaces[1:] for a, b in zip(spaces[0], other, strict=True)):
            return DEFAULT_POLICY
        return {agent_id: str(agent_id) for agent_id in agents}

    def _policy_of(self, agent_id: Any) -> Id:
        policy_id = self._policy_id
        if isinstance(policy_id, Mapping):
            try:
                policy_id = policy_id[agent_id]
            except KeyError:
                raise ConfigError(f"policy_id lacks the agent {agent_id!r}. Give each agent a policy.") from None
        elif callable(policy_id):
            policy_id = policy_id(agent_id)
        self._recorder.add_policy(policy_id, agent_id, self._spaces_of(agent_id))
        return policy_id  # type: ignore[no-any-return]


class RecordedParallelEnv(_RecordedGame, BaseParallelWrapper):
    """A PettingZoo parallel env whose steps are stored. `record_env` makes it."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._before_step()
        self._recorder.end_episode()
        result = obs, infos = self.env.reset(seed=seed, options=options)
        log = TurnLog(self._recorder, self._camera, seed, self._policy_of)
        _note(log, obs, {}, {}, {}, infos)
        self._recorder.begin_episode(log)
        return result

    def step(self, actions: Any) -> Any:
        attached = self._before_step()
        if (log := self._recorder.episode) is None:
            result = self.env.step(actions)
            self._recorder.warn_once(OUTSIDE_EPISODE)
            return result
        # The env ignores the actions of agents that it does not have.
        acting = [agent_id for agent_id in self.env.agents if actions.get(agent_id) is not None]
        try:
            log.start()
            given = {agent_id: log.prepare(agent_id, actions[agent_id]) for agent_id in filter(log.can_act, acting)}
            result = self.env.step(actions)
            for agent_id, action in given.items():
                log.act(agent_id, action, {name: of[agent_id] for name, of in attached.items() if agent_id in of})
            log.advance()
            _note(log, *result)
        except BaseException:
            self._recorder.end_episode()
            raise
        if not self.env.agents:
            self._recorder.end_episode()
        if len(given) < len(acting):
            self._recorder.warn_once(_CANNOT_ACT)
        return result

    def _attachment(self, name: str, value: Any) -> Any:
        if not isinstance(value, Mapping) or (value and value.keys().isdisjoint(self.env.agents)):
            raise BatchError(f"{name} is {value!r:.60}; expected a dict by agent, like the actions of a parallel env.")
        return value


class RecordedAECEnv(_RecordedGame, BaseWrapper):
    """A PettingZoo AEC env whose steps are stored. `record_env` makes it.

    An observation may be noisy or costly, so the wrapper keeps the one that the caller asked for.
    """

    def __init__(self, env: Any, options: RecordOptions, policy_id: Any) -> None:
        super().__init__(env, options, policy_id)
        #: By agent, a copy of what the caller has been shown since the env's latest step.
        self._shown: dict[Any, Any] = {}

    def observe(self, agent: Any) -> Any:
        obs = self.env.observe(agent)
        self._shown[agent] = snapshot(obs)
        return obs

    def last(self, observe: bool = True) -> Any:
        result = self.env.last(observe)
        if observe:
            self._shown[self.env.agent_selection] = snapshot(result[0])
        return result

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._before_step()
        self._recorder.end_episode()
        self._shown = {}
        self.env.reset(seed=seed, options=options)
        self._recorder.begin_episode(TurnLog(self._recorder, self._camera, seed, self._policy_of, self._catch_up))

    def step(self, action: Any) -> None:
        attached = self._before_step()
        if (log := self._recorder.episode) is None:
            self.env.step(action)
            self._recorder.warn_once(OUTSIDE_EPISODE)
            return
        try:
            log.start()
            agent_id = self.env.agent_selection
            is_last_turn = self._note_turn(log, agent_id)  # On that turn an agent only takes its leave.
            is_step = not is_last_turn and log.can_act(agent_id)
            given = log.prepare(agent_id, action) if is_step else None
            self._shown = {}
            self.env.step(action)
            if is_step:
                log.act(agent_id, given, attached)
            if not is_last_turn:
                log.advance()
            for earner, reward in self.env.rewards.items():
                log.earn(earner, reward)
        except BaseException:
            self._recorder.end_episode()
            raise
        if not self.env.agents:
            self._recorder.end_episode()
        if not (is_step or is_last_turn):
            self._recorder.warn_once(_CANNOT_ACT)

    def flush(self) -> None:
        """As for any wrapper. A game that is decided has its last moves then, before the agents' last turns."""
        env, log = self.env, self._recorder.episode
        if log is not None and all(env.terminations[agent] or env.truncations[agent] for agent in env.agents):
            self._catch_up(log)
        super().flush()

    def _note_turn(self, log: TurnLog, agent_id: Any) -> bool:
        """Tell the log what an agent observes now and whether it has ended, and return the latter."""
        if agent_id not in self._shown and log.is_kept:
            with random_streams_kept([self.env.unwrapped]):
                self.observe(agent_id)
        infos = self.env.infos
        log.observe(agent_id, self._shown.get(agent_id), info_of(agent_id, infos, snapshot(infos.get(COMMON))))
        terminated, truncated = bool(self.env.terminations[agent_id]), bool(self.env.truncations[agent_id])
        if terminated or truncated:
            log.end(agent_id, terminated, truncated)
        return terminated or truncated

    def _catch_up(self, log: TurnLog) -> None:
        """Many loops leave a game as soon as it is decided, without the agents' last turns."""
        for agent_id in log.waiting:
            is_open = agent_id in self.env.agents and not self._note_turn(log, agent_id)
            if is_open and agent_id != self.env.agent_selection:
                log.mark_cut_short(agent_id)


def _note(log: TurnLog, obs: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> None:
    """Tell the log what a parallel env has returned."""
    infos = infos or {}
    common = snapshot(infos.get(COMMON))
    for agent_id, reward in rewards.items():
        log.earn(agent_id, reward)
    for agent_id, observed in obs.items():
        log.observe(agent_id, snapshot(observed), info_of(agent_id, infos, common))
    for agent_id in dict.fromkeys([*terminations, *truncations]):
        terminated, truncated = bool(terminations.get(agent_id)), bool(truncations.get(agent_id))
        if terminated or truncated:
            if agent_id not in obs:
                log.repeat_observation(agent_id, info_of(agent_id, infos, common))
            log.end(agent_id, terminated, truncated)
