"""Build a medium-expert Pendulum dataset, relabel it, and train IQL on a 70/30 mix with a validation loss.

    python -m tools.local_ray examples/medium_expert.py [FOLDER]

The datasets are kept in FOLDER if one is given, which should be new. The oldest versions of Ray have no IQL.
"""

import os
import sys
import tempfile

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this keeps Ray on loopback on Linux too.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # These networks are too small to gain from threads.

import logging

import gymnasium as gym
import numpy as np
import ray
from ray.rllib.algorithms.iql import IQLConfig

import rlrecord

ENV = "Pendulum-v1"


def swing_up(obs):
    """A scripted expert: it pumps energy into the pendulum, and balances it near the top."""
    cos, sin, speed = obs
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    torque = -10 * np.arctan2(sin, cos) - 2 * speed if cos > 0.85 else speed * missing_energy
    return np.float32([np.clip(torque, -2, 2)])


def play(folder, episodes, slips):
    """Record the expert, who acts at random in this share of the steps."""
    env, rng = gym.make(ENV), np.random.default_rng(episodes)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with rlrecord.Writer(folder, run=os.path.basename(folder), **spaces) as writer:
        for episode in range(episodes):
            (obs, _), steps, truncated = env.reset(seed=int(rng.integers(2**31))), [], False
            while not truncated:
                action = np.float32(rng.uniform(-2, 2, 1)) if rng.random() < slips else swing_up(obs)
                new_obs, reward, terminated, truncated, _ = env.step(action)
                steps.append((episode, len(steps), obs, action, reward, new_obs, terminated, truncated))
                obs = new_obs
            names = ("eps_id", "t", "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
            writer.write(dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)))
    return rlrecord.open(folder)


def height(steps):
    """A new reward: 0 when the pendulum hangs, and 1 when it stands."""
    return {"rewards": (1 + steps["new_obs"][:, 0]) / 2}


def derive(medium, expert, folder):
    medium_train, medium_held_out = medium.save(f"{folder}/medium-height", height).split(0.1)
    expert_train, expert_held_out = expert.save(f"{folder}/expert-height", height).split(0.1)
    train = rlrecord.mix([medium_train, expert_train], weights=[0.7, 0.3])
    held_out = rlrecord.mix([medium_held_out, expert_held_out], weights=[0.7, 0.3])
    return train, held_out


def train_iql(train, held_out, iterations=8):
    config = (
        IQLConfig()
        .environment(ENV)
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .training(train_batch_size_per_learner=256, actor_lr=0.003, critic_lr=0.003, value_lr=0.003, gamma=0.95, beta=1)
        .offline_data(dataset_num_iters_per_learner=250)
        .evaluation(evaluation_interval=iterations, evaluation_duration=10, evaluation_config={"explore": False})
        .debugging(seed=0, log_level="ERROR")
    )
    iql = rlrecord.replay(config, train, validation=held_out).build_algo()
    for _ in range(iterations):
        result = iql.train()
        print(f"Validation loss {result['validation']['loss']:.3f}")
    iql.stop()
    return result["evaluation"]["env_runners"]["episode_return_mean"]


if __name__ == "__main__":
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)  # RLlib gives notices before it applies `log_level`.
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        folder = sys.argv[1] if len(sys.argv) > 1 else scratch
        medium, expert = play(f"{folder}/medium", 60, slips=0.7), play(f"{folder}/expert", 20, slips=0)
        for name, data in (("The medium player", medium), ("The expert", expert)):
            print(f"{name} returns {data.summary()['return'].mean():.0f}")
        print(f"IQL returns {train_iql(*derive(medium, expert, folder)):.0f}")
    ray.shutdown()
