"""Thrift's compact protocol, in which Parquet stores its footer and the headers of its pages."""

from collections.abc import Iterator, Mapping
from typing import Any

_BOOLS, _BYTE, _DOUBLE, _BINARY = (1, 2), 3, 7, 8
_, I32, I64 = INTS = 4, 5, 6
LIST, _ = LISTS = 9, 10
STRUCT = 12
_FIXED_SIZES = {**dict.fromkeys(_BOOLS, 0), _BYTE: 1, _DOUBLE: 8}

#: By each field's id, its type and its value. A list is its items' type and the items. A bool's type is its value.
Struct = dict[int, tuple[int, Any]]
#: The ids of the fields to decode in a struct, or in a list of structs, each with those to decode inside it.
FieldIds = Mapping[int, "FieldIds"]


def encode(kind: int, value: Any) -> bytes:
    """An int, a list or a `Struct` as bytes. A value that is bytes already stays as it is."""
    if type(value) is bytes:
        return value
    if kind in INTS:
        return varint((value << 1) ^ (value >> 63))
    if kind in LISTS:
        item, items = value
        header = bytes([len(items) << 4 | item]) if len(items) < 15 else bytes([0xF0 | item]) + varint(len(items))
        return header + b"".join([encode(item, one) for one in items])
    encoded, before = bytearray(), 0
    for field, (inner, one) in sorted(value.items()):
        step, before = field - before, field
        if step < 16:
            encoded.append(step << 4 | inner)
        else:
            encoded += bytes([inner]) + encode(I32, field)
        encoded += one if type(one) is bytes else encode(inner, one)
    return bytes(encoded) + b"\0"


def varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first. A byte's top bit says that another follows."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


class Reader:
    """Reads values one after another. Bytes that are not Thrift raise `ValueError` or `IndexError`."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self._data, self.position = data, position

    def fields(self) -> Iterator[tuple[int, int]]:
        """The id and type of each field of a struct. The caller reads its value."""
        field = 0
        while header := self._byte():
            field = field + (header >> 4) if header >> 4 else self.signed()
            yield field, header & 15

    def list_header(self) -> tuple[int, int]:
        """A list's length and the type of its items."""
        header = self._byte()
        return self.unsigned() if header >> 4 == 15 else header >> 4, header & 15

    def signed(self) -> int:
        number = self.unsigned()
        return (number >> 1) ^ -(number & 1)

    def value(self, kind: int, wanted: FieldIds) -> Any:
        """An int, a list or a `Struct`. The fields of a struct that are not wanted stay as their bytes."""
        if kind in INTS:
            return self.signed()
        if kind in LISTS:
            count, item = self.list_header()
            return item, [self.value(item, wanted) for _ in range(count)]
        return {
            field: (inner, self.value(inner, wanted[field]) if field in wanted else self.raw(inner))
            for field, inner in self.fields()
        }

    def raw(self, kind: int) -> bytes:
        """The bytes of the next value."""
        start = self.position
        self.position = _end_of(kind, self._data, start)
        if self.position > len(self._data):
            raise ValueError("it ends early")
        return self._data[start : self.position]

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def unsigned(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("it has a number of more than 64 bits")


def _end_of(kind: int, data: bytes, at: int) -> int:
    """Where the value that begins at this byte ends. A footer has thousands, so the common ones take no call."""
    if kind == STRUCT:
        while header := data[at]:
            at = at + 1 if header >> 4 else _end_of(I32, data, at + 1)
            at = at + 1 if header & 15 in INTS and data[at] < 128 else _end_of(header & 15, data, at)
        return at + 1
    if kind in INTS:
        while data[at] >= 128:
            at += 1
        return at + 1
    if kind in _FIXED_SIZES:
        return at + _FIXED_SIZES[kind]
    reader = Reader(data, at)
    if kind == _BINARY:
        return reader.unsigned() + reader.position
    if kind not in LISTS:
        raise ValueError(f"it has the Thrift type {kind}, which Parquet does not use")
    count, item = reader.list_header()
    at = reader.position
    if item in _FIXED_SIZES:  # In a list, a bool takes a byte.
        return at + count * max(_FIXED_SIZES[item], 1)
    for _ in range(count):
        at = _end_of(item, data, at)
    return at
