"""The env-to-module connectors of a config that replays: the user's, with their statistics fixed, and what it adds."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ray.rllib.connectors import env_to_module
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.connector_v2 import ConnectorV2

from rlrecord import ray_compat
from rlrecord.format.batch import Id
from rlrecord.rllib.replaying.new_stack.connector import EncodableBatch, EncodableObservations
from rlrecord.rllib.replaying.new_stack.masking import RememberActionMasks

#: The connectors with which RLlib ends a pipeline. They only gather what is there into tensors.
BATCHERS = (
    *(env_to_module.AddObservationsFromEpisodesToBatch, env_to_module.AddTimeDimToBatchAndZeroPad),
    *(env_to_module.AddStatesFromEpisodesToBatch, env_to_module.AgentToModuleMapping),
    *(env_to_module.BatchIndividualItems, env_to_module.NumpyToTensor),
)
#: Those of RLlib's connectors that read nothing but one agent's observations, actions and rewards.
_PLAIN = ("FlattenObservations", "FrameStacking", "MeanStdFilter", "PrevActionsPrevRewards")


class FrozenConnector(ConnectorV2):
    """Runs a connector with statistics that never change.

    It has no state in RLlib's eyes, so that nothing is merged into it or restored over it.

    Attributes:
        state: What the connector's `get_state` gave after it had seen the dataset.
    """

    def __init__(
        self,
        input_observation_space: Any = None,
        input_action_space: Any = None,
        *,
        connector: Any,
        state: Any,
        **kwargs: Any,
    ) -> None:
        self.connector, self.state = connector, state
        #: The state that a connector which was told not to update its own already has.
        self._loaded = None
        super().__init__(input_observation_space, input_action_space, **kwargs)

    def recompute_output_observation_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        self.connector.input_observation_space = input_observation_space
        return self.connector.observation_space

    def recompute_output_action_space(self, input_observation_space: Any, input_action_space: Any) -> Any:
        self.connector.input_action_space = input_action_space
        return self.connector.action_space

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {"connector": self.connector, "state": self.state}

    def __call__(self, *, batch: Any, episodes: list[Any], **kwargs: Any) -> Any:
        if stock_name(self.connector) == "MeanStdFilter":
            if self._loaded is not self.state:
                ray_compat.stop_updating(self.connector)
                self.connector.set_state(self.state)
                self._loaded = self.state
            return self.connector(batch=batch, episodes=episodes, **kwargs)
        # Any other may learn from each episode that it is shown, so it is made to forget before the next.
        for episode in episodes:
            self.connector.set_state(copy.deepcopy(self.state))
            batch = self.connector(batch=batch, episodes=[episode], **kwargs)
        return batch


@dataclass(frozen=True, eq=False)
class FittedConnectors:
    """The `env_to_module_connector` of a built algorithm. Being in its config, it reaches every runner and checkpoint.

    Attributes:
        factory: The config's own `env_to_module_connector`, if it had one.
        states: By its place among the factory's connectors, the state of each that has one.
        adapted: Those output spaces of the factory's connectors that RLlib's default modules cannot take as they are.
        masked_agents: The agents whose action masks are obeyed. The agent of a single-agent env is None.
    """

    factory: Callable[..., Any] | None
    is_multi_agent: bool
    states: Mapping[int, Any] = field(default_factory=dict, repr=False)
    adapted: Sequence[Any] = ()
    masked_agents: Sequence[Id | None] = ()

    def __call__(self, *args: Any) -> list[Any]:
        connectors = unnested([] if self.factory is None else self.factory(*args))
        for place, state in self.states.items():
            connectors[place] = FrozenConnector(connector=connectors[place], state=state)
        if self.adapted:
            adapter = EncodableBatch(adapted=self.adapted, multi_agent=self.is_multi_agent)
            connectors.insert(len(without_batchers(connectors)), adapter)
        return [RememberActionMasks(agents=self.masked_agents), *connectors] if self.masked_agents else connectors


def unnested(connectors: Any) -> list[Any]:
    """What a config's factory gave, as a list in which an inner pipeline is replaced by its connectors."""
    if isinstance(connectors, ConnectorPipelineV2):
        connectors = connectors.connectors
    return (
        [c for inner in connectors for c in unnested(inner)] if isinstance(connectors, list | tuple) else [connectors]
    )


def without_batchers(connectors: Sequence[Any]) -> list[Any]:
    """Leaves out RLlib's own end of a pipeline, which a config that turns off the default connectors lists itself."""
    end = len(connectors)
    while end and type(connectors[end - 1]) in BATCHERS:
        end -= 1
    return list(connectors[:end])


def stock_name(connector: Any) -> str | None:
    """The class name of one of RLlib's own connectors. None for any other, also for a subclass."""
    cls = type(connector)
    return cls.__name__.lstrip("_") if cls.__module__.startswith("ray.rllib.connectors.") else None


def flattens(connector: Any) -> bool:
    return stock_name(connector) == "FlattenObservations" or isinstance(connector, EncodableObservations)


def are_plain(connectors: Iterable[Any]) -> bool:
    """Whether these connectors are known to read no infos, and to treat each agent by itself."""
    inner = (c.connector if isinstance(c, FrozenConnector) else c for c in connectors)
    return all(stock_name(c) in _PLAIN or isinstance(c, EncodableObservations | EncodableBatch) for c in inner)


def names_of(connectors: Iterable[Any]) -> list[str]:
    inner = (c.connector if isinstance(c, FrozenConnector) else c for c in connectors)
    return [type(connector).__name__ for connector in inner if not isinstance(connector, EncodableBatch)]
