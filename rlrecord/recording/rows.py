"""The columns of a live recording, and how fragments are cut and joined."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.trees import map_tree
from rlrecord.errors import BatchError
from rlrecord.format.batch import Id, Part
from rlrecord.format.dtypes import is_number
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS

#: The columns that come first in a live recording, on both API stacks. The model's outputs follow by name.
STEP_COLUMNS = (
    *("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds"),
    *("infos", "new_infos", "eps_id", "t", "env_t"),
)
#: The agent of a single-agent env, as RLlib's new API stack names it.
DEFAULT_AGENT = "default_agent"
#: The seed of an episode's reset, on each of its rows, and whether it had one. If not, the seed is 0.
RESET_SEED, HAS_RESET_SEED = "reset_seed", "has_reset_seed"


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


def join_rows(columns: list[Any]) -> Any:
    """Columns that are nested alike, end to end."""
    if type(columns[0]) is np.ndarray:
        return np.concatenate(columns)
    if isinstance(columns[0], Mapping | tuple):
        return map_tree(lambda *leaves: join_rows(list(leaves)), *columns)
    return [row for column in columns for row in column]


def rows_of(column: Any, rows: slice | Array) -> Any:
    """Some rows of a column, which may be nested: a slice, or an array of their numbers."""
    if type(column) is np.ndarray:
        return column[rows]
    if isinstance(column, Mapping | tuple):
        return map_tree(lambda leaf: rows_of(leaf, rows), column)
    return [column[row] for row in rows] if isinstance(column, list) and not isinstance(rows, slice) else column[rows]


def column_of_output(output: str) -> str:
    """The column of a model's output, which must not take the name of a step's own."""
    return f"model_{output}" if output in STEP_COLUMNS or output in ENV_OBSERVATION_COLUMNS.values() else output


def stack_rows(items: list[Any]) -> Any:
    """Items as a column: an array, or dicts and tuples of those, where they are alike, and else the list."""
    first = items[0] if items else None
    if isinstance(first, dict):
        if first and all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
            return {key: stack_rows([item[key] for item in items]) for key in first}
    elif isinstance(first, tuple):
        if first and all(isinstance(item, tuple) and len(item) == len(first) for item in items):
            return tuple(stack_rows(list(column)) for column in zip(*items, strict=True))
    elif isinstance(first, np.ndarray | np.number | np.bool_ | int | float) and len(set(map(np.shape, items))) == 1:
        stacked = np.array(items)
        return stacked if is_number(stacked.dtype) else items
    return items


def same_values(a: Any, b: Any, tolerance: float = 0.0) -> bool:
    """Whether two values or columns hold the same, whatever their dtypes. NaN equals NaN.

    Args:
        tolerance: By how much floats may differ, as a share of their size or of 1.
    """
    if isinstance(a, Mapping) or isinstance(b, Mapping):
        is_alike = isinstance(a, Mapping) and isinstance(b, Mapping) and a.keys() == b.keys()
        return is_alike and all(same_values(a[key], b[key], tolerance) for key in a)
    if _holds_items(a) or _holds_items(b):
        is_alike = all(_holds_items(value) or np.ndim(value) for value in (a, b)) and len(a) == len(b)
        return is_alike and all(same_values(x, y, tolerance) for x, y in zip(a, b, strict=True))
    x, y = np.asarray(a), np.asarray(b)
    if x.size != y.size or x.shape[:1] != y.shape[:1]:
        return False
    x, y = x.reshape(-1), y.reshape(-1)
    if x.dtype.kind not in "biuf" or y.dtype.kind not in "biuf":
        return a is b or x.tolist() == y.tolist()
    if tolerance and "f" in (x.dtype.kind, y.dtype.kind):
        return bool(np.allclose(x, y, tolerance, tolerance, equal_nan=True))
    return bool(np.array_equal(x, y) or np.array_equal(x, y, equal_nan=True))


def _holds_items(value: Any) -> bool:
    return isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    )
