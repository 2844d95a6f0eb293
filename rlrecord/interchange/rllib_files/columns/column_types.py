"""One type for each column of a whole dataset: the narrowest that changes none of its values."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.batch import Id
from rlrecord.format.dtypes import MAX_EXACT_INT
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.interchange.rllib_files.columns.arrays import NUMBER_KINDS
from rlrecord.interchange.rllib_files.columns.tuples import Tuples
from rlrecord.interchange.rllib_files.records import SourcePath


class ColumnType(NamedTuple):
    """What the rows of a leaf are.

    Attributes:
        kind: `array`, `ragged` (arrays whose first dimension varies), `text` or `json`.
        shape: The shape of one row. For a ragged leaf it leaves out the first dimension.
        has_negatives, has_huge_ints: Whether its ints rule out an unsigned dtype, and a float one.
    """

    kind: str
    dtype: str = "object"
    shape: tuple[int, ...] = ()
    has_negatives: bool = False
    has_huge_ints: bool = False

    @property
    def ragged_shape(self) -> tuple[int, ...] | None:
        """A row's shape without its first dimension, or None for a row that has none."""
        return self.shape if self.kind == "ragged" else self.shape[1:] if self.shape else None


class _JsonText(str):
    """Text that the writer stores as JSON. `np.str_` would do, but drops a NUL at the end."""


_JSON, _TEXT = ColumnType("json"), ColumnType("text")


def type_of(array: Array, path: SourcePath) -> ColumnType:
    """The narrowest type for the rows of this leaf."""
    if array.dtype != object:
        return _array_type(array, "array")
    if path[0] in INFO_COLUMNS:
        return _JSON
    types = set(map(type, array)) - {type(None)}
    if types == {np.ndarray} and all(row is not None and row.ndim and row.dtype != object for row in array):
        # An empty list says nothing about what the others hold.
        rows = [row for row in array if len(row)] or array[:1]
        return functools.reduce(functools.partial(widen, path), (_array_type(row, "ragged") for row in rows))
    return _TEXT if types == {str} else _JSON


def widen(path: SourcePath, a: ColumnType, b: ColumnType) -> ColumnType:
    """The narrowest type that holds a leaf's values of both types. JSON holds any."""
    if a == b:
        return a
    if not {a.kind, b.kind} <= {"array", "ragged"}:
        # The old API stack numbers its episodes, and the new one names them.
        return _TEXT if path == ("eps_id",) and _TEXT in (a, b) else _JSON
    kind, shape = a.kind, a.shape
    if (kind, shape) != (b.kind, b.shape):
        if a.ragged_shape is None or a.ragged_shape != b.ragged_shape:
            return _JSON
        kind, shape = "ragged", a.ragged_shape
    has_negatives, has_huge_ints = a.has_negatives or b.has_negatives, a.has_huge_ints or b.has_huge_ints
    dtype = np.promote_types(a.dtype, b.dtype)
    if dtype.kind in "fc":
        if {np.dtype(a.dtype).kind, np.dtype(b.dtype).kind} == {"i", "u"} and not has_negatives:
            dtype = np.dtype(np.uint64)
        elif has_huge_ints:
            return _JSON
    return ColumnType(kind, dtype.name, shape, has_negatives, has_huge_ints)


def cast_to_type(array: Array, target: ColumnType) -> Array:
    """The rows in a form that the writer stores as `target`, which must be at least as wide as their type."""
    if target.kind == "array":
        return array.astype(target.dtype, copy=False)
    if target.kind == "ragged":
        return object_array([row.astype(target.dtype, copy=False).reshape(len(row), *target.shape) for row in array])
    if array.dtype != object:
        return object_array(list(map(str, array.tolist())) if target.kind == "text" else array.tolist())
    if target.kind != "json" or dict in map(type, array):
        return array
    if (types := set(map(type, array))) <= {str, type(None), np.ndarray}:
        # The writer goes by the rows that it is given, and would store these as text or as numbers.
        if types == {np.ndarray}:
            return object_array([row.tolist() for row in array])
        return object_array([_JsonText(row) if type(row) is str else row for row in array])
    return array


