"""Arrays and plain containers out of a pickle, without running it.

The standard unpickler is not safe even with `find_class` overridden: it hands a file's own arguments to
`ndarray` and to `__setstate__`, which can turn bytes into pointers, and it sizes its memo as it is told.
So `pickletools` parses the opcodes, and the machine here knows only those that describe data. Nothing
that a pickle names is imported; the few names that arrays need stand for functions of this module.
"""

import contextlib
import io
import math
import pickle
import pickletools
import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.dtypes import DType
from rlrecord.interchange.rllib_files import limits
from rlrecord.interchange.rllib_files.limits import BadRecord, Budget

#: From this size on, it pays not to copy a pickle.
LARGE_BYTES = 2**16

#: At most so much comes before and after the numbers in the pickle of one array.
_AROUND_NUMBERS = 1024
#: The opcodes that bring many bytes, and how wide each one's count of them is.
_LENGTH_BYTES = {pickle.BINBYTES[0]: 4, pickle.BINBYTES8[0]: 8, pickle.BYTEARRAY8[0]: 8}
_PLAIN_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248]|c8|c16|[SU][1-9]\d{0,8}|O8?)")
_LITERALS = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE "  # noqa: SIM905
    "BINUNICODE BINUNICODE8 SHORT_BINUNICODE BINBYTES BINBYTES8 SHORT_BINBYTES BYTEARRAY8".split()
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_SIZED = (str, bytes, bytearray, memoryview, list)
_MAX_OPCODES = 4 * limits.MAX_PACKED_OBJECTS


class _Name(NamedTuple):
    """What a pickle gets in place of a class or a function."""

    name: str


@dataclass(eq=False)
class _Unbuilt:
    """An array or a dtype whose state is still to come."""

    build: Callable[[Any], Any]
    built: Any = None


#: By the length of a pickle of one array: the bytes before and after its numbers, its dtype and its shape.
#: A column's pickles mostly differ only in their numbers, so few need parsing.
_templates: dict[int, tuple[bytes, bytes, DType, tuple[int, ...]]] = {}


def unpickle(data: bytes | memoryview, budget: Budget) -> Any:
    """The value that a pickle describes. Arrays may be read-only views of `data`."""
    if template := _templates.get(len(data)):
        head, tail, dtype, shape = template
        if data[: len(head)] == head and data[-len(tail) :] == tail:
            return np.ndarray(shape, dtype, data, len(head))
    if len(data) >= LARGE_BYTES and (array := _large_array(memoryview(data))) is not None:
        return array
    budget.reserve(3 * len(data))  # For this copy, and two of each array's numbers as `pickletools` reads them.
    data = bytes(data)
    machine = _Machine(data)
    value = machine.run()
    if not _is_plain_array(value):
        limits.check_expansion(value, budget)
    elif machine.last_bytes:
        _remember(data, value, *machine.last_bytes)
    return value


def _large_array(data: memoryview) -> Any:
    """The array that is all that a pickle holds, or None. Its numbers are passed out of band, and not copied."""
    head = io.BytesIO(data[:_AROUND_NUMBERS])
    with contextlib.suppress(ValueError, BadRecord):  # It is then parsed whole.
        for _ in pickletools.genops(head):
            at = head.tell()
            start = at + 1 + _LENGTH_BYTES.get(data[at], 0)
            end = start + int.from_bytes(data[at + 1 : start], "little")
            if len(data) - _AROUND_NUMBERS < end < len(data):
                value = _Machine(b"".join((data[:at], pickle.NEXT_BUFFER, data[end:])), data[start:end]).run()
                if not _is_plain_array(value):
                    return None
                _remember(data, value, data[start:end], end)
                return value
    return None


def _is_plain_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype != object


def parse_plain_dtype(code: Any) -> DType:
    """The dtype for a code such as `<f4` from a file. Structured dtypes, which could hold pointers, are refused."""
    if not isinstance(code, str) or not _PLAIN_DTYPE.fullmatch(code):
        raise BadRecord(f"it holds an array of the dtype {code!r:.60}, but only numbers, text and objects are read")
    return np.dtype("O" if "O" in code else code)


