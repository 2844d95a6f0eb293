"""Record Stable-Baselines3's PPO while it learns CartPole, and show its progress.

python examples/stable_baselines.py FOLDER
"""

import sys

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import rlrecord


def train_ppo(folder, iterations=10):
    envs = make_vec_env("CartPole-v1", n_envs=4, seed=0, wrapper_class=lambda env: rlrecord.record_env(env, folder))
    ppo = PPO("MlpPolicy", envs, n_steps=256, batch_size=256, learning_rate=0.001, seed=0, device="cpu")
    for iteration in range(1, iterations + 1):
        envs.env_method("set_iteration", iteration)
        ppo.learn(4 * 256, reset_num_timesteps=False)
    envs.close()
    return ppo


def progress(folder):
    """The mean return of each iteration's episodes."""
    episodes = rlrecord.open(folder).filter(complete=True).summary()
    return episodes.groupby("iteration")["return"].mean()


if __name__ == "__main__":
    train_ppo(sys.argv[1])
    print(progress(sys.argv[1]).to_string())
