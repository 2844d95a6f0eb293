"""One policy's columns of a table as the leaves that were written: in their shapes, dtypes and nesting."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, object_array
from rlrecord.errors import BatchError
from rlrecord.format.batch import Part
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import MAX_EXACT_INT, cast, is_float, is_number, parse_dtype
from rlrecord.format.layout import NOTES_PREFIX, WIDE_BYTES
from rlrecord.format.leaves import ENV_SIDE_COLUMNS, INFO_COLUMNS, take_apart
from rlrecord.format.objects.object_column import objects_decoder
from rlrecord.storage.tables.given import TableColumn

#: The top-level columns that hold values of a space.
SPACE_KEYS = frozenset({*ENV_SIDE_COLUMNS, *ENV_SIDE_COLUMNS.values(), "prev_actions"})
_COUNTS = ("eps_id", "t", "seq_lens")


class ColumnHints(NamedTuple):
    """What is known of a table's columns besides their values.

    Attributes:
        columns: How files stored those that were read from them, as far as that is known.
        as_stored: The names of those that the table may have as the files do: flat, as bytes or as JSON.
        is_recorded: Whether the rows come from a dataset.
        is_mixed: Whether the table has rows of other files too, whose types may have widened these rows'.
        is_pandas: Whether a NaN may stand for a missing value.
    """

    columns: Mapping[str, Column]
    as_stored: Collection[str]
    is_recorded: bool
    is_mixed: bool
    is_pandas: bool


def to_leaves(columns: Mapping[str, TableColumn], hints: ColumnHints) -> dict[str, TableColumn]:
    """The leaves by their columns' names. A column without a value in any row gives none."""
    leaves: dict[str, TableColumn] = {}
    info_keys: dict[str, dict[str, TableColumn]] = {root: {} for root in INFO_COLUMNS if _holds_dicts(root, hints)}
    for name, column in columns.items():
        root, dot, key = name.partition(".")
        if root in info_keys and dot:
            column = column.without_nans() if hints.is_pandas else column
            if not (column.is_absent and hints.is_mixed and root not in hints.columns):
                info_keys[root][key] = column
                leaves.setdefault(root, TableColumn(np.full(len(column.values), None)))
        elif name.startswith(NOTES_PREFIX) or column.is_absent:
            continue
        elif NOTES_PREFIX + name in columns or _is_json(name, column, hints):
            leaves[name] = _parsed(name, column, columns.get(NOTES_PREFIX + name))
        elif root in info_keys:
            leaves[name] = TableColumn(column.values)
        elif root in SPACE_KEYS and name not in hints.columns and (members := _members(name, column)):
            leaves |= to_leaves(members, hints)
        elif not (leaf := to_leaf(name, column, hints)).is_absent:
            leaves[name] = leaf
    return leaves | {root: _infos(leaves[root], keys) for root, keys in info_keys.items() if keys}


def to_leaf(name: str, column: TableColumn, hints: ColumnHints) -> TableColumn:
    """A column of numbers or arrays as one array if it can be. Text and other objects keep None in their rows."""
    known, is_as_stored = hints.columns.get(name), name in hints.as_stored
    is_whole = name in _COUNTS or (known is not None and not known.holds_objects and "float" not in known.dtype)
    # pandas puts NaN into the gaps of whole numbers, and into a column that only other files' rows have.
    if hints.is_pandas and (is_whole or (hints.is_mixed and known is None and column.without_nans().is_absent)):
        column = column.without_nans()
    if column.is_absent:
        return column
    rows = column.filled
    if known is not None and known.is_ragged:
        # These rows may have one length after all, once they are padded or those of one agent are chosen.
        rows, known = _ragged(rows, known) if is_as_stored else rows, None
    if rows.dtype == object:
        if isinstance(rows[0], bytes) and hints.is_recorded and (known is None or not known.holds_objects):
            rows = _from_bytes(name, rows, known)
        elif known is None or not known.codec.is_json:
            rows = _stacked(rows)
        if rows.dtype == object:
            are_arrays = column.present is not None and all(type(row) is np.ndarray for row in rows)
            return TableColumn(TableColumn.spread(rows, column.present).values, column.present if are_arrays else None)
    if is_whole and rows.dtype.kind == "f" and (np.abs(rows) >= MAX_EXACT_INT).any():
        if name == "eps_id":
            raise BatchError(
                "eps_id has floats beyond 2^53, which round the ids of different episodes to one. pandas makes floats "
                "of ints that have gaps: give the column the dtype 'Int64' before that happens."
            )
    elif known is not None and not known.holds_objects:
        if is_as_stored and rows.shape[1:] == (math.prod(known.shape),):
            rows = rows.reshape(len(rows), *known.shape)
        if _is_widened(rows, known, hints.is_mixed or column.present is not None, is_as_stored):
            rows = _narrowed(rows, parse_dtype(known.dtype))
    elif name in _COUNTS and column.present is not None:
        rows = _narrowed(rows, np.dtype(np.int64))
    return TableColumn.spread(rows, column.present)


