"""Checks a caller's columns and takes them apart into leaves with one value per row."""

import functools
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.errors import BatchError
from rlrecord.format.arrays import CONVERSION_ERRORS, is_foreign_array, to_numpy
from rlrecord.format.batch import Padding, Part
from rlrecord.format.dtypes import MAX_EXACT_INT, DType, dtype_name, is_number, raw_bytes
from rlrecord.format.layout import ACTIONS_FOR_ENV, Form, KeyPath, Outline, Tree, dotted
from rlrecord.format.objects.values import MAX_DEPTH

INFO_COLUMNS = ("infos", "new_infos")
END_FLAGS = ("terminateds", "truncateds", "dones")
#: False where `new_obs` only stands in for an observation that the source of a conversion lacked.
HAS_NEW_OBS = "has_new_obs"
#: In data from Minari, the column with a dict on each episode's first row: its metadata, such as the reset's `options`,
#: without `id`, `total_steps` and `seed`. Its other rows have `{}`, and episodes without such metadata lack the column.
EPISODE_METADATA = "episode_metadata"
#: For each column of observations, the one that has them as the env gave them, where a connector rewrote them for good.
ENV_OBSERVATION_COLUMNS = {"obs": "env_obs", "new_obs": "new_env_obs"}
#: The same for the actions too. Where a part has both columns of a pair, `replay` reads the env's.
ENV_SIDE_COLUMNS = {**ENV_OBSERVATION_COLUMNS, "actions": ACTIONS_FOR_ENV}


class Leaves(NamedTuple):
    """A part's columns as a flat list of leaves. `tree` has their nesting, with each leaf's index in its place."""

    tree: Tree
    forms: Sequence[Form]
    #: For each leaf, an array or a list without padding.
    values: list[Any]
    rows: int
    #: For each leaf by its index, what it held in its padding, unless that was zeros or None.
    padding_values: dict[int, Any]


def is_sequence_state(key: Any) -> bool:
    """Whether a column of this name may have a value for each sequence rather than for each step."""
    return bool(key == "seq_lens") or str(key).startswith(("state_in", "next_state_in"))


def take_apart(part: Part) -> Leaves:
    """A part's leaves. Raises `BatchError` for columns that cannot be stored or whose lengths do not agree."""
    if not isinstance(part.columns, Mapping):
        raise BatchError(
            f"Expected a mapping from column names to arrays, found {type(part.columns).__name__}. "
            'Pass something like {"obs": obs, "actions": actions, "rewards": rewards}.'
        )
    if part.padding is None:
        values = list(part.columns.values())
        kinds: list[Any] = [(rows.dtype, rows.shape[1:]) if type(rows) is np.ndarray else type(rows) for rows in values]
        cached = _flat_outline(tuple(part.columns), tuple(kinds))
        if cached is not None and (rows := _common_length(values)) is not None:
            return Leaves(*cached, values, rows, {})
    return _take_apart(part.columns, part.padding)


@functools.lru_cache(maxsize=1024)
def _flat_outline(keys: tuple[Any, ...], kinds: tuple[tuple[DType, tuple[int, ...]] | type, ...]) -> Outline | None:
    """The outline of a flat batch of arrays and infos, unless their values have a say in it or it is to be refused.

    Args:
        kinds: For each column, an array's dtype and the shape of its rows, or else the column's type.
    """
    stand_ins: dict[Any, Any] = {}
    for key, kind in zip(keys, kinds, strict=True):
        is_infos = key in INFO_COLUMNS
        if kind is list and is_infos:
            stand_ins[key] = []
        elif isinstance(kind, tuple) and key != "seq_lens" and kind[0].kind not in ("UT" if is_infos else "UTO"):
            stand_ins[key] = np.empty((0, *kind[1]), kind[0])
        else:
            return None
    try:
        leaves = _take_apart(stand_ins, None)
    except BatchError:
        return None
    return leaves.tree, tuple(leaves.forms)


def _common_length(values: list[Any]) -> int | None:
    try:
        (length,) = set(map(len, values))
    except (TypeError, ValueError):  # An array has no dimension, or the lengths differ.
        return None
    return length


def _take_apart(columns: Mapping[str, Any], padding: Padding | None) -> Leaves:
    tree, paths, values = _flatten(columns)
    if padding is not None or ("seq_lens",) in paths:
        return _take_apart_sequences(tree, paths, values, padding)
    lengths = list(map(len, values))
    rows = lengths[0] if lengths else 0
    if lengths.count(rows) != len(lengths):
        other = next(index for index, length in enumerate(lengths) if length != rows)
        raise _length_error(f"{dotted(paths[0])} has {rows} rows", paths[other], lengths[other])
    return Leaves(tree, list(map(_form_of, values, paths)), values, rows, {})


def outline(examples: Mapping[str, Any]) -> Outline:
    """The nesting and forms of columns, whatever their lengths."""
    tree, paths, values = _flatten(examples)
    return tree, tuple(map(_form_of, values, paths))


