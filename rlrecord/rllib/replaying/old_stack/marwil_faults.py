"""Mends two faults of the old API stack's BC and MARWIL, in the one algorithm or policy that replays."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.marwil.marwil_torch_policy import MARWILTorchPolicy
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.execution.train_ops import multi_gpu_train_one_step, train_one_step
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.policy.torch_mixins import ValueNetworkMixin
from ray.rllib.utils.metrics import NUM_AGENT_STEPS_SAMPLED, NUM_ENV_STEPS_SAMPLED

from rlrecord.common.hooks import around
from rlrecord.errors import ConfigError

_MARK = "rlrecord_trains_several_policies"


def bootstrap_truncation(policy: Any) -> None:
    """MARWIL asks its value function what follows a truncation, but is given one that always answers 0."""
    if isinstance(policy, MARWILTorchPolicy) and policy.config["beta"]:
        ValueNetworkMixin.__init__(policy, {"use_gae": True})


def allow_several_policies(config: Any) -> None:
    """Their training step calls `as_multi_agent(module_id=...)`, which a `MultiAgentBatch` does not take."""
    if not _would_fail(config, len(config.policies)):
        return
    users = config.callbacks_class

    def on_algorithm_init(original: Callable[..., None], /, *, algorithm: Any, **kwargs: Any) -> None:
        algorithm._training_step_old_api_stack = functools.partial(_training_step, algorithm)
        original(algorithm=algorithm, **kwargs)

    def make_callbacks() -> Any:
        callbacks = users()
        around(callbacks, "on_algorithm_init", on_algorithm_init)
        setattr(callbacks, _MARK, True)
        return callbacks

    config.callbacks_class = make_callbacks


def check_policy_count(worker: Any) -> None:
    policies = len(worker.policy_map)
    if (
        _would_fail(worker.config, policies)
        and not worker.config.in_evaluation
        and not hasattr(worker.callbacks, _MARK)
    ):
        raise ConfigError(
            f"Expected one policy, which is all that RLlib's BC and MARWIL can train on the old API stack; found "
            f"{policies}. Call rlrecord.replay(config) last, which makes them train several."
        )


def _would_fail(config: Any, policies: int) -> bool:
    return (
        isinstance(config, MARWILConfig)
        and policies > 1
        and "module_id" not in inspect.signature(MultiAgentBatch.as_multi_agent).parameters
    )


def _training_step(algorithm: Any) -> Any:
    workers, counters = algorithm.env_runner_group, algorithm._counters
    batch = synchronous_parallel_sample(worker_set=workers)
    counters[NUM_AGENT_STEPS_SAMPLED] += batch.agent_steps()
    counters[NUM_ENV_STEPS_SAMPLED] += batch.env_steps()
    train = train_one_step if algorithm.config.simple_optimizer else multi_gpu_train_one_step
    results = train(algorithm, batch)
    progress = {"timestep": counters[NUM_AGENT_STEPS_SAMPLED]}
    workers.sync_weights(policies=list(results), global_vars=progress)
    algorithm.env_runner.set_global_vars(progress)
    return results
