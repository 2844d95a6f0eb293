"""Column chunks whose bytes go to the file as they are: a tensor as it lies in memory, or a journal's pages of frames.

pyarrow works out two levels for each number in a list, which keeps it under the speed of a disk even without
compression. Where no row is null those levels follow from the row's length. So pyarrow is given nulls in place of such
a column, and its chunk in the finished file is exchanged for pages that are made here.

The numbers of fields and enums are those of parquet.thrift, in Apache's parquet-format.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32, crc32_combine

from rlrecord.format.codecs.arrays import byte_rows
from rlrecord.storage.parquet import thrift
from rlrecord.storage.parquet.checksums import footer_start
from rlrecord.storage.parquet.image_pages import PAGE_BYTES, Page
from rlrecord.storage.parquet.thrift import I32, I64, LIST, STRUCT

_MAGIC = b"PAR1"
_DATA_PAGE = _PLAIN = _UNCOMPRESSED = 0
_RLE = _DATA_PAGE_V2 = 3
_ZSTD = 6
# The fields of FileMetaData, of RowGroup, of ColumnChunk and of ColumnMetaData.
_ROW_GROUPS = 4
_COLUMNS, _GROUP_BYTES, _GROUP_OFFSET, _GROUP_STORED_BYTES = 1, 2, 5, 6
_UNUSED_OFFSET, _META = 2, 3
_TYPE, _ENCODINGS, _PATH, _CODEC, _VALUES, _BYTES, _STORED_BYTES, _DATA_OFFSET, _DICTIONARY_OFFSET = *range(1, 8), 9, 11
_IN_META: thrift.FieldIds = {field: {} for field in (_VALUES, _BYTES, _STORED_BYTES, _DATA_OFFSET, _DICTIONARY_OFFSET)}
_NUMBERS = {_ROW_GROUPS: {_COLUMNS: {_META: _IN_META}}}


class RawChunk(NamedTuple):
    buffers: list[Any]
    #: How many Parquet values it has: one for each number of a list.
    values: int
    crc: int
    #: Its size before compression, if it is compressed.
    full_size: int | None = None


def can_be_raw(kind: pa.DataType) -> bool:
    """Whether Parquet's plain encoding of this type is its memory. Narrower numbers are widened, and bools are bits."""
    return bool(
        kind.value_type.bit_width >= 32 if pa.types.is_fixed_size_list(kind) else pa.types.is_fixed_size_binary(kind)
    )