def nesting_of(names: Collection[str], known: Mapping[str, Column]) -> dict[str, Column]:
    """For `decode.nest`, the path of each name. One that files do not give goes by its dots, and 0 to n are a tuple."""
    paths = {name: name.split(".") for name in names}
    keys_under: dict[tuple[str, ...], set[str]] = {}
    for path in paths.values():
        for depth in range(1, len(path)):
            keys_under.setdefault(tuple(path[:depth]), set()).add(path[depth])
    tuples = {above for above, keys in keys_under.items() if keys == set(map(str, range(len(keys))))}
    columns = {}
    for name, path in paths.items():
        above = [tuple(path[:depth]) for depth in range(1, len(path))]
        if any(".".join(keys) in paths for keys in above):  # `a.b` cannot be inside `a` if that is a column too.
            continue
        inner = [int(key) if keys in tuples else key for keys, key in zip(above, path[1:], strict=True)]
        nesting = tuple("tuple" if keys in tuples else "dict" for keys in above)
        columns[name] = known.get(name) or Column(name, (path[0], *inner), nesting, "", "", "")
    return columns


def _stacked(cells: Array) -> Array:
    """Objects as one array if they are numbers, or arrays or lists of them in one shape. Otherwise as they are."""
    first = cells[0]
    if isinstance(first, str | bytes | dict):
        return cells
    if type(first) is np.ndarray and first.dtype == object and first.ndim == 1 and len(first):
        # This is how pandas gets lists of lists from Arrow.
        is_even = all(getattr(cell, "shape", None) == first.shape for cell in cells)
        items = _stacked(np.concatenate(list(cells))) if is_even else cells
        return cells if items.dtype == object else items.reshape(len(cells), len(first), *items.shape[1:])
    if isinstance(first, np.ndarray | np.generic) and not is_number(first.dtype):
        form = first.dtype, first.shape
        is_even = all(type(cell) is type(first) and (cell.dtype, cell.shape) == form for cell in cells)
        return np.stack(list(cells)) if is_even and first.dtype != object else cells
    (rows,) = take_apart(Part({"cells": cells.tolist()})).values
    return rows if isinstance(rows, np.ndarray) else cells


def _is_widened(rows: Array, known: Column, has_other_rows: bool, is_as_stored: bool) -> bool:
    """Whether a table may have given numbers this dtype in place of their own. Any other is the user's choice."""
    if rows.dtype.name == known.stored or known.path[0] in INFO_COLUMNS:
        return True
    is_small_float = "float" in known.dtype and parse_dtype(known.dtype).itemsize < 4
    return rows.dtype == np.float32 if is_small_float else has_other_rows and (rows.ndim == 1 or is_as_stored)


def _narrowed(rows: Array, dtype: np.dtype[Any]) -> Array:
    """Numbers in this dtype if that changes none of them."""
    if rows.dtype == dtype or not (is_number(rows.dtype) and is_number(dtype)):
        return rows
    with np.errstate(all="ignore"):
        narrow = cast(rows, dtype)
        is_same = np.array_equal(cast(narrow, rows.dtype), rows, equal_nan=is_float(rows.dtype))
    return narrow if is_same and (dtype.kind != "u" or not (rows < 0).any()) else rows


def _ragged(rows: Array, known: Column) -> Array:
    """The rows of a column whose lengths differ, which a file has flat, each in its shape and dtype."""
    item_shape = known.shape[1:]

    def restored(row: Any) -> Any:
        if type(row) is not np.ndarray:
            return row
        row = _narrowed(row, parse_dtype(known.dtype)) if row.dtype.name == known.stored else row
        return row.reshape(-1, *item_shape) if row.ndim == 1 and not row.size % math.prod(item_shape) else row

    return object_array(list(map(restored, rows)))


