"""Writing the HDF5 files of exports, and telling them from other files."""

import contextlib
import io
import math
import signal
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlrecord._version import __version__
from rlrecord.common.arrays import Array
from rlrecord.common.extras import import_extra
from rlrecord.errors import ReadError
from rlrecord.interchange.new_files import reporting_write_errors
from rlrecord.storage.files.location import Location

#: The attribute of an export's file that says what it is, and which release wrote it.
_MARK = "rlrecord"
#: The attribute with the number of its groups and arrays, which shows whether another program has added episodes.
_MEMBERS = "rlrecord_members"
#: Frames are compressed in blocks of about this size. Smaller arrays would not repay the index of their blocks.
_BLOCK_BYTES, _LEAST_COMPRESSED_BYTES = 2**19, 2**14


def import_h5py(library: str) -> Any:
    return import_extra("h5py", f"Exporting to {library}")


class _ErrorKeepingFile(io.FileIO):
    """A file whose writes never raise. HDF5 crashes the process after one that does, as on a full disk."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._error = self._error or error
        return size or 0

    @contextlib.contextmanager
    def used_by_hdf5(self) -> Iterator[None]:
        """For each call into HDF5. A failed write and a Ctrl-C are raised once it has returned."""
        interrupts = []
        is_main = threading.current_thread() is threading.main_thread()
        handler = signal.signal(signal.SIGINT, lambda *_: interrupts.append(True)) if is_main else None
        try:
            yield
        finally:
            if is_main:
                signal.signal(signal.SIGINT, handler)
            if interrupts:
                signal.raise_signal(signal.SIGINT)
            if self._error is not None:
                raise self._error


class Hdf5Writer:
    """Adds groups and arrays to a new file, by their paths. Use `new_hdf5`."""

    def __init__(self, h5py: Any, content: _ErrorKeepingFile) -> None:
        self._file = h5py.File(content, "w", track_order=True)
        self._content, self._text = content, h5py.string_dtype()

    def add_group(self, name: str, attributes: Mapping[str, Any] | None = None) -> None:
        with self._content.used_by_hdf5():
            # Only a group that tracks its order can have an attribute of over 64 KiB.
            group = self._file if name == "/" else self._file.create_group(name, track_order=True)
            group.attrs.update(attributes or {})
            del group  # Closing it may write too.

    def write_array(self, name: str, rows: Array) -> None:
        """Store numbers or text. Frames get gzip, which loses nothing and which every reader of HDF5 undoes unasked."""
        options = {"dtype": self._text} if rows.dtype == object else {}
        if rows.dtype == "uint8" and rows.ndim > 2 and rows.nbytes >= _LEAST_COMPRESSED_BYTES:
            block = (min(len(rows), math.ceil(_BLOCK_BYTES / rows[0].nbytes)), *rows.shape[1:])
            options = {"chunks": block, "compression": "gzip", "compression_opts": 1}
        with self._content.used_by_hdf5():
            self._file.create_dataset(name, data=rows, **options)

    def count_members(self) -> int:
        with self._content.used_by_hdf5():
            return len(self._file)

    def close(self) -> None:
        with self._content.used_by_hdf5():
            self._file.close()


@contextlib.contextmanager
def new_hdf5(path: Path, library: str, target: Location) -> Iterator[Hdf5Writer]:
    """A writer of a file that is marked as an export for a library. `target` is what messages call it."""
    with (
        reporting_write_errors(target),
        _ErrorKeepingFile(path, "w+") as content,
        contextlib.closing(Hdf5Writer(import_h5py(library), content)) as writer,
    ):
        writer.add_group("/", {_MARK: f"{library} export by rlrecord {__version__}"})
        yield writer
        writer.add_group("/", {_MEMBERS: writer.count_members()})


def is_export(file: Location, library: str) -> bool:
    """Whether a file is one that `new_hdf5` made for this library, and has no more episodes than it was given."""
    h5py = import_h5py(library)
    with file.driver_errors(ReadError, "read"), file.fs.open(file.path, "rb") as content:
        try:
            with h5py.File(content, "r") as opened:
                is_ours = str(opened.attrs.get(_MARK)).startswith(f"{library} export")
                return is_ours and bool(opened.attrs.get(_MEMBERS) == len(opened))
        except OSError:  # It is not HDF5.
            return False
