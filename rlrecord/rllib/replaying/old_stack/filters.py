"""`observation_filter` under replay: the dataset's statistics, fixed, and the same on every worker.

RLlib filters only what its sampler sees. Left alone, a policy would learn from raw observations, and be evaluated on
ones that are scaled by whatever each evaluation worker has seen so far.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tree
from ray.rllib.connectors.agent.synced_filter import SyncedFilterAgentConnector

from rlrecord import ray_compat
from rlrecord.common.arrays import Array
from rlrecord.common.hooks import before
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.rllib.replaying.runners import tell_runners

#: Statistics that claim to rest on so many observations do not move when more are added. Unlike a switch on the
#: connector, the count goes wherever RLlib takes the filter: into checkpoints, and to workers that it restarts.
_FIXED_COUNT = 1e30
#: Under this name a worker has the `DatasetFilter` of each policy that it feeds.
_FILTERS = "rlrecord_filters"
#: Marks the callbacks that share the statistics, and the function that makes them.
SHARES_FILTERS = "rlrecord_shares_filters"


def filter_of(policy: Any) -> Any:
    """The filter that the policy acts through, or None. Restoring a policy replaces it."""
    connectors = policy.agent_connectors[SyncedFilterAgentConnector] if policy.agent_connectors else []
    return connectors[0].filter if connectors else None


class DatasetFilter:
    """Puts a dataset's observations through a policy's own filter.

    Args:
        observations: Gives all the observations to train on in batches, as the filter takes them. Each batch comes
            with how many times each of its rows counts, which in a mix is not 1.
    """

    def __init__(self, worker: Any, policy_id: Id, observations: Callable[[], Iterable[tuple[Any, float]]]) -> None:
        self._worker, self._policy_id, self._observations = worker, policy_id, observations
        if not worker.config.in_evaluation:
            vars(worker).setdefault(_FILTERS, {})[policy_id] = self

    def __call__(self, observations: Any) -> Any:
        if not self._worker.config.in_evaluation:
            return self.fixed()(observations, update=False)
        # The statistics must be those of training, whose input may be another dataset, or an env.
        synced = filter_of(self._worker.policy_map[self._policy_id])
        if not all(statistics.n for statistics in tree.flatten(synced.running_stats)):
            raise ConfigError(
                "Expected the statistics of observation_filter from training, but this evaluation worker has none. "
                "Set evaluation_num_env_runners=1, since RLlib sends them only to remote workers."
            )
        return synced(observations, update=False)

    def fixed(self) -> Any:
        """The filter, with statistics that stay: those that it was restored with, or else the dataset's."""
        workers_filter = self._worker.filters[self._policy_id] = filter_of(self._worker.policy_map[self._policy_id])
        statistics = tree.flatten(workers_filter.running_stats)
        if not all(leaf.n >= _FIXED_COUNT for leaf in statistics):
            is_restored = all(leaf.n > 1 for leaf in statistics)
            moments = [(leaf.mean, leaf.var) for leaf in statistics] if is_restored else _moments(self._observations())
            for leaf, (mean, variance) in zip(statistics, moments, strict=True):
                ray_compat.set_running_statistics(leaf, _FIXED_COUNT, mean, variance)
        return workers_filter


def _moments(batches: Iterable[tuple[Any, float]]) -> list[tuple[Array, Array]]:
    """The mean and the variance of each leaf. A component that never varies gets the variance 1.

    RLlib would divide it by almost 0, so that any other value in the env would swamp the model.
    """
    count, origins, sums, squares = 0.0, [], [], []
    for batch, weight in batches:
        leaves = tree.flatten(batch)
        if not count:  # Offsets from the first row keep the sums exact for a constant, and precise for a large mean.
            origins = [np.asarray(rows[0], np.float64) for rows in leaves]
            sums, squares = ([np.zeros_like(origin) for origin in origins] for _ in range(2))
        count += weight * len(leaves[0])
        for rows, origin, total, square in zip(leaves, origins, sums, squares, strict=True):
            offsets = rows - origin
            total += weight * offsets.sum(axis=0)
            square += weight * np.square(offsets).sum(axis=0)
    variances = [(square - total**2 / count) / max(count - 1, 1) for total, square in zip(sums, squares, strict=True)]
    return [
        (origin + total / count, np.where(variance > 0, variance, 1.0))
        for origin, total, variance in zip(origins, sums, variances, strict=True)
    ]


def filter_sharing_callbacks(users_class: Callable[[], Any]) -> Any:
    """The user's callbacks, which also give every worker the local worker's statistics.

    RLlib's own synchronisation leaves out the local evaluation worker, and every worker after a restore.
    """
    callbacks = users_class()
    for method in ("on_algorithm_init", "on_checkpoint_loaded"):
        before(callbacks, method, functools.partial(_share, ("env_runner_group", "eval_env_runner_group")))
    # The training workers may be busy meanwhile, with evaluation_parallel_to_training.
    before(callbacks, "on_evaluate_start", functools.partial(_share, ("eval_env_runner_group",)))
    setattr(callbacks, SHARES_FILTERS, True)
    return callbacks


def _share(group_names: Iterable[str], *, algorithm: Any, **_: Any) -> None:
    filters = getattr(algorithm.env_runner, _FILTERS, {})
    shared = {policy_id: dataset_filter.fixed().as_serializable() for policy_id, dataset_filter in filters.items()}
    for name in group_names:
        if shared and (group := getattr(algorithm, name, None)) is not None:
            tell_runners(group, functools.partial(_adopt, shared), algorithm.config)


def _adopt(shared: dict[Id, Any], worker: Any) -> None:
    for policy_id, statistics in shared.items():
        if policy_id in worker.policy_map and (workers_filter := filter_of(worker.policy_map[policy_id])) is not None:
            workers_filter.sync(statistics)
            worker.filters[policy_id] = workers_filter
