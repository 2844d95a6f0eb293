"""`SingleAgentEpisode` and `MultiAgentEpisode` to and from the batches that the core stores.

An episode's steps become rows, with the columns of a live recording. Whatever else it holds, such as its
lookback or an action that waits for its result, goes in the extras, so that the same episode comes back.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from rlrecord import ray_compat
from rlrecord.common.trees import map_tree
from rlrecord.errors import BatchError, QueryError
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Part
from rlrecord.recording.rows import DEFAULT_AGENT, column_of_output, join_rows, rows_of, stack_rows
from rlrecord.spaces.documents import space_from_json, space_to_json

EPISODE_CLASSES = (SingleAgentEpisode, MultiAgentEpisode)

_ATTRIBUTES = (
    *("id_", "agent_id", "module_id", "multi_agent_episode_id"),
    *("t_started", "t", "is_terminated", "is_truncated"),
)


def episode_columns(episode: Any, eps_id: Any) -> dict[str, Any]:
    """A row for each step of an episode that has some, without its lookback."""
    rows = len(episode)
    obs, infos = _steps(episode.observations), list(episode.infos.data[episode.infos.lookback :])
    terminateds, truncateds = np.zeros(rows, bool), np.zeros(rows, bool)
    terminateds[-1], truncateds[-1] = episode.is_terminated, episode.is_truncated
    t = np.arange(episode.t_started, episode.t_started + rows)
    columns = {
        "obs": rows_of(obs, slice(-1)),
        "new_obs": rows_of(obs, slice(1, None)),
        "actions": _steps(episode.actions),
        "rewards": _steps(episode.rewards),
        "terminateds": terminateds,
        "truncateds": truncateds,
        "infos": infos[:-1],
        "new_infos": infos[1:],
        "eps_id": np.array([eps_id], object if isinstance(eps_id, str) else None).repeat(rows),
        "t": t,
        "env_t": t,
    }
    for name in sorted(episode.extra_model_outputs):
        columns[column_of_output(name)] = _steps(episode.extra_model_outputs[name])
    return columns


def from_episode(episode: Any, *, phase: str = "train") -> Batch:
    """A view of an episode, with a part for each agent."""
    if isinstance(episode, SingleAgentEpisode):
        return Batch([_part_of(episode, episode.id_)], "SingleAgentEpisode", phase=phase)
    # Each part tells of the whole episode, because a filter may leave any of them out.
    joint = {
        name: getattr(episode, name) for name in ray_compat.MULTI_AGENT_EPISODE_ATTRIBUTES if hasattr(episode, name)
    }
    parts = []
    for agent_id, agent_episode in episode.agent_episodes.items():
        part = _part_of(agent_episode, episode.id_)
        clock = episode.env_t_to_agent_t.get(agent_id, InfiniteLookbackBuffer())
        part.agent_id = agent_id
        part.extras |= {"joint": joint, "key": agent_id, "clock": [list(clock.data), clock.lookback]}
        if len(agent_episode):
            part.columns = {**part.columns, "env_t": _env_steps(episode, clock, len(agent_episode))}
        parts.append(part)
    extras = {
        "spaces": [_spaces_to_json(episode.observation_space), _spaces_to_json(episode.action_space)],
        "custom_data": ray_compat.custom_data(episode),
    }
    parts = parts or [Part({}, extras={"joint": joint})]
    return Batch(parts, "MultiAgentEpisode", max(episode.env_steps(), 0), phase, extras=extras)


def describe_policies(batch: Batch) -> dict[Any, dict[str, Any]]:
    """The spaces that the episode in a batch from `from_episode` was given."""
    return {part.policy_id: part.extras["spaces"] for part in batch.parts if part.extras.get("spaces")}


def to_episodes(batch: Batch) -> Any:
    """The episode that was written; of a multi-agent one, the agents that the batch was narrowed to."""
    if not all(part.extras and _needed(part) <= part.columns.keys() for part in batch.parts):
        raise QueryError(
            "An episode cannot be rebuilt from some of its steps or columns. "
            "Call batches() without that filter or choice of columns, or use episodes()."
        )
    if batch.kind == "SingleAgentEpisode":
        return _episode_of(batch.parts[0])
    observation_space, action_space = map(_spaces_from_json, batch.extras.get("spaces", ([], [])))
    episode = MultiAgentEpisode(observation_space=observation_space, action_space=action_space)
    for name, value in batch.parts[0].extras["joint"].items():
        if isinstance(value, dict) and hasattr(episode, name):
            getattr(episode, name).update(value)
        else:
            setattr(episode, name, value)
    for part in batch.parts:
        if "key" in part.extras:
            episode.agent_episodes[part.extras["key"]] = _episode_of(part)
            episode.env_t_to_agent_t[part.extras["key"]] = InfiniteLookbackBuffer(*part.extras["clock"])
    ray_compat.custom_data(episode).update(batch.extras.get("custom_data", {}))
    return episode


def _part_of(episode: Any, eps_id: Any) -> Part:
    has_steps = len(episode) > 0
    buffers = {"obs": episode.observations, "actions": episode.actions, "rewards": episode.rewards}
    buffers |= {"infos": episode.infos} | {
        column_of_output(name): buffer for name, buffer in episode.extra_model_outputs.items()
    }
    given_spaces = {"observation_space": episode.observation_space, "action_space": episode.action_space}
    extras = {
        "attributes": {name: getattr(episode, name) for name in _ATTRIBUTES},
        "buffers": {name: _beside_rows(buffer, has_steps) for name, buffer in buffers.items()},
        "outputs": list(episode.extra_model_outputs),
        "spaces": {name: space_to_json(space) for name, space in given_spaces.items() if space is not None},
        "custom_data": ray_compat.custom_data(episode),
    }
    return Part(
        episode_columns(episode, eps_id) if has_steps else {},
        DEFAULT_POLICY if episode.module_id is None else episode.module_id,
        DEFAULT_AGENT if episode.agent_id is None else episode.agent_id,
        extras=extras,
    )


def _episode_of(part: Part) -> Any:
    columns, extras = dict(part.columns), part.extras
    if columns:
        for name in ("obs", "infos"):
            columns[name] = map_tree(_with_last, columns[name], columns[f"new_{name}"])
    buffers = {name: _buffer_of(columns.get(name), **beside) for name, beside in extras["buffers"].items()}
    episode = SingleAgentEpisode()
    for name, value in extras["attributes"].items():
        setattr(episode, name, value)
    buffers["rewards"].space = episode.rewards.space
    episode.observations, episode.infos = buffers["obs"], buffers["infos"]
    episode.actions, episode.rewards = buffers["actions"], buffers["rewards"]
    for name in extras["outputs"]:  # The first release renamed fewer outputs.
        episode.extra_model_outputs[name] = buffers.get(column_of_output(name), buffers.get(name))
    for name, document in extras["spaces"].items():
        setattr(episode, name, space_from_json(document))
    ray_compat.custom_data(episode).update(extras["custom_data"])
    if len(episode.observations):
        ray_compat.remember_last_observation(episode)
    return episode


def _with_last(column: Any, following: Any) -> Any:
    """A leaf's rows, and then the last of the leaf that follows it by a step."""
    is_alike = isinstance(column, np.ndarray) and column.shape == getattr(following, "shape", None)
    return np.concatenate([column, following[-1:]]) if is_alike else [*column, following[-1]]


