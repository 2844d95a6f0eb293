"""One Python value as natural JSON, plus a type note that says what JSON cannot.

`split` gives the two halves and `join` gives the value back. The notes are specified in
`docs/format.md`. Nothing here unpickles, imports or calls what a file names.
"""

import base64
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import orjson

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.arrays import CONVERSION_ERRORS, is_foreign_array, to_numpy
from rlrecord.format.dtypes import dtype_name, is_number, parse_dtype

#: Told the key and the value of each object that is stored as its `repr`. It may raise.
OnUnstorable = Callable[[str, Any], None]

MAX_DEPTH = 60
MAX_ARRAY_ITEMS_IN_TEXT = 256
#: The one float32 whose shortest decimal, parsed as a double, rounds to its neighbour.
TWICE_ROUNDED = b"7.038531e-26"

_BASES: dict[type, Any] = {int: int.__int__, float: float.__float__, str: str.__str__}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def to_text(plain: Any) -> bytes:
    return orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)


def split(value: Any, key: str, report: OnUnstorable, parents: tuple[int, ...] = ()) -> tuple[Any, Any]:
    """What `to_text` should write for `value`, and its type note, or None if it needs none."""
    kind = type(value)
    if value is None or kind is bool:
        return value, None
    if kind is float:
        return (value, None) if math.isfinite(value) else (None, ["python", _raw_note(np.float64(value))])
    if kind is int:
        return (value, None) if -(2**63) <= value < 2**64 else (None, ["int", hex(value)])
    if kind is str:
        return _split_str(value)
    if kind is not dict and isinstance(value, np.generic) and dtype_name(value.dtype):
        return _split_scalar(value)
    if len(parents) < MAX_DEPTH and id(value) not in parents:
        halves = (_split_dict if kind is dict else _split_other)(value, key, report, (*parents, id(value)))
        if halves is not None:
            return halves
    report(key, value)
    return _split_str(_safe_repr(value))


def join(plain: Any, note: Any) -> Any:
    """The value that `split` was given. It may reuse the containers in `plain`.

    A note is None, a dtype's name, a dict of notes, or a list that begins with a tag, such as
    `["array", dtype, shape]`, `["objects", shape, notes]` or `["raw", dtype, shape, base64]`.
    """
    if note is None:
        return plain
    if type(note) is str:
        return parse_dtype(note).type(plain)
    if type(note) is dict:
        for key, item_note in note.items():
            plain[key] = join(plain[key], item_note)
        return plain
    tag = note[0]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](_join_items(plain, note[1]))
    if tag in ("dict", "ordered_dict"):
        pairs = [(join(*key), join(plain[text], item_note)) for text, key, item_note in note[1]]
        return dict(pairs) if tag == "dict" else OrderedDict(pairs)
    if tag == "array":
        return np.array(plain, parse_dtype(note[1])).reshape(note[2])
    if tag == "objects":
        return object_array(_join_items(plain, note[2])).reshape(note[1])
    if tag == "raw":
        array = np.frombuffer(base64.b64decode(note[3]), parse_dtype(note[1])).copy()
        return array[0] if note[2] is None else array.reshape(note[2])
    if tag == "python":
        return join(plain, note[1]).item()
    if tag == "int":
        return int(note[1], 16)
    if tag == "str":
        return base64.b64decode(note[1]).decode("utf-8", "surrogatepass")
    if tag == "np_str":
        return np.str_(join(plain, note[1]))
    return {"bytes": bytes, "bytearray": bytearray, "np_bytes": np.bytes_}[tag](base64.b64decode(note[1]))


def _split_str(value: str) -> tuple[Any, Any]:
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            note = ["str", _base64(value.encode("utf-8", "surrogatepass"))]
            return value.encode("utf-8", "replace").decode(), note
    return value, None


def _split_scalar(value: Any) -> tuple[Any, Any]:
    if isinstance(value, np.str_):
        plain, note = _split_str(str.__str__(value))
        return plain, ["np_str", note]
    if isinstance(value, np.bytes_):
        return None, ["np_bytes", _base64(bytes(value))]
    if not is_number(value.dtype) or not math.isfinite(value):
        return None, _raw_note(value)
    if type(value) is np.float32 and TWICE_ROUNDED not in to_text(value):
        return value, "float32"
    return value.item(), dtype_name(value.dtype)


