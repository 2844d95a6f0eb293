"""The `policy_mapping_fn` of a config that took its policies from the dataset."""

from typing import Any

from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying.seats import Seatings, seated_policy


def recorded_seat(seatings: Seatings, policies: list[Id], agent: Id, episode: Any = None, *_: Any, **__: Any) -> Id:
    """An agent's policy in an episode. An agent that the dataset lacks gets the policy of its name, or the only one."""
    policy = seated_policy(seatings, agent, getattr(episode, "id_", None) or getattr(episode, "episode_id", None))
    if policy is not None:
        return policy
    if agent in policies or len(policies) == 1:
        return agent if agent in policies else policies[0]
    known = list(dict.fromkeys(seated for seating, _ in seatings for seated in seating))
    raise ConfigError(
        f"The dataset does not say which policy the agent {agent!r} has; it knows {known}. "
        "Give config.multi_agent(policies=..., policy_mapping_fn=...) before calling replay."
    )


def recorded_policy(policy_of: dict[Id, Id], policies: list[Id], agent: Id, *args: Any, **kwargs: Any) -> Id:
    """The mapping in the first release's checkpoints, which kept one policy for each agent."""
    return recorded_seat([(policy_of, 1)], policies, agent)
