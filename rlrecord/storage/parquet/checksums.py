"""The checksums in a file's footer.

Parquet's page checksums cover the inside of a page, but neither page headers nor the footer. These cover
every column chunk and the footer, so that no damaged byte reaches a decoder.
"""

import zlib
from typing import Any

BLANK = "00000000"
TAIL_SIZE = 8  # The footer's length, then "PAR1".

_BEFORE_FOOTER_CRC = b'"crc32":{"footer":"'
_BEFORE_CHUNK_CRCS = b'","chunks":"'


def footer_start(data: Any) -> int:
    """Where the footer starts, counted from the start of `data`, which ends with the file."""
    return len(data) - TAIL_SIZE - int.from_bytes(data[-TAIL_SIZE:-4], "little")


def chunk_range(chunk: Any) -> tuple[int, int]:
    """Where a column chunk starts and ends, from its Parquet metadata."""
    start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
    return start, start + chunk.total_compressed_size


def fill_in(footer: bytes, chunk_crcs: list[int]) -> bytes:
    """The footer with its blank checksums filled in."""
    before, _, after = _around_crc(footer)
    chunks = _BEFORE_CHUNK_CRCS + "".join(f"{crc:08x}" for crc in chunk_crcs).encode()
    after = chunks + after[len(chunks) :]
    return before + _crc(before, after) + after


def has_checksum(footer: bytes) -> bool:
    return _BEFORE_FOOTER_CRC in footer


def is_intact(footer: bytes) -> bool:
    """Whether the footer has the checksum that it states."""
    before, stated, after = _around_crc(footer)
    return stated == _crc(before, after)


def _around_crc(footer: bytes) -> tuple[bytes, bytes, bytes]:
    """The footer's bytes before its own checksum, the checksum's digits, and the bytes after it."""
    start = footer.rfind(_BEFORE_FOOTER_CRC) + len(_BEFORE_FOOTER_CRC)
    return footer[:start], footer[start : start + len(BLANK)], footer[start + len(BLANK) :]


def _crc(before: bytes, after: bytes) -> bytes:
    return b"%08x" % zlib.crc32(after, zlib.crc32(before))
