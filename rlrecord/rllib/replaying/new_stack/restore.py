"""Lets an offline algorithm of the new API stack be restored from a checkpoint.

It has no env runners for training, and RLlib's `restore_from_path` fails when it sends them the weights.
"""

import functools
from typing import Any

from ray.rllib.utils import force_list


def allow_restoring(config: Any) -> None:
    callbacks = force_list(config.callbacks_on_algorithm_init)
    if _wrap_restore not in callbacks:
        config.callbacks_on_algorithm_init = [*callbacks, _wrap_restore]


class _NoRunners:
    """Stands for the group of training runners, only while a checkpoint is read."""

    local_env_runner = None

    def __init__(self, evaluation_runners: Any) -> None:
        self._evaluation_runners = evaluation_runners

    def __bool__(self) -> bool:
        return False

    def num_remote_env_runners(self) -> int:
        return 0

    def sync_weights(self, **options: Any) -> None:
        if self._evaluation_runners is not None:
            self._evaluation_runners.sync_weights(**options)


def _wrap_restore(*, algorithm: Any, **ignored: Any) -> None:
    if algorithm.env_runner_group is None:
        algorithm.restore_from_path = functools.partial(_restore, algorithm, algorithm.restore_from_path)


def _restore(algorithm: Any, restore: Any, *args: Any, **kwargs: Any) -> None:
    algorithm.env_runner_group = _NoRunners(algorithm.eval_env_runner_group)
    try:
        restore(*args, **kwargs)
    finally:
        algorithm.env_runner_group = None
