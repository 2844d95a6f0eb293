"""Tasks with a scripted teacher, and datasets of its play. A step pays 1 for the teacher's action."""

import gymnasium as gym
import numpy as np
import tree
from gymnasium import spaces

import rlrecord
from rlrecord.spaces.documents import space_to_json


class Lesson(gym.Env):
    """The teacher picks the larger of two numbers. Observations do not depend on actions."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)
    length = 10

    def __init__(self, config=None):
        pass

    def draw(self):
        return self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)

    def teach(self):
        return int(self.obs.argmax())

    def pay(self, action):
        return float(action == self.teach())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.obs = self.draw()
        return self.obs, {}

    def step(self, action):
        reward = self.pay(action)
        self.t += 1
        self.obs = self.draw()
        return self.obs, reward, self.t == self.length, False, {}


class WideLesson(Lesson):
    observation_space = spaces.Box(-1, 1, (3,), np.float32)
    action_space = spaces.Discrete(3)


class SteeringLesson(Lesson):
    """Actions lie far from [-1, 1], so that normalising them twice, or not at all, shows."""

    action_space = spaces.Box(10, 20, (1,), np.float32)

    def teach(self):
        return 15 + 3 * self.obs[:1]

    def pay(self, action):
        return 1 - float(np.abs(action - self.teach())[0])


class DictLesson(Lesson):
    """`which` says which of two numbers counts, and the teacher tells its sign."""

    observation_space = spaces.Dict({"numbers": Lesson.observation_space, "which": spaces.Discrete(2)})

    def draw(self):
        return {"numbers": self.np_random.uniform(-1, 1, 2).astype(np.float32), "which": self.np_random.integers(2)}

    def teach(self):
        return int(self.obs["numbers"][self.obs["which"]] > 0)


class ImageLesson(Lesson):
    """The teacher tells which half is brighter. A frame is wide enough to be stored as bytes."""

    observation_space = spaces.Box(0, 255, (20, 20, 3), np.uint8)

    def draw(self):
        frame = self.np_random.integers(0, 4, self.observation_space.shape, np.uint8)
        frame[:, self.np_random.integers(2) * 10 :][:, :10] += 4
        return frame

    def teach(self):
        return int(self.obs[:, 10:].mean() > self.obs[:, :10].mean())


class MemoryLesson(Lesson):
    """Only the first observation shows which action the whole episode wants."""

    length = 5

    def draw(self):
        if self.t:
            return np.zeros(2, np.float32)
        self.cue = int(self.np_random.integers(2))
        return np.eye(2, dtype=np.float32)[self.cue]

    def teach(self):
        return self.cue


def play(lesson, episodes, *, seed=0, mistakes=0.0):
    """Columns of whole episodes, in which a share of the actions is random. `taught` is what the teacher would do."""
    env, rng, rows = lesson(), np.random.default_rng(seed), []
    env.action_space.seed(seed)
    for episode in range(episodes):
        obs, _ = env.reset(seed=seed * 100_000 + episode)
        for t in range(env.length):
            taught = env.teach()
            action = env.action_space.sample() if rng.random() < mistakes else taught
            new_obs, reward, terminated, truncated, _ = env.step(action)
            step = {"obs": obs, "new_obs": new_obs, "actions": action, "rewards": np.float32(reward), "taught": taught}
            keys = {"eps_id": seed * 100_000 + episode, "t": t}
            rows.append(step | keys | {"terminateds": terminated, "truncateds": truncated})
            obs = new_obs
    return tree.map_structure(lambda *values: np.array(values), *rows)


def write(path, columns, lesson=None, *, fragment=97, transforms=None, storage_options=None, **context):
    """Cut into batches that split episodes. With a lesson, the dataset states its spaces."""
    with rlrecord.Writer(path, storage_options=storage_options) as writer:
        if lesson is not None:
            policy = {key: space_to_json(getattr(lesson, key)) for key in ("observation_space", "action_space")}
            policy["transforms"] = {"normalized_actions": False} | (transforms or {})
            writer.describe(policies={context.get("policy_id", "default_policy"): policy})
        for start in range(0, len(tree.flatten(columns)[0]), fragment):
            writer.write(tree.map_structure(lambda rows, at=start: rows[at : at + fragment], columns), **context)
    return path


def teach(path, lesson=Lesson, episodes=100, *, seed=0, mistakes=0.0, **options):
    """Write a dataset of the teacher's play, and return its path."""
    return write(path, play(lesson, episodes, seed=seed, mistakes=mistakes), lesson, **options)
