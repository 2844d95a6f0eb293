"""What the viewer shows of RLlib's own recordings, against what RLlib worked out for the same steps."""

import numpy as np
import pytest

import rlrecord
from tests.support.viewing import Viewer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


def sampled(path, algorithm_name, env, stack):
    from ray.tune.registry import get_trainable_cls

    from tests.support.algorithms import built

    is_new = stack == "new"
    config = (
        get_trainable_cls(algorithm_name)
        .get_default_config()
        .api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
        .environment(env)
        .env_runners(num_env_runners=0, rollout_fragment_length="auto", batch_mode="complete_episodes")
        .training(gamma=0.9)
        .debugging(seed=0)
    )
    if algorithm_name == "PPO":
        config.training(train_batch_size=40, minibatch_size=40)
    elif not is_new:
        config.training(replay_buffer_config={"type": "MultiAgentPrioritizedReplayBuffer"})
    with built(rlrecord.record(config, path)) as algorithm:
        algorithm.env_runner.sample()
    return Viewer(path), rlrecord.open(path).episode(0)


def test_probabilities_and_returns_are_ppos_own(tmp_path):
    viewer, steps = sampled(tmp_path, "PPO", "CartPole-v1", "old")
    (action,), value = viewer.of_episode("/0/steps/0")["actions"], viewer.lane["value"]
    chosen = [probs[place] for probs, place in zip(action["probs"], action["chosen"], strict=True)]
    assert chosen == pytest.approx(np.exp(steps["action_logp"]), rel=1e-4)
    assert np.array_equal(np.float32(value["estimates"]), steps["vf_preds"])
    assert value["returns"] == pytest.approx(steps["value_targets"], rel=1e-4) and not value["is_partial"]


@pytest.mark.parametrize(("algorithm", "stack"), [("PPO", "new"), ("PPO", "old"), ("SAC", "new"), ("SAC", "old")])
def test_the_density_of_each_torque_is_the_policys(tmp_path, algorithm, stack):
    viewer, steps = sampled(tmp_path, algorithm, "Pendulum-v1", stack)
    (described,), (action,) = viewer.lane["actions"], viewer.of_episode("/0/steps/0")["actions"]
    assert (described["low"], described["high"], viewer.lane["end"]) == (-2, 2, "truncated")
    torque, drawn = np.array(action["values"]), steps["actions"][:, 0].astype(float)
    assert torque == pytest.approx(np.clip(2 * drawn, -2, 2), abs=1e-6)
    if algorithm == "PPO":
        x, mean, std, stretch = 2 * drawn, action["mean"], action["std"], 2
    else:
        x, mean, std, stretch = np.arctanh(drawn), action["inner_mean"], action["inner_std"], 1 / (1 - drawn**2)
    density = np.exp(-(((x - mean) / std) ** 2) / 2) / np.sqrt(2 * np.pi) / std
    assert np.log(density * stretch) == pytest.approx(steps["action_logp"], abs=0.02)
