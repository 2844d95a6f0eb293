"""The module that env-to-module connectors get while they run over recorded steps, before anything is trained.

It is built from the same spec as the learners', so it gives the same answers wherever weights do not matter.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.replaying.policies import SpacePair
from rlrecord.rllib.replaying.new_stack import specs
from rlrecord.rllib.replaying.new_stack.connector import encodable_space


@dataclass(frozen=True, eq=False)
class UntrainedModule:
    """Builds the module when it is first needed, and pickles without it.

    Attributes:
        spec: Of the one module, or of them all in a multi-agent config.
        is_shaken: Whether noise is added to every weight, since some begin with the same value in every new module.
    """

    spec: Any
    is_shaken: bool = False

    @classmethod
    def of(cls, config: Any, connected: Mapping[Id, SpacePair]) -> "UntrainedModule":
        """For a config whose own connectors give each module these spaces."""
        given = {}
        for module_id, (observations, actions) in connected.items():
            is_default = specs.is_default_module(specs.module_spec(config, module_id))
            given[module_id] = (encodable_space(observations) if is_default else observations, actions)
        # RLlib changes the config's own spec when it is asked for this one.
        spec = config.copy(copy_frozen=False).get_multi_rl_module_spec(spaces=given, inference_only=False)
        return cls(spec if config.is_multi_agent else spec.rl_module_specs[DEFAULT_POLICY])

    def __getstate__(self) -> dict[str, Any]:
        return {"spec": self.spec, "is_shaken": self.is_shaken}

    @cached_property
    def built(self) -> Any:
        # The learners' first weights for a seed must not depend on whether this module was built before them.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            module = self.spec.build()
            for one in module.values() if hasattr(self.spec, "rl_module_specs") else [module]:
                if self.is_shaken and isinstance(one, torch.nn.Module):
                    for weights in filter(torch.is_floating_point, one.state_dict().values()):
                        weights.add_(torch.rand_like(weights))
        return module
