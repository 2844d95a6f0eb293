"""Runs a config's env-to-module connectors over recorded steps, one step at a time, as an env runner does."""

import traceback
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tree
from gymnasium import spaces
from ray.rllib.connectors.env_to_module import EnvToModulePipeline
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rlrecord import ray_compat
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying.policies import SpacePair
from rlrecord.replaying.scenes import Scene, Stretch
from rlrecord.replaying.steps import BatchColumns, rows_at
from rlrecord.rllib.replaying.new_stack.connector import batch_key
from rlrecord.rllib.replaying.new_stack.pipeline import FittedConnectors, are_plain, names_of, without_batchers
from rlrecord.rllib.replaying.new_stack.untrained import UntrainedModule


class Seen(NamedTuple):
    """What the connectors made of a stretch. It has a row for each step, and one more if the stretch has `new_obs`.

    Attributes:
        inputs: The columns that the module is given, of which `obs` is one.
        episode: The agent's episode, with the observations that the connectors left in it.
    """

    inputs: BatchColumns
    episode: Any

    @property
    def left(self) -> Any:
        return stacked(self.episode.get_observations())


@dataclass(frozen=True)
class Rerun:
    """A config's connectors, which are built when they are first needed. It pickles without them.

    Attributes:
        env_spaces: The env's spaces, which in a multi-agent config are Dicts by agent.
        modules: The modules that some agent uses.
        explore: The evaluation's setting, which connectors are told.
        untrained: The module that connectors get. RLlib's plain ones need none.
    """

    fitted: FittedConnectors
    env_spaces: SpacePair
    modules: Sequence[Id]
    explore: bool
    untrained: UntrainedModule | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def unconnected(self) -> list[Any]:
        """The connectors before they are told their spaces."""
        return without_batchers(ray_compat.call_connector_factory(self.fitted, *self.env_spaces))

    @cached_property
    def connectors(self) -> list[Any]:
        return list(EnvToModulePipeline(*self.env_spaces, connectors=self.unconnected).connectors)

    @cached_property
    def is_plain(self) -> bool:
        return are_plain(self.unconnected)

    @property
    def names(self) -> str:
        return ", ".join(names_of(self.unconnected))

    @property
    def subject(self) -> str:
        """What a message calls the connectors."""
        return f"the config's env-to-module connectors ({self.names})"

    def spaces_of(self, agent: Id | None) -> SpacePair:
        return self.env_spaces if agent is None else SpacePair(*(space[agent] for space in self.env_spaces))

    def output_space(self, agent: Id | None) -> Any:
        """The space that the connectors say an agent's observations have after them."""
        space = self.connectors[-1].observation_space if self.connectors else self.env_spaces.observation_space
        return space_of_agent(space, agent)

    def __call__(self, scene: Scene) -> list[Seen]:
        """What they make of each of a scene's stretches. They see its first step as an episode's first."""
        is_alone = len(scene) == 1 and (self.is_plain or not self.fitted.is_multi_agent)
        inputs: dict[Id | None, list[BatchColumns]] = {stretch.agent: [] for stretch in scene}
        episodes: dict[Id | None, Any] = {}
        shared_data: dict[str, Any] = {}
        for episode, stepped in self._alone(scene[0]) if is_alone else self._together(scene):
            batch = self._connected(episode, shared_data)
            for agent, of_agent in stepped.items():
                inputs[agent].append(_inputs_of(of_agent, batch))
            episodes |= stepped
        try:
            return [Seen(stacked(inputs[stretch.agent]), episodes[stretch.agent]) for stretch in scene]
        except ValueError as error:
            raise ConfigError(
                f"Expected {self.subject} to give inputs of one shape at every step, found that they do not. Frame "
                "stacking must come after any connector that rewrites observations."
            ) from error

    def _connected(self, episode: Any, shared_data: dict[str, Any]) -> Any:
        batch: Any = {}
        module = None if self.untrained is None else self.untrained.built
        options = {"rl_module": module, "explore": self.explore, "shared_data": shared_data, "metrics": self._metrics}
        for connector in self.connectors:
            try:
                batch = connector(batch=batch, data=batch, episodes=[episode], **options)
            except ConfigError:
                raise
            except Exception as error:
                raise ConfigError(
                    f"Expected {self.subject} to run on recorded steps, but one raised {error!r}{_advice_on(error)}"
                ) from error
        return batch

    @cached_property
    def _metrics(self) -> Any:
        return MetricsLogger()

    def _alone(self, stretch: Stretch) -> Iterator[tuple[Any, dict[Any, Any]]]:
        """One agent's episode after its reset and after each step. That is much faster than a multi-agent one."""
        ids = {} if stretch.agent is None else _ids_of(stretch)
        episode = SingleAgentEpisode(**self.spaces_of(stretch.agent)._asdict(), **ids)
        for number, step in enumerate(_steps_of(stretch)):
            if number:
                episode.add_env_step(**step)
            else:
                episode.add_env_reset(**step)
                episode.t = episode.t_started = stretch.t
            yield episode, {stretch.agent: episode}

    def _together(self, scene: Scene) -> Iterator[tuple[Any, dict[Any, Any]]]:
        """A multi-agent episode after its reset and after each step, with the episodes of the agents that observed."""
        module_of = {stretch.agent: stretch.module_id for stretch in scene}
        by_agent = {name: dict(space.spaces) for name, space in self.env_spaces._asdict().items()}
        episode = MultiAgentEpisode(**by_agent, agent_to_module_mapping_fn=lambda agent, *_, **__: module_of[agent])
        timeline: dict[int, dict[Any, dict[str, Any]]] = {}
        for stretch in scene:
            for env_t, step in enumerate(_steps_of(stretch), stretch.offset):
                timeline.setdefault(env_t, {})[stretch.agent] = step
        for env_t, steps in sorted(timeline.items()):
            given = {
                plural: {agent: step[name] for agent, step in steps.items() if name in step}
                for name, plural in _PLURALS.items()
            }
            if not episode.is_reset:
                episode.add_env_reset(observations=given["observations"], infos=given["infos"])
            else:
                for flags in (given["terminateds"], given["truncateds"]):
                    flags["__all__"] = env_t + 1 not in timeline and all(flags.values())
                episode.add_env_step(**given)
            yield episode, {agent: episode.agent_episodes[agent] for agent in steps}


