"""`prefill`: load a dataset into an off-policy algorithm's replay buffer, on either API stack."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.cql import CQL
from ray.rllib.algorithms.dqn import DQN

from rlrecord.dataset.dataset import Dataset
from rlrecord.dataset.sampling.mix import Mix
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.replaying.checks import listed
from rlrecord.replaying.policies import check_pools_are_used
from rlrecord.replaying.portions import Portion
from rlrecord.replaying.source import PolicyNames, ReplaySource
from rlrecord.rllib.prefilling.checks import check_transitions
from rlrecord.rllib.prefilling.episodes import env_times
from rlrecord.rllib.prefilling.new_stack import EpisodeBufferFill
from rlrecord.rllib.prefilling.old_stack import RowBufferFill
from rlrecord.rllib.ray_check import check_ray
from rlrecord.storage.listing import Paths

_LEARNING_STARTS = "num_steps_sampled_before_learning_starts"
#: Under this name a config keeps that setting as the user gave it, since a restored algorithm's buffer is empty again.
_AS_GIVEN = "rlrecord_learning_starts"
#: Marks an algorithm that was prefilled since it was built or restored.
_IS_PREFILLED = "rlrecord_is_prefilled"


@dataclass(frozen=True)
class Prefill:
    """What `prefill` loaded.

    Attributes:
        steps: The steps that went into the buffer.
        by_policy: The same for each of the algorithm's policies that got any.
        left_out: The dataset's steps of those policies that did not, which a warning explains.
        learning_starts: The algorithm's `num_steps_sampled_before_learning_starts` from now on.

    Example:
        >>> rlrecord.Prefill(steps=5, by_policy={"default_policy": 5}, left_out=0, learning_starts=995).steps
        5
    """

    steps: int
    by_policy: dict[Id, int]
    left_out: int
    learning_starts: int


def prefill(
    algorithm: Algorithm,
    data: Paths | Dataset,
    *,
    policies: PolicyNames | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Prefill:
    """Put recorded steps into the replay buffer of a built DQN or SAC, in the form in which it samples its own.

    They count towards `num_steps_sampled_before_learning_starts`. If they exceed the capacity, the newest are loaded.

    Args:
        algorithm: Of either API stack, for one agent or several, and without recurrent state.
        data: A folder, a file, a glob or an fsspec URL, a list of those, or a `Dataset`, which may be filtered.
        policies: For a policy of the algorithm, the recorded one or ones whose steps it gets, as for `replay`.
        storage_options: Options for the URL's file system.

    Returns:
        A `Prefill`, which says how many steps were loaded.

    Raises:
        ConfigError: The algorithm has no replay buffer, or the data does not fit it. Nothing has changed then.

    Example:
        >>> from ray.rllib.algorithms.dqn import DQNConfig
        >>> config = DQNConfig().environment("CartPole-v1")
        >>> first = rlrecord.record(config.copy(), "runs/dqn").build_algo()
        >>> _ = first.env_runner.sample(num_timesteps=100)
        >>> first.stop()
        >>> second = config.build_algo()
        >>> rlrecord.prefill(second, "runs/dqn")
        Prefill(steps=100, by_policy={'default_policy': 100}, left_out=0, learning_starts=900)
        >>> second.stop()
    """
    _check_algorithm(algorithm)
    if isinstance(data, Mix):
        raise ConfigError(
            "Expected paths or a Dataset, found a Mix, whose weights a replay buffer would not draw by. Prefill from "
            "each dataset in turn, with as many steps of each as it should weigh."
        )
    config, is_new_stack = algorithm.config, algorithm.config.enable_env_runner_and_connector_v2
    check_ray("new replay" if is_new_stack else "old replay")
    (portion,) = ReplaySource.of(data, storage_options=storage_options, policies=policies).portions()
    scans = _steps_by_policy(config, portion)
    for scan in scans.values():
        check_transitions(scan)
    fill = EpisodeBufferFill(algorithm, portion.scan, scans) if is_new_stack else RowBufferFill(algorithm, scans)

    by_policy: Counter[Id] = Counter()
    for stretch in (stretch for episode in fill.newest.episodes for stretch in episode):
        by_policy[stretch.module_id] += stretch.rows
    steps = by_policy.total()
    if not steps:
        raise ConfigError(
            f"Expected transitions, but no step of {portion.scan.name} has the observation that followed it. Record "
            "with the column 'new_obs'."
        )
    left_out = sum(scan.rows for scan in scans.values()) - steps
    _warn_of_losses(fill, steps, left_out, is_new_stack)

    learning_starts = getattr(config, _LEARNING_STARTS)
    if not hasattr(algorithm, _IS_PREFILLED):
        learning_starts = vars(config).setdefault(_AS_GIVEN, learning_starts)
    if unfilled := [policy_id for policy_id in _trained_policies(config) if policy_id not in by_policy]:
        _warn(
            f"{portion.scan.name} has no steps for the policy {listed(unfilled)}, so {_LEARNING_STARTS} stays "
            f"{learning_starts:,}. To give it another policy's, use prefill(..., policies={{{unfilled[0]!r}: ...}})."
        )
    else:
        env_steps = sum(len(env_times(episode)) for episode in fill.newest.episodes)
        learning_starts = max(0, learning_starts - (steps if config.count_steps_by == "agent_steps" else env_steps))
    fill.commit()
    setattr(algorithm, _IS_PREFILLED, True)
    # RLlib's count of sampled steps stays true, since exploration schedules and Tune's stop conditions go by it.
    vars(config)[_LEARNING_STARTS] = learning_starts
    return Prefill(steps, dict(by_policy), left_out, learning_starts)


def _check_algorithm(algorithm: Any) -> None:
    name = type(algorithm).__name__
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"Expected a built algorithm, such as DQNConfig()....build_algo(), found {name}.")
    if not isinstance(algorithm, DQN) or isinstance(algorithm, CQL) or algorithm.local_replay_buffer is None:
        raise ConfigError(
            f"Expected an algorithm that learns from a replay buffer, such as DQN or SAC, but this {name} does not. "
            "Train an offline one with rlrecord.replay, and start PPO from its weights with rlrecord.warm_start."
        )


def _steps_by_policy(config: Any, portion: Portion) -> dict[Id, Scan]:
    """The steps for each of the config's policies that has any. It warns of recorded policies that none takes."""
    check_pools_are_used(portion.pools, config.policies)
    wanted = [policy_id for policy_id in config.policies if portion.steps_of(policy_id).rows]
    scans = portion.match([*wanted, *portion.pools] or config.policies)
    if not all(scan.rows for scan in scans.values()):
        raise ConfigError(f"Expected steps to load, found none in {portion.scan.name}. Check the dataset's filters.")
    used = {policy_id for scan in scans.values() for policy_id in scan.policies}
    if not portion.pools and (unused := [policy_id for policy_id in portion.scan.policies if policy_id not in used]):
        _warn(
            f"The steps of {listed(unused)} are not loaded, since the algorithm has only {listed(config.policies)}. "
            "Say whose they are with prefill(..., policies=...), or filter them out."
        )
    return scans


def _trained_policies(config: Any) -> list[Id]:
    trained = config.policies_to_train
    return list(config.policies if trained is None or callable(trained) else trained)


def _warn_of_losses(fill: EpisodeBufferFill | RowBufferFill, steps: int, left_out: int, is_new_stack: bool) -> None:
    capacity = f"{fill.capacity:,} {'env steps' if is_new_stack else 'steps of each policy'}"
    remedy = "Raise replay_buffer_config['capacity']"
    if fill.newest.overflows:
        _warn(
            f"The replay buffer holds {capacity}, so only the {steps:,} steps that were written last are loaded, and "
            f"the {left_out:,} others are not. {remedy}, or choose the steps with a filter."
        )
    elif left_out:
        _warn(
            f"{left_out:,} steps are not loaded, because the dataset lacks the observation that followed them, or "
            "earlier steps that connectors need. Record 'new_obs', and load whole episodes."
        )
    if fill.pushes_out:
        _warn(f"The replay buffer holds {capacity}, so the oldest that it had already make room for these. {remedy}.")


def _warn(message: str) -> None:
    warnings.warn(message, RLRecordWarning, stacklevel=4)
