"""Episodes for a learner's connectors, and whether the user's among those give the module what evaluation gives it."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import tree
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.learner import LearnerConnectorPipeline
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.spaces.space_utils import batch as gathered

from rlrecord import ray_compat
from rlrecord.format.batch import Id
from rlrecord.replaying import steps
from rlrecord.replaying.policies import SpacePair
from rlrecord.replaying.steps import BatchColumns
from rlrecord.rllib.replaying.new_stack.connector import batch_key
from rlrecord.rllib.replaying.new_stack.pipeline import BATCHERS, stock_name, unnested


def stretches_of(batch: BatchColumns) -> Iterator[BatchColumns]:
    """The columns of each stretch of a batch of trajectories."""
    columns = {key: value for key, value in batch.items() if key != "lengths"}
    for start, stop in steps.row_bounds(steps.stretch_lengths(batch["lengths"], batch.get("t"))):
        yield steps.rows_at(columns, slice(start, stop))


def episode_of(columns: BatchColumns, module_id: Id | None, spaces: SpacePair) -> Any:
    """A stretch as an episode. `module_id` is None in a single-agent config."""
    rows = range(steps.row_count(columns["obs"]))
    last_observation = steps.rows_at(columns.get("new_obs", columns["obs"]), -1)
    episode = SingleAgentEpisode(
        observations=[*(steps.rows_at(columns["obs"], i) for i in rows), last_observation],
        actions=[steps.rows_at(columns["actions"], i) for i in rows],
        rewards=list(columns["rewards"]) if "rewards" in columns else [0.0] * len(rows),
        terminated="terminateds" in columns and bool(columns["terminateds"][-1]),
        truncated="truncateds" in columns and bool(columns["truncateds"][-1]),
        len_lookback_buffer=0,
        agent_id=module_id,
        module_id=module_id,
        multi_agent_episode_id=None if module_id is None else uuid.uuid4().hex,
        **spaces._asdict(),
    )
    return episode.to_numpy()


class _GivenInputs(ConnectorV2):
    """Puts the inputs that the env-to-module connectors made into the batch, in place of any that are there.

    Learner connectors that redo that work do so only for `obs`, and take a stretch's past for zeros.
    """

    #: By the `id` of each episode, its stretch's `obs` and `new_obs`, each of which holds all of the module's columns.
    inputs: Mapping[int, BatchColumns]

    def __call__(self, *, batch: Any, episodes: list[Any], **kwargs: Any) -> Any:
        by_episode = [_rows_for(self.inputs[id(episode)], len(episode)) for episode in episodes]
        for name in by_episode[0]:
            batch.pop(name, None)
        for episode, columns in zip(episodes, by_episode, strict=True):
            for name, rows in columns.items():
                self.add_n_batch_items(batch, name, rows, len(episode), episode)
        return batch


def _rows_for(columns: BatchColumns, length: int) -> BatchColumns:
    """The module's columns and `new_obs`. An episode to which RLlib added a step has its last observation there."""
    last = steps.rows_at(columns.get("new_obs", columns["obs"]), slice(-1, None))
    inputs = tree.map_structure(lambda rows, end: np.concatenate([rows, end, end]), columns["obs"], last)
    return {**steps.rows_at(inputs, slice(length)), "new_obs": steps.rows_at(inputs["obs"], slice(1, length + 1))}


class GivenInputsPipeline:
    """A learner's connectors, with the module's inputs put in after the user's."""

    def __init__(self, learner: Any) -> None:
        connectors, self._given = ray_compat.learner_connector(learner).connectors, _GivenInputs()
        first = len(_before_batchers(connectors))
        self._pipeline = LearnerConnectorPipeline(connectors=[*connectors[:first], self._given, *connectors[first:]])

    def __call__(self, inputs: Sequence[BatchColumns], *, episodes: list[Any], **options: Any) -> Any:
        self._given.inputs = dict(zip(map(id, episodes), inputs, strict=True))
        return self._pipeline(episodes=episodes, **options)


def _before_batchers(connectors: Sequence[Any]) -> Sequence[Any]:
    return connectors[: next((n for n, connector in enumerate(connectors) if type(connector) in BATCHERS), None)]


class LearnerTrial(NamedTuple):
    """What the user's learner connectors made of some stretches.

    Attributes:
        obs: For each stretch the observations that they would give the module, or None if they raised `error`.
    """

    obs: list[Any] | None
    error: str | None = None


def try_learner_connectors(
    learner: Any, module_id: Id, stretches: list[BatchColumns], spaces: SpacePair
) -> LearnerTrial:
    """Call it in a learner's process. The connectors are built anew, so that the learner's own learn nothing."""
    config, batch = learner.config, cast(Any, {})
    pipeline = config.build_learner_connector(None, None, device=ray_compat.learner_device(learner))
    agent = module_id if config.is_multi_agent else None
    episodes = [episode_of(tree.map_structure(np.copy, columns), agent, spaces) for columns in stretches]
    lengths = list(map(len, episodes))
    options = {"rl_module": learner.module, "explore": None, "shared_data": {}, "metrics": MetricsLogger()}
    try:
        for connector in _before_batchers(pipeline.connectors):
            batch = connector(batch=batch, data=batch, episodes=episodes[:], **options)
        return LearnerTrial(
            [steps.rows_at(obs, slice(n)) for obs, n in zip(_obs_of(episodes, batch), lengths, strict=True)]
        )
    except Exception as error:  # It may only be that they expect the observations in another form.
        return LearnerTrial(None, repr(error))


def _obs_of(episodes: list[Any], batch: Any) -> list[Any]:
    """Each episode's observations, from the batch if a connector put them there."""

    def joined(items: list[Any]) -> Any:
        return tree.map_structure(np.asarray, gathered(items, individual_items_already_have_batch_dim="auto"))

    if "obs" not in batch:
        return [episode.get_observations() for episode in episodes]
    if isinstance(batch["obs"], list):
        return [
            steps.rows_at(joined(batch["obs"]), slice(*rows))
            for rows in steps.row_bounds(np.array([*map(len, episodes)]))
        ]
    return [joined(batch["obs"][batch_key(episode)]) for episode in episodes]


def users_learner_connectors(config: Any) -> list[Any]:
    factory = ray_compat.users_learner_connector(config)
    return [] if factory is None else unnested(factory(None, None))


def only_redo_inputs(connectors: Sequence[Any]) -> bool:
    """Whether these are only the learner's halves of RLlib's env-to-module connectors."""
    return all(stock_name(connector) in ("FrameStacking", "FlattenObservations") for connector in connectors)