#: The arguments of a single-agent episode's `add_env_step`, and those of a multi-agent one's.
_PLURALS = {name: f"{name}s" for name in ("observation", "action", "reward", "terminated", "truncated")}
_PLURALS["infos"] = "infos"


class _NoInfos(dict[str, Any]):
    """Stands for infos that were not recorded. An empty dict would let a connector take its defaults in silence."""

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *args: Any) -> NoReturn:
        raise ConfigError(
            "Expected the columns 'infos' and 'new_infos', since one of the config's env-to-module connectors reads "
            "infos, but some steps of the dataset lack them. Record with those columns."
        )

    __getitem__ = __contains__ = __iter__ = get = items = keys = values = _refuse


def _advice_on(error: Exception) -> str:
    """The end of a message on a connector's error, which may be any mistake in its code."""
    frames = traceback.extract_tb(error.__traceback__)
    if any("extra_model_outputs" in f"{frame.name} {frame.line}" for frame in frames):
        return (
            ". They get observations, actions, rewards and infos, but not the module's earlier outputs. Do what needs "
            "those in the module itself."
        )
    return f" in {frames[-1].filename}, line {frames[-1].lineno}."


def _steps_of(stretch: Stretch) -> Iterator[dict[str, Any]]:
    """The arguments of an episode's `add_env_reset`, and then those of each `add_env_step`."""
    columns, rows = stretch.columns, stretch.rows
    # A vector env gives rewards as doubles.
    rewards = columns["rewards"].astype(np.float64).reshape(-1) if "rewards" in columns else np.zeros(rows)
    for row in range(rows + ("new_obs" in columns)):
        new, at = ("new_", row - 1) if row == rows else ("", row)
        infos = (rows_at(columns[f"{new}infos"], at) or {}) if f"{new}infos" in columns else _NoInfos()
        # The observation is copied, because a connector may change it in place.
        step = {"observation": _copied(rows_at(columns[f"{new}obs"], at)), "infos": infos}
        if row:
            step |= {"action": rows_at(columns["actions"], row - 1), "reward": rewards[row - 1]}
            for flag in ("terminated", "truncated"):
                step[flag] = row == rows and f"{flag}s" in columns and bool(columns[f"{flag}s"][-1])
        yield step


def _inputs_of(episode: Any, batch: Any) -> BatchColumns:
    """What a module would get of one agent, from a batch that has not been gathered into tensors yet."""
    key = batch_key(episode)
    items = {name: column if isinstance(column, list) else column.get(key) for name, column in batch.items()}
    inputs = {name: _copied(column[-1]) for name, column in items.items() if column}
    return inputs if "obs" in inputs else inputs | {"obs": _copied(episode.get_observations(-1))}


def _ids_of(stretch: Stretch) -> dict[str, Any]:
    return {"agent_id": stretch.agent, "module_id": stretch.module_id, "multi_agent_episode_id": uuid.uuid4().hex}


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    return tree.map_structure(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value)


def stacked(values: list[Any]) -> Any:
    """Nested values as one, with a row for each."""
    return tree.map_structure(lambda *leaves: np.array(leaves), *values)


def space_of_agent(space: Any, agent: Id | None) -> Any:
    """An agent's share of a space that may be by agent."""
    return space[agent] if agent is not None and isinstance(space, spaces.Dict) and agent in space.spaces else space
