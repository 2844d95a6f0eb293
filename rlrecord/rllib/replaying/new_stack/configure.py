"""Sets what a config of RLlib's new API stack needs in order to train from a dataset."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

from gymnasium import spaces
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils import force_list

from rlrecord import ray_compat
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.replaying.checks import dataset_spaces, match_policies, require_spaces
from rlrecord.replaying.source import SOURCE_ATTRIBUTE, ReplaySource
from rlrecord.rllib import checkpointed
from rlrecord.rllib.replaying.new_stack.connector import encodable_space
from rlrecord.rllib.replaying.new_stack.needs import check_offline
from rlrecord.rllib.replaying.new_stack.offline_data import SPACES_KEY

#: An observation space and an action space, of which either may be unknown.
Spaces = tuple[Any, Any]
_UNKNOWN: Spaces = (None, None)


def replay_new_stack(config: Any, source: ReplaySource) -> None:
    """Whether the dataset fits the config is left to `ReplayData`, which judges the config as it is built."""
    check_offline(config)
    scan = source.open()
    given, is_by_agent = _given_spaces(config)
    if not config.is_multi_agent and (is_by_agent or (len(scan.policies) > 1 and _may_be_by_agent(given, scan))):
        _adopt_policies(config, scan)
    if config.is_multi_agent:
        by_module = _multi_agent_spaces(config, scan, given)
    else:
        by_module = {DEFAULT_POLICY: _single_agent_spaces(config, scan, given, is_by_agent)}
    _set_module_spaces(config, by_module)

    iterations = config.dataset_num_iters_per_learner or 1
    if config.num_learners and not ray_compat.learner_batches_itself():
        # With one iteration, older versions of Ray send remote learners a batch from the driver, not a stream.
        iterations = max(iterations, 2)
    # RLlib takes a config for an offline one only if its input is text.
    config.offline_data(
        input_=str(source), offline_data_class=checkpointed.ReplayData, dataset_num_iters_per_learner=iterations
    )
    config.input_config = {**config.input_config, SOURCE_ATTRIBUTE: source, SPACES_KEY: by_module}
    if checkpointed.allow_restoring not in (callbacks := force_list(config.callbacks_on_algorithm_init)):
        config.callbacks_on_algorithm_init = [*callbacks, checkpointed.allow_restoring]
    if isinstance(config, CQLConfig) and config.lr == CQLConfig().lr:
        config.lr = None  # CQL's default is for the old stack, and fails its own validation on this one.
    ray_compat.mark_offline(config)


def _given_spaces(config: Any) -> tuple[Spaces, bool]:
    """The config's spaces or else its env's, and whether they are from an env that has them by agent."""
    given = (config.observation_space, config.action_space)
    if config.env is None or all(space is not None for space in given):
        return given, False
    env = ray_compat.env_creator(config)(EnvContext(config.env_config, worker_index=0, num_workers=0))
    try:
        inner = getattr(env, "unwrapped", env)
        if isinstance(inner, MultiAgentEnv):
            agents = inner.possible_agents or inner.agents
            getters = (inner.get_observation_space, inner.get_action_space)
            observations, actions = (spaces.Dict({agent: get(agent) for agent in agents}) for get in getters)
            return _first_known(given, (observations, actions)), True
        return _first_known(given, (env.observation_space, env.action_space)), False
    finally:
        env.close()


def _adopt_policies(config: Any, scan: Scan) -> None:
    """The dataset's policies, and each agent with the one that it had."""
    policy_of = {agent: policy for policy in scan.policies for agent in scan.narrow(policies=[policy]).agents}
    if scan.policies and scan.policies != [DEFAULT_POLICY]:
        mapping = functools.partial(checkpointed.recorded_policy, policy_of, scan.policies)
        config.multi_agent(policies={policy: PolicySpec() for policy in scan.policies}, policy_mapping_fn=mapping)


def _single_agent_spaces(config: Any, scan: Scan, given: Spaces, is_by_agent: bool) -> Spaces:
    if is_by_agent:
        given = _of_agent(given, next(iter(given[0].spaces)))
    found = _first_known(given, _own_spaces(config, DEFAULT_POLICY))
    if any(space is None for space in found):
        found = _first_known(found, require_spaces(match_policies(scan, [DEFAULT_POLICY])[DEFAULT_POLICY]))
    config.environment(observation_space=found[0], action_space=found[1])
    return found


