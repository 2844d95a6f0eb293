"""The steps that a sampler holds in memory, and the random order in which they leave.

A step stays in its row of the `ShuffleBuffer` from when it is loaded until that row is used again. Shuffling moves
only row numbers, which the `ShuffledStack` holds.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.format.dtypes import raw_bytes

#: The buffer row that is never filled. It holds zeros, or None for objects, and pads windows.
PADDING_ROW = 0
#: From this size on, an array is allocated by Arrow, which reuses freed memory. The C library would
#: map it anew each time, and the page faults cost more than the copy.
_LARGE_BYTES = 2**20
#: Once the narrow columns outgrow the processor's cache, they are kept side by side, so that a step
#: costs one cache miss and not one for each column.
_CACHE_BYTES = 4 * 2**20
_NARROW_BYTES = 128
_CACHE_LINE = 64


class ShuffleBuffer:
    """A table of decoded steps, which are put into and taken from any of its rows.

    In a large buffer the narrow columns are packed into one struct for each row. Every other column is an array.

    Args:
        examples: For each column, an array with its dtype and the shape of its rows.
        capacity: How many steps it holds. Their rows are numbered from 1, after `PADDING_ROW`.
    """

    def __init__(self, examples: Mapping[str, Array], capacity: int) -> None:
        self._size = capacity + 1
        self._forms = {name: (example.dtype, example.shape[1:]) for name, example in examples.items()}
        self._widths = {name: dtype.itemsize * math.prod(shape) for name, (dtype, shape) in self._forms.items()}
        narrow = {n: w for n, w in self._widths.items() if 0 < w <= _NARROW_BYTES and not examples[n].dtype.hasobject}
        if len(narrow) < 2 or sum(narrow.values()) * capacity <= _CACHE_BYTES:
            narrow = {}
        alike: dict[Any, list[str]] = {}
        # Powers of two first and largest first, so that each lies on its own boundary and copies fast.
        for name in sorted(narrow, key=lambda name: -(narrow[name] & -narrow[name])):
            alike.setdefault(self._forms[name], []).append(name)
        #: Columns of one dtype and shape share a field of the struct, so that one call unpacks them all.
        self._fields = {f"f{index}": names for index, names in enumerate(alike.values())}
        self._record = np.dtype(
            {
                "names": list(self._fields),
                "formats": [(f"V{narrow[names[0]]}", (len(names),)) for names in alike.values()],
                "itemsize": -(-sum(narrow.values()) // 8) * 8,
            }
        )
        memory = np.empty(self._size * self._record.itemsize + _CACHE_LINE, np.uint8)
        aligned = memory[-memory.ctypes.data % _CACHE_LINE :][: len(memory) - _CACHE_LINE]
        self._packed = aligned.reshape(self._size, self._record.itemsize)
        self._packed[PADDING_ROW] = 0
        self._columns = {
            name: np.full((self._size, *shape), None) if dtype.hasobject else np.zeros((self._size, *shape), dtype)
            for name, (dtype, shape) in self._forms.items()
            if name not in narrow
        }
        #: For each column that some step has lacked, which rows lack it.
        self._missing: dict[str, Array] = {}

    def put(self, rows: Array, arrays: Mapping[str, Array]) -> None:
        """Store steps in these rows, given an array of them for every column."""
        where = as_slice(rows)
        for name, array in arrays.items():
            if (missing := masked_rows(array)) is not None:
                self._missing.setdefault(name, np.zeros(self._size, bool))[where] = missing
            elif name in self._missing:
                self._missing[name][where] = False
            if name in self._columns:
                self._columns[name][where] = np.asarray(array)
        if self._fields:
            records = np.empty(len(rows), self._record)
            for field, names in self._fields.items():
                for index, name in enumerate(names):
                    dtype, _ = self._forms[name]
                    records[field][:, index] = raw_bytes(np.asarray(arrays[name], dtype)).view(f"V{self._widths[name]}")
            whole = f"V{self._record.itemsize}"
            self._packed.view(whole)[where, 0] = records.view(whole)

    def take(self, rows: Array) -> dict[str, Array]:
        """A new array for each column, whose first dimensions are those of `rows`."""
        arrays = {}
        count, outer, forms = rows.size, rows.shape, self._forms
        for name, column in self._columns.items():
            is_small = count * self._widths[name] < _LARGE_BYTES  # Small batches have no time for another call.
            arrays[name] = column.take(rows, 0, mode="clip") if is_small else take_rows(column, rows)
        if self._fields:
            records = self._packed.take(rows, 0, mode="clip").reshape(-1).view(self._record)
            for field, names in self._fields.items():
                dtype, shape = forms[names[0]]
                unpacked = records[field].T.copy().view(dtype).reshape((-1, *outer, *shape))
                for index, name in enumerate(names):
                    arrays[name] = unpacked[index]
        for name, missing in self._missing.items():
            arrays[name] = with_masked_rows(arrays[name], missing[rows])
        return arrays


class ShuffledStack:
    """A stack of units whose order is always uniformly random, however they were added and drawn.

    Units are the elements of an array, or the rows of a matrix. Adding and drawing take time for those units only.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._units: Array = np.empty(0, np.intp)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, units: Array) -> None:
        old, new = self._count, self._count + len(units)
        self._count = new
        if not old:
            # Shuffling the rows of a matrix in place is much slower than gathering them.
            is_plain = units.ndim == 1 and units.dtype != object
            self._units = self._rng.permutation(units) if is_plain else units[self._rng.permutation(new)]
            return
        if new > len(self._units):
            grown = np.empty((new + new // 2, *units.shape[1:]), units.dtype)
            grown[:old] = self._units[:old]
            self._units = grown
        # The new units get random places, and those that they displace get the new places that are left.
        places = self._rng.choice(new, len(units), replace=False)
        is_left = np.ones(len(units), bool)
        is_left[places[places >= old] - old] = False
        self._units[old:new][is_left] = self._units[places[places < old]]
        self._units[places] = units

    def draw(self, count: int) -> Array:
        """The top units, as a view that is good until the next `add`."""
        self._count -= count
        return self._units[self._count : self._count + count]


def new_rows(outer: tuple[int, ...], like: Array) -> Array:
    """An array of `[*outer, ...]` to be filled with rows like those of another."""
    shape = (*outer, *like.shape[1:])
    size = math.prod(shape) * like.dtype.itemsize
    if size < _LARGE_BYTES or like.dtype.hasobject:
        return np.empty(shape, like.dtype)
    return np.frombuffer(pa.allocate_buffer(size), like.dtype).reshape(shape)


def take_rows(column: Array, rows: Array) -> Array:
    """`column[rows]` of a plain array. A row beyond its end gives its last."""
    return np.asarray(column.take(rows, 0, new_rows(rows.shape, column), mode="clip"))


def masked_rows(array: Array) -> Array | None:
    """Which rows of a column lack a value, or None if all have one."""
    if not np.ma.is_masked(array):
        return None
    return np.asarray(np.ma.getmaskarray(array).reshape(len(array), -1).any(axis=1))


def with_masked_rows(array: Array, missing: Array | None) -> Array:
    """The column with these rows masked. It stays a plain array if there are none."""
    if missing is None or not missing.any():
        return array
    mask = np.zeros(array.shape, bool)
    mask[missing] = True
    return np.ma.MaskedArray(array, mask)


def as_slice(indices: Array) -> Array | slice:
    """The same indices as a slice if they are consecutive, since that copies less."""
    first, last = int(indices[0]), int(indices[-1])
    is_run = last - first == len(indices) - 1 and bool((np.diff(indices) == 1).all())
    return slice(first, last + 1) if is_run else indices
