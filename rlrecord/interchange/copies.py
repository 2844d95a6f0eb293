"""Telling whether an archive holds what a file beside it does, so that those steps are converted once."""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Mapping

from rlrecord.errors import ReadError
from rlrecord.interchange.files import ARCHIVE_ERRORS, SourceFile, open_file

_BLOCK_BYTES = 2**20
#: These errors are ignored here, because reading the file for its steps reports them with the file's name.
_UNREADABLE = (*ARCHIVE_ERRORS, OSError, ReadError, struct.error, ValueError, NotImplementedError)


def without_copies(files: list[SourceFile]) -> list[SourceFile]:
    """The files, without the archives and members of archives that are among them in unpacked form too.

    `JsonReader` unzips a copy beside its archive, as people do, and `gzip -k` keeps one.
    """
    # The files that are not archives, by name.
    loose = {str(file.location): file for file in files if not file.location.name.lower().endswith((".zip", ".gz"))}
    if not loose:
        return files
    kept = []
    for file in files:
        name = str(file.location)
        if name.lower().endswith(".zip"):
            kept.append(file._replace(extracted=_extracted_members(file, loose)))
        elif not (name.lower().endswith(".gz") and _is_gzip_of(file, loose.get(name[:-3]))):
            kept.append(file)
    return kept


def _extracted_members(file: SourceFile, loose: Mapping[str, SourceFile]) -> frozenset[str]:
    folders = (str(file.location.parent), str(file.location)[: -len(".zip")])
    with contextlib.suppress(*_UNREADABLE), open_file(file) as stream, zipfile.ZipFile(stream) as archive:
        return frozenset(
            member.filename
            for member in archive.infolist()
            if any(_holds(loose.get(f"{folder}/{member.filename}"), member.file_size, member.CRC) for folder in folders)
        )
    return frozenset()


def _is_gzip_of(file: SourceFile, other: SourceFile | None) -> bool:
    if other is not None:
        with contextlib.suppress(*_UNREADABLE), open_file(file) as stream:
            stream.seek(file.size - 8)  # A gzip file ends with the CRC-32 and the size of what it holds.
            checksum, size = struct.unpack("<II", stream.read(8))
            return _holds(other, size, checksum)
    return False


def _holds(file: SourceFile | None, size: int, checksum: int) -> bool:
    """Whether the file is there, and has this size and CRC-32."""
    # gzip keeps only the low 32 bits of a size.
    if file is None or (file.size - size) % 2**32:
        return False
    actual = 0
    with open_file(file) as stream:
        while block := stream.read(_BLOCK_BYTES):
            actual = zlib.crc32(block, actual)
    return actual == checksum
