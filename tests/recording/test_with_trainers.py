"""Recordings of `record_env` beside the libraries that train."""

import subprocess
import sys

import gymnasium as gym
import pandas as pd
import pyarrow.parquet as pq
import pytest

import rlrecord
from tests.recording.envs import play

pytestmark = pytest.mark.slow


def test_bc_learns_from_a_scripted_expert_with_no_spaces_given(tmp_path, ray_cluster):
    import torch
    from ray.rllib.algorithms.bc import BCConfig

    env = rlrecord.record_env(gym.make_vec("CartPole-v1", 8), tmp_path)
    obs, _ = env.reset(seed=0)
    for _ in range(500):
        obs, *_ = env.step((obs @ [0.05, 0.2, 3, 1] > 0).astype(int))
    env.close()

    config = BCConfig().rl_module(model_config={"fcnet_hiddens": [32]}).debugging(seed=0)
    bc = rlrecord.replay(config.training(train_batch_size_per_learner=500, lr=0.02), tmp_path).build_algo()
    for _ in range(60):
        bc.train()
    student = bc.get_module()
    bc.stop()

    env = gym.make("CartPole-v1")
    obs, _ = env.reset(seed=100)
    for _ in range(300):
        logits = student.forward_inference({"obs": torch.from_numpy(obs[None])})["action_dist_inputs"]
        obs, _, has_fallen, _, _ = env.step(int(logits.argmax()))
        assert not has_fallen


def test_columns_and_footers_are_those_of_record(tmp_path, ray_cluster):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment("Pendulum-v1", normalize_actions=False).env_runners(num_env_runners=0)
    algo = rlrecord.record(config, tmp_path / "rllib").build_algo()
    algo.env_runner.sample(num_timesteps=5)
    algo.stop()
    play(rlrecord.record_env(gym.make("Pendulum-v1"), tmp_path / "env"), 5).close()

    ours, theirs = (pq.read_schema(next((tmp_path / name).rglob("*.parquet"))) for name in ("env", "rllib"))
    # RLlib's ids are text.
    assert {field.name for field in set(ours) - set(theirs)} == {"eps_id", "reset_seed", "has_reset_seed"}
    assert ours.names[:11] == theirs.names[:11]
    ours, theirs = (rlrecord.open(tmp_path / name).metadata["policies"]["default_policy"] for name in ("env", "rllib"))
    assert ours == theirs | {"action_distribution": None}


def test_stable_baselines_workers_make_one_run_and_need_no_close(tmp_path):
    pytest.importorskip("stable_baselines3")
    program = """
import sys, numpy as np, rlrecord
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv
folder = sys.argv[1]
wrap = lambda env: rlrecord.record_env(env, f"{folder}/steps")
options = {"vec_env_cls": SubprocVecEnv, "monitor_dir": f"{folder}/monitor"}
envs = make_vec_env("CartPole-v1", 2, wrapper_class=wrap, **options)
try:
    rlrecord.record_env(envs, folder)
except rlrecord.ConfigError as error:
    print(error)
envs.reset()
for _ in range(50):
    envs.step(np.array([0, 1]))
"""
    result = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0 and "Wrap each" in result.stdout, result.stderr
    data = rlrecord.open(tmp_path / "steps")
    assert data.runs.steps.tolist() == [100]
    logged = pd.concat(pd.read_csv(file, skiprows=1) for file in (tmp_path / "monitor").iterdir())
    assert sorted(data.filter(complete=True).summary()["return"]) == sorted(logged.r)


def test_tensors_are_copied_as_arrays(tmp_path):
    import torch

    env = rlrecord.record_env(gym.make_vec("Pendulum-v1", 2), tmp_path)
    env.reset()
    actions = torch.tensor([[0.5], [-1.0]])
    env.attach(value=torch.tensor([1.0, 2.0], requires_grad=True))
    env.env.unwrapped.step = lambda given, step=env.env.unwrapped.step: step(given.numpy())
    env.step(actions)
    actions.zero_()
    env.close()
    steps = rlrecord.open(tmp_path).to_numpy()
    assert steps["actions"].tolist() == [[0.5], [-1.0]] and steps["value"].tolist() == [1, 2]


def test_replay_names_the_part_of_a_space_that_it_cannot_rebuild(tmp_path):
    from ray.rllib.algorithms.bc import BCConfig

    env = rlrecord.record_env(gym.make("minigrid:MiniGrid-Empty-5x5-v0"), tmp_path)
    env.reset(seed=0), env.step(0), env.close()
    with pytest.raises(rlrecord.ConfigError, match=r"has 'obs\.mission' in a kind of space that cannot be rebuilt"):
        rlrecord.replay(BCConfig(), tmp_path)
