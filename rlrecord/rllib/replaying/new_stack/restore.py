"""Lets an offline algorithm of the new API stack be restored from a checkpoint.

It has no env runners for training, and RLlib's `restore_from_path` fails when it sends them the weights.
"""

import functools
from typing import Any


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


def allow_restoring(*, algorithm: Any, **_: Any) -> None:
    """An `on_algorithm_init` callback that makes `restore_from_path` work without env runners for training."""
    if algorithm.env_runner_group is None:
        algorithm.restore_from_path = functools.partial(_restore, algorithm, algorithm.restore_from_path)


def _restore(algorithm: Any, restore: Any, *args: Any, **kwargs: Any) -> None:
    algorithm.env_runner_group = _NoRunners(algorithm.eval_env_runner_group)
    try:
        restore(*args, **kwargs)
    finally:
        algorithm.env_runner_group = None
