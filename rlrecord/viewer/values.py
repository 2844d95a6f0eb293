"""Numbers and text as the page gets them: exactly, in what JSON can hold."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.tables.typed import as_text
from rlrecord.format.dtypes import MAX_EXACT_INT, is_number

_MOST_ITEMS = 256
_LONGEST_TEXT = 10_000


def holds_numbers(rows: Array) -> bool:
    """Whether `numbers` takes this array."""
    return is_number(rows.dtype) and rows.dtype.kind != "c" and rows.dtype.itemsize <= 8


def all_masked(count: int, dtype: type) -> Array:
    return np.ma.MaskedArray(np.zeros(count, dtype), True)


def numbers(rows: Array) -> Any:
    """An array, perhaps masked, as the `number`s of `routes`. Where none needs care it stays an array, for orjson."""
    data = np.ma.getdata(rows)
    if data.dtype.kind in "biu":
        data = data.astype(np.uint64 if data.dtype.kind == "u" else np.int64, order="C")
        is_plain = not data.size or max(int(data.max()), -int(data.min())) <= MAX_EXACT_INT
    else:
        data = data.astype(np.float64 if data.dtype.itemsize == 8 else np.float32, order="C")
        is_plain = bool(np.isfinite(data).all())
    if is_plain and not np.ma.is_masked(rows):
        return data
    if rows.ndim > 1:
        return list(map(numbers, rows))
    items = map(float, data.astype(str)) if data.dtype == np.float32 else data.tolist()
    return [None if lacks else number(item) for item, lacks in zip(items, np.ma.getmaskarray(rows), strict=True)]


def number(value: float) -> float | str:
    if isinstance(value, int):
        return value if abs(value) <= MAX_EXACT_INT else str(value)
    return value if math.isfinite(value) else "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def numbers_or_texts(rows: Array) -> Any:
    """A value for each row: a `number` if the array has those, and otherwise text."""
    if holds_numbers(rows):
        return numbers(rows)
    return [None if row is None or row is np.ma.masked else text(row) for row in rows]


def text(value: Any) -> str:
    """Any value for people to read, with all its digits. What is too long to read says so."""
    if isinstance(value, np.ndarray) and value.size > _MOST_ITEMS:
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        whole = f"[{', '.join(map(text, value))}]"
    else:
        # Through `as_text`, a float32 would get the digits of a double.
        whole = str(value) if isinstance(value, np.floating) and np.isfinite(value) else as_text(value)
    return whole if len(whole) <= _LONGEST_TEXT else f"{whole[:_LONGEST_TEXT]}... ({len(whole):,} characters)"


def named_texts(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """An info as pairs of a dotted key and a text."""
    if isinstance(value, Mapping) and (value or not name):
        for key, inner in value.items():
            yield from named_texts(inner, f"{name}.{as_text(key)}" if name else as_text(key) or '""')
    else:
        yield name, text(value)


def natural_order(name: Any) -> Any:
    """A key for sorting, by which `car_2` comes before `car_10`. What is no text is its own key."""
    return (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name) if isinstance(name, str) else name


def component_names(name: str, shape: tuple[int, ...]) -> Iterator[str]:
    """A name for each number of a leaf, in C order, such as `obs.board[0, 2]`."""
    return (f"{name}{list(index)}" if shape else name for index in np.ndindex(shape))


def leaf_name(path: tuple[Any, ...]) -> str:
    return ".".join(map(as_text, path))