def _from_bytes(name: str, cells: Array, known: Column | None) -> Array:
    """Tensors from the bytes that a file has of them. Bytes that cannot be such stay as they are."""
    sizes = {len(cell) if isinstance(cell, bytes) else 0 for cell in cells}
    if known is not None and sizes == {known.row_bytes}:
        return np.frombuffer(b"".join(cells), parse_dtype(known.dtype)).reshape(len(cells), *known.shape)
    if len(sizes) > 1 or max(sizes) < WIDE_BYTES:
        return cells
    raise BatchError(
        f"{name} holds arrays as their {max(sizes):,} bytes, and the table does not say their shape and dtype. Read it "
        "with rlrecord.open(path).to_pandas() or to_polars(), give the writer the env's spaces, or turn each cell into "
        "an array with np.frombuffer."
    )


def _members(name: str, column: TableColumn) -> dict[str, TableColumn]:
    """A column for each key of cells that are all dicts with the same keys, as a Dict space's values are."""
    cells = column.filled
    if not (isinstance(cells[0], dict) and all(isinstance(c, dict) and c.keys() == cells[0].keys() for c in cells)):
        return {}
    by_key = {key: object_array([cell[key] for cell in cells]) for key in cells[0]}
    return {f"{name}.{key}": TableColumn.spread(values, column.present) for key, values in by_key.items()}


def _is_json(name: str, column: TableColumn, hints: ColumnHints) -> bool:
    if column.values.dtype != object or not isinstance(column.filled[0], str):
        return False
    if (known := hints.columns.get(name)) is not None:
        return known.codec.is_json and name in hints.as_stored
    return name in INFO_COLUMNS and all(isinstance(text, str) and text.startswith("{") for text in column.filled)


def _parsed(name: str, texts: TableColumn, notes: TableColumn | None) -> TableColumn:
    """Objects from their JSON and its type notes. Cells that have been parsed already stay as they are."""
    if not isinstance(texts.filled[0], str):
        return TableColumn(texts.values)
    try:
        has_notes = notes is not None and not notes.without_nans().is_absent
        arrow_notes = pa.array(notes.values, pa.string()) if notes and has_notes else None
        objects = objects_decoder(pa.array(texts.values, pa.string()), arrow_notes)(slice(0, len(texts.values)))
        if len(objects) != len(texts.values):
            raise ValueError("a cell holds several values")
    except (ValueError, TypeError, LookupError) as error:
        raise BatchError(
            f"Expected JSON text in {name}, which fits {NOTES_PREFIX}{name} if the table has that, but it cannot be "
            f"read ({error}). Correct it, or give the objects themselves."
        ) from error
    return TableColumn(object_array(objects))


def _holds_dicts(root: str, hints: ColumnHints) -> bool:
    """Whether a column of infos has a dict for each row. One that was written as a dict of arrays stays that."""
    return root in hints.columns or not any(column.path[0] == root for column in hints.columns.values())


def _infos(whole: TableColumn, keys: Mapping[str, TableColumn]) -> TableColumn:
    """Each row's info, with the keys that have a value there added to what `whole` has for it."""
    infos: list[Any] = [{} if info is None else _copied(info) for info in whole.values]
    for key, column in keys.items():
        *above, last = key.split(".")
        rows = column.filled
        # A float32 would otherwise become a Python float, and so come back as a float64.
        is_plain = rows.ndim == 1 and (rows.dtype == np.float64 or rows.dtype.kind in "biuO")
        having = infos if column.present is None else itertools.compress(infos, column.present.tolist())
        for info, value in zip(having, rows.tolist() if is_plain else rows, strict=True):
            inner = info
            for outer in above:
                inner = inner.setdefault(outer, {}) if isinstance(inner, dict) else inner
            if isinstance(inner, dict):
                inner[last] = value
            elif isinstance(info, dict):  # The row has both `a` and `a.b`.
                info[key] = value
            else:
                raise BatchError(f"A row's info is {info!r}, so it cannot also have the key {key!r}. Leave one out.")
    return TableColumn(object_array(infos))


def _copied(info: Any) -> Any:
    return {key: _copied(value) for key, value in info.items()} if isinstance(info, dict) else info
