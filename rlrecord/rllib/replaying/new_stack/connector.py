"""RLlib's default modules take only vectors and images of floats. This turns an env's observations into those."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2

from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, flat_size, flatten
from rlrecord.spaces.structure import as_floats, map_leaves


def encodable_space(space: Any) -> Any:
    """The space in which a default module gets these observations: the same object, if it takes them as they are."""
    if _keeps_shape(space):
        return as_floats(space)
    return spaces.Box(-math.inf, math.inf, (flat_size(space, NEW_STACK_OBSERVATIONS),), np.float32)


class EncodableObservations(ConnectorV2):
    """For evaluation in an env: does to each observation what `replay` does to those of the dataset.

    Args:
        adapted: The observation spaces to adapt. An agent with another one is left alone.
    """

    def __init__(
        self,
        input_observation_space: Any = None,
        input_action_space: Any = None,
        *,
        adapted: Sequence[Any],
        multi_agent: bool,
        **kwargs: Any,
    ) -> None:
        self._adapted, self._multi_agent = list(adapted), multi_agent
        super().__init__(input_observation_space, input_action_space, **kwargs)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        by_agent = input_observation_space.spaces if self._multi_agent else {None: input_observation_space}
        self._spaces = {agent: space for agent, space in by_agent.items() if space in self._adapted}
        self._outputs = {**by_agent, **{agent: encodable_space(space) for agent, space in self._spaces.items()}}
        return spaces.Dict(self._outputs) if self._multi_agent else self._outputs[None]

    def __call__(self, *, batch: Any, episodes: list[Any], **kwargs: Any) -> Any:
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=True):
            agent = episode.agent_id if self._multi_agent else None
            observation, output = episode.get_observations(-1), self._outputs[agent]
            # Older versions of Ray pass an agent's observation through here twice.
            is_done = getattr(observation, "dtype", None) == np.float32 and np.shape(observation) == output.shape
            if agent in self._spaces and not is_done:
                episode.set_observations(at_indices=-1, new_data=_encodable(observation, self._spaces[agent]))
                episode.observation_space = output
        return batch


class EncodableBatch(EncodableObservations):
    """The same, after the user's connectors. It leaves episodes alone, since those connectors may look back."""

    def __call__(self, *, batch: Any, episodes: list[Any], **kwargs: Any) -> Any:
        stepped = list(self.single_agent_episode_iterator(episodes, agents_that_stepped_only=True))
        if "obs" not in batch:
            for episode in stepped:
                self.add_batch_item(batch, "obs", episode.get_observations(-1), episode)
        if stepped:
            self.foreach_batch_item_change_in_place(batch, "obs", self._adapt)
        return batch

    def _adapt(self, observation: Any, episode_id: Any, agent: Any, module_id: Any) -> Any:
        space = self._spaces.get(agent if self._multi_agent else None)
        return observation if space is None else _encodable(observation, space)

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {"adapted": self._adapted, "multi_agent": self._multi_agent}


def encodable_connector(adapted: list[Any], is_multi_agent: bool, *args: Any) -> Any:
    """The `env_to_module_connector` of a config whose observations `replay` adapts."""
    return EncodableObservations(adapted=adapted, multi_agent=is_multi_agent)


def batch_key(episode: Any) -> tuple[Any, ...]:
    """Where a batch has the items of an agent's episode."""
    if episode.agent_id is None:
        return (episode.id_,)
    return (episode.multi_agent_episode_id, episode.agent_id, episode.module_id)


def _encodable(observation: Any, space: Any) -> Any:
    if _keeps_shape(space):
        return np.asarray(observation, np.float32)
    rows = map_leaves(lambda leaf, _: np.asarray(leaf)[None], observation, space)
    return flatten(rows, space, NEW_STACK_OBSERVATIONS)[0]


def _keeps_shape(space: Any) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) in (1, 3)
