"""What an env gave and was given, as columns that are nested and shaped as its spaces are."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import object_array
from rlrecord.format.arrays import CONVERSION_ERRORS, is_foreign_array, to_numpy
from rlrecord.format.dtypes import is_number
from rlrecord.recording.env_log import snapshot
from rlrecord.recording.rows import stack_rows

REWARDS = spaces.Box(-np.inf, np.inf, (), np.float64)
_SMALL = frozenset({type(None), bool, int, float, np.bool_, np.int64, np.float32, np.float64})
#: `size_of` looks no deeper, since an info may contain itself.
_MAX_SIZED_DEPTH = 6


class ValueCopier:
    """Copies a space's values for `column_in`. An array of a Box's own form becomes bytes, which join far faster."""

    def __init__(self, space: Any) -> None:
        self._form = (space.dtype, space.shape) if isinstance(space, spaces.Box) else None

    def copy(self, value: Any) -> Any:
        if type(value) is np.ndarray and (value.dtype, value.shape) == self._form:
            return value.tobytes()
        return snapshot(value)


def column_in(space: Any, items: Sequence[Any]) -> Any:
    """A column of a space's values. Those that do not fit the space are kept as they are.

    Only the space tells a Tuple's value from a vector that was given as a tuple.
    """
    if isinstance(space, spaces.Box) and bytes in (kinds := set(map(type, items))):
        if kinds == {bytes}:
            return np.frombuffer(b"".join(items), space.dtype).reshape(len(items), *space.shape)
        items = [column_in(space, [item])[0] if type(item) is bytes else item for item in items]
    if isinstance(space, spaces.Dict):
        if all(isinstance(item, Mapping) and item.keys() == items[0].keys() for item in items):
            keys = [*(key for key in space if key in items[0]), *(key for key in items[0] if key not in space.spaces)]
            return {key: column_in(space.get(key), [item[key] for item in items]) for key in keys}
    elif isinstance(space, spaces.Tuple):
        if all(isinstance(item, tuple | list | np.ndarray) and len(item) == len(space) for item in items):
            return tuple(map(column_in, space, zip(*items, strict=True)))
    elif space is None:
        return stack_rows(list(items))
    elif space.shape is not None and (numbers := _numbers(items, space.shape)) is not None:
        return _in_form(space, numbers)
    return object_array(list(items))


def copy_of_batch(space: Any, batch: Any) -> Any:
    """A vector env's values as a column, with a row for each sub-env. `space` is that of one."""
    if type(batch) is np.ndarray and space.shape is not None:
        return _in_form(space, batch.copy())
    if isinstance(space, spaces.Dict):
        return {key: copy_of_batch(inner, batch[key]) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(copy_of_batch, space, batch))
    if space.shape is None:
        return object_array(list(map(snapshot, batch)))
    if isinstance(batch, list | tuple):
        return column_in(space, batch)
    return _in_form(space, to_numpy(batch).copy())


def size_of(values: Iterable[Any], depth: int = 0) -> int:
    """About how many bytes these values take, without their single numbers. It runs at every step."""
    size = 0
    for value in values:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            size += value.nbytes
        elif kind in _SMALL or (kind is dict and not value):
            continue
        elif kind is dict and _SMALL.issuperset(map(type, value.values())):  # Most infos are like this.
            size += sys.getsizeof(value)
        elif isinstance(value, dict | list | tuple | np.ndarray) and depth < _MAX_SIZED_DEPTH:
            items = value.values() if isinstance(value, dict) else getattr(value, "flat", value)
            size += sys.getsizeof(value) + size_of(items, depth + 1)
        else:
            size += int(getattr(value, "nbytes", 0)) or sys.getsizeof(value)
    return size


def _numbers(items: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """The items as one array of numbers, or None. They may spell a shape in several ways, as `1` and `[1]` do."""
    try:
        numbers = np.array(items)
    except CONVERSION_ERRORS:
        try:
            numbers = np.array([np.reshape(to_numpy(x) if is_foreign_array(x) else x, shape) for x in items])
        except CONVERSION_ERRORS:
            return None
    return numbers if is_number(numbers.dtype) else None


def _in_form(space: Any, numbers: Any) -> Any:
    """Rows in a leaf space's shape if they have its size. Whole numbers for a space of floats become floats."""
    if numbers.shape[1:] != space.shape and math.prod(numbers.shape[1:]) == math.prod(space.shape):
        numbers = numbers.reshape(len(numbers), *space.shape)
    if space is REWARDS or (space.dtype is not None and space.dtype.kind == "f" and numbers.dtype.kind in "biu"):
        floats = numbers.astype(space.dtype, copy=False)
        return floats if space is REWARDS or (floats == numbers).all() else numbers
    return numbers
