"""`record_env` on Gymnasium's vector envs, judged by what each sub-env logged."""

import copy
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rlrecord
from rlrecord import BatchError, ConfigError, RLRecordWarning, record_env
from rlrecord.recording.envs import recorder
from tests.recording.envs import Logged, Thrifty, assert_recorded

HAS_MODES = hasattr(gym.vector, "AutoresetMode")
MODES = ["NextStep", "SameStep", "Disabled"] if HAS_MODES else ["NextStep"]
needs_modes = pytest.mark.skipif(not HAS_MODES, reason="Gymnasium 1.0 has only next-step resets")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Copying(Thrifty):
    def step(self, action):
        return copy.deepcopy(super().step(action))


def vector_env(mode="NextStep", kind=SyncVectorEnv, make=Thrifty, **options):
    return kind([lambda: Logged(make())] * 3, **options, **({"autoreset_mode": mode} if HAS_MODES else {}))


def play(env, steps, mode="NextStep", seed=10):
    """Returns the sub-envs' logged episodes."""
    env.action_space.seed(0)
    env.reset(seed=seed)
    for _ in range(steps):
        has_ended = np.logical_or(*env.step(env.action_space.sample())[2:4])
        if mode == "Disabled" and has_ended.any():
            env.reset(options={"reset_mask": has_ended})
    return [episode for log in env.unwrapped.get_attr("log") for episode in log]


@pytest.mark.filterwarnings("ignore:An array in an episode's last")  # Its bits are often zeros at both.
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", MODES)
def test_rows_are_what_the_sub_envs_logged(mode, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_STEPS", 4)
    make = Copying if (mode, kind) == ("SameStep", AsyncVectorEnv) else Thrifty
    inner = vector_env(mode, kind, make, copy=False)
    vector_env(MODES[MODES.index(mode) - 1])  # It overwrites the mode in the metadata, which they share.
    env = record_env(inner, tmp_path)
    play(env, 15, mode)
    env.close()
    assert len(assert_recorded(tmp_path, play(vector_env(mode), 15, mode))) > 6
    assert inner.closed and "_add_info" not in vars(inner) and not rlrecord.verify(tmp_path).problems


@needs_modes
def test_a_last_observation_that_a_worker_has_overwritten_gets_a_warning(tmp_path):
    env = record_env(vector_env("SameStep", AsyncVectorEnv), tmp_path)
    with pytest.warns(RLRecordWarning, match="reuses its arrays"):
        play(env, 6)
    env.close()


@pytest.mark.parametrize("options", [{}, {"kind": AsyncVectorEnv, "shared_memory": False}])
def test_a_reset_just_after_an_end_and_a_list_of_seeds(options, tmp_path):
    env = record_env(vector_env(make=lambda: gym.make("CartPole-v1", max_episode_steps=2), **options), tmp_path)
    play(env, 2)
    episodes = play(env, 2, seed=[5, None, 2**64 - 1])
    env.close()
    assert len(assert_recorded(tmp_path, episodes)) == 6


@needs_modes
def test_a_masked_reset_midway_cuts_only_those_episodes(tmp_path):
    env = record_env(vector_env(make=lambda: gym.make("Taxi-v3")), tmp_path)
    play(env, 2)
    env.reset(seed=20, options={"reset_mask": np.array([False, True, False])})
    env.step([0, 1, 2])
    env.close()
    pairs = assert_recorded(tmp_path, [episode for log in env.unwrapped.get_attr("log") for episode in log])
    assert sorted(len(trajectory) for trajectory, _ in pairs) == [1, 2, 3, 3]


def test_minigrids_text_and_a_list_of_infos(tmp_path):
    inner = vector_env(make=lambda: gym.make("minigrid:MiniGrid-GoToDoor-5x5-v0"))
    env = record_env(gym.wrappers.vector.DictInfoToList(inner), tmp_path)
    episodes = play(env, 8)
    env.close()
    assert_recorded(tmp_path, episodes)


def test_an_envs_own_vector_class_with_a_wrappers_infos(tmp_path):
    inner = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 5, max_episode_steps=15))
    env = record_env(inner, tmp_path)
    env.reset(seed=3)
    for _ in range(40):
        env.step(env.action_space.sample())
    env.close()
    data = rlrecord.open(tmp_path)
    complete = data.filter(complete=True).summary()
    assert sorted(complete.length) == sorted(inner.length_queue) and len(complete) >= 10
    assert complete["final_info.episode.r"].tolist() == complete["return"].tolist()
    assert all(np.array_equal(steps["obs"][1:], steps["new_obs"][:-1]) for steps in data.episodes())
    assert data.metadata["seed"] == 3 and not data.to_numpy()["has_reset_seed"].any()
    spec = json.loads(data.metadata["env_spec"])
    assert (spec["id"], spec["kwargs"], spec["max_episode_steps"]) == ("CartPole-v1", {}, 15)


def test_a_vector_env_that_ignores_the_mask_begins_all_episodes_anew(tmp_path):
    env = record_env(gym.make_vec("CartPole-v1", 2), tmp_path)
    for options in (None, {"reset_mask": np.array([True, False])}):
        env.reset(options=options)
        env.step(np.array([0, 1]))
    env.close()
    assert rlrecord.open(tmp_path).summary().length.tolist() == [1] * 4


