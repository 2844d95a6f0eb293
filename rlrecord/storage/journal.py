"""Appending to a journal file. Its lock, held until it is sealed, tells that its writer lives."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlrecord.storage import disk

_CREATE_ATTEMPTS = 100


class Journal:
    """An open, locked journal: the batches of one segment.

    Attributes:
        size: Bytes of whole records in the file.
        value_bytes: What its batches come to without compression.
        started: When it was opened, by `time.monotonic`.
    """

    def __init__(self, path: Path, fd: int) -> None:
        self.path = path
        self.fd = fd
        self.size = os.fstat(fd).st_size
        self.value_bytes = 0
        self.started = time.monotonic()
        #: Set when a failed append could not be undone, so that nothing may follow it.
        self.is_torn = False

    @classmethod
    def create(cls, path: Path, first_record: Sequence[Any]) -> "Journal":
        """A journal gets its name only once it is locked, so recovery never takes it for a dead one."""
        temporary = disk.temporary_name(path)
        fd = _create_in_folder(temporary)
        try:
            with contextlib.suppress(OSError):  # Without locks here, `claim` fails too and takes nothing.
                fcntl.flock(fd, fcntl.LOCK_EX)
            disk.write_all(fd, first_record)
            os.rename(temporary, path)
            return cls(path, fd)
        except BaseException:
            os.close(fd)
            temporary.unlink(missing_ok=True)
            remove_if_empty(path.parent)
            raise

    @classmethod
    def claim(cls, path: Path) -> "Journal | None":
        """Lock the journal of a dead writer. None if its writer lives, or if it is gone."""
        try:
            fd = os.open(path, os.O_RDWR)
        except FileNotFoundError:
            return None
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.exists():  # It may have been sealed between the open and the lock.
                return cls(path, fd)
        except BlockingIOError:
            pass
        except BaseException:
            os.close(fd)
            raise
        os.close(fd)
        return None

    def append(self, record: Sequence[Any]) -> None:
        """Add a record whole, or leave the file as it was."""
        if not os.fstat(self.fd).st_nlink:
            raise FileNotFoundError(errno.ENOENT, "its journal was deleted")
        end = self.size + sum(map(len, record))
        try:
            disk.write_all(self.fd, record)
            self.size = end
        except BaseException:
            self._settle(end)
            raise

    def sync(self) -> None:
        os.fsync(self.fd)
        disk.sync_folder(self.path.parent)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.close()
        remove_if_empty(self.path.parent)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def _settle(self, end: int) -> None:
        self.is_torn = True
        with contextlib.suppress(OSError):  # The caller raises the error that came first.
            if os.fstat(self.fd).st_size == end:  # Interrupted after the last byte: readers may have seen it.
                self.size = end
            else:
                os.ftruncate(self.fd, self.size)
            self.is_torn = False


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _create_in_folder(path: Path) -> int:
    # Another writer removes the folder whenever it finds it empty.
    for _ in range(_CREATE_ATTEMPTS):
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            disk.make_folder(path.parent)
            return _create(path)
    disk.make_folder(path.parent)
    return _create(path)


def _create(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