def _split_other(value: Any, key: str, report: OnUnstorable, parents: tuple[int, ...]) -> tuple[Any, Any] | None:
    """`split` for containers, arrays and subclasses. None if the value cannot be stored."""
    if isinstance(value, Mapping):
        return _split_dict(value, key, report, parents)
    if isinstance(value, np.ndarray):
        return _split_array(value, key, report, parents)
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            plain, notes = _split_items(value, key, report, parents)
            return plain, (None if tag == "list" and notes is None else [tag, notes])
    if isinstance(value, bytes | bytearray):
        return None, ["bytes" if isinstance(value, bytes) else "bytearray", _base64(value)]
    if isinstance(value, complex):
        return None, ["python", _raw_note(np.complex128(value))]
    # A subclass, such as an IntEnum, comes back as the equal value of its base class.
    for base, convert in _BASES.items():
        if isinstance(value, base):
            return split(convert(value), key, report)
    if is_foreign_array(value):
        try:
            array = to_numpy(value)
        except CONVERSION_ERRORS:
            return None
        return _split_array(array, key, report, parents)
    return None


def _split_dict(value: Mapping[Any, Any], key: str, report: OnUnstorable, parents: tuple[int, ...]) -> tuple[Any, Any]:
    plain, notes = {}, {}
    if type(value) is not OrderedDict and all(type(k) is str and _split_str(k)[1] is None for k in value):
        for name, item in value.items():
            plain[name], note = split(item, f"{key}.{name}", report, parents)
            if note is not None:
                notes[name] = note
        return plain, notes or None
    entries = []
    for name, item in value.items():
        text = _split_str(str.__str__(str(name)))[0]
        while text in plain or (type(name) is not str and text in value and text != name):
            text += "~"
        plain[text], note = split(item, f"{key}.{text}", report, parents)
        entries.append([text, split(name, f"{key}.{text}", report, parents), note])
    return plain, ["ordered_dict" if type(value) is OrderedDict else "dict", entries]


def _split_array(value: Array, key: str, report: OnUnstorable, parents: tuple[int, ...]) -> tuple[Any, Any] | None:
    if np.ma.is_masked(value):
        return None
    value = np.asarray(value)
    if value.dtype.kind in "OT":
        plain, notes = _split_items(value.flat, key, report, parents)
        return plain, ["objects", value.shape, notes]
    if dtype_name(value.dtype) is None or not value.dtype.itemsize:
        return None
    if not is_number(value.dtype) or not 0 < value.size <= MAX_ARRAY_ITEMS_IN_TEXT:
        is_short_text = value.dtype.kind == "U" and value.size <= MAX_ARRAY_ITEMS_IN_TEXT
        return (split(value.tolist(), key, report)[0] if is_short_text else None), _raw_note(value)
    with np.errstate(invalid="ignore"):
        if np.isfinite(value).all():
            # orjson writes a float32 with its own shortest digits, and a Python float with a double's.
            is_float32 = value.dtype == np.float32 and value.ndim
            is_short = is_float32 and TWICE_ROUNDED not in to_text(np.ascontiguousarray(value))
            numbers = np.ascontiguousarray(value) if is_short else value.tolist()
            return numbers, ["array", dtype_name(value.dtype), value.shape]
    return value.tolist(), _raw_note(value)


def _split_items(items: Iterable[Any], key: str, report: OnUnstorable, parents: tuple[int, ...]) -> tuple[Any, Any]:
    halves = [split(item, key, report, parents) for item in items]
    notes = [note for _, note in halves]
    return [plain for plain, _ in halves], (notes if any(note is not None for note in notes) else None)


def _join_items(plain: list[Any], notes: list[Any] | None) -> list[Any]:
    return plain if notes is None else [join(*halves) for halves in zip(plain, notes, strict=True)]


def _raw_note(value: Any) -> list[Any]:
    """The note that holds all bytes of an array or a NumPy scalar, for values that JSON would change."""
    shape = value.shape if isinstance(value, np.ndarray) else None
    return ["raw", dtype_name(value.dtype), shape, _base64(np.asarray(value).tobytes())]


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _safe_repr(value: Any) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)
