"""Stored Arrow arrays as the values in their cells."""

import bisect
import itertools
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import cast, is_number, parse_dtype
from rlrecord.format.objects.object_column import decode_objects


class ObjectCells:
    """A JSON column with its notes, prepared once so that any run of its rows is cheap to decode."""

    def __init__(self, texts: pa.Array, notes: pa.Array | None) -> None:
        texts = pc.fill_null(texts, "null") if texts.null_count else texts
        self._joined = memoryview(pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), ",")[0].as_buffer())
        self._starts = np.zeros(len(texts) + 1, np.int64)
        np.cumsum(pc.binary_length(texts).to_numpy() + 1, out=self._starts[1:])
        self._noted: list[int] = []
        self._codes: list[int] = []
        self._notes: list[Any] = []
        if notes is not None and notes.null_count < len(notes):
            encoded = notes.drop_null().dictionary_encode()
            self._noted = np.flatnonzero(valid_rows(notes)).tolist()
            self._codes = encoded.indices.to_numpy().tolist()
            self._notes = list(map(orjson.loads, encoded.dictionary.to_pylist()))

    def decode(self, start: int, stop: int) -> list[Any]:
        if start == stop:
            return []
        first, last = bisect.bisect_left(self._noted, start), bisect.bisect_left(self._noted, stop)
        by_code: dict[int, list[int]] = {code: [] for code in set(self._codes[first:last])}
        for row, code in zip(self._noted[first:last], self._codes[first:last], strict=True):
            by_code[code].append(row - start)
        texts = self._joined[self._starts[start] : self._starts[stop] - 1]
        return decode_objects(texts, [(self._notes[code], rows) for code, rows in by_code.items()])


def flat_values(array: pa.Array, column: Column) -> Array:
    """The stored numbers of an array without nulls, as a flat view where that can be."""
    if column.encoding == "bytes":
        return byte_rows(array).reshape(-1).view(parse_dtype(column.dtype))
    flat: Array = (array if column.encoding == "scalar" else array.flatten()).to_numpy(zero_copy_only=False)
    return flat if is_number(parse_dtype(column.dtype)) else np.empty(0, parse_dtype(column.dtype))


def ragged_rows(array: pa.Array, dtype: str, shape: tuple[int, ...]) -> list[Array]:
    flat = cast(array.flatten().to_numpy(zero_copy_only=False), parse_dtype(dtype))
    offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int64)
    return [flat[start:stop].reshape(shape) for start, stop in itertools.pairwise((offsets - offsets[0]).tolist())]


def byte_rows(array: pa.Array) -> Array:
    width = array.type.byte_width
    if not len(array):
        return np.empty((0, width), np.uint8)
    return np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width).reshape(-1, width)


def valid_rows(array: pa.Array) -> Array:
    valid: Array = array.is_valid().to_numpy(zero_copy_only=False)
    return valid
