"""Keeps RLlib's default modules, which know nothing of masks, from taking an action that the env forbids.

By RLlib's and PettingZoo's convention, such an env has the key `action_mask` in its observations. The module gets it
as part of its input, in training and in evaluation alike. In evaluation its action is then drawn among those allowed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.utils import force_list

from rlrecord.format.batch import Id
from rlrecord.replaying.scenes import Stretch
from rlrecord.rllib.replaying.new_stack.connector import batch_key

MASK_KEY = "action_mask"
#: Under this key a runner's `shared_data` has the latest masks, by episode and agent.
_MASKS = "rlrecord_action_masks"
#: What is added to a forbidden action's logit, as in RLlib's own example. It is finite, so entropies stay numbers.
FORBIDDEN = -3.4e38


def has_mask(observation_space: Any, action_space: Any) -> bool:
    mask = observation_space.spaces.get(MASK_KEY) if isinstance(observation_space, spaces.Dict) else None
    is_discrete = isinstance(action_space, spaces.Discrete) and action_space.start == 0
    return mask is not None and is_discrete and mask.shape == (action_space.n,)


def obeys_mask(stretch: Stretch) -> bool:
    """Whether a recorded policy took only actions whose mask is not 0, so that the key means what it seems to."""
    masks, actions = stretch.columns["obs"][MASK_KEY], stretch.columns["actions"]
    return bool((masks[np.arange(len(actions)), actions] > 0).all())


class RememberActionMasks(ConnectorV2):
    """Comes first among the env-to-module connectors, where observations are still as the env gave them."""

    def __init__(
        self,
        input_observation_space: Any = None,
        input_action_space: Any = None,
        *,
        agents: Sequence[Id | None],
        **kwargs: Any,
    ) -> None:
        self._agents = set(agents)
        super().__init__(input_observation_space, input_action_space, **kwargs)

    def __call__(self, *, batch: Any, episodes: list[Any], shared_data: Any = None, **kwargs: Any) -> Any:
        earlier, masks = shared_data.get(_MASKS, {}), {}
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=True):
            key, observation = batch_key(episode), episode.get_observations(-1)
            if episode.agent_id in self._agents:
                # Older versions of Ray pass an agent's observation through here again once it is flattened.
                is_raw = isinstance(observation, dict) and MASK_KEY in observation
                masks[key] = np.asarray(observation[MASK_KEY]) > 0 if is_raw else earlier.get(key)
        shared_data[_MASKS] = masks
        return batch


class ObeyActionMasks(ConnectorV2):
    """A module-to-env connector that chooses each action anew, among those that its mask allows."""

    def __call__(self, *, batch: Any, explore: bool | None = None, shared_data: Any = None, **kwargs: Any) -> Any:
        for key, mask in shared_data.get(_MASKS, {}).items():
            if mask is None or not mask.any() or key not in batch.get("action_dist_inputs", {}):
                continue
            (logits,) = batch["action_dist_inputs"][key]
            logits = np.where(mask, logits, FORBIDDEN).astype(np.float32)
            # RLlib's `seed` sets NumPy's global generator. The largest of these sums is a draw from the softmax.
            action = np.argmax(logits + np.random.gumbel(size=len(logits)) if explore else logits)
            batch["action_dist_inputs"][key] = [logits]
            batch["actions"][key] = [batch["actions"][key][0].dtype.type(action)]
            if key in batch.get("action_logp", {}):
                batch["action_logp"][key] = [logits[action] - np.logaddexp.reduce(logits)]
        return batch


@dataclass(frozen=True, eq=False)
class MaskingConnectors:
    """The `module_to_env_connector` of a config whose env has action masks. `factory` is the config's own, if any."""

    factory: Callable[..., Any] | None

    def __call__(self, *args: Any) -> list[Any]:
        return [ObeyActionMasks(), *force_list(self.factory and self.factory(*args))]
