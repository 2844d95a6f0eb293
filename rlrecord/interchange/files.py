"""The files to convert, and opening them on any file system."""

import io
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

from rlrecord.errors import ReadError
from rlrecord.storage.files.location import Location

BUFFER_BYTES = 2**20


class FileNames(NamedTuple):
    """Which of the files in a folder or an archive are a format's."""

    suffixes: tuple[str, ...]
    #: Whether a name is that of a file that lies among them and is something else, whatever its suffix.
    passes_over: Callable[[str], object] = lambda name: False

    def accepts(self, relative_path: str) -> bool:
        names = [name for name in relative_path.lower().split("/") if name not in ("", ".", "..")] or [""]
        is_hidden = any(name.startswith(".") or name == "__macosx" for name in names)
        return names[-1].endswith(self.suffixes) and not is_hidden and not self.passes_over(names[-1])


class SourceFile(NamedTuple):
    location: Location
    size: int
    #: Its time of change or ETag, which changes when the file does.
    stamp: str
    #: For a zip file, the members to skip because an unpacked copy of each is a source file too.
    extracted: frozenset[str] = frozenset()


def natural_key(name: str) -> list[Any]:
    """Sorts the numbers in names by their value, so that `_9` comes before `_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)(?![0-9A-Za-z])", name))]


def run_ids(names: Mapping[str, str]) -> dict[str, str]:
    """The run of each source: its name, or its path where two have one name. Both are by its path."""
    uses = Counter(names.values())
    return {path: name if uses[name] == 1 else path for path, name in names.items()}


def open_file(file: SourceFile) -> IO[bytes]:
    location = file.location
    if location.is_local:
        return open(location.path, "rb", BUFFER_BYTES)
    with location.driver_errors(ReadError, "read"):
        return io.BufferedReader(_RemoteFile(location, location.fs.open(location.path, "rb")), BUFFER_BYTES)


class RawReader(io.RawIOBase):
    """A function that reads up to so many bytes, as the stream that `io.BufferedReader` needs."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _RemoteFile(RawReader):
    """An open file of any file system, whose driver's errors become `ReadError`s without credentials."""

    def __init__(self, location: Location, file: Any) -> None:
        super().__init__(location.driver_errors(ReadError, "read")(file.read))
        self._file = file

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def close(self) -> None:
        self._file.close()
        super().close()