def _multi_agent_spaces(config: Any, scan: Scan, given: Spaces) -> dict[Id, Spaces]:
    by_module: dict[Id, Spaces] = {}
    by_agent: dict[Id, Spaces] = {}
    for module_id in config.policies:
        own = scan.narrow(policies=[module_id])
        agents = list(_agents_of(config, module_id, own, given))
        from_env = _of_agent(given, agents[0]) if agents else _UNKNOWN
        # Unless actions are a Dict, the config's spaces cannot be by agent: they are those of all agents.
        shared = _UNKNOWN if isinstance(given[1], spaces.Dict) else given
        by_module[module_id] = _first_known(from_env, _own_spaces(config, module_id), shared, dataset_spaces(own))
        if all(space is not None for space in by_module[module_id]):
            by_agent |= dict.fromkeys(agents or own.agents or [module_id], by_module[module_id])
    observations, actions = (spaces.Dict({agent: pair[i] for agent, pair in by_agent.items()}) for i in (0, 1))
    observations, actions = _first_known(given, (observations, actions))
    config.environment(observation_space=observations, action_space=actions)
    return by_module


def _agents_of(config: Any, module_id: Id, own: Scan, given: Spaces) -> Iterator[Id]:
    """Which agents of spaces that are given by agent use a module. The dataset is asked first."""
    if not isinstance(given[1], spaces.Dict):
        return
    agents = list(given[1].spaces)
    recorded = [agent for agent in agents if str(agent) in map(str, own.agents)]
    yield from recorded
    for agent in agents:
        if agent not in recorded and _mapped_to(config, agent) == module_id:
            yield agent


def _mapped_to(config: Any, agent: Id) -> Id | None:
    try:
        module_id: Id = config.policy_mapping_fn(agent, None)
    except (AttributeError, TypeError, ConfigError):
        return None  # It needs an episode, or does not know the agent. The dataset's spaces stand in.
    return module_id


def _set_module_spaces(config: Any, by_module: dict[Id, Spaces]) -> None:
    """Without env runners RLlib has no other way to learn them."""
    has_connector = ray_compat.users_env_to_module_connector(config) is not None
    is_left_to_rllib = has_connector and _has_evaluation_runners(config)
    # A user who changes observations does so in both places.
    is_left_to_user = has_connector and ray_compat.users_learner_connector(config) is not None
    policies, adapted = {}, []
    for module_id, (observations, actions) in by_module.items():
        policies[module_id] = spec = _policy_spec(config, module_id)
        if observations is None or is_left_to_rllib:
            continue
        is_adapted = not is_left_to_user and _is_rllibs_own(_module_spec(config, module_id))
        if is_adapted and (encodable := encodable_space(observations)) is not observations:
            adapted.append(observations)
            spec.observation_space = encodable
        if config.is_multi_agent:
            own = _first_known((spec.observation_space, spec.action_space), (observations, actions))
            spec.observation_space, spec.action_space = own
    config.policies = policies
    if adapted and not has_connector:
        connector = functools.partial(checkpointed.encodable_connector, adapted, config.is_multi_agent)
        config.env_runners(env_to_module_connector=connector)


def _is_rllibs_own(spec: Any) -> bool:
    classes = [getattr(spec, name, None) for name in ("module_class", "catalog_class")]
    return all(own is None or own.__module__.startswith("ray.rllib.algorithms.") for own in classes)


def _has_evaluation_runners(config: Any) -> bool:
    """RLlib asks them what the user's connectors make of an observation."""
    return bool(config.evaluation_interval or config.evaluation_num_env_runners)


def _policy_spec(config: Any, module_id: Id) -> Any:
    spec = config.policies[module_id] if isinstance(config.policies, dict) else None
    return copy.copy(spec) if isinstance(spec, PolicySpec) else PolicySpec(*(spec or ()))


def _module_spec(config: Any, module_id: Id) -> Any:
    spec = ray_compat.users_module_spec(config)
    by_module = getattr(spec, "rl_module_specs", spec)
    return by_module.get(module_id) if isinstance(by_module, dict) else by_module


def _own_spaces(config: Any, module_id: Id) -> Spaces:
    specs = (_module_spec(config, module_id), _policy_spec(config, module_id))
    return _first_known(*((spec.observation_space, spec.action_space) for spec in specs if spec is not None))


def _of_agent(by_agent: Spaces, agent: Id) -> Spaces:
    observations, actions = (space.spaces.get(agent) if isinstance(space, spaces.Dict) else None for space in by_agent)
    return observations, actions


def _first_known(*choices: Spaces) -> Spaces:
    observations, actions = (next((pair[i] for pair in choices if pair[i] is not None), None) for i in (0, 1))
    return observations, actions


def _may_be_by_agent(given: Spaces, scan: Scan) -> bool:
    """Whether the config has no spaces, or Dict spaces whose keys are the dataset's agents."""
    agents = {*map(str, scan.agents), *map(str, scan.policies)}
    return all(space is None or (isinstance(space, spaces.Dict) and {*map(str, space)} & agents) for space in given)
