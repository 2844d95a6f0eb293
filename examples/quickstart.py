"""Record a PPO run to Parquet, look at it, and clone its behaviour from the files.

    python -m tools.local_ray examples/quickstart.py [FOLDER]

The recording is kept in FOLDER if one is given, which should be new. `make demo` runs this too.
"""

import os
import sys
import tempfile

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this keeps Ray on loopback on Linux too.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # These networks are too small to gain from threads.

import logging

import gymnasium as gym
import pandas as pd
import ray
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig

import rlrecord

ENV = "CartPole-v1"
MODEL = {"fcnet_hiddens": [64]}


def record(folder):
    """Train PPO, and store every step that it takes."""
    config = (
        PPOConfig()
        .environment(ENV)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .rl_module(model_config=MODEL)
        .training(train_batch_size_per_learner=2000, minibatch_size=250, num_epochs=8, lr=0.005)
        .debugging(seed=0, log_level="ERROR")
        .offline_data(output=rlrecord.output_to(folder))
    )
    ppo = config.build_algo()
    for _ in range(8):
        result = ppo.train()
        steps, mean_return = result["num_env_steps_sampled_lifetime"], result["env_runners"]["episode_return_mean"]
        print(f"  PPO has sampled {steps:.0f} steps, with a mean return of {mean_return:.0f}")
    ppo.stop()


def look(folder):
    """Show the best episodes with rlrecord, and the first steps with pandas alone."""
    episodes = rlrecord.open(folder).summary()
    print(f"  The best of {len(episodes)} episodes:")
    print(episodes.nlargest(3, "return")[["eps_id", "iteration", "length", "return"]].to_string(index=False))

    steps = pd.read_parquet(folder)
    print(f"\n  pandas reads {len(steps)} steps from the bare folder:")
    print(steps[["t", "obs", "actions", "rewards"]].head(3).to_string(index=False))


def clone(folder, iterations=200):
    """Train BC from the recording. It touches the env only to be evaluated, after its last iteration."""
    config = (
        BCConfig()
        .environment(ENV)
        .rl_module(model_config=MODEL)
        .training(train_batch_size_per_learner=1000, lr=0.005)
        .evaluation(evaluation_interval=iterations, evaluation_duration=10, evaluation_config={"explore": False})
        .debugging(seed=0, log_level="ERROR")
        .offline_data(input_=rlrecord.input_from(folder))
    )
    bc = config.build_algo()
    for _ in range(iterations):
        result = bc.train()
    bc.stop()
    cloned_return = result["evaluation"]["env_runners"]["episode_return_mean"]
    print(f"  Random play returns {random_return():.0f}; BC returns {cloned_return:.0f}")


def random_return(episodes=100):
    """The mean return of random actions, which is the score to beat."""
    env, total = gym.make(ENV), 0.0
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total += reward
    return total / episodes


if __name__ == "__main__":
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)  # RLlib gives notices before it applies `log_level`.
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        folder = sys.argv[1] if len(sys.argv) > 1 else scratch
        for title, job in (("Record", record), ("Look", look), ("Train from the recording", clone)):
            print(f"\n{title}")
            job(folder)
    ray.shutdown()
