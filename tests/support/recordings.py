"""Tiny configs for recording, and the check of a recording against its envs' own log."""

import numpy as np
import tree
from ray.rllib.algorithms.ppo import PPOConfig

import rlrecord
from tests.support.logging_envs import key_of, read_log


def tiny(stack, env, log=None, *, config=None, steps=20, runners=0, envs=1, model=None, **env_config):
    """A config, by default PPO's, that samples `steps` env steps an iteration on the `"old"` or `"new"` stack."""
    config = config or PPOConfig().training(train_batch_size=steps, minibatch_size=steps, num_epochs=1)
    is_new = stack == "new"
    config.api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
    config.environment(env, env_config=env_config | ({"log": str(log)} if log else {}), disable_env_checking=True)
    config.env_runners(num_env_runners=runners, num_envs_per_env_runner=envs)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=steps)
    model = {"fcnet_hiddens": [4], **(model or {})}
    return config.rl_module(model_config=model) if is_new else config.training(model=model)


def sampled(result):
    """The env steps that an algorithm has sampled for training, by RLlib's count."""
    return int(result["num_env_steps_sampled_lifetime"])


def steps_of(data):
    """Each row of a dataset as a dict, with the first leaf of a nested observation standing for it."""
    data = data if isinstance(data, rlrecord.Dataset) else rlrecord.open(data)
    columns = data.to_numpy()
    for name in ("obs", "new_obs"):
        columns[name] = tree.flatten(columns[name])[0][:, :3]
    flat = {name: value for name, value in columns.items() if isinstance(value, np.ndarray)}
    return [{name: value[row] for name, value in flat.items()} for row in range(len(data))]


def assert_true_to_log(data, log, *, missing=0, ignore=()):
    """Each row is a step that an env logged, no step is there twice, and at most `missing` are not there."""
    steps, logged = steps_of(data), read_log(log)
    keys = [key_of(step["obs"]) for step in steps]
    assert steps
    assert len(set(keys)) == len(keys)
    episodes, trajectories = {}, {}
    for key, step in zip(keys, steps, strict=True):
        for name, expected in logged[key].items():
            found = step[name].tolist() if isinstance(step[name], np.ndarray | np.generic) else step[name]
            if name not in ignore:
                assert found == (str(expected) if name == "agent_id" else expected), (name, found, logged[key])
        assert step["agent_id"] is not None
        assert episodes.setdefault((step["writer_id"], step["eps_id"]), key[0]) == key[0]
        trajectories.setdefault((key[0], key[2]), []).append(step["t"])
    assert len(set(episodes.values())) == len(episodes)
    assert all(t == list(range(len(t))) for t in trajectories.values())
    assert len(logged) - len(steps) <= missing
    return steps
