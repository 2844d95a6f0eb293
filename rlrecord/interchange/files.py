"""Finding the files to convert, and opening what is inside them without writing anything."""

import contextlib
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple, cast

from rlrecord.errors import ConfigError, DatasetNotFoundError, ReadError, RLRecordError
from rlrecord.storage.files.location import Location
from rlrecord.storage.listing import Paths

#: What reading a damaged archive raises.
ARCHIVE_ERRORS = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile)

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".gz", ".zip")
# With output="logdir", recordings lie among the files of Tune and of checkpoints.
_TUNE_FILE = re.compile(
    r"(params|result|rllib_checkpoint|metadata|trial_metadata|(experiment_state|basic-variant-state).*)\.json"
)
#: `JsonWriter` names its files after their worker, and the new API stack's recorder its folders.
_WRITER = re.compile(r"(?P<folder>.*)/(?:output-[^/]*_worker-(?P<old>\d+)_\d+\.[^/]*|run-(?P<new>[^/-]+)-\d+/[^/]*)")
_BUFFER_BYTES = 2**20

FileSeries = tuple[str | None, ...]


class SourceFile(NamedTuple):
    location: Location
    size: int
    #: Changes when the file does.
    stamp: str
    #: For a zip file, the members that are among the source files themselves.
    extracted: frozenset[str] = frozenset()

    @property
    def series(self) -> FileSeries:
        """The same for files that may continue each other: those of one worker, or else those of one folder."""
        match = _WRITER.fullmatch(str(self.location))
        return match.groups() if match else (str(self.location.parent),)


class SourceContent(NamedTuple):
    """A file, or a member of an archive, with any compression undone."""

    name: str
    stream: IO[bytes]


def find_files(sources: Paths, storage_options: Mapping[str, Any] | None, destination: Location) -> list[SourceFile]:
    """Each file once, a series at a time: in the order of the sources, and within one by name and number."""
    given: list[Any] = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not given:
        raise ConfigError("The list of sources is empty. Give at least one file, folder or glob.")
    found: dict[str, SourceFile] = {}
    for source in given:
        location = Location.parse(source, storage_options)
        try:
            files = [file for file in _files_at(location) if not f"{file.location}/".startswith(f"{destination}/")]
        except RLRecordError:
            raise
        except Exception as error:  # Each file system's driver has errors of its own.
            raise ReadError(f"Cannot list {location}: {location.explain(error)}.") from None
        if not files:
            raise DatasetNotFoundError(
                f"{location} holds no file that ends in {', '.join(_SUFFIXES)}, outside the destination. "
                "Check the path, or name the files themselves."
            )
        for file in sorted(files, key=lambda file: natural_key(file.location.path)):
            own = file.location
            found.setdefault(os.path.realpath(own.path) if own.is_local else str(own), file)
    return [file for series in by_series(found.values()) for file in series]


def by_series(files: Iterable[SourceFile]) -> list[list[SourceFile]]:
    grouped: dict[FileSeries, list[SourceFile]] = {}
    for file in files:
        grouped.setdefault(file.series, []).append(file)
    return list(grouped.values())


def natural_key(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)(?![0-9A-Za-z])", name))]


def open_file(file: SourceFile) -> IO[bytes]:
    location = file.location
    if location.is_local:
        return open(location.path, "rb", _BUFFER_BYTES)
    return io.BufferedReader(_Remote(location), _BUFFER_BYTES)


def contents(file: SourceFile, stream: IO[bytes]) -> Iterator[SourceContent]:
    """What a file holds, judged by its first bytes and not by its name."""
    name = str(file.location)
    if not peek(stream).startswith(b"PK"):
        yield SourceContent(name, _without_gzip(stream))
        return
    with zipfile.ZipFile(stream) as archive:
        members = [member for member in archive.infolist() if _is_recording(member.filename)]
        if not members:
            raise zipfile.BadZipFile(f"it holds no file that ends in {', '.join(_SUFFIXES[:-1])}")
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
    return cast(io.BufferedReader, stream).peek(4)[:4]


class _Remote(io.RawIOBase):
    """A file of any file system, whose driver's errors become `ReadError`s without credentials."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._file = None
        with self._reading():
            self._file = location.fs.open(location.path, "rb")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(cast(Any, self._file).seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._reading():
            data = cast(Any, self._file).read(len(buffer))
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


class _Eager(io.RawIOBase):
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
    return io.BufferedReader(_Eager(stream), _BUFFER_BYTES)


def _is_recording(relative_path: str) -> bool:
    names = [name for name in relative_path.lower().split("/") if name not in ("", ".", "..")] or [""]
    is_hidden = any(name.startswith(".") or name == "__macosx" for name in names)
    return names[-1].endswith(_SUFFIXES) and not is_hidden and not _TUNE_FILE.fullmatch(names[-1])


def _files_at(location: Location) -> Iterator[SourceFile]:
    fs = location.fs
    fs.invalidate_cache()
    if fs.exists(location.path):
        matches = {location.path: fs.info(location.path)}
    elif glob.has_magic(location.path):
        matches = fs.glob(location.path, detail=True)
        matches = {path: info for path, info in matches.items() if not location.at(path).name.startswith(".")}
        if not matches:
            raise DatasetNotFoundError(f"Nothing matches {location}. Check the pattern.")
    else:
        raise DatasetNotFoundError(f"{location} does not exist. Check the path.")
    for path, info in matches.items():
        if info["type"] == "directory" or (info.get("islink") and fs.isdir(path)):
            inside = _walk(path) if location.is_local else fs.find(path, detail=True).items()
            for inner, about in inside:
                if _is_recording(inner.removeprefix(path)):
                    yield _source_file(location.at(inner), about)
        elif path == location.path or not _TUNE_FILE.fullmatch(location.at(path).name):
            yield _source_file(location.at(path), info)


def _walk(folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Unlike fsspec's, this follows links and does not pass over a folder that it cannot read."""

    def fail(error: OSError) -> None:
        raise ReadError(f"Cannot list {error.filename}: {error.strerror}.") from error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [name for name in folders if os.path.realpath(f"{parent}/{name}") not in seen]
        yield from ((f"{parent}/{name}", {}) for name in names)


def _source_file(location: Location, info: dict[str, Any]) -> SourceFile:
    if location.is_local:
        status = os.stat(location.path)
        return SourceFile(location, status.st_size, str(status.st_mtime_ns))
    stamp = next((info[key] for key in ("ETag", "etag", "mtime", "LastModified", "created") if key in info), "")
    return SourceFile(location, info["size"] or 0, str(stamp))
