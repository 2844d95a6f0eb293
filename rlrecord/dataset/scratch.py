"""The file for rows that do not fit in memory: a sampler's buckets, or those on a shelf."""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

#: Checkpoints and logs often share the disk, and must not find it full.
_SPARE_BYTES = 256 * 2**20
#: Linux keeps this temporary folder on a disk even where /tmp is memory.
_ON_DISK = "/var/tmp"


class NoRoomError(Exception):
    """The scratch folder cannot take the data. The message says why."""


class ScratchFile:
    """A file that the process that made it appends to, and that any thread or forked process reads at any offset.

    It has no name, so the system frees it when the last process that has it open ends, however that ends.
    It is also closed once nothing refers to it.

    Args:
        folder: Where it is made. By default in the temporary folder, or in /var/tmp if that one is memory.
    """

    def __init__(self, folder: str | None = None) -> None:
        self.size, self._pid = 0, os.getpid()
        self._folder = folder or "the temporary folder"
        with self._needing_room():
            self._folder = folder or _default_folder()
            os.makedirs(self._folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix="rlrecord-", dir=self._folder)  # noqa: SIM115
        self._seeking = threading.Lock()
        self.close = weakref.finalize(self, self._file.close)
        # A thread may still be reading when the interpreter begins to exit.
        self.close.atexit = False

    @property
    def is_inherited(self) -> bool:
        """Whether it came with a fork, so that the parent may be appending to it."""
        return self._pid != os.getpid()

    def check_room(self, size: int) -> None:
        """Raise `NoRoomError` unless the file can grow to this size."""
        with self._needing_room():
            room = self.size + max(shutil.disk_usage(self._folder).free - _SPARE_BYTES, 0)
        if size > room:
            needed = f"about {size / 2**20:,.0f} MiB in {self._folder}"
            raise NoRoomError(f"the scratch file needs {needed}, which has {room >> 20:,} to spare")

    def append(self, data: bytes) -> int:
        """Returns the offset of the data. After a `NoRoomError`, what was written before can still be read."""
        offset, rest = self.size, memoryview(data)
        with self._needing_room(), self._seeking:
            self._file.seek(offset)
            while rest:
                rest = rest[self._file.write(rest) :]
        self.size += len(data)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):  # Forked processes share the file's position. Windows has neither this call nor forks.
            data = os.pread(self._file.fileno(), size, offset)
        else:
            with self._seeking:
                self._file.seek(offset)
                data = self._file.read(size)
        if len(data) == size:
            return data
        if not data:
            raise OSError(errno.EIO, f"A scratch file in {self._folder} has lost its end")
        return data + self.read(offset + len(data), size - len(data))

    @contextlib.contextmanager
    def _needing_room(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NoRoomError(f"the scratch file cannot be written in {self._folder} ({error})") from error


def _default_folder() -> str:
    for folder in (tempfile.gettempdir(), _ON_DISK):
        if not _is_memory(folder):
            return folder
    raise NoRoomError(f"the temporary folders {tempfile.gettempdir()} and {_ON_DISK} are memory, and not on a disk")


def _is_memory(folder: str) -> bool:
    """Whether a folder is on one of Linux's file systems whose files would take the memory that the budget guards."""
    mounts = Path("/proc/self/mountinfo")
    if not mounts.exists():
        return False
    device = os.stat(folder).st_dev
    lines = (line.split(b" ") for line in mounts.read_bytes().splitlines())
    kinds = {fields[2]: fields[fields.index(b"-") + 1] for fields in lines}
    return kinds.get(b"%d:%d" % (os.major(device), os.minor(device))) in (b"tmpfs", b"ramfs")
