"""The files to convert, and opening what is inside them without writing anything."""

import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, cast

from rlrecord.errors import ReadError
from rlrecord.storage.files.location import Location

#: What reading a damaged archive raises.
ARCHIVE_ERRORS = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile)

_BUFFER_BYTES = 2**20

#: Equal for files that may continue each other's trajectories.
FileSeries = tuple[str | None, ...]


class FileNames(NamedTuple):
    """Which of the files in a folder or an archive are a format's."""

    suffixes: tuple[str, ...]
    #: Whether a name is that of a file that lies among them and is something else, whatever its suffix.
    passes_over: Callable[[str], object] = lambda name: False

    def accepts(self, relative_path: str) -> bool:
        names = [name for name in relative_path.lower().split("/") if name not in ("", ".", "..")] or [""]
        is_hidden = any(name.startswith(".") or name == "__macosx" for name in names)
        return names[-1].endswith(self.suffixes) and not is_hidden and not self.passes_over(names[-1])


# With output="logdir", recordings lie among the files of Tune and of checkpoints.
_TUNE_FILE = re.compile(
    r"(params|result|rllib_checkpoint|metadata|trial_metadata|(experiment_state|basic-variant-state).*)\.json"
)
RLLIB_FILES = FileNames((".json", ".jsonl", ".ndjson", ".parquet", ".gz", ".zip"), _TUNE_FILE.fullmatch)


class SourceFile(NamedTuple):
    location: Location
    size: int
    #: Its time of change or ETag, which changes when the file does.
    stamp: str
    #: For a zip file, the members that are among the source files themselves.
    extracted: frozenset[str] = frozenset()


class SourceContent(NamedTuple):
    """A file, or a member of an archive, with any compression undone."""

    name: str
    stream: IO[bytes]


def natural_key(name: str) -> list[Any]:
    """Sorts the numbers in names by their value, so that `_9` comes before `_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)(?![0-9A-Za-z])", name))]


def open_file(file: SourceFile) -> IO[bytes]:
    location = file.location
    if location.is_local:
        return open(location.path, "rb", _BUFFER_BYTES)
    return io.BufferedReader(_RemoteFile(location), _BUFFER_BYTES)


def contents(file: SourceFile, stream: IO[bytes]) -> Iterator[SourceContent]:
    """What one of RLlib's files holds, judged by its first bytes and not by its name."""
    name = str(file.location)
    if not peek(stream).startswith(b"PK"):
        yield SourceContent(name, _without_gzip(stream))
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
                yield SourceContent(f"{name}/{member.filename}", _without_gzip(_buffered(inner)))


def peek(stream: IO[bytes]) -> bytes:
    """The next four bytes, which stay unread."""
    return cast(io.BufferedReader, stream).peek(4)[:4]


class _RemoteFile(io.RawIOBase):
    """A file of any file system, whose driver's errors become `ReadError`s without credentials."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._file: Any = None
        with self._reading():
            self._file = location.fs.open(location.path, "rb")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._reading():
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ReadError(f"Cannot read {self._location}: {self._location.explain(error)}.") from None


def _without_gzip(stream: IO[bytes]) -> IO[bytes]:
    return _buffered(gzip.GzipFile(fileobj=stream)) if peek(stream).startswith(b"\x1f\x8b") else stream


class _EagerReader(io.RawIOBase):
    """Hands on what a decompressor has ready, so that damage further on does not take whole lines with it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _buffered(stream: Any) -> IO[bytes]:
    return io.BufferedReader(_EagerReader(stream), _BUFFER_BYTES)
