"""The checksums in a file's footer.

Parquet's page checksums cover the inside of a page, but neither page headers nor the footer. These cover
every column chunk and the footer, so that no damaged byte reaches a decoder.
"""

from typing import Any

from zlib_ng.zlib_ng import crc32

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
    before, marker, after = footer.rpartition(_BEFORE_CHUNK_CRCS)
    digits = "".join(f"{crc:08x}" for crc in chunk_crcs).encode()
    return _with_footer_crc(before + marker + digits + after[len(digits) :])


def has_checksum(footer: bytes) -> bool:
    return _BEFORE_FOOTER_CRC in footer


def is_intact(footer: bytes) -> bool:
    """Whether the footer has the checksum that it states."""
    return footer == _with_footer_crc(footer)


def _with_footer_crc(footer: bytes) -> bytes:
    """The footer with the right digits for its own checksum, which covers the bytes before and after them."""
    start = footer.rfind(_BEFORE_FOOTER_CRC) + len(_BEFORE_FOOTER_CRC)
    before, after = footer[:start], footer[start + len(BLANK) :]
    return b"%b%08x%b" % (before, crc32(after, crc32(before)), after)
