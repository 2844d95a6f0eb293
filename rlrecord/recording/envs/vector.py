"""Recording a Gymnasium `VectorEnv`, in each of its ways to reset a sub-env."""

import contextlib
import operator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from rlrecord.common.arrays import Array, object_array
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.errors import BatchError, ConfigError
from rlrecord.recording.env_log import snapshot
from rlrecord.recording.envs.describe import AgentSpaces, describe_env, is_like_its_sub_envs, sub_env_spec
from rlrecord.recording.envs.recorder import EnvRecorder
from rlrecord.recording.envs.steps import storable_seed
from rlrecord.recording.envs.values import REWARDS, column_in, copy_of_batch, size_of
from rlrecord.recording.envs.vector_infos import FINAL_INFO, FINAL_OBS, InfoListener
from rlrecord.recording.envs.vector_steps import VectorEpisodes, parts_of_vector_steps
from rlrecord.recording.envs.wrapper import OUTSIDE_EPISODE, RecordingWrapper
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.rendering import VectorCamera
from rlrecord.recording.rows import DEFAULT_AGENT, rows_of, same_values, stack_rows

#: The values of Gymnasium's `AutoresetMode`.
_NEXT_STEP, _SAME_STEP, _DISABLED = _MODES = "NextStep", "SameStep", "Disabled"
#: About what a row takes besides its observation and action, and what its info takes besides its values.
_ROW_BYTES, _INFO_BYTES = 48, 300
_FLAGS = gymnasium.spaces.Discrete(2)
_OVERWRITTEN = (
    "An array in an episode's last observation equals that in the next one's first. If the env reuses its arrays or "
    "infos, the worker of an AsyncVectorEnv that resets in the same step has overwritten the episode's end. Then use "
    "another autoreset mode, or wrap each sub-env with record_env instead."
)


