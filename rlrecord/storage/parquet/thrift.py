"""Parsing Parquet's own footer without letting a deep schema overflow the stack, as it does in older pyarrow."""

import inspect
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

MAX_SCHEMA_DEPTH = 100

_HAS_DEPTH_LIMIT = "schema_depth_limit" in inspect.signature(pq.ParquetFile).parameters
# A schema with no more elements than this cannot be deep enough to do harm.
_SHORT_LIST = 1000
# The ids of FileMetaData.schema and SchemaElement.num_children.
_SCHEMA, _CHILDREN = 2, 5
# The types of Thrift's compact protocol.
_BOOLS, _BYTE, _INTS, _DOUBLE, _BINARY, _LISTS, _STRUCT = (1, 2), 3, (4, 5, 6), 7, 8, (9, 10), 12


def parse_metadata(footer: bytes) -> Any:
    """pyarrow's `FileMetaData`, from the bytes from the start of a footer to the end of its file."""
    source = pa.BufferReader(b"PAR1" + footer)
    if not _HAS_DEPTH_LIMIT:
        try:
            return pq.ParquetFile(source, thrift_container_size_limit=_SHORT_LIST).metadata
        except OSError:
            _check_depth(_ThriftReader(footer))
    return pq.read_metadata(source)


def _check_depth(reader: "_ThriftReader") -> None:
    """Walks a footer's schema, a flat list of elements, and raises `ValueError` if it nests too deeply."""
    for field, kind in reader.fields():
        if field != _SCHEMA or kind not in _LISTS:
            reader.skip(kind)
            continue
        #: How many children each open group still lacks.
        open_groups: list[int] = []
        elements, _ = reader.list_header()
        for _ in range(elements):
            children = 0
            for inner, inner_kind in reader.fields():
                if inner == _CHILDREN and inner_kind in _INTS:
                    children = reader.signed()
                else:
                    reader.skip(inner_kind)
            if open_groups:
                open_groups[-1] -= 1
            open_groups.append(children)
            while open_groups and not open_groups[-1]:
                open_groups.pop()
            if len(open_groups) > MAX_SCHEMA_DEPTH:
                raise ValueError(f"its Parquet schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")


class _ThriftReader:
    """Reads as much of Thrift's compact protocol as it takes to find the schema and skip the rest."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def fields(self) -> Iterator[tuple[int, int]]:
        """The id and type of each field of a struct. The caller reads or skips its value."""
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

    def skip(self, kind: int) -> None:
        if kind in _INTS:
            self._unsigned()
        elif kind in (_BYTE, _DOUBLE, _BINARY):
            size = self._unsigned() if kind == _BINARY else 1 if kind == _BYTE else 8
            self._position += size
            if self._position > len(self._data):
                raise ValueError("it ends early")
        elif kind in _LISTS:
            count, item = self.list_header()
            for _ in range(count):
                self.skip(_BYTE if item in _BOOLS else item)
        elif kind == _STRUCT:
            for _, inner in self.fields():
                self.skip(inner)
        elif kind not in _BOOLS:
            raise ValueError(f"it has the Thrift type {kind}, which Parquet does not use")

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
