"""A config's policies in one form, for both API stacks."""

import copy
from typing import Any

from ray.rllib.policy.policy import PolicySpec

from rlrecord.format.batch import Id


def policy_spec(config: Any, policy_id: Id) -> Any:
    """A new `PolicySpec` for a policy, which the config may hold as a spec, as a tuple or as a bare name."""
    spec = config.policies[policy_id] if isinstance(config.policies, dict) else None
    return copy.copy(spec) if isinstance(spec, PolicySpec) else PolicySpec(*(spec or ()))