class RecordedVectorEnv(RecordingWrapper, VectorWrapper):
    """A Gymnasium vector env whose steps are stored. `record_env` makes it."""

    def __init__(self, env: Any, options: RecordOptions, policy_id: Any) -> None:
        super().__init__(env)
        self._mode, self._has_sub_envs = _autoreset_mode(env), isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._spaces = AgentSpaces(env.single_observation_space, env.single_action_space)
        self._camera = VectorCamera(env, options.render_size) if options.render_one_in else None
        if self._camera is not None and self._mode == _SAME_STEP and not self._camera.cameras:
            raise ConfigError(
                "render_one_in cannot see the end of an episode in this vector env, which resets in the same step. Use "
                "a SyncVectorEnv or another autoreset mode, or wrap each sub-env with record_env instead."
            )
        self._may_lose_ends = self._mode == _SAME_STEP and isinstance(env.unwrapped, AsyncVectorEnv)
        #: The sub-envs whose next step may be a reset, though they have just had one.
        self._may_reset_again: Array | None = None
        inner = getattr(env.unwrapped, "envs", [env])[0].unwrapped
        name = None if isinstance(inner, AsyncVectorEnv) else type(inner).__name__
        run = describe_env(options, name, sub_env_spec(env))
        if not is_like_its_sub_envs(env):
            run.pop("env_spec", None)
        self._recorder = EnvRecorder(options, run, {}, parts_of_vector_steps)
        self._recorder.add_policy(policy_id, DEFAULT_AGENT, self._spaces)
        self._recorder.open()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._before_step()
        episodes, mask = self._take_episodes(), snapshot((options or {}).get("reset_mask"))  # The env removes it.
        listener = InfoListener(self.env)
        with listener.listening():
            result = self.env.reset(seed=seed, options=options)
        obs, infos = copy_of_batch(self._spaces.observations, result[0]), listener.by_env(result[1])
        is_reset = self._were_reset(mask, episodes.obs, obs)
        if episodes.infos and not is_reset.all():
            new_infos = infos or [{}] * self.num_envs
            infos = [new if reset else old for new, old, reset in zip(new_infos, episodes.infos, is_reset, strict=True)]
        # Without shared memory, a worker of Gymnasium's that has ended forgets that it was reset by hand.
        if self._mode == _NEXT_STEP and not getattr(self.env.unwrapped, "shared_memory", True):
            earlier = False if self._may_reset_again is None else self._may_reset_again
            self._may_reset_again = (episodes.has_ended & is_reset) | earlier
        episodes.obs, episodes.infos = obs, infos
        episodes.begin(is_reset, self._seeds(seed))
        self._recorder.begin_episode(episodes)
        return result

    def step(self, actions: Any) -> Any:
        attached = self._before_step()
        # They are put back after the step. One that raises may have changed any sub-env, and so ends all episodes.
        episodes = self._take_episodes()
        episodes.start()
        given = copy_of_batch(self._spaces.actions, actions)
        listener, resets_at_once = InfoListener(self.env), self._mode == _SAME_STEP
        rendering = episodes.rendering_before_resets(self.env.unwrapped) if resets_at_once else contextlib.nullcontext()
        with listener.listening(), rendering:
            result = self.env.step(actions)
        obs, infos = copy_of_batch(self._spaces.observations, result[0]), listener.by_env(result[4])
        terminateds, truncateds = (copy_of_batch(_FLAGS, flags).astype(bool, copy=False) for flags in result[2:4])
        outcome = {"actions": given, "rewards": copy_of_batch(REWARDS, result[1]), "new_obs": obs, "new_infos": infos}
        outcome |= {"terminateds": terminateds, "truncateds": truncateds}
        has_ended = terminateds | truncateds
        is_reset = episodes.has_ended if self._mode == _NEXT_STEP else has_ended & resets_at_once
        if self._may_reset_again is not None:
            is_reset = is_reset | (self._may_reset_again & ~has_ended & (outcome["rewards"] == 0))
            episodes.is_live, self._may_reset_again = episodes.is_live & ~is_reset, None
        is_accounted_for = (episodes.is_live | is_reset if self._mode == _NEXT_STEP else episodes.is_live).all()
        if resets_at_once and has_ended.any():
            outcome |= self._ends(np.flatnonzero(has_ended), obs, infos)
        is_overwritten = self._may_lose_ends and _ends_are_beginnings(has_ended, episodes.obs, outcome["new_obs"], obs)
        step = episodes.advance(outcome, attached, resets_at_once)
        if step.is_row.any():
            size = size_of((obs, given, attached, result[4], step.frames))
            self._recorder.gather(step, size + self.num_envs * (_ROW_BYTES + (_INFO_BYTES if infos else 0)))
        episodes.obs, episodes.infos = obs, infos
        if is_reset.any():
            episodes.begin(is_reset)
        self._recorder.begin_episode(episodes)
        if not is_accounted_for:
            self._recorder.warn_once(OUTSIDE_EPISODE)
        if is_overwritten:
            self._recorder.warn_once(_OVERWRITTEN)
        return result

    def __del__(self) -> None:
        """A collection may interrupt any thread, so it must not write. The inner env closes itself."""

    def _attachment(self, name: str, value: Any) -> Any:
        def rows(leaf: Any) -> Array:
            if not isinstance(leaf, list | np.ndarray) or getattr(leaf, "ndim", 1) == 0 or len(leaf) != self.num_envs:
                raise BatchError(f"{name} is {leaf!r:.60}; expected a row for each of the {self.num_envs} sub-envs.")
            stacked = stack_rows(leaf) if isinstance(leaf, list) else leaf
            return stacked if isinstance(stacked, np.ndarray) else object_array(list(leaf))

        return map_tree(rows, value)

    def _take_episodes(self) -> VectorEpisodes:
        episodes, self._recorder.episode = self._recorder.episode, None
        return episodes or VectorEpisodes(self._recorder, self._camera, self.num_envs)

    def _were_reset(self, mask: Any, earlier_obs: Any, obs: Any) -> Array:
        """Which sub-envs a reset took. Many vector envs ignore the mask, which shows in the others' observations."""
        everyone = np.ones(self.num_envs, bool)
        if mask is None:
            return everyone
        mask = np.array(mask, bool)
        if self._has_sub_envs:
            return mask if hasattr(self.env.unwrapped, "autoreset_mode") else everyone  # Gymnasium 1.0 has no masks.
        others = np.flatnonzero(~mask)
        is_obeyed = earlier_obs is None or same_values(rows_of(earlier_obs, others), rows_of(obs, others))
        return mask if is_obeyed else everyone

    def _seeds(self, seed: Any) -> list[int | None]:
        """Each sub-env's seed. An env's own vector class may draw for all from one, which is then the run's."""
        if isinstance(seed, int | np.integer):
            if not self._has_sub_envs:
                self._recorder.run = {"seed": int(seed)} | self._recorder.run
                return [None]
            seed = range(seed, seed + self.num_envs)
        return [None] if seed is None else [storable_seed(self._recorder, each) for each in seed]

    def _ends(self, ended: Array, obs: Any, infos: Any) -> dict[str, Any]:
        """`new_obs` and `new_infos`, where `obs` and `infos` begin the next episodes of the sub-envs that have ended.

        The ends are taken out of `infos`.
        """
        if infos is None or not all(FINAL_OBS in infos[index] for index in ended):
            raise ConfigError(
                f"The vector env says that it resets in the same step, but its infos lack {FINAL_OBS!r}, so an "
                "episode's last observation is lost. Make it give that, or use another autoreset mode."
            )
        new_obs, new_infos = map_tree(np.copy, obs), list(infos)
        last_obs = column_in(self._spaces.observations, [infos[index][FINAL_OBS] for index in ended])
        map_tree(lambda rows, last_rows: operator.setitem(rows, ended, last_rows), new_obs, last_obs)
        for index in ended:
            new_infos[index] = infos[index].pop(FINAL_INFO, {})
        for info in infos:
            info.pop(FINAL_OBS, None)
        return {"new_obs": new_obs, "new_infos": new_infos}


def _ends_are_beginnings(has_ended: Array, obs: Any, last_obs: Any, first_obs: Any) -> bool:
    """Whether an episode's last step has changed some array of the observation into the next episode's first."""
    if obs is None:
        return False
    return any(
        last.ndim > 1 and same_values(last[index], first[index]) and not same_values(last[index], before[index])
        for (_, before), (_, last), (_, first) in zip(*map(tree_leaves, (obs, last_obs, first_obs)), strict=True)
        for index in np.flatnonzero(has_ended)
    )


def _autoreset_mode(env: Any) -> str:
    # The metadata may be that of the sub-envs' class, which a later vector env overwrites.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None and not hasattr(gymnasium.vector, "AutoresetMode"):  # Gymnasium 1.0 has only this one.
        return _NEXT_STEP
    if (name := getattr(mode, "value", mode)) not in _MODES:
        raise ConfigError(
            f"The autoreset mode of {type(env.unwrapped).__name__} is {mode!r}, so its resets cannot be told from its "
            "steps. Set env.metadata['autoreset_mode'] to the gymnasium.vector.AutoresetMode that it follows."
        )
    return str(name)
