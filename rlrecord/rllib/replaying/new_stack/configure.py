"""Sets what a config of RLlib's new API stack needs in order to train from a dataset."""

import functools
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.utils import force_list

from rlrecord import ray_compat
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.replaying.policies import SpacePair, check_pools_are_used, dataset_spaces, first_known, require_spaces
from rlrecord.replaying.portions import Portion, all_steps_of, joined
from rlrecord.replaying.source import SOURCE_ATTRIBUTE, ReplaySource
from rlrecord.rllib import checkpointed
from rlrecord.rllib.replaying.adopting import adopt_policies, configured_spaces, dict_spaces_of
from rlrecord.rllib.replaying.new_stack.connector import encodable_space
from rlrecord.rllib.replaying.new_stack.fitted_config import forget_fitting
from rlrecord.rllib.replaying.new_stack.needs import check_offline
from rlrecord.rllib.replaying.new_stack.offline_data import SPACES_KEY
from rlrecord.rllib.replaying.new_stack.specs import agents_of, is_default_module, module_spec, spec_spaces
from rlrecord.rllib.replaying.policy_specs import policy_spec


def replay_new_stack(config: Any, source: ReplaySource) -> None:
    """Make the config train from `source`. `ReplayData` checks that the two fit, when the algorithm is built."""
    check_offline(config)
    forget_fitting(config)
    portions = source.portions()
    configured, is_by_agent = configured_spaces(config)
    adopt_policies(config, portions, configured, is_by_agent)
    check_pools_are_used(source.policies or {}, config.policies)
    if config.is_multi_agent:
        by_module = _multi_agent_spaces(config, portions, configured)
    else:
        by_module = {DEFAULT_POLICY: _single_agent_spaces(config, portions, configured, is_by_agent)}
    _set_module_spaces(config, by_module)

    iterations = config.dataset_num_iters_per_learner or 1
    if config.num_learners and not ray_compat.learner_batches_itself():
        # With one iteration, older versions of Ray send remote learners one finished batch, not a stream.
        iterations = max(iterations, 2)
    # RLlib takes a config for an offline one only if its input is text.
    config.offline_data(
        input_=str(source), offline_data_class=checkpointed.ReplayData, dataset_num_iters_per_learner=iterations
    )
    plain_spaces = {module_id: tuple(pair) for module_id, pair in by_module.items()}  # Checkpoints pickle them.
    config.input_config = {**config.input_config, SOURCE_ATTRIBUTE: source, SPACES_KEY: plain_spaces}
    if checkpointed.allow_restoring not in (callbacks := force_list(config.callbacks_on_algorithm_init)):
        config.callbacks_on_algorithm_init = [*callbacks, checkpointed.allow_restoring]
    if isinstance(config, CQLConfig) and config.lr == CQLConfig().lr:
        config.lr = None  # CQL's default is for the old stack, and fails its own validation on this one.
    ray_compat.mark_offline(config)


def _single_agent_spaces(
    config: Any, portions: Sequence[Portion], configured: SpacePair, is_by_agent: bool
) -> SpacePair:
    """Find the one module's spaces, and set them as the config's."""
    if is_by_agent:
        agents = list(configured.observation_space.spaces)
        recorded = set(map(str, all_steps_of(portions, DEFAULT_POLICY).agents))
        configured = _of_agent(configured, next((agent for agent in agents if str(agent) in recorded), agents[0]))
    pair = first_known(configured, spec_spaces(config, DEFAULT_POLICY))
    if not pair.is_complete:
        scans = [portion.match([DEFAULT_POLICY])[DEFAULT_POLICY] for portion in portions]
        pair = first_known(pair, require_spaces(joined(scans)))
    config.environment(**pair._asdict())
    return pair


def _multi_agent_spaces(config: Any, portions: Sequence[Portion], configured: SpacePair) -> dict[Id, SpacePair]:
    """Find each module's spaces, and give the config Dict spaces by agent if it has none."""
    by_module: dict[Id, SpacePair] = {}
    by_agent: dict[Id, SpacePair] = {}
    # Unless actions are a Dict, the config's spaces cannot be by agent: they are those of all agents.
    is_shared = not isinstance(configured.action_space, spaces.Dict)
    shared = configured if is_shared else SpacePair()
    for module_id in config.policies:
        module_scan = all_steps_of(portions, module_id)
        agents = [] if is_shared else agents_of(config, module_id, module_scan, configured.action_space.spaces)
        from_env = _of_agent(configured, agents[0]) if agents else SpacePair()
        pair = first_known(from_env, spec_spaces(config, module_id), shared, dataset_spaces(module_scan))
        by_module[module_id] = pair
        if pair.is_complete:
            by_agent |= dict.fromkeys(agents or module_scan.agents or [module_id], pair)
    # RLlib builds a multi-agent learner's connectors only from spaces by agent, so shared ones are spelt out.
    kept = SpacePair() if is_shared and by_agent else configured
    config.environment(**first_known(kept, dict_spaces_of(by_agent))._asdict())
    return by_module


def _set_module_spaces(config: Any, by_module: dict[Id, SpacePair]) -> None:
    """Put each module's spaces into its policy's spec. Without env runners RLlib has no other way to learn them."""
    if ray_compat.users_env_to_module_connector(config) is not None:
        return  # The spaces follow from the user's connectors, which `ModuleInputs` builds with the algorithm.
    specs, adapted = {module_id: policy_spec(config, module_id) for module_id in by_module}, []
    for module_id, pair in by_module.items():
        spec, observations = specs[module_id], pair.observation_space
        if observations is None:
            continue
        is_adapted = is_default_module(module_spec(config, module_id))
        if is_adapted and (encodable := encodable_space(observations)) is not observations:
            adapted.append(observations)
            spec.observation_space = encodable
        if config.is_multi_agent:
            spec.observation_space, spec.action_space = first_known(SpacePair.of(spec), pair)
    config.policies = specs
    if adapted:
        connector = functools.partial(checkpointed.encodable_connector, adapted, config.is_multi_agent)
        config.env_runners(env_to_module_connector=connector)


def _of_agent(dict_spaces: SpacePair, agent: Id) -> SpacePair:
    return SpacePair(*(space.spaces.get(agent) if isinstance(space, spaces.Dict) else None for space in dict_spaces))
