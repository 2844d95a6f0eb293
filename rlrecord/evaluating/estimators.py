"""Importance sampling: each episode as a few numbers, and the estimates and bootstrap intervals that follow from those.

A weight is a product of thousands of ratios, which no float holds. So a weighted sum is kept as a pair, `scale` and
`value`, that stands for `exp(scale) * value`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.evaluating.report import Estimate

ESTIMATORS = ("is", "wis", "pdis")
#: About how many episodes are drawn at a time, over all the resamples of a block.
_BLOCK_DRAWS = 2**16


class JudgedSteps(NamedTuple):
    """A number for each step of one trajectory. The last three are None if only the likelihood is wanted.

    Attributes:
        logp: The judged policy's log-probability of the action.
        log_ratios: That, less the logging policy's.
        rewards: Discounted to the trajectory's first step.
        env_t: When the action was taken, on the clock that all agents share. None if the data does not say.
    """

    logp: Array
    log_ratios: Array | None = None
    rewards: Array | None = None
    env_t: Array | None = None


class EpisodeSums(NamedTuple):
    """All that is kept of an episode. A field may also be an array, with that number of each of many episodes."""

    steps: Any
    impossible_steps: Any
    logp: Any
    log_weight: Any = 0.0
    logged_return: Any = 0.0
    per_decision_scale: Any = 0.0
    per_decision_value: Any = 0.0


def sum_episode(trajectories: Sequence[JudgedSteps]) -> EpisodeSums:
    """The sums of an episode, given each of its judged agents' steps."""
    logp = np.concatenate([steps.logp for steps in trajectories])
    likelihood = len(logp), np.count_nonzero(logp == -np.inf), logp.sum()
    if trajectories[0].log_ratios is None:
        return EpisodeSums(*likelihood)
    log_weights, rewards = _log_weights(trajectories), np.concatenate([steps.rewards for steps in trajectories])
    return EpisodeSums(*likelihood, log_weights[-1], rewards.sum(), *_weighted_sum(log_weights, rewards))


def _log_weights(trajectories: Sequence[JudgedSteps]) -> Array:
    """For each step, the sum of the log ratios of all the actions that its reward may depend on.

    Those are any agent's actions before its own agent's next step. An agent's last reward may depend on them all.
    """
    log_ratios = np.concatenate([steps.log_ratios for steps in trajectories])
    if len(trajectories) == 1:
        return np.cumsum(log_ratios)
    clocks = [steps.env_t for steps in trajectories if steps.env_t is not None]
    if len(clocks) < len(trajectories):
        return np.full(len(log_ratios), log_ratios.sum())
    acted_at, paid_by = np.concatenate(clocks), np.concatenate([np.append(clock[1:], np.inf) for clock in clocks])
    order = np.argsort(acted_at, kind="stable")
    # An agent that acts twice at one time still has its own action counted.
    actions_before = np.searchsorted(acted_at[order], np.maximum(paid_by, acted_at + 0.5))
    return np.asarray(np.cumsum(log_ratios[order])[actions_before - 1])


def bootstrap(table: Array, weighs: bool, confidence: float, resamples: int, seed: int) -> dict[str, Estimate]:
    """Each statistic with its percentile interval, from a table with a row of `EpisodeSums` for each episode."""
    rng, episodes, fields = np.random.default_rng(seed), len(table), np.ascontiguousarray(table.T)
    block = max(1, _BLOCK_DRAWS // episodes)
    draws = (rng.integers(episodes, size=(min(block, left), episodes)) for left in range(resamples, 0, -block))
    blocks = [_statistics(EpisodeSums(*fields.take(drawn, axis=1)), weighs) for drawn in draws]
    estimates = {}
    for name, value in _statistics(EpisodeSums(*fields), weighs).items():
        resampled = np.concatenate([of_block[name] for of_block in blocks])
        resampled = np.sort(resampled[~np.isnan(resampled)])  # Episodes that all weigh 0 have no weighted mean.
        low, high = -np.inf, np.inf
        if episodes > 1 and len(resampled):
            outside = math.floor((len(resampled) - 1) * (1 - confidence) / 2)
            low, high = resampled[outside], resampled[-1 - outside]
        estimates[name] = Estimate(float(value), low, high)
    return estimates


def _statistics(sums: EpisodeSums, weighs: bool) -> dict[str, Array]:
    """The statistics of the episodes that lie along the last axis."""
    statistics = {"log_likelihood": sums.logp.sum(axis=-1) / sums.steps.sum(axis=-1)}
    if not weighs:
        return statistics
    episodes, ones = sums.steps.shape[-1], np.ones(1)
    weight_scale, weight = _weighted_sum(sums.log_weight, ones)
    _, squared_weight = _weighted_sum(2 * sums.log_weight, ones)
    return_scale, weighted_return = _weighted_sum(sums.log_weight, sums.logged_return)
    decision_scale, per_decision = _weighted_sum(sums.per_decision_scale, sums.per_decision_value)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return statistics | {
            "is": _unscaled(return_scale, weighted_return / episodes),
            "wis": _unscaled(return_scale - weight_scale, weighted_return / weight),
            "pdis": _unscaled(decision_scale, per_decision / episodes),
            "effective_episodes": np.where(weight > 0, weight**2 / squared_weight, 0.0),
            "mean_weight": _unscaled(weight_scale, weight / episodes),
            "logged_return": sums.logged_return.mean(axis=-1),
        }


def _weighted_sum(log_weights: Array, values: Array) -> tuple[Array, Array]:
    """The sum of `exp(log_weights) * values` along the last axis, as a scale and a value."""
    log_weights = np.where(values == 0, -np.inf, log_weights)  # However much a 0 weighs, it must not hide the rest.
    scale = log_weights.max(axis=-1, keepdims=True)
    scale[scale == -np.inf] = 0
    return scale[..., 0], (np.exp(log_weights - scale) * values).sum(axis=-1)


def _unscaled(scale: Array, value: Array) -> Array:
    return np.where(value == 0, 0.0, np.exp(scale) * value)
