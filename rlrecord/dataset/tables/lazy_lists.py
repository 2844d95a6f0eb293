"""A pandas column of nested lists that is held as arrays.

As lists of Python numbers, a thousand small images take close to a gigabyte. Arrays in the cells would be as small
as this column, but would compare and overflow differently from the lists that any smaller info gives.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take
from pandas.api.indexers import check_array_indexer

from rlrecord.common.arrays import Array, object_array
from rlrecord.dataset.tables.typed import as_cell, cast_typed, typed


class LazyListsDtype(ExtensionDtype):
    name = "lazy_lists"
    type = list
    na_value = None

    def __str__(self) -> str:
        """`to_parquet` stores this, and pandas must know it to read that file back."""
        return "object"

    @classmethod
    def construct_array_type(cls) -> Any:
        return LazyLists


class LazyLists(ExtensionArray):
    """Gives a new list each time that a cell is read, or None.

    Args:
        values: For each row, None or what `as_cell` takes.
        kind: The type that `typed` gives the values. With None, they are lists already.
    """

    dtype = LazyListsDtype()

    def __init__(self, values: Array, kind: pa.DataType | None) -> None:
        self._values, self._kind = values, kind

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return map(self._cell, self._values)

    def __getitem__(self, key: Any) -> Any:
        if pd.api.types.is_integer(key):
            return self._cell(self._values[key])
        return LazyLists(self._values[check_array_indexer(self, key)], self._kind)

    def __setitem__(self, key: Any, value: Any) -> None:
        # What is assigned need not be of this type, so the cells become lists for good.
        self._values, self._kind = np.array(self), None
        self._values[check_array_indexer(self, key)] = value

    def __eq__(self, other: Any) -> Any:
        return (np.array(self) == other) & ~self.isna()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(object_array(list(self)), dtype)

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array:
        return (
            pa.array(list(self), type)
            if self._kind is None
            else cast_typed(typed(list(self._values)), self._kind, len(self))
        )

    @property
    def nbytes(self) -> int:
        return self._values.nbytes + sum(getattr(value, "nbytes", 0) for value in self._values)

    def isna(self) -> Array:
        return np.array([value is None for value in self._values], bool)

    def copy(self) -> "LazyLists":
        return LazyLists(self._values.copy(), self._kind)

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> "LazyLists":
        taken = LazyLists(take(self._values, indices, allow_fill=allow_fill), self._kind)
        if allow_fill:
            is_filled = np.asarray(indices) < 0
            taken._values[is_filled] = None
            if not _is_missing(fill_value):
                taken[is_filled] = fill_value
        return taken

    def map(self, mapper: Any, na_action: str | None = None) -> Any:
        """A cell at a time, so that the lists are never all held at once."""
        if not callable(mapper):
            return super().map(mapper, na_action)
        return pd.Series(self._values, dtype=object).map(lambda value: mapper(self._cell(value)), na_action).to_numpy()

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if isinstance(dtype, LazyListsDtype):
            return self.copy() if copy else self
        return pd.Series(np.array(self), dtype=object).astype(dtype).values.copy()

    def _explode(self) -> tuple[Array, Array]:
        """pandas' hook for `explode`, without which it would take each list for one value."""
        exploded = pd.Series(np.array(self), dtype=object).explode()
        return exploded.to_numpy(copy=True), np.bincount(exploded.index.to_numpy(np.int64), minlength=len(self))

    def _cell(self, value: Any) -> Any:
        return value if self._kind is None else as_cell(value, self._kind)

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> "LazyLists":
        cells = [None if _is_missing(cell) else cell for cell in scalars]
        if not all(cell is None or isinstance(cell, list) for cell in cells):
            raise TypeError("Expected lists.")  # pandas then gives the result of an operation a dtype of its own.
        return cls(object_array(cells), None)

    @classmethod
    def _concat_same_type(cls, to_concat: Any) -> "LazyLists":
        if len(kinds := {column._kind for column in to_concat}) == 1:
            return cls(np.concatenate([column._values for column in to_concat]), kinds.pop())
        return cls(np.concatenate([np.array(column) for column in to_concat]), None)


def _is_missing(value: Any) -> bool:
    return bool(pd.api.types.is_scalar(value) and pd.isna(value))
