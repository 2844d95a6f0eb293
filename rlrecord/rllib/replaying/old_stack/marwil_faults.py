"""Mends two faults of the old API stack's BC and MARWIL, in the one algorithm or policy that replays."""

import functools
from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.marwil.marwil_torch_policy import MARWILTorchPolicy
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.execution.train_ops import multi_gpu_train_one_step, train_one_step
from ray.rllib.policy.torch_mixins import ValueNetworkMixin
from ray.rllib.utils.metrics import NUM_AGENT_STEPS_SAMPLED, NUM_ENV_STEPS_SAMPLED

from rlrecord import ray_compat
from rlrecord.common.hooks import before
from rlrecord.errors import ConfigError

_MARK = "rlrecord_trains_several_policies"


def bootstrap_truncation(policy: Any) -> None:
    """Give MARWIL a real value function for what follows a truncation. RLlib gives it one that always answers 0."""
    if isinstance(policy, MARWILTorchPolicy) and policy.config["beta"]:
        ValueNetworkMixin.__init__(policy, {"use_gae": True})


def several_policy_callbacks(users_class: Callable[[], Any]) -> Any:
    """The user's callbacks, which also give the algorithm a training step that takes several policies."""

    def replace_training_step(*, algorithm: Any, **_: Any) -> None:
        ray_compat.replace_old_stack_training_step(algorithm, functools.partial(_training_step, algorithm))

    callbacks = users_class()
    before(callbacks, "on_algorithm_init", replace_training_step)
    setattr(callbacks, _MARK, True)
    return callbacks


def check_policy_count(worker: Any) -> None:
    policies = len(worker.policy_map)
    if would_fail(worker.config, policies) and not worker.config.in_evaluation and not hasattr(worker.callbacks, _MARK):
        raise ConfigError(
            f"Expected one policy, which is all that RLlib's BC and MARWIL can train on the old API stack; found "
            f"{policies}. Call rlrecord.replay(config) last, which makes them train several."
        )


def would_fail(config: Any, policies: int) -> bool:
    """Whether RLlib's own training step would fail on a batch of so many policies."""
    return isinstance(config, MARWILConfig) and policies > 1 and not ray_compat.marwil_takes_several_policies()


def _training_step(algorithm: Any) -> Any:
    """MARWIL's training step, without the call that fails on a `MultiAgentBatch`."""
    workers, counters = algorithm.env_runner_group, ray_compat.step_counters(algorithm)
    batch = synchronous_parallel_sample(worker_set=workers)
    counters[NUM_AGENT_STEPS_SAMPLED] += batch.agent_steps()
    counters[NUM_ENV_STEPS_SAMPLED] += batch.env_steps()
    train = train_one_step if algorithm.config.simple_optimizer else multi_gpu_train_one_step
    results = train(algorithm, batch)
    progress = {"timestep": counters[NUM_AGENT_STEPS_SAMPLED]}
    workers.sync_weights(policies=list(results), global_vars=progress)
    algorithm.env_runner.set_global_vars(progress)
    return results