def _needed(part: Part) -> set[str]:
    """The columns without which a part's episode cannot be rebuilt."""
    attributes = part.extras.get("attributes")
    has_steps = attributes and attributes["t"] > attributes["t_started"]
    return {*part.extras["buffers"], "new_obs", "new_infos"} if has_steps else set()


def _steps(buffer: Any) -> Any:
    """A buffer's values after its lookback, as a column."""
    if buffer.finalized:
        return rows_of(buffer.data, slice(buffer.lookback, None)) if buffer.lookback else buffer.data
    return stack_rows(buffer.data[buffer.lookback :])


def _unstack(column: Any, like: Any) -> list[Any]:
    """The reverse of `stack_rows`. `like`, from `_python_leaves`, says which leaves become Python's own types again."""
    if isinstance(column, Mapping):
        inner = [_unstack(value, like[key]) for key, value in column.items()]
        return [dict(zip(column, row, strict=True)) for row in zip(*inner, strict=True)]
    if isinstance(column, tuple):
        return list(zip(*map(_unstack, column, like), strict=True))
    return column.tolist() if like is True and isinstance(column, np.ndarray) else list(column)


def _python_leaves(item: Any) -> Any:
    """For each leaf of an item, whether it is Python's own rather than NumPy's."""
    return map_tree(lambda leaf: type(leaf) in (bool, int, float, list), item)


def _beside_rows(buffer: Any, has_steps: bool) -> dict[str, Any]:
    """What a buffer holds that the rows do not."""
    is_list = has_steps and not buffer.finalized and len(buffer.data) > 0
    return {
        "head": rows_of(buffer.data, slice(buffer.lookback)) if has_steps else buffer.data,
        "lookback": buffer.lookback,
        "finalized": buffer.finalized,
        "like": _python_leaves(buffer.data[-1]) if is_list else None,
    }


def _buffer_of(column: Any, head: Any, lookback: int, finalized: bool, like: Any) -> Any:
    """A buffer from its column, if it has rows, and from what `_beside_rows` gave."""
    buffer = InfiniteLookbackBuffer()
    buffer.data, buffer.lookback, buffer.finalized = head, lookback, finalized
    if column is not None:
        buffer.data = join_rows([head, column if finalized else _unstack(column, like)])
    return buffer


def _env_steps(episode: Any, clock: Any, rows: int) -> Any:
    """The env's step at which an agent got each observation that it acted on."""
    # The clock of an agent that joined late starts at the episode's reset; that of others, at the lookback.
    start = 0 if len(clock.data) > episode.env_t else episode.env_t_started - clock.lookback
    observed = [start + index for index, t in enumerate(clock.data) if t != episode.SKIP_ENV_TS_TAG]
    if len(observed) <= rows:
        raise BatchError(
            f"An agent of episode {episode.id_} has {rows} steps, but the episode knows of {len(observed) - 1}. "
            "Add steps through the MultiAgentEpisode, not through its agent_episodes."
        )
    return np.array(observed[-rows - 1 : -1], np.int64)


def _spaces_to_json(by_agent: Any) -> list[Any]:
    items = by_agent.items() if isinstance(by_agent, Mapping | spaces.Dict) else ()
    return [[agent_id, space_to_json(space)] for agent_id, space in items if space is not None]


def _spaces_from_json(items: list[Any]) -> dict[Any, Any]:
    return {agent_id: space_from_json(document) for agent_id, document in items}
