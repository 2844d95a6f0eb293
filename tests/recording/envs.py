"""Envs that keep their own log, and the comparison of a recording with such logs."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rlrecord
from rlrecord.recording.rows import rows_of, same_values

FIELDS = ("obs", "infos", "actions", "new_obs", "rewards", "terminateds", "truncateds", "new_infos")


class Logged(gym.Wrapper):
    """`log` has each episode as its seed and its steps, which are dicts of `FIELDS`."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, *, seed=None, options=None):
        result = self.env.reset(seed=seed, options=options)
        self.latest = copy.deepcopy(result)
        self.log.append({"seed": seed, "steps": [], "frames": self.shown()})
        return result

    def step(self, action):
        given = copy.deepcopy(action)
        result = self.env.step(action)
        outcome = copy.deepcopy(result)
        self.log[-1]["steps"].append(dict(zip(FIELDS, (*self.latest, given, *outcome), strict=True)))
        self.log[-1]["frames"] += self.shown()
        self.latest = outcome[0], outcome[4]
        return result

    def shown(self):
        return [self.env.render().copy()] if self.render_mode == "rgb_array" else []


class Thrifty(gym.Env):
    """It reuses its arrays and its info, and overwrites the action. An info's `gain` is an int or a float."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    observation_space = spaces.Dict(
        {"place": spaces.Box(-99, 99, (2,)), "pair": spaces.Tuple([spaces.Discrete(99), spaces.MultiBinary(2)])}
    )
    action_space = spaces.Box(-2, 2, (2,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.place, self.bits, self.info = np.zeros(2, np.float32), np.zeros(2, np.int8), {"inner": {"seen": []}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.np_random.integers(1, 7)
        self.place[:] = self.np_random.uniform(-1, 1, 2)
        self.info.pop("gain", None)
        self.info["inner"]["seen"].clear()
        return {"place": self.place, "pair": (0, self.bits)}, self.info

    def step(self, action):
        self.t += 1
        self.place += action
        self.bits[:] = self.t % 2
        if isinstance(action, np.ndarray):
            action[:] = 0
        self.info["gain"] = 1 if self.t % 2 else 0.5
        self.info["inner"]["seen"].append(self.t)
        is_over = self.t == self.length
        flags = bool(is_over and self.t < 5), bool(is_over and self.t > 3)
        return {"place": self.place, "pair": (self.t, self.bits)}, float(self.np_random.random()), *flags, self.info

    def render(self):
        return np.full((4, 6, 3), int(self.place[0] * 50) % 256, np.uint8)


def play(env, steps, seed=0):
    """Random actions, with a reset after each episode."""
    env.action_space.seed(seed)
    env.reset(seed=seed)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return env


def steps_of(trajectory):
    return [{name: rows_of(trajectory[name], t) for name in FIELDS} for t in range(len(trajectory))]


def assert_recorded(path, episodes):
    """The dataset has exactly these logged episodes, in any order. Returns the pairs."""
    episodes = [episode for episode in episodes if episode["steps"]]
    data, pairs = rlrecord.open(path), []
    for trajectory in data.episodes():
        steps = steps_of(trajectory)
        episode = next((episode for episode in episodes if same_values(episode["steps"], steps)), None)
        assert episode is not None, f"No env has logged {steps}"
        episodes = [other for other in episodes if other is not episode]
        assert trajectory["t"].tolist() == trajectory["env_t"].tolist() == list(range(len(steps)))
        assert set(trajectory["has_reset_seed"]) == {episode["seed"] is not None}
        assert set(trajectory["reset_seed"].tolist()) == {episode["seed"] or 0}
        pairs.append((trajectory, episode))
    assert pairs and not episodes
    assert data.summary().eps_id.is_unique
    return pairs
