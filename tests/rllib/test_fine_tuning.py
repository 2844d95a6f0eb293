"""A recording lets DQN and PPO solve a task that they do not solve alone. The task is that of docs/fine-tuning.md."""

import re

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig

import rlrecord
from tests.support.algorithms import built
from tools.local_ray import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]
MODEL = {"fcnet_hiddens": [32]}


@pytest.fixture
def lock(tmp_path, monkeypatch):
    """The page's env and its code, with its recording in `runs/lock`."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/fine-tuning.md").read_text(), re.DOTALL)[1], names)
    return names["Lock"], names["CODE"]


@pytest.mark.parametrize("is_prefilled", [True, False])
def test_dqn_opens_the_lock_only_with_the_recording(lock, is_prefilled):
    env, _ = lock
    config = DQNConfig().environment(env).rl_module(model_config=MODEL | {"head_fcnet_hiddens": []}).debugging(seed=0)
    config.training(lr=0.01, gamma=0.9, target_network_update_freq=10, num_steps_sampled_before_learning_starts=10)
    config.reporting(min_sample_timesteps_per_iteration=200, min_time_s_per_iteration=0)
    with built(config) as dqn:
        dqn.local_replay_buffer.rng = np.random.default_rng(0)
        if is_prefilled:
            rlrecord.prefill(dqn, "runs/lock")
        assert dqn.train()["learners"]
        (episode,) = dqn.env_runner.sample(num_episodes=1, explore=False)
    assert episode.get_return() == is_prefilled


def test_ppo_begins_as_the_clone_and_then_beats_it(lock):
    env, code = lock

    def probabilities(module):
        logits = module.forward_inference({"obs": torch.eye(len(code) + 1)})["action_dist_inputs"]
        return logits.detach().softmax(1).numpy()

    def chance_to_open(module):
        return probabilities(module)[range(len(code)), code].prod()

    config = BCConfig().rl_module(model_config=MODEL).training(lr=0.03, train_batch_size_per_learner=256)
    with built(rlrecord.replay(config.debugging(seed=0), "runs/lock")) as bc:
        for _ in range(30):
            bc.train()
        config = PPOConfig().environment(env).env_runners(num_env_runners=2).rl_module(model_config=MODEL)
        config.training(lr=0.003, train_batch_size_per_learner=1000, num_epochs=3).debugging(seed=0)
        with built(rlrecord.record(config.evaluation(evaluation_interval=99), "runs/ppo")) as ppo:
            assert chance_to_open(ppo.get_module()) < 0.01
            rlrecord.warm_start(ppo, bc)
            clone, learner = bc.get_module(), ppo.learner_group._learner.module["default_policy"]
            groups = ppo.env_runner_group, ppo.eval_env_runner_group
            found = [one for group in groups for one in group.foreach_env_runner(lambda r: probabilities(r.module))]
            assert len(found) == 4
            np.testing.assert_allclose([probabilities(learner), *found], [probabilities(clone)] * 5, atol=1e-6)
            for _ in range(5):
                ppo.train()
            assert chance_to_open(learner) > chance_to_open(clone) + 0.2

    first = rlrecord.open("runs/ppo").filter(iteration=1)
    np.testing.assert_allclose(first.action_probs(), probabilities(clone)[first.to_numpy("t")["t"]], atol=1e-5)
    returns = first.filter(complete=True).summary()["return"]
    assert chance_to_open(clone) > 0.3
    assert returns.mean() == pytest.approx(chance_to_open(clone), abs=3 * 0.5 / len(returns) ** 0.5)
