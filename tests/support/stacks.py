"""The same small offline algorithm on either API stack, and what its learner gets."""

import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig

from tests.support.old_stack import old_stack
from tests.support.students import next_batch, small
from tests.support.teacher import Lesson

both_stacks = pytest.mark.parametrize("stack", ["new", "old"])


class Roomy(Lesson):
    """Its observations have room for numbers that tell a test where a step is from."""

    observation_space = spaces.Box(-1000, 1000, (2,), np.float32)


def offline(stack, make=BCConfig, batch=40, model=None, **training):
    if stack == "new":
        return small(make(), batch=batch, **(model or {})).training(**training)
    config = old_stack(make, batch=batch, model=model, **training)
    if hasattr(config, "q_model_config"):
        config.training(q_model_config={"fcnet_hiddens": [8]}, policy_model_config={"fcnet_hiddens": [8]})
    return config


def is_new(algorithm):
    return algorithm.config.enable_env_runner_and_connector_v2


def train_batch(algorithm, policy_id="default_policy"):
    """What a policy would train on next."""
    if is_new(algorithm):
        return next_batch(algorithm, policy_id)
    batch = algorithm.env_runner.input_reader.next()
    return dict(getattr(batch, "policy_batches", {policy_id: batch})[policy_id])


def logits_of(algorithm, obs, policy_id="default_policy"):
    obs = torch.as_tensor(obs, dtype=torch.float32)
    with torch.no_grad():
        if is_new(algorithm):
            return algorithm.get_module(policy_id).forward_inference({"obs": obs})["action_dist_inputs"].numpy()
        return algorithm.get_policy(policy_id).model({"obs": obs})[0].numpy()


def surprise(algorithm, steps, policy_id="default_policy"):
    """Minus the log-probability of each of the discrete actions."""
    logits = logits_of(algorithm, steps["obs"], policy_id).astype(np.float64)
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), steps["actions"]]


def weights_of(algorithm):
    weights = algorithm.learner_group.get_weights() if is_new(algorithm) else algorithm.get_weights()
    return np.concatenate([np.ravel(leaf) for leaf in tree.flatten(weights)])