def _form_of(value: Any, path: KeyPath) -> Form:
    """Whether a leaf's rows are an array, text, arrays of different lengths or other objects, with dtype and shape."""
    if type(value) is not list and value.dtype.kind != "O":
        form = _array_form(value.dtype, value.shape[1:])
        if form is None:
            remedy = "Pass its fields as a dict of plain arrays."
            raise BatchError(f"{dotted(path)} has the dtype {value.dtype}, which cannot be stored. {remedy}")
        return form if form.kind != "text" or is_text(value.tolist()) else form._replace(kind="array")
    is_list = type(value) is list
    if path[0] not in INFO_COLUMNS and (is_list or value.ndim == 1):
        types = set(map(type, value))
        if str in types and types <= {str, type(None)} and is_text(value):
            return Form("text", "object", is_list=is_list)
        if types == {np.ndarray} and (ragged := _ragged_form(value)):
            return ragged._replace(is_list=is_list)
    return Form("json", "object", () if is_list else value.shape[1:], is_list=is_list)


def _flatten(columns: Mapping[str, Any]) -> tuple[Tree, list[KeyPath], list[Any]]:
    """The nesting of columns, and the path and the rows of each leaf."""
    paths: list[KeyPath] = []
    values: list[Any] = []
    return ("dict", _add_leaves(columns, (), paths, values)), paths, values


