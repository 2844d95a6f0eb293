"""Tiny offline algorithms of the new API stack, and how well they agree with a teacher."""

import numpy as np
import torch
import tree
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.bc.torch.default_bc_torch_rl_module import DefaultBCTorchRLModule
from ray.rllib.algorithms.marwil import MARWILConfig

from tests.support.teacher import SteeringLesson, play


def small(config, *, iterations=None, batch=128, **model):
    # With log_sys_usage, each `stop` waits for a thread that sleeps 0.7 s.
    config.training(train_batch_size_per_learner=batch).debugging(seed=0, log_sys_usage=False)
    config.reporting(min_time_s_per_iteration=0, min_train_timesteps_per_iteration=0)
    if "cql" in type(config).__module__ or "iql" in type(config).__module__:
        config.training(actor_lr=0.01, critic_lr=0.01)
    else:
        config.training(lr=0.01)
    config.offline_data(dataset_num_iters_per_learner=iterations)
    return config.rl_module(model_config={"fcnet_hiddens": [32], **model})


def recurrent_bc(**options):
    """Older versions of Ray have no recurrent BC module. MARWIL with beta 0 is the same algorithm."""
    has_state = "get_initial_state" in vars(DefaultBCTorchRLModule)
    config = BCConfig() if has_state else MARWILConfig().training(beta=0.0)
    return small(config, use_lstm=True, lstm_cell_size=16, max_seq_len=8, **options)


def module_of(algorithm, module_id="default_policy"):
    return algorithm.learner_group._learner.module[module_id]


def outputs(module, obs):
    """Of a recurrent module, `obs` is `[episodes, steps, ...]`."""
    batch = {"obs": tree.map_structure(lambda rows: torch.as_tensor(rows, dtype=torch.float32), obs)}
    if module.is_stateful():
        state = module.get_initial_state()
        batch["state_in"] = tree.map_structure(lambda one: torch.as_tensor(one).expand(len(obs), *one.shape), state)
    with torch.no_grad():
        return module.forward_inference(batch)["action_dist_inputs"].numpy()


def agreement(module, lesson, prepare=lambda obs: obs):
    """The share of the steps of new episodes in which the module's best action is the teacher's."""
    steps = play(lesson, 40, seed=99)
    obs = prepare(steps["obs"])
    if module.is_stateful():
        obs = obs.reshape(40, lesson.length, *obs.shape[1:])
    return np.mean(outputs(module, obs).argmax(axis=-1).reshape(-1) == steps["taught"])


def steering_error(module):
    """In the env's units. Always steering to the middle is off by 1.5."""
    steps = play(SteeringLesson, 20, seed=99)
    inputs = torch.as_tensor(outputs(module, steps["obs"]))
    actions = module.get_inference_action_dist_cls().from_logits(inputs).to_deterministic().sample().numpy()
    return np.abs(15 + 5 * actions - steps["taught"]).mean()


def trained_module(algorithm, module_id="default_policy"):
    """A copy, from learners that may be remote."""
    module = algorithm.offline_data.module_spec.build()
    module.set_state(algorithm.learner_group.get_weights())
    return module[module_id]


def next_batch(algorithm, module_id="default_policy"):
    """What a local learner would train on next."""
    (feed,) = algorithm.offline_data.sample(algorithm.config.train_batch_size_per_learner, return_iterator=True)
    return tree.map_structure(lambda tensor: tensor.numpy(), next(feed.iter_torch_batches())[module_id])