def test_attached_rows_follow_their_sub_envs(tmp_path):
    env = record_env(vector_env(), tmp_path)
    env.reset(seed=0)
    for step in range(12):
        actions = env.action_space.sample()
        if step % 4:
            env.attach(echo=actions[:, 0], names=["a", "b", "c"])
        env.step(actions)
    with pytest.raises(BatchError, match="each of the 3 sub-envs"):
        env.attach(echo=0.5)
    env.close()
    steps = rlrecord.open(tmp_path).to_pandas()
    with_echo = steps.dropna(subset="echo")
    assert 0 < len(with_echo) < len(steps) and with_echo.echo.tolist() == [row[0] for row in with_echo.actions]
    assert with_echo.groupby("eps_id").names.nunique().max() == 1
    assert_recorded(tmp_path, [episode for log in env.unwrapped.get_attr("log") for episode in log])


def test_one_in_keeps_whole_episodes(tmp_path):
    env = record_env(vector_env(), tmp_path, one_in=3)
    episodes = [episode for episode in play(env, 20) if episode["steps"]]
    env.close()
    firsts = {float(steps["obs"]["place"][0, 0]) for steps in rlrecord.open(tmp_path).episodes()}
    kept = [episode for episode in episodes if float(episode["steps"][0]["obs"]["place"][0]) in firsts]
    assert len(assert_recorded(tmp_path, kept)) == -(-len(episodes) // 3)


def test_after_a_step_that_raises_each_sub_env_is_recorded_from_its_next_episode(tmp_path):
    env = record_env(vector_env(make=lambda: gym.make("CartPole-v1", max_episode_steps=4)), tmp_path)
    play(env, 1)
    with pytest.raises(AssertionError):
        env.step([0, 7, 0])
    with pytest.warns(RLRecordWarning, match="a step that raised"):
        for _ in range(6):
            env.step([0, 1, 0])
    env.close()
    logs = env.unwrapped.get_attr("log")
    assert_recorded(tmp_path, [*({**log[0], "steps": log[0]["steps"][:1]} for log in logs), *(log[1] for log in logs)])


@pytest.mark.parametrize(("mode", "kind"), [*((mode, SyncVectorEnv) for mode in MODES), ("NextStep", AsyncVectorEnv)])
def test_frames_are_those_of_each_sub_env(mode, kind, tmp_path):
    env = record_env(vector_env(mode, kind, lambda: Thrifty("rgb_array")), tmp_path, render_one_in=2)
    episodes = play(env, 12, mode)
    env.close()
    pairs = sorted(assert_recorded(tmp_path, episodes), key=lambda pair: pair[0].eps_id)
    assert rlrecord.open(tmp_path).summary().rendered.sum() == len(pairs[::2])
    for trajectory, episode in pairs[::2]:
        has_ended = trajectory["terminateds"][-1] or trajectory["truncateds"][-1]
        np.testing.assert_array_equal(trajectory.rendered_frames(), episode["frames"][: len(trajectory) + has_ended])


@needs_modes
def test_what_cannot_be_known_is_refused(tmp_path):
    env = gym.make_vec("CartPole-v1", 2, render_mode="rgb_array", max_episode_steps=1)
    env.metadata = {}
    with pytest.raises(ConfigError, match="autoreset mode of CartPoleVectorEnv is None"):
        record_env(env, tmp_path)
    env.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    with pytest.raises(ConfigError, match="cannot see the end"):
        record_env(env, tmp_path, render_one_in=1)
    env = record_env(env, tmp_path)
    env.reset()
    with pytest.raises(ConfigError, match="lack 'final_obs'"):
        env.step(np.array([0, 0]))
    env.close()


@pytest.mark.parametrize("kind", ["rescaled", "unlike"])
def test_no_spec_is_stated_that_would_make_another_env(tmp_path, kind):
    gravities = (10.0, 10.0 if kind == "rescaled" else 3.0)
    inner = gym.vector.SyncVectorEnv([lambda g=g: gym.make("Pendulum-v1", g=g) for g in gravities])
    if kind == "rescaled":
        inner = gym.wrappers.vector.RescaleAction(inner, np.float32([-1]), np.float32([1]))
    env = record_env(inner, tmp_path)
    env.reset(seed=0)
    env.step(env.action_space.sample())
    env.close()
    metadata = rlrecord.open(tmp_path).metadata
    assert metadata["env"] == "Pendulum-v1" and "env_spec" not in metadata


class Censor(gym.vector.VectorWrapper):
    """Scales observations, also the last ones, and edits the infos."""

    def reset(self, **options):
        return self.env.reset(**options)[0] * 10, {}

    def step(self, actions):
        obs, *outcome, infos = self.env.step(actions)
        for index in np.flatnonzero(infos.get("_final_obs", ())):
            infos["final_obs"][index] = infos["final_obs"][index] * 10
        for level in (infos, infos.get("final_info", {})):
            if level.pop("_secret", None) is not None:
                del level["secret"]
                level["t"] = level["t"] * 100
        return obs * 10, *outcome, infos


class Counter(gym.Env):
    """Ends after two steps. Its `share` is an int in one sub-env and a float in the other."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(1)

    def __init__(self, share):
        self.share = share

    def reset(self, **_):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 1.0, self.t == 2, False, {"t": self.t, "secret": 7, "share": self.share}


@pytest.mark.skipif(not hasattr(gym.vector, "AutoresetMode"), reason="Gymnasium 1.0 has only next-step resets")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_what_a_vector_wrapper_does_to_infos_and_last_observations_counts(tmp_path, mode):
    inner = gym.vector.SyncVectorEnv([lambda: Counter(1), lambda: Counter(0.5)], autoreset_mode=mode)
    env = record_env(Censor(inner), tmp_path)
    env.reset()
    env.step([0, 0]), env.step([0, 0])
    env.close()
    steps = rlrecord.open(tmp_path).to_numpy(order="episode")
    assert steps["new_obs"].ravel().tolist() == [10, 20, 10, 20]
    assert steps["new_infos"].tolist() == [{"t": t, "share": share} for share in (1, 0.5) for t in (100, 200)]
