"""The rows of one leaf as an array that holds every value, whatever types JSON left of them."""

import contextlib
import functools
import math
import operator
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.dtypes import MAX_EXACT_INT
from rlrecord.format.layout import WIDE_BYTES
from rlrecord.interchange.rllib_files import limits

#: NumPy's kinds of dtype for bools and numbers.
NUMBER_KINDS = "biufc"

_MAX_DIMENSIONS = 16
#: The least that a number takes on its way through lists, which is how rows of different dtypes are joined.
_BYTES_IN_LISTS = 32
# pandas writes NaN as null, and `JsonWriter` writes NumPy's NaN scalars as "null".
_NAN = (None, "null")


def to_array(rows: list[Any]) -> Array:
    """Numbers of one shape become an array of those; anything else, an array of one object for each row."""
    if (array := _numbers(rows)) is not None:
        return array
    limits.check_nesting(rows)
    if all(isinstance(row, list | np.ndarray) for row in rows):
        ragged = [_numbers(row) if isinstance(row, list) else row for row in rows]
        if all(row is not None and row.dtype.kind in "biuf" and row.ndim for row in ragged):
            return object_array(ragged)
    return object_array(rows)


def stacking_size(rows: list[Any]) -> int:
    """About how much memory `to_array` takes for rows that are arrays."""
    arrays = [row for row in rows if isinstance(row, np.ndarray)]
    if len(arrays) < len(rows) or len({array.dtype for array in arrays}) > 1:
        return _BYTES_IN_LISTS * sum(array.size for array in arrays)
    return sum(array.nbytes for array in arrays) if len({array.shape for array in arrays}) == 1 else 0


def chained(lists: Iterable[Any]) -> list[Any]:
    """The lists end to end, faster than `itertools.chain` gives them."""
    return functools.reduce(operator.iconcat, lists, [])


def narrowed(floats: Array) -> Array:
    """As float32 if that changes no value. JSON spells a float32 as the float64 that equals it."""
    with np.errstate(over="ignore"):
        narrow = floats.astype(np.float32)
    same = narrow == floats
    return narrow if same.all() or np.isnan(floats[~same]).all() else floats


def _numbers(rows: list[Any]) -> Array | None:
    """Rows of numbers, or of evenly nested lists of them, as one array; other rows as None."""
    if rows and isinstance(rows[0], np.ndarray | np.generic):
        return _stacked(rows)
    shape, flat = [len(rows)], rows
    while flat and type(flat[0]) is list:
        try:
            if len(shape) > _MAX_DIMENSIONS or len(set(map(list.__len__, flat))) > 1:
                return None
        except TypeError:  # Not all are lists.
            return None
        shape.append(len(flat[0]))
        flat = chained(flat)
    array = _flat_numbers(flat) if flat else np.empty(0, np.float32)
    if array is None:
        return None
    is_image = len(shape) > 3 or math.prod(shape[1:]) >= WIDE_BYTES
    if is_image and array.dtype == np.int64 and array.min() >= 0 and array.max() <= 255:
        array = array.astype(np.uint8)
    return array.reshape(shape)


def whole_numbers(flat: list[Any]) -> Array | None:
    """A list of only bools, or only ints of 64 bits, as an array."""
    # `struct` is several times as fast as NumPy here, and refuses what it would have to change.
    kind = type(flat[0])
    try:
        if kind is int:
            return np.frombuffer(struct.Struct(f"{len(flat)}q").pack(*flat), np.int64)
        if kind is bool and not (flags := bytes(flat)).strip(b"\0\1"):
            return np.frombuffer(flags, bool)
    except (struct.error, TypeError, ValueError):
        pass
    return None


def _flat_numbers(flat: list[Any]) -> Array | None:
    """Try the fast ways that suit most lists, before the one that looks at every item's type."""
    if (whole := whole_numbers(flat)) is not None:
        return whole
    if type(flat[0]) in (int, float):
        with contextlib.suppress(struct.error, TypeError, ValueError, OverflowError):
            floats = np.frombuffer(struct.Struct(f"{len(flat)}d").pack(*flat))
            if np.abs(floats).max() < MAX_EXACT_INT:
                return narrowed(floats)
    return _mixed_numbers(flat)


def _mixed_numbers(flat: list[Any]) -> Array | None:
    """Numbers of any mix of types as an array, or None if no dtype holds them all exactly."""
    flat = [item.item() if isinstance(item, np.generic) else item for item in flat]
    types = set(map(type, flat))
    if types <= {bool, int}:
        low, high = min(flat), max(flat)
        if -(2**63) <= low <= high < 2**63:
            return np.array(flat, bool if types == {bool} else np.int64)
        return np.array(flat, np.uint64) if 0 <= low <= high < 2**64 else None
    if float not in types or not types <= {bool, int, float, str, type(None)}:
        return None
    if any(
        (type(item) is int and abs(item) > MAX_EXACT_INT) or (type(item) is str and item != "null") for item in flat
    ):
        return None
    return narrowed(np.array([math.nan if item in _NAN else item for item in flat], np.float64))


def _stacked(rows: list[Any]) -> Array | None:
    """`_numbers` for rows that were unpacked, the first of which has a dtype already."""
    first = rows[0]
    if first.dtype.kind not in NUMBER_KINDS:
        return None
    if not all(isinstance(row, np.ndarray | np.generic) and row.dtype == first.dtype for row in rows):
        return _numbers([row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in rows])
    return np.array(rows) if all(row.shape == first.shape for row in rows) else None
