"""Local files that outlast a power cut. Reading them works on any system, and writing needs a POSIX one."""

import contextlib
import errno
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

try:
    import fcntl
except ImportError:
    IS_POSIX = False
else:
    IS_POSIX = True

# Linux and macOS refuse a call with more than 1,024 buffers, and macOS one with 2 GiB or more.
_MAX_BUFFERS_PER_CALL = 512
_MAX_BYTES_PER_CALL = 2**30
_BLOCK_BYTES = 4 * 2**20
#: How a file system, such as a network share, says that it does not know a request.
_UNSUPPORTED = {errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL}


class WatchedFolder:
    """Holds a folder open until this object is dropped, so that a new one at its path cannot pass for it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd).atexit = False

    def has_vanished(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self._fd), os.stat(self._path))
        except OSError:
            return True


def write_all(fd: int, buffers: Sequence[Any]) -> None:
    """Write byte buffers in order, going on after short writes."""
    views = list(filter(len, buffers))
    first = 0
    while first < len(views):
        offered = views[first : first + _MAX_BUFFERS_PER_CALL]
        if sum(map(len, offered)) > _MAX_BYTES_PER_CALL:
            offered = [memoryview(offered[0])[:_MAX_BYTES_PER_CALL]]
        written = os.writev(fd, offered)
        while first < len(views) and written >= len(views[first]):
            written -= len(views[first])
            first += 1
        if written:
            views[first] = memoryview(views[first])[written:]


def read_into(fd: int, target: memoryview, offset: int) -> None:
    """Fill `target` from this offset of a file, going on after short reads.

    Windows has to move the file's position for this, so threads must not share `fd`.
    """
    while len(target):
        if hasattr(os, "preadv"):
            count = os.preadv(fd, [target[:_MAX_BYTES_PER_CALL]], offset)
        else:
            with open(fd, "rb", buffering=0, closefd=False) as file:
                file.seek(offset)
                count = file.readinto(target[:_MAX_BYTES_PER_CALL])
        if not count:
            raise EOFError("it ends early")
        target, offset = target[count:], offset + count


def sync(path: Path | str) -> None:
    """Make a file's bytes, or the names in a folder, outlast a power cut."""
    fd = os.open(path, os.O_RDONLY)
    try:
        sync_open(fd)
    finally:
        os.close(fd)


def sync_open(fd: int) -> None:
    """`sync` for an open file or folder. On macOS, `fsync` alone would leave the bytes in the drive's own cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(fd)


def lock(fd: int) -> bool:
    """Lock an open file or folder, or raise `BlockingIOError` if another has. False on a file system without locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, each durably."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def probe_folder(folder: Path) -> None:
    """Create a folder, and raise if no file can be written to it."""
    make_folder(folder)
    tempfile.TemporaryFile(dir=folder, prefix=".").close()


def publish(path: Path, buffers: Sequence[Any]) -> None:
    """Make a file appear whole or not at all."""
    make_folder(path.parent)
    temporary = temporary_name(path)
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666), "wb", buffering=0) as file:
            _write_through(file.fileno(), buffers)
            sync_open(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    sync(path.parent)


def _write_through(fd: int, buffers: Sequence[Any]) -> None:
    """Write a new file in blocks. The disk begins on each while the next is copied, so a sync has less to wait for."""
    views = [memoryview(buffer) for buffer in buffers]
    block: list[memoryview] = []
    start = end = 0
    for piece in (view[at : at + _BLOCK_BYTES] for view in views for at in range(0, len(view), _BLOCK_BYTES)):
        block.append(piece)
        end += len(piece)
        if end - start >= _BLOCK_BYTES and hasattr(os, "posix_fadvise"):
            write_all(fd, block)
            # Linux starts to write such pages out, and keeps them cached since they are not on the disk yet.
            with contextlib.suppress(OSError):  # It is only advice.
                os.posix_fadvise(fd, start, end - start, os.POSIX_FADV_DONTNEED)
            block, start = [], end
    write_all(fd, block)


def temporary_name(path: Path) -> Path:
    """Where a file is written before it gets its name. Readers skip names that begin with a dot."""
    return path.with_name(f".{path.name}.tmp")
