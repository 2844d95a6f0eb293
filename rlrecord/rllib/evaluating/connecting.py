"""An algorithm of the new API stack as a judged policy: its module, behind copies of its env-to-module connectors."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord import ray_compat
from rlrecord.common.arrays import Array
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.replaying import checks
from rlrecord.replaying.policies import SpacePair, first_known
from rlrecord.replaying.scenes import Stretch
from rlrecord.replaying.steps import BatchColumns, row_count
from rlrecord.rllib.evaluating.modules import ModulePolicy, can_take, in_space
from rlrecord.rllib.replaying.new_stack import fitted_config, probing, specs
from rlrecord.rllib.replaying.new_stack.connector import EncodableBatch
from rlrecord.rllib.replaying.new_stack.masking import MASK_KEY
from rlrecord.rllib.replaying.new_stack.pipeline import FittedConnectors, flattens, unnested
from rlrecord.rllib.replaying.new_stack.rerun import Rerun
from rlrecord.rllib.replaying.new_stack.untrained import UntrainedModule
from rlrecord.spaces.forms import ValueForm


def current_modules(algorithm: Any) -> dict[Id, Any]:
    """An algorithm's modules with their newest weights. A local env runner has old ones if only others sample."""
    config = algorithm.config
    if not (config.num_env_runners or config.is_offline) and algorithm.env_runner is not None:
        module = algorithm.env_runner.module
        return dict(module.items()) if config.is_multi_agent else {DEFAULT_POLICY: module}
    modules = {}
    for module_id, weights in algorithm.learner_group.get_weights().items():
        if config.num_learners:
            modules[module_id] = copy.deepcopy(algorithm.get_module(module_id))
            modules[module_id].set_state(weights)
        else:
            modules[module_id] = copy.deepcopy(ray_compat.local_learner(algorithm).module[module_id].unwrapped())
    return modules


class ConnectedModulePolicy(ModulePolicy):
    """Gives a module what an evaluation runner would, with the connectors' statistics frozen as they are now."""

    def __init__(self, algorithm: Any, modules: Mapping[Id, Any], module_id: Id, greedy: bool, scan: Scan) -> None:
        config, module = algorithm.config, modules[module_id]
        self._module_id, self._scan, self._is_probed = module_id, scan, False
        pipeline = _live_pipeline(algorithm)
        env_spaces = _env_spaces(config, pipeline, scan)
        self._agents = _config_agents(config, module_id, env_spaces, scan)
        factory = fitted_config.evaluation_setting(config, ray_compat.CONNECTOR_SETTINGS[0])
        fitted = factory if isinstance(factory, FittedConnectors) else FittedConnectors(factory, config.is_multi_agent)
        self._masked_agents = fitted.masked_agents
        # Connectors that ask for the module get the trained one.
        for_connectors = UntrainedModule(SimpleNamespace(build=lambda: modules if config.is_multi_agent else module))
        rerun = Rerun(replace(fitted, masked_agents=()), env_spaces, list(modules), not greedy, for_connectors)
        self._rerun = rerun = probing.with_states(rerun, _statistics(rerun, pipeline))
        pair = rerun.spaces_of(next(iter(self._agents.values())))
        super().__init__(module, greedy, pair, bool(fitted_config.evaluation_setting(config, "normalize_actions")))
        only_flatten = all(flattens(one) or isinstance(one, EncodableBatch) for one in rerun.unconnected)
        is_taken = can_take(module.observation_space, pair.observation_space)
        self._needs_connectors = bool(rerun.unconnected) and not (only_flatten and is_taken)
        if self._needs_connectors:
            self.optional = ("rewards",) if rerun.is_plain else ("rewards", "infos")
        if fitted_config.users_outbound_connectors(config) is not None:
            self.caveats.append(
                "The config's module-to-env connectors are not run, so it is the module's own choice of actions that "
                "is judged. If they change that choice, pass a function logp(obs, actions) that does so too."
            )

    def logp(self, steps: BatchColumns, agent_id: Id | None, stored: ValueForm) -> Array:
        agent = self._agents[str(agent_id)]
        masks = steps["obs"][MASK_KEY] if agent in self._masked_agents else None
        wanted = self.spaces.observation_space if self._needs_connectors else self._module.observation_space
        inputs = {"obs": in_space(wanted, steps["obs"], stored.observation_space)}
        if self._needs_connectors:
            stretch = Stretch(self._module_id, agent, steps | inputs)
            if not self._is_probed:
                self._probe(stretch)
            inputs = self._rerun([stretch])[0].inputs
        return self._logp(inputs, steps["actions"], masks)

    def _probe(self, stretch: Stretch) -> None:
        """Raise unless the connectors can make a step's input of what one trajectory has."""
        rerun, self._is_probed = self._rerun, True
        stretch = stretch.part(0, probing.TRIAL_STEPS)
        if probing.looks_at_others(rerun, [stretch]):
            raise ConfigError(
                f"Expected connectors that look at one agent at a time, but {rerun.subject} look at several. Do their "
                "work in a wrapper of the env, and record that env."
            )
        if not rerun.is_plain:
            probing.check_repeatable(rerun, [stretch])
        stretch = stretch._replace(
            columns={"rewards": np.zeros(row_count(stretch.columns["actions"]))} | stretch.columns
        )
        if probing.reads_rewards(rerun, [stretch]):
            checks.check_columns(self._scan, {"rewards": rerun.subject})
            checks.check_one_step(self._scan, rerun.subject)


