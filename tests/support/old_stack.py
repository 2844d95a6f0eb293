"""Small configs of the old API stack, and scripted datasets to feed them."""

import numpy as np
import tree
from gymnasium import spaces

import rlrecord
from rlrecord.spaces.documents import space_to_json

OBSERVATIONS = spaces.Box(-1, 1, (3,), np.float32)
CHOICES = spaces.Discrete(2)


def old_stack(config_class, *, batch=64, model=None, **training):
    return (
        config_class()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .env_runners(num_env_runners=0, rollout_fragment_length=batch)
        .training(train_batch_size=batch, model={"fcnet_hiddens": [16], **(model or {})}, **training)
        .reporting(
            min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0, min_train_timesteps_per_iteration=0
        )
        .debugging(seed=0, log_sys_usage=False)
    )


def teacher(obs):
    return (obs[:, 0] > 0).astype(np.int64)


def scripted(lengths, *, size=3, seed=0, act=teacher, **others):
    """Episodes end to end that all terminate. `rewards` counts the steps from 0, and so names each."""
    lengths = np.asarray(lengths)
    steps = int(lengths.sum())
    t = np.concatenate([np.arange(length) for length in lengths])
    obs = np.random.default_rng(seed).uniform(-1, 1, (steps + 1, size)).astype(np.float32)
    return {
        "obs": obs[:-1],
        "new_obs": obs[1:],
        "actions": act(obs[:-1]),
        "rewards": np.arange(steps, dtype=np.float32),
        "terminateds": t == np.repeat(lengths - 1, lengths),
        "truncateds": np.zeros(steps, bool),
        "eps_id": np.repeat(2**60 + np.arange(len(lengths)), lengths),
        "t": t,
        **others,
    }


def store(path, columns, *, spaces=(OBSERVATIONS, CHOICES), transforms=None, fragment=50, options=None, **context):
    """Write in batches of `fragment` steps, which cut episodes. The first is iteration 1."""
    described = {"transforms": transforms or {}}
    if spaces:
        described |= dict(zip(("observation_space", "action_space"), map(space_to_json, spaces), strict=True))
    with rlrecord.Writer(path, **(options or {})) as writer:
        writer.describe(policies={context.get("policy_id", "default_policy"): described})
        for start in range(0, len(tree.flatten(columns)[0]), fragment):
            rows = tree.map_structure(lambda values, start=start: values[start : start + fragment], columns)
            writer.write(rows, iteration=start // fragment + 1, **context)
    return str(path)


def without(columns, *keys):
    return {key: value for key, value in columns.items() if key not in keys}


def greedy(algorithm, obs, policy_id="default_policy"):
    return algorithm.get_policy(policy_id).compute_actions(obs, explore=False)[0]
