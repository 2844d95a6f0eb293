"""The columns of a live recording, and how fragments are cut and joined."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.errors import BatchError
from rlrecord.format.batch import Id, Part

#: The columns that come first in a live recording, on both API stacks. The model's outputs follow by name.
STEP_COLUMNS = (
    *("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds"),
    *("infos", "new_infos", "eps_id", "t", "env_t"),
)


class Fragment(NamedTuple):
    """Consecutive steps of one agent in one episode."""

    agent_id: Any
    rows: int
    columns: dict[str, Any]


def part_of_fragments(policy_id: Id, fragments: Sequence[Fragment]) -> Part:
    """One part of fragments that have the same columns. It is far cheaper to write than a part for each."""
    agents = [fragment.agent_id for fragment in fragments]
    agent_id = agents[0]
    if agents.count(agent_id) != len(agents):
        agent_id = [agent for agent, rows, _ in fragments for agent in [agent] * rows]
    columns = {}
    for name in fragments[0].columns:
        try:
            columns[name] = join_rows([fragment.columns[name] for fragment in fragments])
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise BatchError(
                f"{name} differs in shape between the episodes or agents of {policy_id!r} ({error}). "
                "Map agents with different spaces to different policies."
            ) from error
    return Part(columns, policy_id, agent_id)


def join_rows(values: list[Any]) -> Any:
    first = values[0]
    if type(first) is np.ndarray:
        return np.concatenate(values)
    if isinstance(first, Mapping):
        return {key: join_rows([value[key] for value in values]) for key in first}
    if isinstance(first, tuple):
        return tuple(join_rows(list(column)) for column in zip(*values, strict=True))
    return [row for value in values for row in value]


def rows_of(value: Any, rows: slice | Array) -> Any:
    """Some rows of a column, which may be nested: a slice, or an array of their numbers."""
    if type(value) is np.ndarray:
        return value[rows]
    if isinstance(value, Mapping):
        return {key: rows_of(inner, rows) for key, inner in value.items()}
    if isinstance(value, list) and not isinstance(rows, slice):
        return [value[row] for row in rows]
    return tuple(rows_of(inner, rows) for inner in value) if isinstance(value, tuple) else value[rows]
