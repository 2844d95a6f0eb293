"""Python values of any types as one Arrow column, without losing any.

Bools, ints and floats widen into each other, unless an int is too large for a float. Lists and arrays
become lists. Values that share no such type become text: strings as they are, the rest as JSON.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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
_DTYPES = {pa.from_numpy_dtype(name): np.dtype(name) for name in ("bool", "int64", "uint64", "float32", "float64")}
#: An array or bytes with more items than this is large.
_SMALL = 256


class Packed(NamedTuple):
    """A column that takes no more memory than its values did, until `cast_typed` makes an Arrow array of it.

    That array has a null for every row without a value, and 8 bytes for every pixel of an image.

    Attributes:
        places: The row of each value, or None if there is one for each row.
        array: The result of `typed`. With `large`, that is of small stand-ins which need the same type.
        large: The values as they were given, if there are large arrays or bytes among them.
    """

    places: Array | None
    array: pa.Array
    large: list[Any] | None = None


def pack(values: list[Any], places: Sequence[int] | None = None) -> Packed:
    rows = None if places is None else np.array(places, np.int64)
    # Beside a value of any other kind, large ones would become text.
    first = next((value for value in values if value is not None), None)
    if isinstance(first, (*_SEQUENCES, bytes, bytearray)) and any(map(_is_large, values)):
        stand_ins = typed(list(map(_shrunk, values)))
        if innermost(stand_ins.type) != pa.string():
            return Packed(rows, stand_ins, values)
    return Packed(rows, typed(values))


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


def witnesses(array: pa.Array | Packed) -> list[Any]:
    """A few values that need the type that all of this array's do. See `common_type`."""
    if isinstance(array, Packed):
        return witnesses(array.array)
    if pa.types.is_list(array.type):
        return [witnesses(array.flatten())]
    if pa.types.is_integer(array.type):
        return list(pc.min_max(array).as_py().values())
    samples = {pa.null(): None, pa.bool_(): False, pa.float32(): np.float32(0), pa.float64(): 0.0, pa.binary(): b""}
    return [samples.get(array.type, "")]


def common_type(witness_lists: Iterable[list[Any]]) -> pa.DataType:
    """The type for several results of `typed`, from the witnesses of each."""
    return typed(list(itertools.chain.from_iterable(witness_lists))).type


def cast_typed(array: pa.Array | Packed | None, kind: pa.DataType, rows: int) -> pa.Array:
    """A result of `typed` or `pack` in a type from `common_type`. None stands for nulls."""
    if isinstance(array, Packed):
        values = cast_typed(array.array if array.large is None else typed(array.large), kind, len(array.array))
        if array.places is None:
            return values
        indices = np.full(rows, -1)
        indices[array.places] = np.arange(len(values))
        return values.take(pa.array(indices, mask=indices < 0))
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


def as_cell(value: Any, kind: pa.DataType) -> Any:
    """What a value would come back as from an Arrow array of this type, whose `innermost` is not text."""
    if type(value) is np.ndarray and not value.ndim:
        value = value[()]
    if value is None:
        return None
    dtype = _DTYPES.get(innermost(kind))
    if dtype is not None and (_is_numbers(value) or not pa.types.is_list(kind)):
        return np.asarray(value, dtype).tolist()
    return [as_cell(item, kind.value_type) for item in value] if pa.types.is_list(kind) else bytes(value)


def as_array_cell(value: Any, kind: pa.DataType) -> Any:
    """As `as_cell`, but a large array stays as it was written."""
    if _is_numbers(value) and value.size > _SMALL:
        return np.require(value, requirements="W")
    if isinstance(value, list | tuple) and _is_large(value):
        return [as_array_cell(item, kind.value_type) for item in value]
    return as_cell(value, kind)


def innermost(kind: pa.DataType) -> pa.DataType:
    return innermost(kind.value_type) if pa.types.is_list(kind) else kind


def items_in(value: Any) -> int:
    """How many numbers or bytes a value holds."""
    if isinstance(value, list | tuple):
        return sum(map(items_in, value))
    return len(value) if isinstance(value, bytes | bytearray) else int(getattr(value, "size", 1))


def _is_numbers(value: Any) -> bool:
    """Whether this is a plain array of bools, ints or floats."""
    return type(value) is np.ndarray and value.dtype.char in "?bBhHiIlLqQefd"


def _is_large(value: Any) -> bool:
    """Whether this is a large array or bytes, or a list with one, as a list of frames is."""
    if type(value) is np.ndarray:
        return value.size > _SMALL and _is_numbers(value)
    if isinstance(value, list | tuple):
        # A list of numbers may be long, so its first item speaks for the rest.
        return bool(value) and any(map(_is_large, value if type(value[0]) is np.ndarray else value[:1]))
    return isinstance(value, bytes | bytearray) and len(value) > _SMALL


def _shrunk(value: Any) -> Any:
    """A small value that needs the same type."""
    if not _is_large(value):
        return value
    if isinstance(value, np.ndarray):
        return _extremes(value).reshape(*[1] * (value.ndim - 1), -1)
    return list(map(_shrunk, value)) if isinstance(value, list | tuple) else b""


def _extremes(numbers: Array) -> Array:
    """The numbers that decide an array's type. Only the size of ints does."""
    return np.array([numbers.min(), numbers.max()]) if numbers.dtype.kind in "iu" else numbers.flat[:1]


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
    elif (items := _items_of_arrays(present)) is None:
        items = typed(list(itertools.chain.from_iterable(present)))
    lengths = [0 if value is None else len(value) for value in values]
    return _list_array(lengths, items, pa.array([value is None for value in values]))


def _items_of_arrays(arrays: list[Any]) -> pa.Array | None:
    """`typed` of the arrays' items, with no Python object for each. None unless all are numbers of one `ndim`."""
    if not all(map(_is_numbers, arrays)) or len({array.ndim for array in arrays}) != 1:
        return None
    filled = [array for array in arrays if array.size]
    by_dtype = ([array for array in filled if array.dtype == dtype] for dtype in {array.dtype for array in filled})
    kind = typed([number for alike in by_dtype for number in _extremes(np.concatenate(alike, axis=None))]).type
    if kind not in _DTYPES:
        return None
    items = pa.array(np.concatenate(filled, axis=None, dtype=_DTYPES[kind], casting="unsafe"))
    for axis in range(arrays[0].ndim - 1, 0, -1):
        lists = [math.prod(array.shape[:axis]) for array in arrays]
        items = _list_array(np.repeat([array.shape[axis] for array in arrays], lists), items, None)
    return items


def _list_array(lengths: Sequence[int] | Array, items: pa.Array, missing: pa.Array | None) -> pa.Array:
    offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=missing)
