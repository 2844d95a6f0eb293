"""Thrift's compact protocol, in which Parquet stores its footer and the headers of its pages."""

from collections.abc import Iterator
from typing import Any

_BOOLS, _BYTE, _DOUBLE, _BINARY = (1, 2), 3, 7, 8
_, I32, I64 = INTS = 4, 5, 6
LIST, _ = LISTS = 9, 10
STRUCT = 12

#: By each field's id, its type and its value. A list is its items' type and the items. A bool's type is its value.
Struct = dict[int, tuple[int, Any]]


def encode(kind: int, value: Any) -> bytes:
    """The bytes of what `Reader.value` gives."""
    if kind in INTS:
        return varint((value << 1) ^ (value >> 63))
    if kind in LISTS:
        item, items = value
        header = bytes([len(items) << 4 | item]) if len(items) < 15 else bytes([0xF0 | item]) + varint(len(items))
        return header + b"".join([encode(item, one) for one in items])
    if kind == STRUCT:
        encoded, before = [], 0
        for field, (inner, one) in sorted(value.items()):
            step, before = field - before, field
            encoded += [
                bytes([step << 4 | inner]) if step < 16 else bytes([inner]) + encode(I32, field),
                encode(inner, one),
            ]
        return b"".join([*encoded, b"\0"])
    return (varint(len(value)) if kind == _BINARY else b"") + bytes(value)


def varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first. A byte's top bit says that another follows."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


class Reader:
    """Reads values one after another. Bytes that are not Thrift raise `ValueError` or `IndexError`."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def fields(self) -> Iterator[tuple[int, int]]:
        """The id and type of each field of a struct. The caller reads its value."""
        field = 0
        while header := self._byte():
            field = field + (header >> 4) if header >> 4 else self.signed()
            yield field, header & 15

    def list_header(self) -> tuple[int, int]:
        """A list's length and the type of its items."""
        header = self._byte()
        return self._unsigned() if header >> 4 == 15 else header >> 4, header & 15

    def signed(self) -> int:
        number = self._unsigned()
        return (number >> 1) ^ -(number & 1)

    def value(self, kind: int) -> Any:
        """An int, a list or a `Struct`, and any other value as its bytes."""
        if kind in INTS:
            return self.signed()
        if kind in (_BYTE, _DOUBLE, _BINARY):
            size = self._unsigned() if kind == _BINARY else 1 if kind == _BYTE else 8
            self._position += size
            if self._position > len(self._data):
                raise ValueError("it ends early")
            return self._data[self._position - size : self._position]
        if kind in LISTS:
            count, item = self.list_header()
            return item, [self.value(_BYTE if item in _BOOLS else item) for _ in range(count)]
        if kind == STRUCT:
            return {field: (inner, self.value(inner)) for field, inner in self.fields()}
        if kind not in _BOOLS:
            raise ValueError(f"it has the Thrift type {kind}, which Parquet does not use")
        return b""

    def _byte(self) -> int:
        self._position += 1
        return self._data[self._position - 1]

    def _unsigned(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("it has a number of more than 64 bits")
