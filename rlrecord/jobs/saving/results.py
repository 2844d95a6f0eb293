"""Taking a transform's result apart into leaves, and checking each by itself. A fault raises `BatchError`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.errors import BatchError
from rlrecord.format.batch import Part
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import DType
from rlrecord.format.layout import Form, KeyPath, dotted
from rlrecord.format.leaves import END_FLAGS, INFO_COLUMNS, take_apart

_ONE_NUMBER = ("rewards", *END_FLAGS)


class GivenLeaf(NamedTuple):
    """A leaf of a result. `path` and `nesting` are as in `Leaf`, and a `value` of None leaves a column out."""

    path: KeyPath
    nesting: tuple[str, ...]
    value: Any


def is_under(name: str, others: Iterable[str]) -> bool:
    """Whether a column is one of these, or a leaf of one."""
    return any(name == other or name.startswith(f"{other}.") for other in others)


def given_leaves(result: Mapping[Any, Any], columns: Mapping[str, Column]) -> dict[str, GivenLeaf]:
    """A result's leaves by their names, given the columns that there are. A dotted key stands for a path."""
    leaves: dict[str, GivenLeaf] = {}
    for key, value in result.items():
        for leaf in _leaves_under(GivenLeaf(*_place_of(key, columns), value), columns):
            if (name := dotted(leaf.path)) in leaves:
                raise BatchError(f"It has {name!r} twice, nested and by that name. Give it once.")
            leaves[name] = GivenLeaf(known.path, known.nesting, leaf.value) if (known := columns.get(name)) else leaf
    for name, leaf in leaves.items():
        if any(dotted(leaf.path[:depth]) in leaves for depth in range(1, len(leaf.path))):
            raise BatchError(f"It has {name!r}, and also the column that this is in. Give one of the two.")
    return leaves


def checked_rows(name: str, value: Any, length: int, old: Array | None) -> tuple[Form, Any]:
    """The form and the rows of a leaf. Numbers keep the dtype of the `old` ones that they replace, if that is exact."""

    def taken_apart(rows: Any) -> tuple[Form, Any]:
        leaves = take_apart(Part({name: rows}))
        return leaves.forms[0], leaves.values[0]

    form, rows = taken_apart(value)
    if len(rows) != length:
        raise BatchError(
            f"{name!r} has {len(rows):,} rows, but the trajectory has {length:,} steps. Give one row for each step; to "
            "leave steps out, filter before saving."
        )
    if name in _ONE_NUMBER and (old is None or (old.dtype != object and old.size == length)):
        if not form.is_array or math.prod(form.shape) != 1:
            found = f"the shape {rows.shape}" if form.is_array else "other objects"
            raise BatchError(f"{name!r} needs one number for each step, but has {found}. Check what was broadcast.")
        if rows.shape != (shape := (length,) if old is None else old.shape):
            form, rows = taken_apart(rows.reshape(shape))
    if not form.is_array and name not in INFO_COLUMNS and not form.shape and all(row is None for row in rows):
        return form._replace(kind="text"), rows
    # A wide leaf cannot share a column with one of another dtype, so its own must not depend on a trajectory's values.
    if old is not None and form.is_array and not form.is_wide and rows.shape == old.shape and _fits(rows, old.dtype):
        return taken_apart(rows.astype(old.dtype))
    return form, rows


def is_unchanged(rows: Any, old: Array) -> bool:
    """Whether a leaf has the very values that it had. Objects other than text are taken for new."""
    if old.dtype == object:
        return all(isinstance(row, str | None) for row in itertools.chain(rows, old)) and list(rows) == list(old)
    is_alike = isinstance(rows, np.ndarray) and (rows.dtype, rows.shape) == (old.dtype, old.shape)
    return is_alike and not np.ma.is_masked(old) and rows.tobytes() == np.asarray(old).tobytes()


def _place_of(key: Any, columns: Mapping[str, Column]) -> tuple[KeyPath, tuple[str, ...]]:
    """The path and the nesting that a top-level key of a result stands for."""
    if not isinstance(key, str):
        raise BatchError(f"{key!r} cannot be a column's name: those are strings.")
    if key in columns or "." not in key:
        return (key,), ()
    for name, column in columns.items():
        if is_under(key, [name]):
            inside = BatchError(f"{key!r} would be a leaf inside {name!r}, which is an array. Rename it.")
            raise _in_objects(name) if column.holds_objects else inside
    return tuple(key.split(".")), ("dict",) * key.count(".")


def _leaves_under(node: GivenLeaf, columns: Mapping[str, Column]) -> Iterator[GivenLeaf]:
    path, nesting, value = node
    if not isinstance(value, Mapping | tuple):
        yield node
        return
    if path[0] in INFO_COLUMNS and path[0] in columns:
        raise _in_objects(dotted(path))
    container = "tuple" if isinstance(value, tuple) else "dict"
    for key, inner in enumerate(value) if isinstance(value, tuple) else value.items():
        if not isinstance(key, str | int):
            raise BatchError(f"{key!r} cannot be a key of {dotted(path)}: those are strings or ints.")
        yield from _leaves_under(GivenLeaf((*path, key), (*nesting, container), inner), columns)


def _in_objects(name: str) -> BatchError:
    return BatchError(f"{name!r} holds an object for each step. To change a key in them, return a list of them all.")


def _fits(rows: Array, dtype: DType) -> bool:
    """Whether numbers are exact in another dtype. Floats stay floats, and a narrower dtype was chosen on purpose."""
    own = rows.dtype
    if own == dtype or not {own.kind, dtype.kind} <= set("biuf") or (own.kind == "f" and dtype.kind != "f"):
        return False
    if own.kind == dtype.kind and own.itemsize < dtype.itemsize:
        return False
    with np.errstate(all="ignore"):
        cast = rows.astype(dtype)
        return np.array_equal(cast, rows, equal_nan=True) and np.array_equal(cast.astype(own), rows, equal_nan=True)
