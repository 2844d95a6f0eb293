"""Appending to a journal file. Its lock, held until it is sealed, tells that its writer lives."""

import contextlib
import errno
import os
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlrecord.common.forks import after_fork
from rlrecord.storage.files import disk
from rlrecord.storage.journal import records

_CREATE_ATTEMPTS = 100
_open_journals: "weakref.WeakSet[Journal]" = weakref.WeakSet()


class Journal:
    """An open, locked journal: the batches of one segment.

    Attributes:
        size: How many bytes of the file are whole records.
        value_bytes: What its batches come to without compression.
        parts: How many parts its batches have.
        started: When it was opened, by `time.monotonic`.
    """

    def __init__(self, path: Path, fd: int) -> None:
        self.path = path
        self.fd = fd
        self.size = os.fstat(fd).st_size
        self.value_bytes = self.parts = 0
        self.started = time.monotonic()
        #: Set when a failed append could not be undone, so that nothing may follow it.
        self.is_torn = False
        #: False on a file system without locks.
        self.is_locked = False
        _open_journals.add(self)

    @classmethod
    def create(cls, path: Path, first_record: Sequence[Any]) -> "Journal":
        """A new, locked journal that holds `first_record`."""
        # Other writers remove the folder when they find it empty, and recovery removes journals without a name.
        for _ in range(_CREATE_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                return cls._create(path, first_record)
        return cls._create(path, first_record)

    @classmethod
    def _create(cls, path: Path, first_record: Sequence[Any]) -> "Journal":
        """Try once. A journal gets its name only when it is locked, so recovery never takes it for a dead one."""
        temporary = disk.temporary_name(path)
        disk.make_folder(path.parent)
        journal = cls(path, os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666))
        try:
            journal.is_locked = disk.lock(journal.fd)
            journal.append(first_record)
            os.rename(temporary, path)
            return journal
        except BaseException:
            journal.close()
            with contextlib.suppress(OSError):  # The error that came first is raised.
                temporary.unlink(missing_ok=True)
                path.unlink(missing_ok=True)
                path.parent.rmdir()
            raise

    @classmethod
    def claim(cls, path: Path) -> "Journal | None":
        """Open and lock a journal. None if another process holds its lock, or if it is gone."""
        try:
            journal = cls(path, os.open(path, os.O_RDWR))
        except FileNotFoundError:
            return None
        with contextlib.ExitStack() as stack, contextlib.suppress(BlockingIOError):
            stack.callback(journal.close)
            journal.is_locked = disk.lock(journal.fd)
            if path.exists():  # It may have been sealed between the open and the lock.
                stack.pop_all()
                return journal
        return None

    def first_record(self) -> dict[str, Any] | None:
        """What its writer said of itself, unless that is damaged."""
        heads = records.read_records(lambda offset, size: os.pread(self.fd, size, offset), self.size, str(self.path))
        record = next(heads, None)
        return record.head if isinstance(record, records.JournalRecord) else None

    def append(self, record: Sequence[Any]) -> None:
        """Add a record whole, or leave the file as it was."""
        if not os.fstat(self.fd).st_nlink:
            raise FileNotFoundError(errno.ENOENT, "its journal was deleted")
        end = self.size + sum(map(len, record))
        try:
            disk.write_all(self.fd, record)
            self.size = end
        except BaseException:
            self._undo_partial_append(end)
            raise

    def sync(self) -> None:
        disk.sync_open(self.fd)
        disk.sync(self.path.parent)

    def remove(self) -> None:
        """Delete a sealed journal for good, which moves its batches to its Parquet files."""
        # Were it to come back after a power cut, without its unsynced end, it would hide its own whole files.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self.path.unlink()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            disk.sync(self.path.parent)
        self.close()
        remove_if_empty(self.path.parent)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def _undo_partial_append(self, end: int) -> None:
        """Cut off a record that did not reach `end`. If even that fails, the journal stays marked as torn."""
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


def _let_go_in_child() -> None:
    # A forked child that kept the journals open would keep their locks after its parent's death.
    for journal in list(_open_journals):
        with contextlib.suppress(OSError):
            journal.close()


after_fork(_let_go_in_child)
