"""What a runner's connectors do to observations and actions, as far as their classes and spaces tell.

RLlib's own classes are known. A user's may do anything, so it is a suspect until `comparing` has seen its work.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gymnasium import spaces

from rlrecord import ray_compat
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.recording.env_log import snapshot
from rlrecord.recording.rows import same_values
from rlrecord.spaces import flattening, structure
from rlrecord.spaces.precision import has_doubles, is_taken_for_atari, survives_flattening

#: In `observation_filter`, for observations that differ from the env's though no connector is to blame.
UNKNOWN = "unknown"
#: In `observation_filter`, for the old API stack's rounding of float64 observations, which no connector does.
FLOAT32_CAST = "Float32Cast"
FRAME_STACKERS = ("FrameStacking", "_FrameStacking")

#: Connectors that rewrite the observations in an episode, by the name of a class that they derive from.
_REWRITERS = (
    *("MeanStdFilter", "PrevActionsPrevRewards", "WriteObservationsToEpisodes"),
    *(f"{agents}ObservationPreprocessor" for agents in ("", "SingleAgent", "MultiAgent")),
)
#: What RLlib adds to every env-to-module pipeline.
_DEFAULTS = {
    *("AddObservationsFromEpisodesToBatch", "AddTimeDimToBatchAndZeroPad", "AddStatesFromEpisodesToBatch"),
    *("AgentToModuleMapping", "BatchIndividualItems", "NumpyToTensor"),
}
#: What RLlib gives the policies of the old API stack. Its lambda connectors run the user's code, so they are not here.
_OLD_STACK_DEFAULTS = {
    *("ClipRewardAgentConnector", "ObsPreprocessorConnector", "StateBufferConnector", "ViewRequirementAgentConnector"),
    *("ConvertToNumpyConnector", "NormalizeActionsConnector", "ClipActionsConnector", "ImmutableActionsConnector"),
}


class Doubts(NamedTuple):
    """Which of a runner's values may not tell what its env gave or got."""

    observations: bool
    actions: bool


class Changes(NamedTuple):
    """What is known of one policy without comparing any values.

    Attributes:
        rewriters: The names of what rewrites its observations for good, in order.
        suspects: The names of the connectors that may.
        chooses_for_env: Whether its module gives the env other actions than those that are stored.
    """

    rewriters: list[str]
    suspects: list[str]
    chooses_for_env: bool = False


def unnested(connectors: Iterable[Any]) -> list[Any]:
    """The connectors, with those of an inner pipeline in its place."""
    return [leaf for c in connectors for leaf in (unnested(c.connectors) if _is_pipeline(c) else [c])]


def is_a(connector: Any, *names: str) -> bool:
    """Whether its class is or derives from one of these. Names spare us the modules, which differ between Rays."""
    return not _ancestors(connector.__class__).isdisjoint(names)


def is_stock(connector: Any) -> bool:
    return type(connector).__module__.startswith("ray.rllib.connectors.")


def users_names(inbound: Iterable[Any]) -> list[str]:
    """The class names of the env-to-module connectors that the user chose, whoever wrote them."""
    return [type(c).__name__ for c in inbound if not (is_stock(c) and type(c).__name__ in _DEFAULTS)]


def space_of_agent(space: Any, agent_id: Any) -> Any:
    """An agent's share of a connector's space, or None if it has none. A single-agent env's agent is None."""
    if agent_id is None:
        return space
    return space.spaces.get(agent_id) if isinstance(space, spaces.Dict) else None


def doubts_of_runner(runner: Any) -> Doubts:
    """The doubts that the connectors and modules of a runner on the new API stack give reason for."""
    inbound = unnested(ray_compat.env_to_module_connectors(runner))
    outbound = _after_scaling(runner)[1]
    is_multi_agent = runner.config.is_multi_agent
    modules = runner.module.values() if is_multi_agent and runner.module else [runner.module]

    def agents(connector: Any) -> Iterable[Any]:
        return getattr(connector.input_observation_space, "spaces", [None]) if is_multi_agent else [None]

    return Doubts(
        any(
            not is_stock(c) or is_a(c, *_REWRITERS) or (_flattens(c) and any(_loses(c, agent) for agent in agents(c)))
            for c in inbound
        ),
        not all(map(is_stock, outbound)) or any(may_choose_for_env(runner, module) for module in modules),
    )


def may_choose_for_env(runner: Any, module: Any) -> bool:
    """Whether this is a module of the user's whose `actions_for_env`, if it gave any, would reach the env."""
    return is_users_module(module) and not _after_scaling(runner)[0]


def is_users_module(module: Any) -> bool:
    return module is not None and not type(module).__module__.startswith("ray.rllib.algorithms.")


def users_of_policy(policy: Any, pipeline: Any) -> list[str]:
    """The class names of the connectors in a pipeline of the old API stack that the policy's config did not add."""
    has_filter = (policy.config.get("observation_filter") or "NoFilter") != "NoFilter"
    return [
        type(c).__name__
        for c in unnested(getattr(pipeline, "connectors", ()))
        if type(c).__name__ not in _OLD_STACK_DEFAULTS
        and not (has_filter and is_stock(c) and is_a(c, "SyncedFilterAgentConnector"))
    ]


def has_preprocessor(policy: Any) -> bool:
    """Whether a policy of the old API stack has a preprocessor that does anything."""
    connectors = getattr(policy.agent_connectors, "connectors", ())
    return any(is_a(connector, "ObsPreprocessorConnector") and not connector.is_identity() for connector in connectors)


