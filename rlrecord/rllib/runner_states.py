"""Reading and changing what a built algorithm's env runners hold, all of them and before they next sample."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from rlrecord import ray_compat
from rlrecord.rllib.replaying.new_stack.pipeline import unnested


def ask_runner(algorithm: Any, question: Callable[[Any], Any]) -> Any:
    """The answer of a runner that samples for training: a remote one, if there is any."""
    group = algorithm.env_runner_group
    remote = group.healthy_worker_ids()[:1]
    return group.foreach_env_runner(question, local_env_runner=not remote, remote_worker_ids=remote)[0]


def change_runners(algorithm: Any, change: Callable[[Any], None]) -> None:
    """Change every runner, those for evaluation too, and wait until that is done."""
    for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group):
        if group is not None:
            group.foreach_env_runner(change)


def connector_states(algorithm: Any) -> dict[int, Any]:
    """By its place in the env-to-module pipeline, the state of each connector that has one, such as statistics."""
    return dict(ask_runner(algorithm, _states_in))


def set_connector_states(algorithm: Any, states: Mapping[int, Any]) -> None:
    """Give states to the connectors of every runner, and to those into which RLlib merges the runners'."""
    if states:
        change_runners(algorithm, functools.partial(_set_in_runner, states))
        if (merged := getattr(algorithm, "env_to_module_connector", None)) is not None:
            _set_in(merged, states)


def _states_in(runner: Any) -> dict[int, Any]:
    states = enumerate(connector.get_state() for connector in unnested(ray_compat.env_to_module_pipeline(runner)))
    return {place: copy.deepcopy(state) for place, state in states if state}


def _set_in_runner(states: Mapping[int, Any], runner: Any) -> None:
    _set_in(ray_compat.env_to_module_pipeline(runner), states)


def _set_in(pipeline: Any, states: Mapping[int, Any]) -> None:
    connectors = unnested(pipeline)
    for place, state in states.items():
        connectors[place].set_state(copy.deepcopy(state))
