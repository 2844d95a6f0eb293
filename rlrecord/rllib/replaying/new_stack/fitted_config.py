"""Puts fitted connectors into the config of an algorithm that is being built, and takes them out again.

RLlib has frozen that config by then, but has not yet made its evaluation runners or its learners from it.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rlrecord import ray_compat
from rlrecord.format.batch import Id
from rlrecord.replaying.policies import SpacePair, first_known
from rlrecord.rllib.replaying.new_stack.masking import MaskingConnectors
from rlrecord.rllib.replaying.new_stack.pipeline import FittedConnectors
from rlrecord.rllib.replaying.policy_specs import policy_spec

_INBOUND, _OUTBOUND = ray_compat.CONNECTOR_SETTINGS


def evaluation_setting(config: Any, name: str) -> Any:
    """A setting as evaluation runners have it, or else as the config has."""
    overrides = config.evaluation_config or {}
    value = getattr(overrides, name) if isinstance(overrides, AlgorithmConfig) else overrides.get(name)
    return getattr(config, name) if value is None else value


def fitted_in(config: Any) -> FittedConnectors:
    """The env-to-module connectors that evaluation uses. They have statistics if the config is a checkpoint's."""
    factory = evaluation_setting(config, _INBOUND)
    if isinstance(factory, FittedConnectors):
        return FittedConnectors(factory.factory, config.is_multi_agent, factory.states)
    return FittedConnectors(factory, config.is_multi_agent)


def users_outbound_connectors(config: Any) -> Any:
    """What makes the user's own module-to-env connectors in evaluation, or None."""
    factory = evaluation_setting(config, _OUTBOUND)
    return factory.factory if isinstance(factory, MaskingConnectors) else factory


def install(config: Any, fitted: FittedConnectors) -> None:
    """Make all runners use these connectors. Where nothing was added to the user's, the config keeps naming those."""
    _set(config, _INBOUND, fitted if fitted.states or fitted.adapted or fitted.masked_agents else fitted.factory)
    if fitted.masked_agents and not isinstance(factory := evaluation_setting(config, _OUTBOUND), MaskingConnectors):
        _set(config, _OUTBOUND, MaskingConnectors(factory))


def keep_history(config: Any, steps: float) -> None:
    """Have a runner keep this much of an episode when it cuts one, or its connectors would see zeros there."""
    if evaluation_setting(config, "episode_lookback_horizon") < steps < math.inf:
        _set(config, "episode_lookback_horizon", int(steps))


def set_module_spaces(config: Any, by_module: Mapping[Id, SpacePair]) -> None:
    """Give each policy's spec the spaces that it lacks. Without env runners RLlib has no other way to learn them."""
    specs = {module_id: policy_spec(config, module_id) for module_id in config.policies}
    for module_id, pair in by_module.items():
        spec = specs[module_id]
        spec.observation_space, spec.action_space = first_known(SpacePair.of(spec), pair)
    vars(config)["policies"] = specs


def forget_fitting(config: Any) -> None:
    """Leave only the user's own connectors in a config that came from a built algorithm."""
    for name in (_INBOUND, _OUTBOUND):
        if isinstance(factory := evaluation_setting(config, name), FittedConnectors | MaskingConnectors):
            _set(config, name, factory.factory)


def _set(config: Any, name: str, value: Any) -> None:
    """Change a setting for training and for evaluation. `evaluation_config` may be shared with the user's config."""
    vars(config)[name] = value
    overrides = config.evaluation_config
    if isinstance(overrides, AlgorithmConfig):
        vars(config)["evaluation_config"] = overrides = copy.copy(overrides)
        vars(overrides)[name] = value
    elif overrides and name in overrides:
        vars(config)["evaluation_config"] = {**overrides, name: value}
