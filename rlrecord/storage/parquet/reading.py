"""Reading a Parquet file: only the bytes that are asked for, and only after checking them."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32

from rlrecord.common.arrays import untouched_memory
from rlrecord.errors import FormatError, ReadError, RLRecordError, damaged
from rlrecord.format.columns import Column, arrow_schema
from rlrecord.format.footer import FOOTER_KEY, NEWEST_VERSION, Footer, check_version
from rlrecord.storage.files import disk
from rlrecord.storage.files.location import Location
from rlrecord.storage.parquet import checksums, limits
from rlrecord.storage.parquet.metadata import parse_metadata

_MAGIC = b"PAR1"
_VERSION = b'{"version":%d,'
# How much of a file's end is read first. Most footers fit, and so take only one request.
_TAIL_GUESS = 2**16
# What a malformed document raises, and then what pyarrow does too.
_DOCUMENT_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError)
_MALFORMED = (*_DOCUMENT_ERRORS, pa.ArrowException, OSError)


@dataclass
class ParquetFile:
    """A `Source` for a sealed file. Columns after those of its footer are for other programs, and only checked."""

    location: Location
    size: int
    footer: Footer
    #: The end of the file, from the start of its Parquet footer.
    raw_footer: bytes
    chunk_crcs: str
    is_journal = False

    @classmethod
    def open(cls, location: Location, size: int) -> "ParquetFile":
        """Reads and checks the footer of a file of `size` bytes."""
        raw = _read_footer(location, size)
        if not checksums.is_intact(raw):
            raise _why_not_ours(raw, str(location))
        return cls.from_footer(location, size, raw)

    @classmethod
    def from_footer(cls, location: Location, size: int, raw: bytes) -> "ParquetFile":
        """`raw` is the end of the file, or what `footer_bytes` gave. The file itself is not touched."""
        name = str(location)
        try:
            metadata = parse_metadata(raw)
            document = orjson.loads(metadata.metadata[FOOTER_KEY])
            check_version(document, name)
            file = cls(location, size, _parse_footer(document, size), raw, document["crc32"]["chunks"])
            file._check_footer(metadata)
        except RLRecordError:
            raise
        except _MALFORMED as error:
            raise damaged(name, f"its footer is malformed ({type(error).__name__}: {error!s:.200})") from error
        return file

    @functools.cached_property
    def metadata(self) -> Any:
        """pyarrow's `FileMetaData`. It takes several times the memory of its bytes, and only reading rows needs it."""
        return parse_metadata(self.raw_footer)

    def group_bytes(self, group: int) -> int:
        """About what a row group's values come to without compression."""
        return int(self.metadata.row_group(group).total_byte_size)

    def int_range(self, group: int, name: str) -> tuple[int, int] | None:
        """The least and the greatest value in a row group's column of plain ints, if Parquet's statistics say."""
        schema = self.footer.schema
        if not pa.types.is_integer(schema.field(name).type):
            return None
        stated = self.metadata.row_group(group).column(schema.get_field_index(name)).statistics
        has_range = stated is not None and stated.has_min_max and type(stated.min) is int
        return (stated.min, stated.max) if has_range else None

    def read(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        """Columns of a row group as they are stored, after checking their checksums."""
        schema = self.footer.schema
        indices = sorted(map(schema.get_field_index, names))
        image = self._fetch(group, indices)
        try:
            for column in filter(None, map(self.footer.columns.get, names)):
                if column.codec.is_fixed_tensor:
                    limits.check_decoded_size(self.footer.group_rows[group] * column.row_bytes, self.size)
            reader = pq.ParquetFile(pa.BufferReader(image), metadata=self.metadata, pre_buffer=False).reader
            # By index, because pyarrow takes a dot in a name for nesting.
            table = reader.read_row_group(group, column_indices=indices)
        except _MALFORMED as error:
            raise damaged(str(self.location), f"row group {group} cannot be decoded ({error})") from error
        if indices and len(table) != self.footer.group_rows[group]:
            raise damaged(str(self.location), f"row group {group} does not have the rows that the footer states")
        columns = (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns)
        if [(field.name, field.type) for field in table.schema] != [(schema[i].name, schema[i].type) for i in indices]:
            raise damaged(str(self.location), "its columns do not have the types that the footer states")
        return dict(zip(table.column_names, columns, strict=True))

    def check(self, group: int) -> None:
        """Raise `DamageError` if any byte of a row group fails its checksum. Nothing is decoded."""
        self._fetch(group, range(self.metadata.num_columns))
        if not group and _read_bytes(self.location, 0, len(_MAGIC)) != _MAGIC:
            raise damaged(str(self.location), "it does not start as a Parquet file")

    def _check_footer(self, metadata: Any) -> None:
        if type(self.chunk_crcs) is not str:
            raise ValueError("its checksums are not text")
        groups = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        if groups != self.footer.group_rows or metadata.num_columns < len(self.footer.schema):
            raise damaged(str(self.location), "its footer disagrees with its Parquet metadata")

    def _fetch(self, group: int, indices: Sequence[int]) -> memoryview:
        """An image of the file that holds only these column chunks. Untouched pages of it cost nothing."""
        chunks = self.metadata.row_group(group)
        ranges = [checksums.chunk_range(chunks.column(index)) for index in indices]
        if not all(0 <= start <= end <= self.size for start, end in ranges):
            raise damaged(str(self.location), "its footer points outside the file")
        image = untouched_memory(self.size)
        _read_ranges(self.location, _adjoined(ranges), image)
        for index, (start, end) in zip(indices, ranges, strict=True):
            digits = 8 * (group * self.metadata.num_columns + index)
            if f"{crc32(image[start:end]):08x}" != self.chunk_crcs[digits : digits + 8]:
                self._check_not_replaced()
                column = chunks.column(index).path_in_schema.removesuffix(".list.element")
                raise damaged(str(self.location), f"column {column!r} of row group {group} fails its checksum")
        return image

    def _check_not_replaced(self) -> None:
        """A mirror's file that `recover` made from a stale journal is replaced by the next copy, and is then sound."""
        with self.location.driver_errors(ReadError, "read"):
            self.location.fs.invalidate_cache()
            if self.location.fs.size(self.location.path) > self.size:
                raise ReadError(f"Cannot read {self.location}: a longer file has replaced it. Open the dataset again.")


def _parse_footer(document: dict[str, Any], size: int) -> Footer:
    """Files with the same columns share one dict of them and one schema, which are most of a small file's footer."""
    text = orjson.dumps(document["columns"])
    footer = replace(Footer.from_json(document | {"columns": []}), columns=_parse_columns(text))
    limits.check_footer(footer, size)  # Before the schema, which multiplies out whatever shapes the file claims.
    vars(footer)["schema"] = _schema_of(text)
    return footer


@functools.lru_cache(maxsize=64)
def _parse_columns(text: bytes) -> dict[str, Column]:
    return {column["name"]: Column.from_json(column) for column in orjson.loads(text)}


@functools.lru_cache(maxsize=64)
def _schema_of(text: bytes) -> pa.Schema:
    return arrow_schema(_parse_columns(text).values())


def _read_ranges(location: Location, ranges: list[tuple[int, int]], image: memoryview, base: int = 0) -> None:
    """Reads each range of the file to its place in `image`, which starts at the file's byte `base`."""
    with location.driver_errors(ReadError, "read"):
        try:
            if location.is_local:
                with open(location.path, "rb", buffering=0) as file:
                    for start, end in ranges:
                        disk.read_into(file.fileno(), image[start - base : end - base], start)
            elif ranges:
                starts, ends = map(list, zip(*ranges, strict=True))
                answers = location.fs.cat_ranges([location.path] * len(ranges), starts, ends)
                for (start, end), answer in zip(ranges, answers, strict=True):
                    if isinstance(answer, BaseException):
                        raise answer
                    if len(answer) != end - start:
                        raise EOFError
                    image[start - base : end - base] = answer
        except EOFError:
            raise damaged(str(location), "it is shorter than when it was opened") from None


def _read_bytes(location: Location, start: int, end: int) -> bytes:
    data = bytearray(end - start)
    _read_ranges(location, [(start, end)] if data else [], memoryview(data), start)
    return bytes(data)


def _adjoined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The ranges without the empty ones, and joined where one starts at the end of another."""
    joined: list[tuple[int, int]] = []
    for start, end in ranges:
        if joined and joined[-1][1] == start:
            joined[-1] = (joined[-1][0], end)
        elif start < end:
            joined.append((start, end))
    return joined


def footer_bytes(metadata: Any) -> bytes:
    """A file's parsed `metadata` as Parquet stores it."""
    metadata.write_metadata_file(sink := pa.BufferOutputStream())
    return bytes(sink.getvalue())


def _read_footer(location: Location, size: int) -> bytes:
    """The file's bytes from the start of its Parquet footer to its end."""
    tail = _read_bytes(location, max(0, size - _TAIL_GUESS), size)
    length = len(tail) - checksums.footer_start(tail)
    if not tail.endswith(_MAGIC) or length + len(_MAGIC) > size:
        raise damaged(str(location), "it does not end in a Parquet footer")
    if length > (limit := limits.MAX_FOOTER_BYTES):
        raise damaged(str(location), f"it claims a footer of {length:,} bytes, and the limit is {limit:,}")
    return tail[-length:] if length <= len(tail) else _read_bytes(location, size - length, size)


def _why_not_ours(raw: bytes, name: str) -> FormatError:
    """The error for a footer without a valid checksum: it is damaged, foreign, or of a later version."""
    # A later version may have other checksums. But one flipped bit also makes a later version of a known one.
    known, later = (
        [_VERSION % n for n in versions] for versions in (range(1, NEWEST_VERSION + 1), range(NEWEST_VERSION + 1, 10))
    )
    if checksums.has_checksum(raw) and any(
        old in raw or any(checksums.is_intact(raw.replace(new, old)) for new in later) for old in known
    ):
        return damaged(name, "its footer fails its checksum")
    try:
        text = (parse_metadata(raw).metadata or {}).get(FOOTER_KEY)
        document = text and orjson.loads(text)
    except _MALFORMED:
        return damaged(name, "its footer cannot be parsed")
    if text is None:
        return FormatError(
            f"{name} is a Parquet file that rlrecord did not write: its footer has no 'rlrecord' key. "
            "Move it out of the dataset. If RLlib recorded it, run: rlrecord convert SOURCE DEST"
        )
    check_version(document, name)
    return damaged(name, "its footer has no checksum, as happens when another program rewrites a file")
