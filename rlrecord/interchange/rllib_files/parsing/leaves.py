"""One policy's columns in one record, unpacked and taken apart into leaves."""

import math
from typing import Any

import numpy as np

from rlrecord.format.batch import Id
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.interchange.rllib_files.columns.arrays import NUMBER_KINDS, to_array, whole_numbers
from rlrecord.interchange.rllib_files.columns.nesting import show_path
from rlrecord.interchange.rllib_files.columns.tuples import SPACES, Tuples, has_unlike_items
from rlrecord.interchange.rllib_files.parsing import limits
from rlrecord.interchange.rllib_files.parsing.limits import BadRecord, Budget
from rlrecord.interchange.rllib_files.parsing.packed import is_packed, unpack
from rlrecord.interchange.rllib_files.parsing.records import NUMERIC, PolicyRows, SourceLeaves, SourcePath
from rlrecord.interchange.rllib_files.parsing.row_counts import count_rows

#: The columns with one plain value for each step, by which a record's steps are counted.
COUNTED_COLUMNS = ("terminateds", "dones", "eps_id", "t", "rewards")
#: An object with none of these is not a recording.
MAIN_COLUMNS = ("obs", "actions", "rewards")

_PLAIN = frozenset({bool, int, float})
#: Fewer rows than this stay in a list, until those of many records become an array together.
_FEW_ROWS = 8
#: From so many rows on, a list of ints or bools becomes an array at once.
_MANY_ROWS = 64


class LeafReader:
    """Reads the policies of one record, one after the other, within one budget for unpacking."""

    def __init__(self, tuples: Tuples, budget: Budget) -> None:
        self._tuples, self.budget = tuples, budget

    def read(self, columns: dict[str, Any], policy_id: Id, *, may_have_tuples: bool) -> PolicyRows:
        """The checked leaves of one policy.

        Args:
            may_have_tuples: Whether a list may be a tuple of columns, as RLlib writes a Tuple space in a batch.
        """
        if first_present(columns, MAIN_COLUMNS) is None:
            names = ", ".join(map(str, columns))[:200] or "none"
            raise BadRecord(f"it has none of the columns obs, actions and rewards (its keys are: {names})")
        leaves: SourceLeaves = {}
        self._policy_id, self._leaves = policy_id, leaves
        steps = None
        if may_have_tuples and (counted := first_present(columns, COUNTED_COLUMNS)) is not None:
            columns[counted] = value = self._unpacked(columns[counted])
            steps = len(value) if isinstance(value, list | np.ndarray) else None
        for name, value in columns.items():
            if type(value) is not list:
                # In a table, a column that a batch lacks is null.
                if value is not None:
                    self._add((name,), self._unpacked(value), steps)
            elif len(value) >= _MANY_ROWS and (whole := whole_numbers(value)) is not None:
                leaves[name,] = whole
            # Other plain numbers stay in their list too, since NumPy's cost for each call outweighs that for each row.
            elif value and type(value[0]) in _PLAIN and (len(value) == 1 or _are_numbers(value)):
                leaves[name,] = value
            elif name in INFO_COLUMNS:
                self._add_rows((name,), value)
            else:
                self._add((name,), value, steps)
        self._tuples.note_order(policy_id, columns)
        return count_rows(leaves)

    def _unpacked(self, value: Any) -> Any:
        """`JsonWriter` packs each of its `compress_columns` as one value."""
        if type(value) is list:
            return value
        if is_packed(value):
            value = unpack(value, self.budget)
        return value[()] if isinstance(value, np.ndarray) and not value.ndim else value

    def _add(self, path: SourcePath, value: Any, steps: int | None) -> None:
        """Add a column, or a dict or tuple of columns, which is how a batch holds a Dict or Tuple space.

        Args:
            steps: The number of steps, given where a list may be a tuple of columns.
        """
        if len(path) > limits.MAX_NESTING:
            raise limits.too_deep()
        if isinstance(value, np.ndarray) and value.ndim:
            if value.dtype.kind in NUMBER_KINDS:
                self._leaves[path] = value
                return
            value, steps = value.tolist(), None
        if isinstance(value, dict) and path[0] not in INFO_COLUMNS:
            for key, inner in value.items():
                if not isinstance(key, str | int | np.integer):
                    raise BadRecord(f"{show_path(path)} has the key {key!r:.60}, but keys must be strings or ints")
                self._add((*path, key), inner, steps)
        elif isinstance(value, tuple) or self._tuples.is_tuple(self._policy_id, path, value, steps):
            for index, inner in enumerate(value):
                self._add((*path, (index,)), inner, steps)
        elif type(value) is list:
            self._add_rows(path, value)
        else:
            raise BadRecord(f"{show_path(path)} is {value!r:.60}, but a batch has a list or a packed value there")

    def _add_rows(self, path: SourcePath, rows: list[Any]) -> None:
        """Add a list with an item for each row.

        `SampleBatch.compress` and the new API stack pack each row by itself. A step or an episode holds a Dict or
        Tuple space, and a model's state, as a dict or tuple in each row.
        """
        if rows and is_packed(rows[0]):
            rows = [unpack(row, self.budget) if is_packed(row) else row for row in rows]
        if path[0] in INFO_COLUMNS:
            limits.check_infos(rows)
            self._leaves[path] = rows
        elif rows and (path[0] in SPACES or path[0].startswith("state_")) and (columns := _as_columns(rows)):
            self._add(path, columns, None)
        elif len(rows) < _FEW_ROWS and rows and path[0] not in NUMERIC and _are_flat(rows):
            self._leaves[path] = rows
        else:
            self._leaves[path] = array = to_array(rows)
            if len(path) == 1 and path[0] in NUMERIC and array.dtype == object:
                self._leaves[path] = _only_numbers(path[0], rows)


