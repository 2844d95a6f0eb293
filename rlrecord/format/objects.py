"""A column of Python objects, such as infos, as a column of JSON text and one of type notes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import orjson

from rlrecord.format import values
from rlrecord.format.dtypes import parse_dtype

_PYTHON_SCALARS = frozenset({bool, int, float, str, type(None)})
_NUMPY_SCALARS = {
    np.dtype(name).type: name
    for name in ("bool", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
}
_NOT_FLAT = b"?"


class _FlatNotes(dict[tuple[Any, ...], bytes | None]):
    """The type note for each combination of keys and value types that a flat dict was seen with."""

    def __missing__(self, signature: tuple[Any, ...]) -> bytes | None:
        keys, types = signature[: len(signature) // 2], signature[len(signature) // 2 :]
        note: bytes | None = _NOT_FLAT
        if all(type(key) is str and key.isascii() for key in keys) and all(
            kind in _PYTHON_SCALARS or kind in _NUMPY_SCALARS for kind in types
        ):
            names = {key: _NUMPY_SCALARS[kind] for key, kind in zip(keys, types, strict=True) if kind in _NUMPY_SCALARS}
            note = orjson.dumps(names) if names else None
        if len(self) >= 4096:
            self.clear()
        self[signature] = note
        return note


_flat_notes = _FlatNotes()


def all_empty(rows: Sequence[Any]) -> bool:
    """Whether every row is `{}`, as the infos of many envs are."""
    return set(map(type, rows)) <= {dict} and not any(rows)


def encode_objects(rows: Sequence[Any], name: str, report: values.Report) -> tuple[list[bytes], list[bytes | None]]:
    """The JSON text and the type note of each row."""
    # Most infos are flat dicts of scalars. orjson writes those as they are, and their note follows
    # from their types alone. The other rows are walked value by value.
    flat, dumps, option = _flat_notes, orjson.dumps, orjson.OPT_SERIALIZE_NUMPY
    notes = [flat[(*row, *map(type, row.values()))] if type(row) is dict else _NOT_FLAT for row in rows]
    try:
        texts = [
            b"null" if note is _NOT_FLAT else dumps(row, None, option) for row, note in zip(rows, notes, strict=True)
        ]
    except orjson.JSONEncodeError:  # A huge int, or text that is not valid Unicode.
        texts = [b"null"] * len(rows)
    if _needs_walk(b"".join(texts)):
        for index, text in enumerate(texts):
            if _needs_walk(text):
                plain, note = values.split(rows[index], name, report)
                texts[index] = values.to_text(plain)
                notes[index] = None if note is None else values.to_text(note)
    return texts, notes


def decode_objects(texts: Any, notes: Iterable[tuple[str, list[int]]]) -> list[Any]:
    """The rows that `encode_objects` was given.

    Args:
        texts: A buffer with every row's text, joined by commas.
        notes: Each distinct note, with the rows that have it.
    """
    rows: list[Any] = orjson.loads(b"".join((b"[", texts, b"]")))
    for text, indices in notes:
        note = orjson.loads(text)
        if type(note) is dict:
            _join_dicts([rows[index] for index in indices], note)
        else:
            for index in indices:
                rows[index] = values.join(rows[index], note)
    return rows


def _needs_walk(text: bytes) -> bool:
    # orjson writes NaN and infinity as null.
    return b"null" in text or values.TWICE_ROUNDED in text


def _join_dicts(rows: list[dict[str, Any]], note: dict[str, Any]) -> None:
    """`values.join` for many dicts with one note, a key at a time."""
    for key, inner in note.items():
        column = [row[key] for row in rows]
        joined: Any
        if type(inner) is dict:
            _join_dicts(column, inner)
            continue
        if type(inner) is str:
            joined = np.array(column, parse_dtype(inner))
        else:
            joined = [values.join(item, inner) for item in column]
        for row, item in zip(rows, joined, strict=True):
            row[key] = item
