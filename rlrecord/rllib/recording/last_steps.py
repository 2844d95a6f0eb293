"""A step that RLlib's multi-agent episodes lose.

An agent may end without a last observation, as the loser of a board game does. If that step would be the
agent's first since the runner last cut the episode, RLlib drops it, with its action and the final reward.
The step is rebuilt here for the recording, and training goes on without it as it would have.
"""

from collections.abc import Mapping
from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rlrecord import ray_compat


def rescue_last_steps(
    episodes: list[Any], index: int, obs: Mapping[Any, Any], terminateds: Mapping[Any, Any], into: Mapping[str, Any]
) -> None:
    """Arrange for `into[episode id][agent id]` to become an episode of just the step that RLlib loses, if it loses one.

    Call this between a sub-env's step and the runner's adding it to `episodes[index]`.
    """
    at_risk = [
        agent_id
        for agent_id, steps in episodes[index].agent_episodes.items()
        if (terminateds.get(agent_id) or terminateds.get("__all__")) and agent_id not in obs and not len(steps)
    ]
    if at_risk:
        episodes[index] = _StandIn(episodes, index, at_risk, into)


class _StandIn:
    """Takes an episode's place for one `add_env_step`, to see the actions. An episode's methods cannot be wrapped."""

    def __init__(self, episodes: list[Any], index: int, agents: list[Any], into: Mapping[str, Any]) -> None:
        self._episodes, self._index, self._episode = episodes, index, episodes[index]
        self._agents, self._into = agents, into

    def __getattr__(self, name: str) -> Any:
        return getattr(self._episode, name)

    def add_env_step(self, **step: Any) -> None:
        episode = self._episodes[self._index] = self._episode
        last_steps = {agent_id: _last_step(episode, agent_id, step) for agent_id in self._agents}
        episode.add_env_step(**step)
        for agent_id, last_step in last_steps.items():
            if last_step is not None and not len(episode.agent_episodes.get(agent_id, ())):
                self._into[episode.id_][agent_id] = last_step


def _last_step(episode: Any, agent_id: Any, step: dict[str, Any]) -> Any:
    """An episode of the one step that `step` ends for this agent, or None if the agent has not acted."""
    earlier_action, earlier_outputs, earlier_reward = (
        by_agent.get(agent_id) for by_agent in ray_compat.hanging_step(episode)
    )
    action = step["actions"].get(agent_id, earlier_action)
    if action is None:
        return None
    agent_episode = episode.agent_episodes[agent_id]
    outputs = step["extra_model_outputs"].get(agent_id) or earlier_outputs
    return SingleAgentEpisode(
        observations=[agent_episode.get_observations(-1)] * 2,
        actions=[action],
        rewards=[(0.0 if earlier_reward is None else earlier_reward) + step["rewards"].get(agent_id, 0.0)],
        extra_model_outputs={name: [value] for name, value in (outputs or {}).items()},
        terminated=True,
        len_lookback_buffer=0,
        module_id=agent_episode.module_id,
    )