def first_present(columns: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of the names whose column is there and is not null."""
    for name in names:
        if columns.get(name) is not None:
            return name
    return None


def _are_numbers(rows: list[Any]) -> bool:
    try:
        return type(sum(rows)) in _PLAIN
    except (TypeError, OverflowError):
        return False


def _are_flat(rows: list[Any]) -> bool:
    """Whether each row is text, an array, or a flat list of numbers, and so cannot be nested too deep."""
    return all(
        isinstance(row, str | np.ndarray) or (type(row) is list and _PLAIN.issuperset(map(type, row))) for row in rows
    )


def _as_columns(rows: list[Any]) -> Any:
    """Rows that are all alike dicts or tuples, as a dict or a tuple of columns; other rows as None.

    JSON writes a tuple as a list, so a short list counts as one if its items could not form an array.
    """
    first = rows[0]
    if isinstance(first, dict):
        are_alike = all(isinstance(row, dict) and row.keys() == first.keys() for row in rows)
        return {key: [row[key] for row in rows] for key in first} if are_alike else None
    is_tuple = isinstance(first, tuple) or (type(first) is list and len(first) <= 64 and has_unlike_items(first))
    if is_tuple and all(isinstance(row, tuple | list) and len(row) == len(first) for row in rows):
        return tuple(map(list, zip(*rows, strict=True)))
    return None


def _only_numbers(name: str, rows: list[Any]) -> Any:
    """A `NUMERIC` column that did not become numbers is bad, unless it is rewards with NaN written as null."""
    if name == "rewards" and all(isinstance(row, int | float) or _is_null(row) for row in rows):
        array = to_array([math.nan if _is_null(row) else row for row in rows])
        if array.dtype != object:
            return array
    odd = next((row for row in rows if not isinstance(row, int | float | np.generic)), rows[0])
    raise BadRecord(f"{name} holds {odd!r:.60}, but must hold a number or a bool for each step")


def _is_null(row: Any) -> bool:
    return row is None or (isinstance(row, str) and row == "null")
