"""Infos and further columns as nested dicts of plain arrays, for targets that have no missing values or objects."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.common.plain import plain
from rlrecord.format.dtypes import MAX_EXACT_INT, is_small_float
from rlrecord.interchange.exporting.env_side import missing_in
from rlrecord.interchange.exporting.notices import Notices

#: A dict with more keys than this, of which a step has on average under 1 in this many, would be nearly all fillers.
_MOST_RARE_KEYS = 100
_ABSENT = object()


class Dense(NamedTuple):
    """Values with a row for each step.

    Attributes:
        values: An array of numbers or of `str`, or a dict or tuple of such values. A missing row holds 0 or "".
        present: None if no row is missing. Else an array of bools, or a dict of those for the items that lack rows.
    """

    values: Any
    present: Any = None


def dense_infos(infos: Sequence[Mapping[Any, Any]], notices: Notices) -> Dense:
    """A dict with an array for each key of these infos."""
    dense = _of_entries(list(infos), "infos", notices)
    return dense if isinstance(dense.values, dict) else Dense({"infos": dense.values})


def dense_column(column: Any, name: str, notices: Notices) -> Dense | None:
    """A trajectory's column, which may be nested, or None if no row has a value."""
    if isinstance(column, Mapping | tuple):
        items = dict(enumerate(column)) if isinstance(column, tuple) else column
        dense = {key: each for key in items if (each := dense_column(items[key], f"{name}.{key}", notices))}
        if isinstance(column, tuple) and len(dense) == len(column) and all(d.present is None for d in dense.values()):
            return Dense(tuple(each.values for each in dense.values()))
        return joined(dense, name, notices) if dense else None
    is_missing = missing_in(column)
    if is_missing.all():
        return None
    if is_small_float(column.dtype) and column.dtype != np.float16:
        column = column.astype(np.float32)
    if column.dtype.kind in "biufc":
        return Dense(np.ma.filled(column, 0), ~is_missing if is_missing.any() else None)
    return _of_entries(
        [_ABSENT if lacks else row for row, lacks in zip(column, is_missing, strict=True)], name, notices
    )


def joined(by_key: Mapping[Any, Dense], name: str, notices: Notices) -> Dense:
    """One dict of these values, under keys that can be names in HDF5 and in a TensorDict."""
    values: dict[str, Any] = {}
    present = {}
    for key, dense in by_key.items():
        usable = key
        if not is_usable_key(key):
            usable = str(key).encode("unicode_escape").decode().replace("/", "_")
            while not is_usable_key(usable) or usable in by_key or usable in values:
                usable += "_"
            notices.name("Renamed the keys that are not text, or cannot be names: {}.", f"{name}.{key} to {usable}")
        values[usable] = dense.values
        if dense.present is not None:
            present[usable] = dense.present
    return Dense(values, present or None)


def is_usable_key(key: Any) -> bool:
    return is_plain_text(key) and key not in ("", ".") and "/" not in key


def is_plain_text(text: Any) -> bool:
    """Whether HDF5 can hold it as a string, which ends at a NUL and has to be valid UTF-8."""
    return (
        isinstance(text, str)
        and "\0" not in text
        and (text.isascii() or text == text.encode(errors="replace").decode())
    )


def _of_entries(entries: list[Any], name: str, notices: Notices) -> Dense:
    """`entries` has a Python value for each row, or `_ABSENT`."""
    given = [entry for entry in entries if entry is not _ABSENT and entry is not None]
    if given and any(entry is None for entry in entries):
        notices.name("None counts as a missing value in {}.", name)
    if given and all(isinstance(entry, dict) for entry in given):
        keys = dict.fromkeys(itertools.chain.from_iterable(given))
        if len(keys) <= _MOST_RARE_KEYS or len(keys) * len(given) <= _MOST_RARE_KEYS * sum(map(len, given)):
            dicts = [entry if isinstance(entry, dict) else {} for entry in entries]
            by_key = {k: _of_entries([each.get(k, _ABSENT) for each in dicts], f"{name}.{k}", notices) for k in keys}
            return joined(by_key, name, notices)
    is_present = np.array([entry is not _ABSENT and (entry is not None or not given) for entry in entries])
    if (rows := one_array(given)) is None:
        notices.name("These values fit no one array, so each is exported as JSON text: {}.", name)
        rows = object_array([json.dumps(plain(entry)) for entry in itertools.compress(entries, is_present)])
    if is_present.all():
        return Dense(rows)
    filled = np.full((len(entries), *rows.shape[1:]), "" if rows.dtype == object else 0, rows.dtype)
    filled[is_present] = rows
    return Dense(filled, is_present)


def one_array(values: list[Any]) -> Array | None:
    """The values as an array of text or of numbers, if there is one that holds them unchanged."""
    if not values or isinstance(values[0], str):
        return object_array(list(map(str, values))) if values and all(map(is_plain_text, values)) else None
    try:
        rows = np.array(values)
    except ValueError:  # Their shapes differ.
        return None
    if rows.dtype.kind == "f" and any(isinstance(x, int | np.integer) and abs(int(x)) > MAX_EXACT_INT for x in values):
        return None
    return rows if rows.dtype.kind in "biufc" else None
