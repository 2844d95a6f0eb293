"""RLlib's files inside zip and gzip: reading them without writing anything, and converting an unpacked copy once."""

import contextlib
import gzip
import io
import lzma
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, cast

from rlrecord.errors import ReadError
from rlrecord.interchange.files import BUFFER_BYTES, FileNames, RawReader, SourceFile, natural_key, open_file

# With output="logdir", recordings lie among the files of Tune and of checkpoints.
_TUNE_FILE = re.compile(
    r"(params|result|rllib_checkpoint|metadata|trial_metadata|(experiment_state|basic-variant-state).*)\.json"
)
RLLIB_FILES = FileNames((".json", ".jsonl", ".ndjson", ".parquet", ".gz", ".zip"), _TUNE_FILE.fullmatch)

#: What reading a damaged archive raises.
ARCHIVE_ERRORS = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile)
#: The search for copies ignores these errors, because reading a file for its steps reports them with its name.
_UNREADABLE = (*ARCHIVE_ERRORS, OSError, ReadError, struct.error, ValueError, NotImplementedError)


def contents(file: SourceFile, stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    """The name and the plain bytes of the file, or of each member if it is an archive, as its first bytes tell."""
    name = str(file.location)
    if not peek(stream).startswith(b"PK"):
        yield name, _without_gzip(stream)
        return
    with zipfile.ZipFile(stream) as archive:
        members = [member for member in archive.infolist() if RLLIB_FILES.accepts(member.filename)]
        if not members:
            raise zipfile.BadZipFile(f"it holds no file that ends in {', '.join(RLLIB_FILES.suffixes[:-1])}")
        for member in sorted(members, key=lambda member: natural_key(member.filename)):
            if member.filename in file.extracted:
                continue
            try:
                inner = archive.open(member)
            except (RuntimeError, NotImplementedError) as error:  # A password, or an unknown compression.
                raise zipfile.BadZipFile(str(error)) from None
            with inner:
                yield f"{name}/{member.filename}", _without_gzip(_buffered(inner))


def peek(stream: IO[bytes]) -> bytes:
    """The next four bytes, which stay unread."""
    return cast(io.BufferedReader, stream).peek(4)[:4]


def _without_gzip(stream: IO[bytes]) -> IO[bytes]:
    return _buffered(gzip.GzipFile(fileobj=stream)) if peek(stream).startswith(b"\x1f\x8b") else stream


def _buffered(decompressor: Any) -> IO[bytes]:
    """Hands on what a decompressor has ready, so that damage further on does not take whole lines with it."""
    return io.BufferedReader(RawReader(decompressor.read1), BUFFER_BYTES)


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
        while block := stream.read(BUFFER_BYTES):
            actual = zlib.crc32(block, actual)
    return actual == checksum
