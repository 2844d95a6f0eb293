"""Record PPO and clone it on RLlib's old API stack, with `output_to` and `input_from` in place of JSON files.

    python -m tools.local_ray examples/old_api_stack.py [FOLDER]

The recording is kept in FOLDER if one is given, which should be new. `quickstart.py` does this on the default stack.
"""

import os
import sys
import tempfile

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this keeps Ray on loopback on Linux too.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # These networks are too small to gain from threads.

import logging
import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import ray
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig

import rlrecord

OLD_STACK = {"enable_rl_module_and_learner": False, "enable_env_runner_and_connector_v2": False}
MODEL = {"fcnet_hiddens": [64]}


def record(folder):
    config = (
        PPOConfig()
        .api_stack(**OLD_STACK)
        .environment("CartPole-v1")
        .env_runners(num_env_runners=1, num_envs_per_env_runner=8)
        .training(train_batch_size=2000, minibatch_size=250, num_epochs=8, lr=0.005, model=MODEL)
        .debugging(seed=0, log_level="ERROR")
        .offline_data(output=rlrecord.output_to(folder))
    )
    ppo = config.build_algo()
    for _ in range(8):
        result = ppo.train()
        steps, mean_return = result["num_env_steps_sampled"], result["env_runners"]["episode_return_mean"]
        print(f"  PPO has sampled {steps} steps, with a mean return of {mean_return:.0f}")
    ppo.stop()


def look(folder):
    steps = pd.read_parquet(folder)
    print(steps[["eps_id", "t", "obs", "actions", "rewards", "terminateds"]].head().to_string(max_colwidth=36))
    returns = steps.groupby("eps_id").rewards.sum()
    print(f"  pandas reads {len(steps)} steps of {len(returns)} episodes; the best returned {returns.max():.0f}")


def clone(folder):
    config = (
        BCConfig()
        .api_stack(**OLD_STACK)
        .environment("CartPole-v1")
        .training(train_batch_size=1000, lr=0.005, model=MODEL)
        .debugging(seed=0, log_level="ERROR")
        .offline_data(input_=rlrecord.input_from(folder))
    )
    bc = config.build_algo()
    for _ in range(200):
        bc.train()
    cloned = play(lambda obs: bc.get_policy().compute_single_action(obs, explore=False)[0])
    bc.stop()
    rng = np.random.default_rng(0)
    print(f"  Random play returns {play(lambda obs: rng.integers(2)):.0f}; BC returns {cloned:.0f}")


def play(act, episodes=10):
    """The mean return of a way to choose actions."""
    env, total = gym.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        (obs, _), is_over = env.reset(seed=seed), False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, is_over = total + reward, terminated or truncated
    return total / episodes


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)  # RLlib's, about its old stack.
    # More logical CPUs than a small machine has cores, so that the env runner is always scheduled.
    ray.init(
        address="local",
        num_cpus=4,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        logging_level=logging.ERROR,
        log_to_driver=False,
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = sys.argv[1] if len(sys.argv) > 1 else scratch
        for title, job in (("Record", record), ("Look", look), ("Train from the recording", clone)):
            print(f"\n{title}")
            job(folder)
    ray.shutdown()
