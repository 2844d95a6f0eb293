"""A column of Python objects, such as infos, as a column of JSON text and one of type notes.

`values` defines both, one value at a time. That is too slow for every row, so this module learns
the note for each *signature* (keys and types) that it meets, and lets orjson write the text.
"""

import array
import bisect
import functools
import itertools
import marshal
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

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
#: Each text from orjson takes at least 4 KiB however short it is, so only this many are held before they are joined.
_BLOCK_ROWS = 1024
_MAX_HOLLOW_BYTES = 2**12

# The notes learned so far, by signature. An empty note stands for none.
_flat_notes: dict[Any, bytes] = {}
_nested_notes: dict[Any, bytes] = {}


def encode_objects(rows: Sequence[Any], name: str, report: values.OnUnstorable) -> tuple[bytes, ...]:
    """The four buffers of the rows' texts and notes, or none if every row is `{}`, as the infos of many envs are."""
    filled, rows = _filled_rows(rows)
    if not rows:
        return ()
    lines: list[bytes] = []
    code_of: dict[bytes, int] = {}
    codes: list[bytes] = []
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        texts, notes = _encode_hollow_dicts(block) or _encode_rows(block, name, report)
        lines.append(b"\n".join([*texts, b""]))
        for note in dict.fromkeys(notes):
            code_of.setdefault(note, len(code_of))
        codes.append(
            bytes(4 * len(notes)) if len(code_of) == 1 else array.array("i", map(code_of.__getitem__, notes)).tobytes()
        )
    # A line for each row's text, a line for each distinct note, and each row's index into the notes, as int32.
    return filled, b"".join(lines), b"\n".join([*code_of, b""]), b"".join(codes)


def objects_decoder(texts: pa.Array, notes: pa.Array | None) -> Callable[[slice], list[Any]]:
    """Prepares a column of texts and one of notes, so that any run of their rows is cheap to turn back into objects."""
    texts = pc.fill_null(texts, "null") if texts.null_count else texts
    joined = memoryview(pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), ",")[0].as_buffer())
    starts = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(pc.binary_length(texts).to_numpy() + 1, out=starts[1:])
    noted_rows, codes, parsed_notes = [], [], []
    if notes is not None and notes.null_count < len(notes):
        encoded = notes.drop_null().dictionary_encode()
        noted_rows = np.flatnonzero(notes.is_valid().to_numpy(zero_copy_only=False)).tolist()
        codes = encoded.indices.to_numpy().tolist()
        parsed_notes = list(map(orjson.loads, encoded.dictionary.to_pylist()))

    def decode(rows: slice) -> list[Any]:
        start, stop = rows.start, rows.stop
        if start == stop:
            return []
        objects: list[Any] = orjson.loads(b"".join((b"[", joined[starts[start] : starts[stop] - 1], b"]")))
        noted = slice(bisect.bisect_left(noted_rows, start), bisect.bisect_left(noted_rows, stop))
        indices_by_code: dict[int, list[int]] = {code: [] for code in set(codes[noted])}
        for row, code in zip(noted_rows[noted], codes[noted], strict=True):
            indices_by_code[code].append(row - start)
        for code, indices in indices_by_code.items():
            if type(note := parsed_notes[code]) is dict and len(indices) > 4:
                _join_dicts([objects[index] for index in indices], note)
            else:
                for index in indices:
                    objects[index] = values.join(objects[index], note)
        return objects

    return decode


def _filled_rows(rows: Sequence[Any]) -> tuple[bytes, Sequence[Any]]:
    """A byte for each row, which is 0 where it is `{}`, and the other rows."""
    if operator.countOf(map(type, rows), dict) != len(rows):
        filled = bytes([type(row) is not dict or bool(row) for row in rows])
        return filled, list(itertools.compress(rows, filled))
    if all(rows):
        return b"\1" * len(rows), rows
    if not any(rows):
        return bytes(len(rows)), []
    flags, indices = bytearray(len(rows)), list(itertools.compress(range(len(rows)), rows))
    for index in indices:
        flags[index] = 1
    return bytes(flags), [rows[index] for index in indices]


def _encode_hollow_dicts(rows: Sequence[Any]) -> tuple[Sequence[bytes], Sequence[bytes]] | None:
    """The texts and notes of rows that are all *hollow*: dicts with nothing in them but dicts. Otherwise None.

    RLlib's old API stack begins each episode of an env without infos with one, such as `{0: {"agent0": {}}}`. There
    are few different ones, and `marshal` is the fastest way to a key that tells them apart, types included.
    """
    if type(rows[0]) is not dict or type(next(iter(rows[0].values()))) is not dict:
        return None
    try:
        texts, notes = zip(*map(_encode_marshalled, map(marshal.dumps, rows)), strict=True)
    except ValueError:
        return None
    return texts, notes


@functools.lru_cache(maxsize=1024)
def _encode_marshalled(marshalled: bytes) -> tuple[bytes, bytes]:
    """The text and note of a hollow dict. Any other row raises `ValueError`, which also keeps it out of the cache."""
    if len(marshalled) > _MAX_HOLLOW_BYTES or not _is_hollow(row := marshal.loads(marshalled), _MAX_SIGNATURE_DEPTH):
        raise ValueError
    text, note = _encode_row(row, "", lambda key, value: None)  # All of it can be stored, so nothing is reported.
    return _trimmed(text), note


def _is_hollow(value: Any, depth: int) -> bool:
    if type(value) is not dict or not depth or not _KEYS.issuperset(map(type, value)):
        return False
    return all(_is_hollow(item, depth - 1) for item in value.values())


def _encode_rows(rows: Sequence[Any], name: str, report: values.OnUnstorable) -> tuple[list[bytes], list[bytes]]:
    texts, notes = _encode_flat_dicts(rows)
    if _UNKNOWN in notes:
        for index, note in enumerate(notes):
            if note is _UNKNOWN:
                texts[index], notes[index] = _encode_row(rows[index], name, report)
    return texts, notes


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
    text, note = values.to_text(plain), b"" if parsed is None else _trimmed(values.to_text(parsed))
    if text == fast_text:
        if len(_nested_notes) >= _MAX_SIGNATURES:
            _nested_notes.clear()
            _flat_notes.clear()
        _nested_notes[signature] = note
        if type(row) is dict and set(map(type, row)) == {str} and _SCALARS.issuperset(map(type, row.values())):
            keys_and_types = (*row, *map(type, row.values()))
            _flat_notes[keys_and_types] = note
    return text, note


def _trimmed(text: bytes) -> bytes:
    """A copy of orjson's text without its spare room, for one that is kept."""
    return bytes(memoryview(text))


def _signature(value: Any, depth: int) -> Any:
    """A value's keys and types, which decide its note unless `_may_be_inexact` objects. None if they are not enough."""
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
        is_plain = value.dtype.type in _SCALARS and value.dtype.isnative
        is_small = is_plain and 0 < value.size <= values.MAX_ARRAY_ITEMS_IN_TEXT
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
        if type(item_note) is dict:
            _join_dicts(column, item_note)
        elif type(item_note) is str:
            for row, item in zip(rows, np.array(column, parse_dtype(item_note)), strict=True):
                row[key] = item
        else:
            for row, item in zip(rows, column, strict=True):
                row[key] = values.join(item, item_note)
