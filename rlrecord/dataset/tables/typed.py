"""Python values of any types as one Arrow column, without losing any.

Bools, ints and floats widen into each other, unless an int is too large for a float. Lists and arrays
become lists. Values that share no such type become text: strings as they are, the rest as JSON.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.common.plain import plain
from rlrecord.format.dtypes import MAX_EXACT_INT

_BOOLS = (bool, np.bool_)
_INTS = (int, np.integer, np.bool_)
_NUMBERS = (*_INTS, float, np.floating)
_SEQUENCES = (list, tuple, np.ndarray)


def typed(values: list[Any]) -> pa.Array:
    """The values as an array of the one type that holds them all. None becomes null."""
    kinds = set(map(type, values)) - {type(None)}
    if np.ndarray in kinds and any(type(value) is np.ndarray and not value.ndim for value in values):
        return typed([value[()] if type(value) is np.ndarray else value for value in values])

    def are(*bases: type) -> bool:
        return all(issubclass(kind, bases) and kind is not np.timedelta64 for kind in kinds)

    if not kinds:
        return pa.nulls(len(values))
    if are(*_NUMBERS) and (numbers := _numbers(values, kinds)) is not None:
        return numbers
    if are(*_SEQUENCES):
        return _lists(values)
    if are(bytes, bytearray):
        return pa.array(values, pa.binary())
    return pa.array([None if value is None else as_text(value) for value in values], pa.string())


def as_text(value: Any) -> str:
    """A string as it is, with lone surrogates spelled out, and any other value as JSON."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()
    value = plain(value, key_text=as_text)
    return value if isinstance(value, str) else as_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def witnesses(array: pa.Array) -> list[Any]:
    """A few values that need the type that all of this array's do. See `common_type`."""
    if pa.types.is_list(array.type):
        return [witnesses(array.flatten())]
    if pa.types.is_integer(array.type):
        return list(pc.min_max(array).as_py().values())
    samples = {pa.null(): None, pa.bool_(): False, pa.float32(): np.float32(0), pa.float64(): 0.0, pa.binary(): b""}
    return [samples.get(array.type, "")]


def common_type(witness_lists: Iterable[list[Any]]) -> pa.DataType:
    """The type for several results of `typed`, from the witnesses of each."""
    return typed(list(itertools.chain.from_iterable(witness_lists))).type


def cast_typed(array: pa.Array | None, kind: pa.DataType, rows: int) -> pa.Array:
    """A result of `typed` in a type from `common_type`. None stands for nulls."""
    if array is None or array.type == pa.null():
        return pa.nulls(rows, kind)
    if array.type == kind:
        return array
    if kind == pa.string():
        return pa.array([None if value is None else as_text(value) for value in array.to_pylist()], kind)
    if pa.types.is_list(kind):
        items = array.flatten()
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        return _list_array(lengths, cast_typed(items, kind.value_type, len(items)), array.is_null())
    return array.cast(kind)


def _numbers(values: list[Any], kinds: set[type]) -> pa.Array | None:
    """Numbers of these Python and NumPy types as one array, or None if no type holds them all exactly."""
    if all(issubclass(kind, _BOOLS) for kind in kinds):
        return pa.array(values, pa.bool_())
    if kinds <= {np.float32, np.float16}:
        return _floats(values, np.float32)
    if all(issubclass(kind, _INTS) for kind in kinds):
        ints = values if kinds == {int} else [None if value is None else int(value) for value in values]
        for kind in (pa.int64(), pa.uint64()):
            with contextlib.suppress(OverflowError, pa.ArrowInvalid):
                return pa.array(ints, kind)
        return None
    has_ints = any(issubclass(kind, _INTS) for kind in kinds)
    if has_ints and any(isinstance(value, _INTS) and abs(int(value)) > MAX_EXACT_INT for value in values):
        return None
    return _floats(values, np.float64)


def _floats(values: list[Any], dtype: type) -> pa.Array:
    """Floats through NumPy, which is fast but turns None into NaN. Those rows become null."""
    numbers: Array = np.array(values, dtype)
    missing = np.isnan(numbers)
    missing[missing] = [values[row] is None for row in np.flatnonzero(missing).tolist()]
    return pa.array(numbers, mask=missing if missing.any() else None)


def _lists(values: list[Any]) -> pa.Array:
    present = [value for value in values if value is not None]
    vector_dtypes = {value.dtype if type(value) is np.ndarray and value.ndim == 1 else object for value in present}
    if vector_dtypes in ({np.dtype("float32")}, {np.dtype("float64")}):
        items = pa.array(np.concatenate(present))
    else:
        items = typed(list(itertools.chain.from_iterable(present)))
    lengths = [0 if value is None else len(value) for value in values]
    return _list_array(lengths, items, pa.array([value is None for value in values]))


def _list_array(lengths: Sequence[int], items: pa.Array, missing: pa.Array) -> pa.Array:
    offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=missing)
