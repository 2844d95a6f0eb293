"""Takes the policies from the dataset, on either API stack, for a config that names none."""

import functools
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.policy.policy import PolicySpec

from rlrecord import ray_compat
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.replaying.policies import SpacePair, first_known
from rlrecord.replaying.portions import Portion, all_steps
from rlrecord.replaying.seats import mixed_seatings
from rlrecord.rllib import checkpointed


def configured_spaces(config: Any) -> tuple[SpacePair, bool]:
    """The config's spaces or else its env's, and whether they are from an env that has them by agent."""
    configured = SpacePair.of(config)
    if config.env is None or configured.is_complete:
        return configured, False
    env = ray_compat.env_creator(config)(EnvContext(config.env_config, worker_index=0, num_workers=0))
    try:
        inner = getattr(env, "unwrapped", env)
        if not isinstance(inner, MultiAgentEnv):
            return first_known(configured, SpacePair.of(env)), False
        agents = inner.possible_agents or inner.agents
        by_agent = {id_: SpacePair(inner.get_observation_space(id_), inner.get_action_space(id_)) for id_ in agents}
        return first_known(configured, dict_spaces_of(by_agent)), True
    finally:
        env.close()


def adopt_policies(config: Any, portions: Sequence[Portion], configured: SpacePair, is_by_agent: bool) -> None:
    """Give a config that names no policies the keys of `policies`, or if it has several agents the dataset's.

    They are seated in each episode as a recorded episode had them. The other arguments are `configured_spaces`.
    """
    scan, pools = all_steps(portions), portions[0].pools
    has_several = any(len(portion.scan.policies) > 1 for portion in portions)
    has_agents = is_by_agent or (has_several and _may_be_by_agent(configured, scan))
    names = list(pools) if pools else scan.policies if has_agents else []
    if pools:
        _check_names_fit_env(config, names, is_by_agent)
    if not config.is_multi_agent and names not in ([], [DEFAULT_POLICY]):
        mapping = functools.partial(checkpointed.recorded_seat, mixed_seatings(portions), names)
        config.multi_agent(policies={policy: PolicySpec() for policy in names}, policy_mapping_fn=mapping)


def _check_names_fit_env(config: Any, names: list[Id], is_by_agent: bool) -> None:
    """Raise if RLlib would refuse the config's env, since any policy but the default one makes it multi-agent."""
    is_named = config.is_multi_agent or names != [DEFAULT_POLICY]
    if config.enable_env_runner_and_connector_v2:  # Only evaluation makes an env, which must be of the config's kind.
        is_refused = (config.evaluation_interval or config.evaluation_num_env_runners) and is_named != is_by_agent
    else:
        is_refused = is_named and not is_by_agent
    # The env of a config that states its spaces has not been asked whether it has agents.
    if is_refused and config.env is not None and not SpacePair.of(config).is_complete:
        wanted, kind = ("student", "multi-agent") if is_by_agent else (DEFAULT_POLICY, "single-agent")
        raise ConfigError(
            f"Expected a key such as policies={{{wanted!r}: ...}}, which RLlib needs in order to run a {kind} env; "
            f"found {names}. Use that key, or leave the env out of the config."
        )


def _may_be_by_agent(configured: SpacePair, scan: Scan) -> bool:
    """Whether the config has no spaces, or Dict spaces whose keys are the dataset's agents."""
    agents = {*map(str, scan.agents), *map(str, scan.policies)}
    stated = [space for space in configured if space is not None]
    return all(isinstance(space, spaces.Dict) and {*map(str, space)} & agents for space in stated)


def dict_spaces_of(by_agent: dict[Id, SpacePair]) -> SpacePair:
    observations = spaces.Dict({agent: pair.observation_space for agent, pair in by_agent.items()})
    return SpacePair(observations, spaces.Dict({agent: pair.action_space for agent, pair in by_agent.items()}))
