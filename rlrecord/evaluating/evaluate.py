"""`evaluate`: a policy's likelihood of recorded actions, and its return as importance sampling estimates it."""

import heapq
import math
import numbers
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

from rlrecord.common.arguments import whole_number
from rlrecord.common.arrays import Array
from rlrecord.common.text import count
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.returns import checked_gamma
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.evaluating.choosing import ChosenEpisodes, LoggingPolicy, scans_by_logger
from rlrecord.evaluating.estimators import ESTIMATORS, EpisodeSums, JudgedSteps, bootstrap, sum_episode
from rlrecord.evaluating.judging import Judge
from rlrecord.evaluating.policies import FunctionPolicy, JudgedPolicy
from rlrecord.evaluating.report import Estimate, Evaluation
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.storage.listing import Paths

ActionUnits = Literal["env", "normalized"]

#: There is a warning if the effective episodes are fewer than this many, or than this share of all.
_LEAST_EFFECTIVE, _LEAST_EFFECTIVE_SHARE = 10, 0.05
#: And if the mean weight is further from 1 than this, and than this many standard errors.
_WEIGHT_TOLERANCE, _WEIGHT_ERRORS = 0.02, 4


def evaluate(
    policy: Any,
    data: "Dataset | Paths",
    gamma: float = 1.0,
    *,
    estimators: str | Iterable[str] = ESTIMATORS,
    greedy: bool = False,
    policy_id: Id | None = None,
    policy_units: ActionUnits | None = None,
    data_units: ActionUnits | None = None,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Evaluation:
    """Judge a policy on recorded episodes, without playing it.

    Args:
        policy: An RLlib `Algorithm` of either API stack, an `RLModule`, or a function `logp(obs, actions)`. That is
            called once for each trajectory, with arrays of `[steps, ...]` in the order of the steps and nested as the
            spaces are: the env's own observations, and the actions in the env's units, before any clipping. It returns
            each action's log-probability, or its log density in those units, as an array of `[steps]`.
        data: A `Dataset` or its path. All of its agents are judged together, and their rewards summed. Those that a
            filter leaves out count as part of the env.
        gamma: The discount.
        estimators: Any of `"is"`, `"wis"` and `"pdis"`: ordinary, weighted and per-decision importance sampling. With
            `()` only the log-likelihood is computed, which needs no `action_logp`, no rewards and no episode's end.
        greedy: Judge an RLlib policy's likeliest discrete actions, as with `explore=False`, and not its distribution.
            DQN has no distribution, and is always judged so.
        policy_id: Which of a multi-agent algorithm's policies to judge. By default each recorded policy's namesake.
        policy_units: `"env"` or `"normalized"`: the units that a function or a bare module acts in.
        data_units: The same for the actions of files that do not say, such as converted ones.
        confidence, resamples, seed: The share of the resamples that an interval holds, their number, and their seed.

    Returns:
        An `Evaluation`, with `log_likelihood`, `effective_episodes`, and the return under `estimates`.

    Raises:
        ConfigError: The data has no complete episode, lacks `action_logp`, was logged without exploration, or does not
            fit the policy.

    Example:
        A coin chose between two levers, of which the second pays 1. The judged policy pulls that 9 times in 10.

        >>> pulled = np.arange(100) % 2
        >>> with rlrecord.Writer("runs/levers") as writer:
        ...     steps = {"obs": np.zeros(100), "actions": pulled, "action_logp": np.log(np.full(100, 0.5))}
        ...     writer.write(steps | {"rewards": pulled, "terminateds": np.full(100, True)})
        >>> report = rlrecord.evaluate(lambda obs, actions: np.log([0.1, 0.9])[actions], rlrecord.open("runs/levers"))
        >>> round(report.estimates["wis"].value, 3), round(report.effective_episodes)
        (0.9, 61)
    """
    gamma, names = checked_gamma(gamma), _checked_estimators(estimators)
    if not isinstance(confidence, numbers.Real) or not 0 < float(confidence) < 1:
        raise ConfigError(f"confidence is {confidence!r}; expected a share between 0 and 1, such as 0.95.")
    resamples, seed = whole_number("resamples", resamples, 100), whole_number("seed", seed, 0)
    policy_for = _policy_maker(policy, greedy, policy_id, _is_normalized("policy_units", policy_units))
    judge_of = partial(
        Judge,
        policy_for=policy_for,
        gamma=gamma if names else None,
        data_is_normalized=_is_normalized("data_units", data_units),
    )
    scan = _checked_scan(data)
    judges = {logger: judge_of(its_scan) for logger, its_scan in scans_by_logger(scan).items()}
    chosen = ChosenEpisodes(scan, bool(names))
    table = _judge_episodes(chosen, judges)
    caveats = [*(caveat for judge in judges.values() for caveat in judge.conclude()), *chosen.caveats()]
    found = bootstrap(table, bool(names), confidence, resamples, seed)
    caveats += _weight_caveats(found, len(table)) if names else []
    caveats = list(dict.fromkeys(caveats))
    for caveat in caveats:
        warnings.warn(caveat, RLRecordWarning, stacklevel=2)
    sums = EpisodeSums(*table.T)
    return Evaluation(
        log_likelihood=found["log_likelihood"],
        estimates={name: found[name] for name in names},
        effective_episodes=found.get("effective_episodes"),
        mean_weight=found.get("mean_weight"),
        logged_return=found.get("logged_return"),
        episodes=len(table),
        steps=int(sums.steps.sum()),
        left_out=len(chosen.sizes) - len(table),
        truncated=chosen.truncated,
        impossible_steps=int(sums.impossible_steps.sum()),
        agents=chosen.agents,
        gamma=gamma,
        confidence=float(confidence),
        caveats=caveats,
    )


def _judge_episodes(chosen: ChosenEpisodes, judges: dict[LoggingPolicy, Judge]) -> Array:
    """A row of `EpisodeSums` for each used episode."""
    index = chosen.index
    written_at = index.fragments.written_at[index.last]

    def judged(logger: LoggingPolicy) -> Iterator[tuple[int, int, JudgedSteps]]:
        judge, is_its = judges[logger], np.array([LoggingPolicy.of(actor) == logger for actor in index.actors])
        for number, trajectory in zip(np.flatnonzero(is_its[index.actor]), judge.trajectories(), strict=True):
            if chosen.is_used[number]:
                yield written_at[number], chosen.episode[number], judge(trajectory)

    table = np.zeros((len(chosen.sizes), len(EpisodeSums._fields)))
    waiting: dict[int, list[JudgedSteps]] = {}
    for run in dict.fromkeys(logger.run for logger in judges):
        # Each policy has its own files. They are read abreast, so that few trajectories wait for their fellows.
        streams = [judged(logger) for logger in judges if logger.run == run]
        for _, episode, steps in heapq.merge(*streams, key=operator.itemgetter(0)):
            waiting.setdefault(episode, []).append(steps)
            if len(waiting[episode]) == chosen.sizes[episode]:
                table[episode] = sum_episode(waiting.pop(episode))
    return table[chosen.sizes > 0]


def _weight_caveats(found: dict[str, Estimate], episodes: int) -> list[str]:
    effective, mean = found["effective_episodes"].value, found["mean_weight"].value
    if round(effective, 2) < max(_LEAST_EFFECTIVE, _LEAST_EFFECTIVE_SHARE * episodes):
        return [
            f"Few episodes carry the weight: {count(episodes, 'episode')} count as {effective:.3g} effective ones, so "
            "the estimates and their intervals may be far off. Use more episodes or shorter ones, logged by a "
            "policy that is more like this one."
        ]
    standard_error = max(mean, 1) * math.sqrt(max(1 / effective - 1 / episodes, 0))
    if abs(mean - 1) > max(_WEIGHT_TOLERANCE, _WEIGHT_ERRORS * standard_error) or math.isinf(mean):
        return [
            f"The episodes' weights average {mean:.3g} where 1 is expected, so the estimates may be biased. The policy "
            "may take actions that the logging one never or rarely took, the episodes may have been chosen by how they "
            "went, or the probabilities of either may be wrong or in other units."
        ]
    return []


def _policy_maker(
    policy: Any, greedy: bool, policy_id: Id | None, is_normalized: bool | None
) -> Callable[[Scan], JudgedPolicy]:
    if not isinstance(greedy, bool):
        raise ConfigError(f"greedy is {greedy!r}; expected True or False.")
    if any(cls.__module__.startswith("ray.rllib.") for cls in type(policy).__mro__):
        from rlrecord.rllib.evaluating.policies import RLlibPolicies

        return RLlibPolicies(policy, greedy, policy_id, is_normalized)
    if not callable(policy) or isinstance(policy, type):
        raise ConfigError(
            f"policy is a {type(policy).__name__}; expected a built Algorithm, an RLModule or a function "
            "logp(obs, actions)."
        )
    if greedy or policy_id is not None:
        raise ConfigError("greedy and policy_id are for RLlib's policies. A function is judged by what it returns.")
    return partial(FunctionPolicy, policy, bool(is_normalized))


def _checked_scan(data: Any) -> Scan:
    if not isinstance(data, Dataset | str | os.PathLike | list | tuple):
        raise ConfigError(
            f"data is a {type(data).__name__}; expected a Dataset or a path. To judge on several datasets, join them "
            "with rlrecord.open([a, b])."
        )
    scan = scan_of(data)
    if not scan.has_rows:
        raise ConfigError(f"Expected steps to judge, found none in {scan.name}. Check the dataset's filters.")
    checks.check_in_order(scan, "evaluate")
    return scan


def _checked_estimators(estimators: Any) -> list[str]:
    names = list(estimators) if isinstance(estimators, Iterable) and not isinstance(estimators, str) else [estimators]
    if any(name not in ESTIMATORS for name in names):
        raise ConfigError(f"estimators is {estimators!r}; expected any of {checks.listed(ESTIMATORS)}, or () for none.")
    return names


def _is_normalized(name: str, units: Any) -> bool | None:
    if units not in (None, "env", "normalized"):
        raise ConfigError(f"{name} is {units!r}; expected 'env' or 'normalized'.")
    return None if units is None else bool(units == "normalized")