def _live_pipeline(algorithm: Any) -> Any:
    """The env-to-module connectors that hold an algorithm's statistics, if it has any."""
    if not algorithm.config.is_offline and algorithm.env_runner is not None:
        return ray_compat.env_to_module_pipeline(algorithm.env_runner)
    return getattr(algorithm, "env_to_module_connector", None)


def _env_spaces(config: Any, pipeline: Any, scan: Scan) -> SpacePair:
    """The env's spaces, which for a multi-agent config are Dicts by agent."""
    live = SpacePair() if pipeline is None else SpacePair(pipeline.input_observation_space, pipeline.input_action_space)
    pair = first_known(live, SpacePair.of(config))
    if not pair.is_complete:
        raise ConfigError("Expected the env's spaces in the algorithm or its config, found none. Pass its module.")
    if not config.is_multi_agent or isinstance(pair.action_space, spaces.Dict):
        return pair
    agents = Scan(scan.groups).agents or list(config.policies)  # The spaces are those of all agents.
    return SpacePair(*(spaces.Dict(dict.fromkeys(agents, space)) for space in pair))


def _config_agents(config: Any, module_id: Id, env_spaces: SpacePair, scan: Scan) -> dict[str, Id | None]:
    """The config's agent for each recorded one, by its id as text. One that it lacks gets the module's first."""
    recorded = list(map(str, [*scan.agents, None]))
    if not config.is_multi_agent:
        return dict.fromkeys(recorded)
    known = {str(agent): agent for agent in env_spaces.action_space.spaces}
    if not (agents := specs.agents_of(config, module_id, scan, list(known.values()))):
        raise ConfigError(
            f"Expected steps of the env's agents, {checks.listed(known)}, but {checks.subject_of(scan)} has none of "
            f"them, and the config maps none to {module_id!r}. Pass the module itself."
        )
    return {name: known.get(name, agents[0]) for name in recorded}


def _statistics(rerun: Rerun, pipeline: Any) -> dict[int, Any]:
    """By place, a copy of the present state of each connector that has one. Those that `replay` froze have none."""
    live = [] if pipeline is None else unnested(pipeline)
    states = {}
    for place in probing.stateful_places(rerun):
        kind = type(rerun.connectors[place])
        if not (alike := [connector for connector in live if type(connector) is kind]):
            raise ConfigError(
                f"Expected the algorithm to have statistics for its connector {kind.__name__}, but only its evaluation "
                "runners do. Give the connector to the config itself, not to its evaluation_config."
            )
        live.remove(alike[0])
        states[place] = copy.deepcopy(alike[0].get_state())
    return states