def stand_in(kind: pa.DataType, rows: int) -> pa.ChunkedArray:
    """A column of nulls. Each takes a row's memory, so a few are repeated."""
    nulls = pa.nulls(2**20 // pa.nulls(1, kind).nbytes + 1, kind)
    return pa.chunked_array([nulls[: rows - start] for start in range(0, rows, len(nulls))])


def raw_chunk(column: pa.ChunkedArray) -> RawChunk:
    """The pages of a column that has no nulls. One pass gives both their own checksums and that of the chunk."""
    is_list = pa.types.is_fixed_size_list(column.type)
    row_values = column.type.list_size if is_list else 1
    buffers: list[Any] = []
    chunk_crc = 0
    for array in column.chunks:
        rows = array.flatten().to_numpy().view(np.uint8).reshape(len(array), -1) if is_list else byte_rows(array)
        page_rows = max(1, PAGE_BYTES // rows.shape[1])
        for start in range(0, len(rows), page_rows):
            page = rows[start : start + page_rows]
            levels, values = _levels(len(page), row_values, is_list), page.reshape(-1)
            size, page_crc = len(levels) + len(values), crc32(values, crc32(levels))
            header = _page_header(_DATA_PAGE, size, size, page_crc, (len(page) * row_values, _PLAIN, _RLE, _RLE))
            buffers += [header + levels, values]
            chunk_crc = crc32_combine(crc32(header, chunk_crc), page_crc, size)
    return RawChunk(buffers, len(column) * row_values, chunk_crc)


def paged_chunk(pages: Sequence[Page], row_bytes: int) -> RawChunk:
    """A column of fixed-size bytes without nulls. Pages of version 2 keep their levels outside what is compressed."""
    buffers, full_size = [], 0
    for rows, data in pages:
        levels = thrift.varint(rows << 1) + b"\1"
        body, size = levels + bytes(data), len(levels) + rows * row_bytes
        header = _page_header(_DATA_PAGE_V2, size, len(body), crc32(body), (rows, 0, rows, _PLAIN, len(levels), 0))
        buffers += [header, body]
        full_size += len(header) + size
    whole = b"".join(buffers)
    return RawChunk([whole], sum(page.rows for page in pages), crc32(whole), full_size)


def exchange(file: memoryview, chunks: Mapping[tuple[int, int], RawChunk]) -> tuple[list[Any], bytes, list[int]]:
    """A file with these chunks in place of those at their row group and column.

    Returns:
        Its buffers before the footer, the rest of it, and the checksum of each column chunk.
    """
    metadata = thrift.Reader(bytes(file[footer_start(file) :])).value(STRUCT, _NUMBERS)
    buffers: list[Any] = [_MAGIC]
    offset, crcs = len(_MAGIC), []
    for number, group in enumerate(_items(metadata, _ROW_GROUPS)):
        columns, group_offset, group_bytes = [], offset, 0
        for index, column in enumerate(_items(group, _COLUMNS)):
            meta = column[_META][1]
            if chunk := chunks.get((number, index)):
                meta = _describe(chunk, meta, offset)
            else:
                chunk = _move(file, meta, offset)
            columns.append({_UNUSED_OFFSET: (I64, 0), _META: (STRUCT, meta)})
            buffers += chunk.buffers
            crcs.append(chunk.crc)
            offset, group_bytes = offset + meta[_STORED_BYTES][1], group_bytes + meta[_BYTES][1]
        group |= {
            _COLUMNS: (LIST, (STRUCT, columns)),
            _GROUP_BYTES: (I64, group_bytes),
            _GROUP_OFFSET: (I64, group_offset),
            _GROUP_STORED_BYTES: (I64, offset - group_offset),
        }
    footer = thrift.encode(STRUCT, metadata)
    return buffers, footer + len(footer).to_bytes(4, "little") + _MAGIC, crcs


def _items(struct: thrift.Struct, field: int) -> list[thrift.Struct]:
    _, (_, items) = struct[field]
    return list(items)


def _describe(chunk: RawChunk, stand_in_meta: thrift.Struct, offset: int) -> thrift.Struct:
    size = sum(map(len, chunk.buffers))
    return {
        _TYPE: stand_in_meta[_TYPE],
        _ENCODINGS: (LIST, (I32, [_PLAIN, _RLE])),
        _PATH: stand_in_meta[_PATH],
        _CODEC: (I32, _ZSTD if chunk.full_size else _UNCOMPRESSED),
        _VALUES: (I64, chunk.values),
        _BYTES: (I64, chunk.full_size or size),
        _STORED_BYTES: (I64, size),
        _DATA_OFFSET: (I64, offset),
    }


def _move(file: memoryview, meta: thrift.Struct, offset: int) -> RawChunk:
    """One of pyarrow's own chunks, whose metadata is changed to say that it begins at `offset`."""
    _, start = meta.get(_DICTIONARY_OFFSET, meta[_DATA_OFFSET])
    for field in meta.keys() & {_DATA_OFFSET, _DICTIONARY_OFFSET}:
        meta[field] = (I64, meta[field][1] - start + offset)
    data = file[start : start + meta[_STORED_BYTES][1]]
    return RawChunk([data], meta[_VALUES][1], crc32(data))


def _levels(rows: int, row_values: int, is_list: bool) -> bytes:
    """What stands before a page's values: a list's repetition levels, then the definition levels."""
    count = rows * row_values
    # One run of the deepest level says that nothing is null. A list has three levels: itself, its items, their values.
    runs = [thrift.varint(count << 1) + (b"\3" if is_list else b"\1")]
    if is_list:  # A bit for each number, which is 0 where a row begins. Eight rows make whole bytes.
        eight_rows = np.packbits(np.arange(8 * row_values) % row_values > 0, bitorder="little").tobytes()
        size = -(-count // 8)
        runs.insert(0, thrift.varint(size << 1 | 1) + (eight_rows * (rows // 8 + 1))[:size])
    return b"".join(len(run).to_bytes(4, "little") + run for run in runs)


def _page_header(kind: int, size: int, stored_size: int, crc: int, details: Sequence[int]) -> bytes:
    """A PageHeader. `details` are the fields of its DataPageHeader or DataPageHeaderV2, in their order."""
    signed_crc = crc - 2**32 * (crc >= 2**31)
    outer, inner = (
        {field: (I32, number) for field, number in enumerate(numbers, 1)}
        for numbers in ((kind, size, stored_size, signed_crc), details)
    )
    return thrift.encode(STRUCT, {**outer, 5 if kind == _DATA_PAGE else 8: (STRUCT, inner)})