def array_from_bytes(data: Any, dtype: Any, shape: Any, order: str = "C", axes: Any = None) -> Array:
    """NumPy's `_frombuffer` for arguments from a file. The result is in the native byte order."""
    if not isinstance(dtype, np.dtype) or dtype.hasobject:
        raise ValueError("bytes cannot be read as objects")
    flat: Array = np.frombuffer(data.encode("latin-1") if type(data) is str else data, dtype)
    array: Array = flat.reshape(shape, order="F" if order == "F" else "C")
    if array.size == 0 and math.prod(filter(None, array.shape)) > limits.MAX_PACKED_OBJECTS:
        raise ValueError(f"an empty array has the shape {array.shape}")
    array = array if axes is None else array.transpose(axes)
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


class _Machine:
    """Follows the opcodes of one pickle that describe data, and refuses all others.

    Args:
        buffer: The bytes that stand for the one `NEXT_BUFFER` in `data`.
    """

    def __init__(self, data: bytes, buffer: memoryview | None = None) -> None:
        self._data, self._buffer = data, buffer
        self._size = len(data) + len(buffer or b"")
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        #: The last run of bytes in the pickle, with where it ends. In that of one array, those are its numbers.
        self.last_bytes: tuple[Any, int] | None = None
        #: What calls have copied. A call on a memoized argument takes a few bytes to ask for.
        self._copied = 0

    def run(self) -> Any:
        stream = io.BytesIO(self._data)
        try:
            for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
                if count > _MAX_OPCODES:
                    raise BadRecord(limits.TOO_MANY_OBJECTS)
                if opcode.name in _LITERALS:
                    self._stack.append(argument)
                    if type(argument) in (bytes, bytearray):
                        self.last_bytes = (argument, stream.tell())
                else:
                    self._step(opcode.name, argument)
            return self._stack.pop()
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise BadRecord(f"a packed value is not a valid pickle ({str(error)[:100]})") from None

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                value = self._memo[argument]
                stack.append(value.built if type(value) is _Unbuilt else value)
            case "MARK":
                self._outer.append(stack)
                self._stack = []
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(reversed([stack.pop() for _ in range(int(opcode[-1]))])))
            case "APPEND":
                self._add("APPENDS", [stack.pop()])
            case "SETITEM":
                self._add("SETITEMS", [stack.pop(-2), stack.pop()])
            case "TUPLE" | "LIST" | "DICT" | "FROZENSET" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                self._stack = self._outer.pop()
                self._add(opcode, stack)
            case "GLOBAL" | "INST":
                stack.append(_look_up(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_look_up(stack.pop(-2), stack.pop()))
            case "REDUCE":
                arguments, function = stack.pop(), stack.pop()
                if type(function) is not _Name or function.name not in _FUNCTIONS:
                    raise ValueError("it calls what is not a function")
                self._count_copies(arguments)
                stack.append(_FUNCTIONS[function.name](*arguments))
            case "BUILD":
                state, target = stack.pop(), stack.pop()
                if type(target) is not _Unbuilt:
                    raise ValueError("it sets the state of what has none")
                self._count_copies(state)
                target.built = target.build(state)
                stack.append(target.built)
            case "NEXT_BUFFER" if self._buffer is not None:
                stack.append(self._buffer)
                self._buffer = None
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case _ if opcode in _EMPTY:
                stack.append(_EMPTY[opcode]())
            case _:
                raise BadRecord(f"a packed value uses the pickle instruction {opcode}, which plain data does not need")

    def _add(self, opcode: str, items: list[Any]) -> None:
        """Make a container of the items, or add them to the one on top of the stack."""
        stack = self._stack
        if opcode in ("TUPLE", "LIST"):
            stack.append(tuple(items) if opcode == "TUPLE" else items)
        elif opcode == "FROZENSET":
            stack.append(frozenset(_keys(items)))
        elif opcode == "APPENDS":
            list.extend(stack[-1], items)
        elif opcode == "ADDITEMS":
            set.update(stack[-1], _keys(items))
        else:
            if opcode == "DICT":
                stack.append({})
            if not isinstance(stack[-1], dict):
                raise ValueError("it sets items of what is not a dict")
            stack[-1].update(zip(_keys(items[::2]), items[1::2], strict=True))

    def _count_copies(self, arguments: Any) -> None:
        if type(arguments) is not tuple or len(arguments) > 9:
            raise ValueError("it has malformed arguments")
        self._copied += sum(len(item) for item in arguments if isinstance(item, _SIZED))
        if self._copied > 8 * self._size:
            raise ValueError("it copies one value over and over")


def _keys(items: Any) -> Any:
    """The items, if they are safe as keys. Hashing nested tuples can take for ever, or overflow the stack."""
    for item in items:
        parts = item if type(item) is tuple and len(item) <= limits.MAX_NESTING else (item,)
        if not all(part is None or isinstance(part, str | bytes | int | float | np.generic) for part in parts):
            raise ValueError(f"a {type(item).__name__} is used as a key")
    return items


def _look_up(module: Any, name: Any) -> _Name:
    """The name as NumPy 2 and Python 3 spell it, if it is one of the few that are allowed."""
    if type(module) is not str or type(name) is not str:
        raise ValueError("a name is not text")
    full = f"{module}.{name}"
    name = full.replace("numpy.core.", "numpy._core.").replace("__builtin__.", "builtins.")
    if name not in _FUNCTIONS and name != "numpy.ndarray":
        raise BadRecord(
            f"a packed value names {full[:200]}, which was refused and not run: "
            "only arrays and plain containers are unpacked"
        )
    return _Name(name)


def _new_dtype(code: Any, *_: Any) -> _Unbuilt:
    dtype = parse_plain_dtype(code)
    # Of the state only the byte order is believed. Its flags could hide that items are pointers.
    return _Unbuilt(lambda state: dtype.newbyteorder(">") if state[1] == ">" else dtype)


def _build_array(state: Any) -> Array:
    shape, dtype, is_fortran, data = state[-4:]
    if type(data) is list:
        objects: Array = object_array(data).reshape(shape)
        return objects
    return array_from_bytes(data, dtype, shape, "F" if is_fortran else "C")


def _to_bytes(data: Any = b"", encoding: Any = None) -> bytes:
    if type(data) is str and encoding in ("latin1", "latin-1"):
        return data.encode("latin-1")
    if type(data) is not bytes:
        raise ValueError("bytes are made from something else than bytes")
    return data


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _new_dtype,
    "numpy._core.numeric._frombuffer": array_from_bytes,
    "numpy._core.multiarray._reconstruct": lambda *_: _Unbuilt(_build_array),
    "numpy._core.multiarray.scalar": lambda dtype, data: array_from_bytes(data, dtype, ())[()],
    "collections.OrderedDict": lambda: OrderedDict(),
    "builtins.set": lambda items=(): set(_keys(items)),
    "builtins.frozenset": lambda items=(): frozenset(_keys(items)),
    "builtins.complex": lambda real, imaginary: complex(float(real), float(imaginary)),
    "builtins.bytes": _to_bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_to_bytes(*arguments)),
    "_codecs.encode": _to_bytes,
    # Around version 1.0, Ray pickled arrays through a function of its own.
    "ray.cloudpickle.cloudpickle_fast._numpy_frombuffer": array_from_bytes,
    "ray.cloudpickle.cloudpickle._numpy_frombuffer": array_from_bytes,
}


def _remember(data: bytes | memoryview, array: Array, payload: Any, end: int) -> None:
    """Keep the pickle as a template, if the array is just a view of `payload`, which ends at `end` in it."""
    is_view = len(payload) == array.nbytes and np.may_share_memory(array, np.frombuffer(payload, np.uint8))
    if is_view and array.flags.c_contiguous and len(data) - len(payload) < _AROUND_NUMBERS:
        if len(_templates) >= 4096:
            _templates.clear()
        _templates[len(data)] = bytes(data[: end - len(payload)]), bytes(data[end:]), array.dtype, array.shape
