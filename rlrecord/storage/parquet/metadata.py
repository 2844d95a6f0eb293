"""Parsing Parquet's own footer without letting a deep schema overflow the stack, as it does in older pyarrow."""

import inspect
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlrecord.storage.parquet import thrift

MAX_SCHEMA_DEPTH = 100

_HAS_DEPTH_LIMIT = "schema_depth_limit" in inspect.signature(pq.ParquetFile).parameters
# A schema with no more elements than this cannot be deep enough to do harm.
_SHORT_LIST = 1000
# The ids of FileMetaData.schema and SchemaElement.num_children.
_SCHEMA, _CHILDREN = 2, 5


def parse_metadata(footer: bytes) -> Any:
    """pyarrow's `FileMetaData`, from the bytes from the start of a footer to the end of its file."""
    source = pa.BufferReader(b"PAR1" + footer)
    if not _HAS_DEPTH_LIMIT:
        try:
            return pq.ParquetFile(source, thrift_container_size_limit=_SHORT_LIST).metadata
        except OSError:
            _check_depth(thrift.Reader(footer))
    return pq.read_metadata(source)


def _check_depth(reader: thrift.Reader) -> None:
    """Walks a footer's schema, a flat list of elements, and raises `ValueError` if it nests too deeply."""
    for field, kind in reader.fields():
        if field != _SCHEMA or kind not in thrift.LISTS:
            reader.raw(kind)
            continue
        #: How many children each open group still lacks.
        open_groups: list[int] = []
        elements, _ = reader.list_header()
        for _ in range(elements):
            children = 0
            for inner, inner_kind in reader.fields():
                if inner == _CHILDREN and inner_kind in thrift.INTS:
                    children = reader.signed()
                else:
                    reader.raw(inner_kind)
            if open_groups:
                open_groups[-1] -= 1
            open_groups.append(children)
            while open_groups and not open_groups[-1]:
                open_groups.pop()
            if len(open_groups) > MAX_SCHEMA_DEPTH:
                raise ValueError(f"its Parquet schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