def _add_leaves(node: Any, path: KeyPath, paths: list[KeyPath], values: list[Any]) -> tuple[Any, ...]:
    """Append the leaves under a dict or tuple to `paths` and `values`, and return its children in the tree."""
    if len(path) > MAX_DEPTH:
        raise BatchError(f"{dotted(path[:1])} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    children: list[Any] = []
    for key, value in enumerate(node) if isinstance(node, tuple) else node.items():
        if type(key) is not str or not key.isascii():
            key = _checked_key(key, path)
        child_path = (*path, key)
        if type(value) is not np.ndarray or not value.ndim or value.dtype.kind == "T":
            if isinstance(value, Mapping | tuple):
                mapping = "ordered_dict" if type(value) is OrderedDict else "dict"
                container = "tuple" if isinstance(value, tuple) else mapping
                children.append((key, (container, _add_leaves(value, child_path, paths, values))))
                continue
            value = _as_rows(value, child_path)
        children.append((key, len(values)))
        paths.append(child_path)
        values.append(value)
    return tuple(children)


def _checked_key(key: Any, path: KeyPath) -> str | int:
    if isinstance(key, str) and is_text([key]):
        return str.__str__(key)
    if path and isinstance(key, int | np.integer) and abs(int(key)) < 2**63:
        return int(key)
    where = f"a key of {dotted(path)}: those are strings or ints" if path else "a column name: those are strings"
    raise BatchError(f"{key!r} cannot be {where}. Rename it.")


def _as_rows(value: Any, path: KeyPath) -> Any:
    """An array with at least one dimension, or a list of rows that fit in none."""
    if isinstance(value, list | deque):
        return _from_list(list(value), path)
    if np.ma.is_masked(value):
        raise BatchError(f"{dotted(path)} is a masked array. Fill it, and pass the mask as a column of its own.")
    if isinstance(value, np.ndarray | range):
        value = np.asarray(value)
    elif is_foreign_array(value):
        is_series = hasattr(value, "to_frame")
        value = _from_foreign(value, path)
        if is_series and value.dtype == object and value.ndim == 1 and len(value) and type(value[0]) is np.ndarray:
            # A column of pandas can hold vectors only as objects, even if they have one shape.
            stacked = _from_list(value.tolist(), path)
            value = stacked if isinstance(stacked, np.ndarray) else value
    if not isinstance(value, np.ndarray) or not value.ndim:
        raise BatchError(
            f"{dotted(path)} is a single {type(value).__name__}, but a column has a value for each row. "
            "Pass an array or a list, also for a batch of one step."
        )
    return value.astype(object) if value.dtype.kind == "T" else value


def _from_foreign(value: Any, path: KeyPath) -> Array:
    if getattr(value, "hasnans", False) and not isinstance(value.dtype, np.dtype):
        # As an array, a nullable pandas column would have its ints rounded to floats.
        return np.asarray(value.to_numpy(dtype=object, na_value=None))
    try:
        return to_numpy(value)
    except CONVERSION_ERRORS as error:
        raise BatchError(f"{dotted(path)} cannot be read as an array ({error}). Convert it to NumPy first.") from error


def _from_list(rows: list[Any], path: KeyPath) -> Any:
    """Numbers become an array, as in a `SampleBatch`, if that changes no value."""
    if path[0] in INFO_COLUMNS:
        return rows
    if rows and is_foreign_array(rows[0]):
        rows = [_from_foreign(row, path) if is_foreign_array(row) else row for row in rows]
    try:
        array = np.array(rows)
    except (ValueError, TypeError, RuntimeError):
        return rows
    may_have_rounded_ints = array.dtype == np.float64 and bool((np.abs(array) >= MAX_EXACT_INT).any())
    if may_have_rounded_ints and any(isinstance(x, int | np.integer) for x in np.array(rows, dtype=object).flat):
        return rows
    return array if is_number(array.dtype) else rows


@functools.lru_cache(maxsize=1024)
def _array_form(dtype: DType, shape: tuple[int, ...]) -> Form | None:
    name = dtype_name(dtype)
    if name is None or not dtype.itemsize:
        return None
    return Form("text" if dtype.kind == "U" and not shape else "array", name, shape)


def _ragged_form(rows: Any) -> Form | None:
    """The form of arrays of numbers that differ only in length, or None if they differ in more."""
    kinds = {(row.dtype, row.ndim, row.shape[1:]) for row in rows}
    dtype, ndim, item_shape = kinds.pop()
    if kinds or not ndim or 0 in item_shape or not is_number(dtype):
        return None
    return Form("ragged", dtype.name, (-1, *item_shape))


def is_text(rows: Any) -> bool:
    """Whether these strings, None aside, can be written as UTF-8. One with a lone surrogate cannot."""
    try:
        "".join(filter(None, rows)).encode()
    except UnicodeEncodeError:
        return False
    return True


def _take_apart_sequences(tree: Tree, paths: list[KeyPath], values: list[Any], padding: Padding | None) -> Leaves:
    """The leaves of a part with `seq_lens`. States keep a value for each sequence, and padding is taken out."""
    seq_lens = _checked_seq_lens(paths, values, padding)
    sequences = len(seq_lens)
    # A sequence without steps has no first row to hold its values.
    per_sequence = "sequence" if sequences and seq_lens.all() else "part"
    is_state = [is_sequence_state(path[0]) and len(rows) == sequences for path, rows in zip(paths, values, strict=True)]
    rows, expected = int(seq_lens.sum()), f"seq_lens adds up to {seq_lens.sum()} rows"
    if not sequences and not all(is_state):
        first = is_state.index(False)
        rows = len(values[first])
        expected = f"{dotted(paths[first])} has {rows} rows"
    is_step = None
    if padding is not None:
        is_step = real_rows(seq_lens, padding)
        expected += f" in {sequences} sequences padded to {padding.length}"
    forms, padding_values = [], {}
    for index, (path, value) in enumerate(zip(paths, values, strict=True)):
        if is_state[index]:
            form = _form_of(value, path)
            # A null would be taken for a row that starts no sequence.
            kind = "json" if form.kind == "text" and any(row is None for row in value) else form.kind
            forms.append(form._replace(kind=kind, per=per_sequence))
            continue
        flat = _padded_rows(value, sequences, padding)
        if flat is not None and is_step is not None:
            values[index], filler = _select(flat, is_step), _select(flat, ~is_step)
            if not _is_blank(filler):
                padding_values[index] = filler
        elif len(value) != rows:
            raise _length_error(expected, path, len(value))
        forms.append(_form_of(values[index], path)._replace(padded=flat is not None))
    return Leaves(tree, forms, values, rows, padding_values)


def _checked_seq_lens(paths: list[KeyPath], values: list[Any], padding: Padding | None) -> Array:
    if ("seq_lens",) not in paths:
        raise BatchError("The batch is padded but has no seq_lens, so padding cannot be told from steps. Add it.")
    column = values[paths.index(("seq_lens",))]
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf" and np.isfinite(column).all():
        seq_lens = column.astype(np.int64)
        if (seq_lens == column).all() and (seq_lens >= 0).all():
            if padding is not None and (seq_lens > padding.length).any():
                raise BatchError(
                    f"seq_lens has a sequence of {seq_lens.max()} steps, but sequences are padded to "
                    f"{padding.length}. Correct seq_lens or max_seq_len."
                )
            return seq_lens
    raise BatchError("seq_lens must hold one whole number of steps for each sequence. Correct it, or rename it.")


def _padded_rows(value: Any, sequences: int, padding: Padding | None) -> Any:
    """The value with a row for each step and each step of padding, or None if it is not padded."""
    if padding is None or not sequences:
        return None
    if not padding.stacked:
        return value if len(value) == sequences * padding.length else None
    if isinstance(value, np.ndarray) and value.shape[:2] == (sequences, padding.length):
        return value.reshape(sequences * padding.length, *value.shape[2:])
    return None


def real_rows(seq_lens: Array, padding: Padding) -> Array:
    """Which rows of a padded leaf are steps, with its sequences end to end."""
    real: Array = np.arange(padding.length) < seq_lens[:, None]
    return real.reshape(-1)


def _select(rows: Any, mask: Array) -> Any:
    return [rows[index] for index in np.flatnonzero(mask)] if type(rows) is list else rows[mask]


def _is_blank(rows: Any) -> bool:
    """Whether rows hold only zeros or None, which padding is filled with when it is read back."""
    if type(rows) is list or rows.dtype == object:
        return all(row is None for row in (rows if type(rows) is list else rows.flat))
    return not raw_bytes(rows).any()


def _length_error(expected: str, path: KeyPath, length: int) -> BatchError:
    return BatchError(
        f"{expected} but {dotted(path)} has {length}. Every column needs one value for each step; "
        "nothing of this batch was written."
    )
