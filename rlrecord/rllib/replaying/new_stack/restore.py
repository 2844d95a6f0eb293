"""Gives an offline algorithm of the new API stack what RLlib expects its env runners to do.

It has no env runners for training. So RLlib's `get_module` finds no module, `restore_from_path` fails when it sends
them the weights, and nothing restores the statistics of the env-to-module connectors.
"""

import functools
import pickle
from collections.abc import Mapping
from typing import Any

from pyarrow import fs

from rlrecord import ray_compat
from rlrecord.common.hooks import around, before
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.rllib.replaying.new_stack import fitted_config
from rlrecord.rllib.replaying.new_stack.pipeline import FittedConnectors, FrozenConnector
from rlrecord.rllib.replaying.runners import tell_runners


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
    """An `on_algorithm_init` callback that makes `restore_from_path` and `get_module` work, and `stop` tidy up.

    It also adds the validation loss to each result.
    """
    if not hasattr(algorithm.offline_data, "adopt_states"):
        return  # The config was given another input since.
    around(algorithm, "step", lambda step: step() | algorithm.offline_data.validate())
    if algorithm.env_runner_group is None:
        around(algorithm, "restore_from_path", functools.partial(_restore, algorithm))
        algorithm.get_module = functools.partial(_learners_module, algorithm)
        before(algorithm, "cleanup", algorithm.offline_data.close)


def _restore(algorithm: Any, restore: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    algorithm.env_runner_group = _NoRunners(algorithm.eval_env_runner_group)
    try:
        restore(path, *args, **kwargs)
    finally:
        algorithm.env_runner_group = None
    # The weights belong with the statistics that they were trained on, and the dataset may have grown since.
    if fitted_config.fitted_in(algorithm.config).states and kwargs.get("component") is None:
        states = _saved_states(algorithm, str(path), kwargs.get("filesystem"))
        if algorithm.offline_data.adopt_states(states) and algorithm.eval_env_runner_group is not None:
            _send_states(algorithm)
            # A runner that Ray restarts is built from the config as it was at first.
            before(algorithm, "evaluate", lambda *_, **__: _send_states(algorithm))


def _saved_states(algorithm: Any, path: str, filesystem: Any) -> Mapping[int, Any]:
    """The statistics in a checkpoint's config, if that has any."""
    if filesystem is None:
        filesystem, path = fs.FileSystem.from_uri(path)
    with filesystem.open_input_stream(f"{path}/{algorithm.CLASS_AND_CTOR_ARGS_FILE_NAME}") as file:
        (settings, *_), _ = pickle.load(file)["ctor_args_and_kwargs"]
    fitted = settings.get(ray_compat.CONNECTOR_SETTINGS[0])
    return fitted.states if isinstance(fitted, FittedConnectors) else {}


def _send_states(algorithm: Any) -> None:
    states = [state for _, state in sorted(fitted_config.fitted_in(algorithm.config).states.items())]
    tell_runners(algorithm.eval_env_runner_group, functools.partial(_set_states, states), algorithm.config)


def _set_states(states: list[Any], runner: Any) -> None:
    frozen = [c for c in ray_compat.env_to_module_connectors(runner) if isinstance(c, FrozenConnector)]
    for connector, state in zip(frozen, states, strict=True):
        connector.state = state


def _learners_module(algorithm: Any, module_id: Id = DEFAULT_POLICY) -> Any:
    """A local learner's own module, or a copy with a remote one's current weights. None if there is no such module."""
    if algorithm.config.num_learners:
        modules = algorithm.offline_data.module_spec.build()
        modules.set_state(algorithm.learner_group.get_weights())
    else:
        modules = ray_compat.local_learner(algorithm).module
    return modules[module_id].unwrapped() if module_id in modules else None
