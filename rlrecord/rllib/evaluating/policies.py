"""Which of an algorithm's or a module's policies is judged on which recorded policy's steps."""

from functools import cached_property
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.core.rl_module.rl_module import RLModule

from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.evaluating.policies import JudgedPolicy
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.replaying.checks import listed
from rlrecord.rllib.evaluating.connecting import ConnectedModulePolicy, current_modules
from rlrecord.rllib.evaluating.modules import BareModulePolicy
from rlrecord.rllib.evaluating.old_stack import OldStackPolicy


class RLlibPolicies:
    """Makes a policy ready for each scan of one recorded policy. The arguments are those of `evaluate`."""

    def __init__(self, holder: Any, greedy: bool, policy_id: Id | None, is_normalized: bool | None) -> None:
        if not isinstance(holder, Algorithm | RLModule):
            raise ConfigError(
                f"policy is a {type(holder).__name__}; expected a built Algorithm, an RLModule or a function "
                "logp(obs, actions)."
            )
        self._algorithm = holder if isinstance(holder, Algorithm) else None
        self._holder, self._greedy, self._policy_id, self._is_normalized = holder, greedy, policy_id, is_normalized
        if self._algorithm is not None and is_normalized is not None:
            raise ConfigError(
                "An Algorithm acts in the units of its config's normalize_actions. Leave out policy_units."
            )
        if (framework := holder.config.framework_str if self._algorithm else holder.framework) != "torch":
            raise ConfigError(
                f"Expected a policy in torch, found the framework {framework!r}. Pass a function logp(obs, actions)."
            )

    def __call__(self, scan: Scan) -> JudgedPolicy:
        policy_id = self._id_for(scan)
        if self._algorithm is None:
            return BareModulePolicy(self._by_id[policy_id], self._greedy, self._is_normalized, scan)
        if self._algorithm.config.enable_rl_module_and_learner:
            return ConnectedModulePolicy(self._algorithm, self._by_id, policy_id, self._greedy, scan)
        return OldStackPolicy(self._algorithm.env_runner, policy_id, self._greedy, scan)

    @cached_property
    def _by_id(self) -> Any:
        """The modules, or the old API stack's policies."""
        if self._algorithm is None:
            return self._holder if isinstance(self._holder, MultiRLModule) else {DEFAULT_POLICY: self._holder}
        if self._algorithm.config.enable_rl_module_and_learner:
            return current_modules(self._algorithm)
        return self._algorithm.env_runner.policy_map

    def _id_for(self, scan: Scan) -> Id:
        by_name: dict[str, Id] = {str(policy_id): policy_id for policy_id in self._by_id.keys()}  # noqa: SIM118
        if self._policy_id is None and len(by_name) == 1:
            return next(iter(by_name.values()))
        wanted = scan.policies[0] if self._policy_id is None else self._policy_id
        if str(wanted) not in by_name:
            raise ConfigError(
                f"Expected a policy named {wanted!r} to judge on {scan.name}, found only {listed(by_name)}. Name one "
                "of them in policy_id=, or choose other steps with filter(policy_id=...)."
            )
        return by_name[str(wanted)]
