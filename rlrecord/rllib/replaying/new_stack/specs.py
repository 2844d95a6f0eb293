"""What a config says of each of its modules: its agents, its class and its spaces."""

from collections.abc import Collection
from typing import Any, cast

from rlrecord import ray_compat
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying.policies import SpacePair, first_known
from rlrecord.rllib.replaying.new_stack.needs import RLLIB_ALGORITHMS
from rlrecord.rllib.replaying.policy_specs import policy_spec


def agents_of(config: Any, module_id: Id, module_scan: Scan, agents: Collection[Id]) -> list[Id]:
    """Which of these agents use a module. The dataset is asked first, and then the config's mapping."""
    recorded = [agent for agent in agents if str(agent) in map(str, module_scan.agents)]
    return recorded + [agent for agent in agents if agent not in recorded and _mapped_to(config, agent) == module_id]


def _mapped_to(config: Any, agent: Id) -> Id | None:
    try:
        return cast(Id, config.policy_mapping_fn(agent, None))
    except (AttributeError, TypeError, ConfigError):
        return None  # It needs an episode, or does not know the agent. The dataset's spaces stand in.


def is_default_module(spec: Any) -> bool:
    """Whether a module's spec, which may be None, names no class but RLlib's."""
    classes = [getattr(spec, name, None) for name in ("module_class", "catalog_class")]
    return all(cls is None or cls.__module__.startswith(RLLIB_ALGORITHMS) for cls in classes)


def module_spec(config: Any, module_id: Id) -> Any:
    spec = ray_compat.users_module_spec(config)
    by_module = getattr(spec, "rl_module_specs", spec)
    return by_module.get(module_id) if isinstance(by_module, dict) else by_module


def spec_spaces(config: Any, module_id: Id) -> SpacePair:
    """The spaces that the user gave in the module's spec, or else in its policy's."""
    specs = (module_spec(config, module_id), policy_spec(config, module_id))
    return first_known(*(SpacePair.of(spec) for spec in specs if spec is not None))