def concatenate_typed(arrays: list[Array], path: SourcePath) -> Array:
    """The arrays end to end, in a type that changes no value. NumPy's promotion would round large ints."""
    first = arrays[0]
    if any(array.dtype != first.dtype or array.shape[1:] != first.shape[1:] for array in arrays):
        target = functools.reduce(functools.partial(widen, path), (type_of(array, path) for array in arrays))
        arrays = [cast_to_type(array, target) for array in arrays]
    return first if len(arrays) == 1 else np.concatenate(arrays)


def example_of(column: ColumnType) -> Array:
    """An array from which the writer infers this type."""
    if column.kind == "array":
        return np.zeros((0, *column.shape), column.dtype)
    if column.kind == "ragged":
        return object_array([np.zeros((1, *column.shape), column.dtype)])
    return object_array([""] if column.kind == "text" else [None])


class TypePlan:
    """What is known of every column so far. It only ever widens.

    Attributes:
        types: The type of each leaf, by policy and then by path.
        optional: By policy, the leaves that some steps lack.
        takes_turns: Whether the source's `t` is known to count the env's steps, some of which an agent sits out.
        kept_t: Whether some of the source's `t` was taken for the agent's own count.
    """

    def __init__(self, tuples: Tuples | None = None, *, takes_turns: bool = False) -> None:
        self.types: dict[Id, dict[SourcePath, ColumnType]] = {}
        self.optional: dict[Id, set[SourcePath]] = {}
        self.tuples = tuples or Tuples()
        self.takes_turns, self.kept_t = takes_turns, False

    def add(self, policy_id: Id, seen: dict[SourcePath, ColumnType], optional: Iterable[SourcePath] = ()) -> None:
        """Widen the plan by the types of some steps. A leaf that they or the earlier ones lack becomes optional."""
        types = self.types.setdefault(policy_id, dict(seen))
        self.optional.setdefault(policy_id, set()).update(optional, types.keys() ^ seen.keys())
        for path, column in seen.items():
            types[path] = widen(path, types.get(path, column), column)
        for path in seen:
            # The writer stores a frame once only if both columns have one dtype.
            if path[0] == "obs" and (twin := ("new_obs", *path[1:])) in types:
                wider = widen(path, types[path], types[twin])
                if wider.kind == types[path].kind == types[twin].kind:
                    types[path] = types[twin] = wider

    def merge(self, other: "TypePlan") -> None:
        for policy_id, types in other.types.items():
            self.add(policy_id, types, other.optional[policy_id])
        self.tuples.merge(other.tuples)
        self.takes_turns |= other.takes_turns
        self.kept_t |= other.kept_t

    def schema(self, policy_id: Id) -> tuple[Any, ...]:
        """A policy's columns as a value to compare. It is equal for two plans if they give the same files."""
        types, optional = self.types[policy_id], self.optional[policy_id]
        # Optional columns come last, so a derived `t` that turns out to be one is stored as before.
        is_t_last = next(reversed(types)) == ("t",) and optional == {("t",)}
        stored = [(path, column.kind, column.dtype, column.shape) for path, column in types.items()]
        return stored, set() if is_t_last else set(optional)


def _array_type(array: Array, kind: str) -> ColumnType:
    if array.dtype.kind not in NUMBER_KINDS:
        return _JSON
    if array.dtype.kind == "i" or array.dtype == np.uint64:
        low, high = int(array.min(initial=0)), int(array.max(initial=0))
        return ColumnType(kind, array.dtype.name, array.shape[1:], low < 0, max(-low, high) > MAX_EXACT_INT)
    return ColumnType(kind, array.dtype.name, array.shape[1:])