def rounders_of_policy(policy: Any) -> list[str]:
    """The name of what loses part of the observations of a policy of the old API stack before any filter, if any."""
    space = getattr(policy.observation_space, "original_space", policy.observation_space)
    if not has_preprocessor(policy):
        return [FLOAT32_CAST] if has_doubles(space) else []
    # RLlib pairs a dict's values, sorted by key, with the preprocessors of the space's keys in their own order.
    is_sorted = list(dict(structure.leaves(space))) == list(dict(structure.leaves(space, sorted_keys=True)))
    is_exact = is_sorted and survives_flattening(space, flattening.OLD_STACK_OBSERVATIONS)
    return [] if is_exact and not is_taken_for_atari(space) else ["ObsPreprocessorConnector"]


class Probe:
    """Sees which of the user's env-to-module connectors write observations, during a runner's first sample."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        #: The pipelines that are being probed; None until the probe has started.
        self._pipelines: list[Any] | None = None
        #: By module, the `id` of each connector that wrote one of its observations.
        self._caught: defaultdict[Id, set[int]] = defaultdict(set)

    def start(self) -> None:
        if self._pipelines is None:
            pipelines = _pipelines(ray_compat.env_to_module_pipeline(self._runner))
            self._pipelines = [pipeline for pipeline in pipelines if any(map(_is_suspect, pipeline.connectors))]
            for pipeline in self._pipelines:
                pipeline.connectors = _ProbedConnectors(pipeline.connectors, self)

    def stop(self) -> None:
        while self._pipelines:
            pipeline = self._pipelines.pop()
            pipeline.connectors = pipeline.connectors[:]

    def rewriters_and_suspects(self, module_id: Id, agent_id: Any) -> tuple[list[str], list[str]]:
        """The first two fields of a module's `Changes`, given one of its agents."""
        rewriters: list[str] = []
        suspects: list[str] = []
        for connector in unnested(ray_compat.env_to_module_connectors(self._runner)):
            is_caught = id(connector) in self._caught[module_id]
            if is_caught or is_a(connector, *_REWRITERS) or (_flattens(connector) and _loses(connector, agent_id)):
                rewriters.append(type(connector).__name__)
            elif not is_stock(connector):
                suspects.append(type(connector).__name__)
        return rewriters, suspects

    def around(self, connector: Any) -> Iterator[Any]:
        """Yield a connector to the loop that calls it, then note whose latest observation it replaced or changed."""
        latest = [(episode, episode.observations.data[-1]) for episode in self._agent_episodes()]
        copies = [snapshot(obs) for _, obs in latest]
        yield connector
        for (episode, obs), copy in zip(latest, copies, strict=True):
            if episode.observations.data[-1] is not obs or not same_values(obs, copy):
                self._caught[DEFAULT_POLICY if episode.module_id is None else episode.module_id].add(id(connector))

    def _agent_episodes(self) -> Iterator[Any]:
        for episode in ray_compat.ongoing_episodes(self._runner):
            for of_agent in episode.agent_episodes.values() if hasattr(episode, "agent_episodes") else [episode]:
                if of_agent is not None and not of_agent.is_numpy and of_agent.observations.data:
                    yield of_agent


class _ProbedConnectors(list[Any]):
    """Takes the place of a pipeline's list. A connector is called through its class, so it cannot be wrapped."""

    def __init__(self, connectors: list[Any], probe: Probe) -> None:
        super().__init__(connectors)
        self._probe = probe

    def __iter__(self) -> Iterator[Any]:
        for connector in self[:]:
            yield from self._probe.around(connector) if _is_suspect(connector) else [connector]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()


@functools.lru_cache(maxsize=256)
def _ancestors(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__)


def _is_pipeline(connector: Any) -> bool:
    return is_a(connector, "ConnectorPipelineV2", "ConnectorPipeline")


def _pipelines(pipeline: Any) -> list[Any]:
    return [pipeline, *(inner for c in pipeline.connectors if _is_pipeline(c) for inner in _pipelines(c))]


def _is_suspect(connector: Any) -> bool:
    """A subclass of `FlattenObservations` is none, for it writes observations even if they can be restored."""
    return not (is_stock(connector) or _is_pipeline(connector) or is_a(connector, *_REWRITERS) or _flattens(connector))


def _flattens(connector: Any) -> bool:
    return is_a(connector, "FlattenObservations")


def _loses(flattener: Any, agent_id: Any) -> bool:
    """Whether a `FlattenObservations` rounds an agent's observations, or removes some of their keys."""
    given, made = (
        space_of_agent(s, agent_id) for s in (flattener.input_observation_space, flattener.observation_space)
    )
    if given is None or made is None:
        return True
    if structure.is_nested(made) or made.shape is None or len(made.shape) != 1:
        return bool(made != given)  # The agent is not among those to be flattened.
    how = flattening.NEW_STACK_OBSERVATIONS
    return not (survives_flattening(given, how) and flattening.is_flattened(made, given))


def _after_scaling(runner: Any) -> tuple[bool, list[Any]]:
    """Whether RLlib normalises or clips actions, and the module-to-env connectors that come after that.

    When it does either, it makes `actions_for_env` anew from `actions`, whatever a module or a connector put there.
    """
    outbound = unnested(ray_compat.module_to_env_connectors(runner))
    for index, connector in reversed(list(enumerate(outbound))):
        is_scaler = is_stock(connector) and is_a(connector, "NormalizeAndClipActions")
        if is_scaler and (connector.normalize_actions or connector.clip_actions):
            return True, outbound[index + 1 :]
    return False, outbound
