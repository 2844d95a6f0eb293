"""A column of Python objects, such as infos, as a column of JSON text and one of type notes.

`values` defines both, one value at a time. That is too slow for every row, so this module learns
the note for each *signature* (keys and types) that it meets, and lets orjson write the text.
"""

import array
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from rlrecord.format.dtypes import parse_dtype
from rlrecord.format.objects import values

_NUMBERS = ("bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_SCALARS = frozenset({bool, int, float, str, type(None), *(np.dtype(name).type for name in _NUMBERS)})
_KEYS = frozenset({str, int})
_MAX_SIGNATURES = 4096
_MAX_SIGNATURE_DEPTH = 6
_FLAT = orjson.OPT_SERIALIZE_NUMPY
_NESTED = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_UNKNOWN = b"?"

# The notes learned so far, by signature. An empty note stands for none.
_flat_notes: dict[Any, bytes] = {}
_nested_notes: dict[Any, bytes] = {}


class EncodedObjects(NamedTuple):
    #: A byte for each row, 0 where it is `{}`. The rest is about the other rows alone.
    filled: bytes
    #: Each row's text and a newline.
    texts: bytes
    #: Each distinct note and a newline.
    notes: bytes
    #: Each row's index into the notes, as int32.
    codes: bytes


def encode_objects(rows: Sequence[Any], name: str, report: values.OnUnstorable) -> EncodedObjects | None:
    """The rows' texts and notes, or None if every row is `{}`, as the infos of many envs are."""
    if list(map(type, rows)).count(dict) == len(rows):
        filled = bytes(map(bool, rows))
    else:
        filled = bytes([type(row) is not dict or bool(row) for row in rows])
    if 1 not in filled:
        return None
    rows = list(itertools.compress(rows, filled))
    texts, notes = _encode_flat_dicts(rows)
    if _UNKNOWN in notes:
        for index, note in enumerate(notes):
            if note is _UNKNOWN:
                texts[index], notes[index] = _encode_row(rows[index], name, report)
    code_of = dict(zip(dict.fromkeys(notes), itertools.count()))
    codes = bytes(4 * len(notes)) if len(code_of) == 1 else array.array("i", map(code_of.__getitem__, notes)).tobytes()
    return EncodedObjects(filled, b"\n".join([*texts, b""]), b"\n".join([*code_of, b""]), codes)


def decode_objects(texts: Any, notes: Iterable[tuple[Any, list[int]]]) -> list[Any]:
    """The rows that `encode_objects` was given.

    Args:
        texts: A buffer with every row's text, joined by commas.
        notes: Each distinct note, parsed, with the rows that have it.
    """
    rows: list[Any] = orjson.loads(b"".join((b"[", texts, b"]")))
    for note, indices in notes:
        if type(note) is dict and len(indices) > 4:
            _join_dicts([rows[index] for index in indices], note)
        else:
            for index in indices:
                rows[index] = values.join(rows[index], note)
    return rows


def _encode_flat_dicts(rows: Sequence[Any]) -> tuple[list[bytes], list[bytes]]:
    """The text and note of each row that is a dict of scalars with a known signature."""
    note_of, dumps = _flat_notes.get, orjson.dumps
    notes = [note_of((*row, *map(type, row.values())), _UNKNOWN) if type(row) is dict else _UNKNOWN for row in rows]
    try:
        texts = [b"" if note is _UNKNOWN else dumps(row, None, _FLAT) for row, note in zip(rows, notes, strict=True)]
    except orjson.JSONEncodeError:  # A huge int, a key that only equals a string, or a lone surrogate.
        return [b""] * len(rows), [_UNKNOWN] * len(rows)
    if _may_be_inexact(b"".join(texts)):
        notes = [_UNKNOWN if _may_be_inexact(text) else note for text, note in zip(texts, notes, strict=True)]
    return texts, notes


def _encode_row(row: Any, name: str, report: values.OnUnstorable) -> tuple[bytes, bytes]:
    """A row's text and note. The note is learned for its signature if orjson alone writes the same text."""
    if row is None:
        return b"null", b""
    signature = _signature(row, _MAX_SIGNATURE_DEPTH)
    try:
        fast_text = None if signature is None else orjson.dumps(row, None, _NESTED)
    except orjson.JSONEncodeError:
        fast_text = None
    if fast_text is not None and _may_be_inexact(fast_text):
        fast_text = None
    if fast_text is not None and (learned_note := _nested_notes.get(signature)) is not None:
        return fast_text, learned_note
    plain, parsed = values.split(row, name, report)
    text, note = values.to_text(plain), b"" if parsed is None else values.to_text(parsed)
    if text == fast_text:
        if len(_nested_notes) >= _MAX_SIGNATURES:
            _nested_notes.clear()
            _flat_notes.clear()
        _nested_notes[signature] = note
        if type(row) is dict and set(map(type, row)) == {str} and _SCALARS.issuperset(map(type, row.values())):
            _flat_notes[(*row, *map(type, row.values()))] = note
    return text, note


def _signature(value: Any, depth: int) -> Any:
    """What decides a value's note, unless its text shows otherwise. None if more than that does."""
    kind = type(value)
    if kind is dict:
        if not value:
            return kind
        if not _KEYS.issuperset(map(type, value)):
            return None
        signature, items = [kind, *value], value.values()
    elif kind is list or kind is tuple:
        signature, items = [kind], value
    elif kind is np.ndarray:
        is_small = (
            value.dtype.type in _SCALARS and value.dtype.isnative and 0 < value.size <= values.MAX_ARRAY_ITEMS_IN_TEXT
        )
        return (kind, value.dtype.type, value.shape) if is_small else None
    else:
        return kind if kind in _SCALARS else None
    if not depth or len(value) > values.MAX_ARRAY_ITEMS_IN_TEXT:
        return None
    for item in items:
        inner = type(item)
        if inner not in _SCALARS and (inner is not dict or item) and (inner := _signature(item, depth - 1)) is None:
            return None
        signature.append(inner)
    return tuple(signature)


def _may_be_inexact(text: bytes) -> bool:
    # orjson writes NaN and infinity as null.
    return text.find(b"null") >= 0 or text.find(values.TWICE_ROUNDED) >= 0


def _join_dicts(rows: list[dict[str, Any]], note: dict[str, Any]) -> None:
    """`values.join` for many dicts with one note, a key at a time."""
    for key, item_note in note.items():
        column = [row[key] for row in rows]
        joined: Any
        if type(item_note) is dict:
            _join_dicts(column, item_note)
            continue
        if type(item_note) is str:
            joined = np.array(column, parse_dtype(item_note))
        else:
            joined = [values.join(item, item_note) for item in column]
        for row, item in zip(rows, joined, strict=True):
            row[key] = item
