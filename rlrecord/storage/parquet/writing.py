"""Encoding one file as Parquet, whether it comes from a segment or from `compact`."""

import base64
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32

from rlrecord.common import threads
from rlrecord.format.columns import CONTEXT_NUMBERS
from rlrecord.format.footer import FOOTER_KEY, Footer
from rlrecord.format.layout import CONTEXT_COLUMNS, WIDE_BYTES, is_side_column
from rlrecord.storage.parquet import raw_chunks
from rlrecord.storage.parquet.checksums import BLANK, chunk_range, fill_in, footer_start
from rlrecord.storage.parquet.image_pages import PAGE_BYTES, Page

#: In a hurry, a tensor is not compressed if it has this share of a sample's bytes and would keep that much of them.
_SAMPLE_BYTES, _LARGE_SHARE, _HARDLY_SMALLER = 2**19, 0.05, 0.75
_WITH_STATISTICS = ("eps_id", "iteration")
_PLAIN = {"column_encoding": None, "data_page_version": "1.0"}
# Newer versions of pyarrow end a page at 20,000 rows, which costs time and size.
_LIMITS_PAGE_ROWS = "max_rows_per_page" in inspect.signature(pq.ParquetWriter).parameters


class FileContent(Protocol):
    """What a file is encoded from: its footer, and the columns of each row group."""

    @property
    def footer(self) -> Footer: ...

    def assemble(self, group: int, names: Collection[str]) -> Mapping[str, pa.Array | list[Page]]: ...


def encode_file(
    file: FileContent,
    *,
    plain_encodings: bool = False,
    is_hurried: Callable[[], bool] = lambda: False,
    two_threads: bool = True,
) -> list[Any]:
    """The file's bytes, as buffers to be written one after another.

    Args:
        plain_encodings: Store each column plainly or by a dictionary, in pages of version 1, as any reader expects.
        is_hurried: Asked for each row group. If so, large tensors that would shrink little are not compressed.
        two_threads: Compress each row group while the next is assembled.
    """
    footer = file.footer
    names = footer.schema.names
    document = footer.to_json()
    sink = pa.BufferOutputStream()
    options = _options(footer) | (_PLAIN if plain_encodings else {})
    raw_columns: list[int] | None = None
    raw: dict[tuple[int, int], raw_chunks.RawChunk] = {}

    def table_of(group: int) -> pa.Table:
        """The row group as pyarrow is to write it. Its raw chunks are put aside."""
        nonlocal raw_columns
        columns = dict(file.assemble(group, names))
        paged = {name: pages for name, pages in columns.items() if isinstance(pages, list)}
        for name, pages in paged.items():
            kind = footer.schema.field(name).type
            raw[group, names.index(name)] = chunk = raw_chunks.paged_chunk(pages, kind.byte_width)
            columns[name] = raw_chunks.stand_in(kind, chunk.values)
        table = pa.table(columns)
        if paged or not (is_hurried() and len(table)):  # Beside frames, the rest is too small to be worth a hurry.
            return table
        if raw_columns is None:
            raw_columns = _hardly_compressible(table, options)
        for index in raw_columns:
            if not table[index].null_count:
                raw[group, index] = raw_chunks.raw_chunk(table[index])
                table = table.set_column(index, names[index], raw_chunks.stand_in(table[index].type, len(table)))
        return table

    tables = map(table_of, range(len(footer.row_groups)))
    table = next(tables)
    writer = pq.ParquetWriter(sink, table.schema, **options)
    with ThreadPoolExecutor(1, "rlrecord-compress") as pool:
        for _ in footer.row_groups[1:]:
            write = functools.partial(_write_group, writer, table)
            finish = threads.begin(pool, write) if two_threads else write
            table = next(tables)
            finish()
    _write_group(writer, table)
    # The tables' repeated text is dictionary-encoded, which is faster to write, but readers should
    # see plain strings. So the Arrow schema that they restore is given here and not taken from the tables.
    # Every reader decodes it anew, so its copy of the footer is without what grows with the file.
    description = {key: value for key, value in document.items() if key not in ("layouts", "row_groups")}
    schema = footer.schema.with_metadata({FOOTER_KEY: orjson.dumps(description)})
    document["crc32"] = {"footer": BLANK, "chunks": BLANK * len(names) * len(footer.row_groups)}
    arrow_schema = base64.b64encode(schema.serialize())
    writer.add_key_value_metadata({b"ARROW:schema": arrow_schema, FOOTER_KEY: orjson.dumps(document)})
    writer.close()
    data = memoryview(sink.getvalue()).cast("B")
    if raw:
        buffers, end, crcs = raw_chunks.exchange(data, raw)
        return [*buffers, fill_in(end, crcs)]
    start = footer_start(data)
    metadata = pq.read_metadata(pa.BufferReader(data))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    ranges = (chunk_range(group.column(index)) for group in groups for index in range(len(names)))
    return [data[:start], fill_in(bytes(data[start:]), [crc32(data[first:end]) for first, end in ranges])]


def _write_group(writer: pq.ParquetWriter, table: pa.Table) -> None:
    writer.write_table(table, row_group_size=max(len(table), 1))


def _options(footer: Footer) -> dict[str, Any]:
    """The arguments of pyarrow's Parquet writer for this file."""
    columns = footer.columns.values()
    encodings = {path: name for column in columns for path, name in column.codec.parquet_encodings(column).items()}
    repeated = [name for name in footer.schema.names if name in CONTEXT_COLUMNS or is_side_column(name)]
    widest = max((column.codec.parquet_value_bytes(column) for column in columns), default=1)
    return {
        "compression": "zstd",
        "compression_level": 1,
        "use_dictionary": [name for name in repeated if name not in CONTEXT_NUMBERS],
        "column_encoding": encodings | dict.fromkeys(CONTEXT_NUMBERS, "DELTA_BINARY_PACKED"),
        "write_statistics": [name for name in _WITH_STATISTICS if name in footer.schema.names],
        "data_page_size": PAGE_BYTES,
        # pyarrow looks at a page's size only after this many values, so that many images make one page.
        "write_batch_size": max(8, min(2**16, PAGE_BYTES // widest + 1)),
        # Version 2 compresses a page's values where they lie, which saves a copy of every image.
        "data_page_version": "2.0" if widest >= WIDE_BYTES else "1.0",
        "write_page_checksum": True,
        "store_schema": False,
        **({"max_rows_per_page": 2**20} if _LIMITS_PAGE_ROWS else {}),
    }


def _hardly_compressible(table: pa.Table, options: dict[str, Any]) -> list[int]:
    """The indices of the large tensors that would shrink little, judged by some rows from the middle of a table."""
    rows = max(2, _SAMPLE_BYTES * len(table) // max(table.nbytes, 1))
    pq.write_table(table.slice(max(0, len(table) - rows) // 2, rows), sink := pa.BufferOutputStream(), **options)
    sample = pq.read_metadata(pa.BufferReader(sink.getvalue())).row_group(0)
    return [
        index
        for index, chunk in enumerate(map(sample.column, range(sample.num_columns)))
        if raw_chunks.can_be_raw(table.field(index).type)
        and chunk.total_uncompressed_size >= _LARGE_SHARE * sample.total_byte_size
        and chunk.total_compressed_size >= _HARDLY_SMALLER * chunk.total_uncompressed_size
    ]
