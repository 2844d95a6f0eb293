"""Recording a Gymnasium `Env`."""

from typing import Any

import gymnasium

from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.recording.env_log import snapshot
from rlrecord.recording.envs.describe import AgentSpaces, describe_env
from rlrecord.recording.envs.recorder import EnvRecorder
from rlrecord.recording.envs.steps import EnvEpisode, parts_of_steps
from rlrecord.recording.envs.values import ValueCopier, size_of
from rlrecord.recording.envs.wrapper import OUTSIDE_EPISODE, RecordingWrapper
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.rendering import Camera
from rlrecord.recording.rows import DEFAULT_AGENT

_NO_INFO: dict[str, Any] = {}


class _SoloEpisode(EnvEpisode):
    #: What the env said last, and whether it has ended the episode.
    obs: Any
    info: Any
    is_over = False
    #: The size of a step, which stays the same for as long as steps have only an array.
    step_bytes = 0


class RecordedEnv(RecordingWrapper, gymnasium.Wrapper):
    """A Gymnasium env whose steps are stored. `record_env` makes it."""

    def __init__(self, env: Any, options: RecordOptions, policy_id: Any) -> None:
        super().__init__(env)
        self._policy_id, self._autoresets = policy_id, _has_autoreset(env)
        self._observations, self._actions = ValueCopier(env.observation_space), ValueCopier(env.action_space)
        self._keeps_infos = any(name.startswith(INFO_COLUMNS) for name in options.columns or INFO_COLUMNS)
        self._camera = Camera(env, options.render_size) if options.render_one_in else None
        run = describe_env(options, type(env.unwrapped).__name__, env.spec)
        self._recorder = EnvRecorder(options, run, {}, parts_of_steps)
        self._recorder.add_policy(policy_id, DEFAULT_AGENT, AgentSpaces(env.observation_space, env.action_space))
        self._recorder.open()

    @property
    def spec(self) -> Any:
        """The inner env's, so that `spec.make()` gives that env, and no second recording."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._before_step()
        self._recorder.end_episode()
        result = self.env.reset(seed=seed, options=options)
        self._begin(seed, *result)
        return result

    def step(self, action: Any) -> Any:
        # An env's own step may take ten microseconds, so no call is made here that has nothing to do.
        recorder = self._recorder
        attached = self._before_step() if recorder.is_due or self._attached else self._attached
        # It is put back after the step. One that raises may have changed the env, and so ends the episode.
        episode, recorder.episode = recorder.episode, None
        if episode is None or episode.is_over:
            result = self.env.step(action)
            if episode is not None and self._autoresets:
                self._begin(None, result[0], result[4])
            else:
                recorder.warn_once(OUTSIDE_EPISODE)
            return result
        if not (t := episode.env_t):
            episode.start()
        given = self._actions.copy(action) if episode.is_kept else None
        result = obs, reward, terminated, truncated, info = self.env.step(action)
        episode.advance()
        episode.is_over = is_over = bool(terminated or truncated)
        if episode.is_kept:
            obs, info = self._observations.copy(obs), snapshot(info) if info and self._keeps_infos else _NO_INFO
            frames = self._camera and episode.frames(t, t + 1, is_over)
            step = (  # The fields of an `AgentStep`, which takes far longer to build than a tuple.
                self._policy_id, episode.eps_id, DEFAULT_AGENT, episode.seed, t, t, episode.obs, episode.info,
                given, attached, snapshot(reward), obs, info, bool(terminated), bool(truncated), frames,
                recorder.iteration,
            )  # fmt: skip
            episode.obs, episode.info = obs, info
            if not t or info or attached or frames or type(obs) is not bytes:
                episode.step_bytes = size_of((obs, given, info, attached, frames))
            recorder.gather(step, episode.step_bytes)
        recorder.episode = episode
        return result

    def _begin(self, seed: int | None, obs: Any, info: Any) -> None:
        episode = _SoloEpisode(self._recorder, self._camera, seed)
        episode.obs, episode.info = self._observations.copy(obs), snapshot(info)
        self._recorder.begin_episode(episode)


def _has_autoreset(env: Any) -> bool:
    """Whether the step after an episode's last is only a reset, as under Gymnasium's wrapper for that."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False
