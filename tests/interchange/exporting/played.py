"""Playing real envs into a dataset while keeping their own log, and running the export command."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rlrecord
from rlrecord.recording.rows import stack_rows
from tests.support import foreign
from tests.support.cli import run_cli

IMAGE = spaces.Box(0, 255, (40, 36, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (2,), np.float32)


class Noise(gym.Env):
    """Any spaces, with random observations. Episodes of 3 steps terminate, and those of 4 are truncated."""

    def __init__(self, observation_space=VECTOR, action_space=VECTOR, info=lambda t: {}):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), copy.deepcopy(action_space)
        self.info, self.episodes = info, 0

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.t, self.episodes = 0, self.episodes + 1
        return self.observation_space.sample(), self.info(0)

    def step(self, action):
        self.t += 1
        terminated = self.t == 3 and self.episodes % 2 == 1
        return self.observation_space.sample(), self.t + 0.1, terminated, self.t == 4, self.info(self.t)


def play(env, episodes):
    """For each episode of random actions, a dict of what the env gave and got."""
    return [log._asdict() for log in foreign.play(env, episodes)]


def columns_of(episode, eps_id):
    steps = len(episode["actions"])
    return {
        "eps_id": np.full(steps, eps_id),
        "t": np.arange(steps),
        "obs": stack_rows(episode["observations"][:-1]),
        "new_obs": stack_rows(episode["observations"][1:]),
        "actions": stack_rows(episode["actions"]),
        "rewards": np.array(episode["rewards"]),
        "terminateds": np.array(episode["terminations"]),
        "truncateds": np.array(episode["truncations"]),
        "infos": episode["infos"][:-1],
        "new_infos": episode["infos"][1:],
    }


def recorded(
    path, env=None, episodes=2, *, edit=lambda columns: columns, run=None, policy=None, stated=True, **context
):
    """Write a dataset of an env's episodes, and return the env's log."""
    env = env or Noise()
    log = play(env, episodes)
    stated = {"observation_space": env.observation_space, "action_space": env.action_space} if stated else {}
    with rlrecord.Writer(path, **stated) as writer:
        writer.describe(run=run, policies=policy and {"default_policy": policy})
        for number, episode in enumerate(log):
            writer.write(edit(columns_of(episode, number)), **context)
    return log


def without(*names):
    return lambda columns: {name: rows for name, rows in columns.items() if name not in names}


def export(source, file_format, output, *options, fails=False):
    """What the command said."""
    result = run_cli("export", source, "-f", file_format, "-o", output, *options)
    assert result.exit_code == fails and "Unexpected" not in result.stderr, result.stderr
    return result.stderr


def assert_same(found, expected):
    """The same nesting, values and dtypes. Text may be in a list or in an array, and as bytes."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, tuple):
        assert isinstance(found, tuple)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif np.ndim(expected) and isinstance(expected[0], str):
        assert [text.decode() if isinstance(text, bytes) else text for text in found] == list(expected)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)
