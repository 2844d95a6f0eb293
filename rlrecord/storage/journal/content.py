"""Getting at a journal's bytes, which may be gone by the time that they are wanted."""

import contextlib
import errno
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pyarrow as pa

from rlrecord.storage.files import disk
from rlrecord.storage.journal.records import ReadBytes

_T = TypeVar("_T")

_STALE_RETRIES = 2


class JournalContent:
    """A journal as its bytes, as a file descriptor that this object then owns, or as a path.

    A path is opened for each reading. Held open, the journals of many writers would use up a reader's descriptors.
    """

    def __init__(self, source: bytes | int | str, size: int) -> None:
        self._source = source
        self.size = size
        if isinstance(source, int):
            weakref.finalize(self, os.close, source)

    def read_with(self, work: Callable[[ReadBytes], _T]) -> _T:
        """The result of `work`, which is given a function that reads. Raises `FileNotFoundError` if it is gone."""

        def attempt() -> _T:
            with self._opened() as read:
                return work(read)

        return unless_gone(attempt)

    def whole(self) -> bytes:
        return self.read_with(lambda read: bytes(read(0, self.size)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine may not see the path, so it gets the bytes while there are any."""
        try:
            return JournalContent, (self.whole(), self.size)
        except FileNotFoundError:
            return JournalContent, (self._source, self.size)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[ReadBytes]:
        source = self._source
        if isinstance(source, bytes):
            yield lambda offset, size: memoryview(source)[offset : offset + size]
        elif isinstance(source, int):
            yield functools.partial(_read_at, source)
        else:
            with open(source, "rb", buffering=0) as file:
                yield functools.partial(_read_at, file.fileno())


def unless_gone(attempt: Callable[[], _T]) -> _T:
    """The result of opening and reading a journal. Raises `FileNotFoundError` however a file system says it is gone.

    NFS and gcsfuse answer ESTALE for a file that another machine has removed, but also for one that it has replaced,
    which can be opened again.
    """
    for _ in range(1 + _STALE_RETRIES):
        try:
            return attempt()
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.ENOTDIR):
                raise
            reason = error.strerror
    raise FileNotFoundError(errno.ESTALE, reason)


def _read_at(fd: int, offset: int, size: int) -> Any:
    """A buffer of `size` bytes, or an empty one if the journal ends before that."""
    target = memoryview(bytearray(size) if size < 2**20 else pa.allocate_buffer(size)).cast("B")
    try:
        disk.read_into(fd, target, offset)
    except EOFError:
        return b""
    return target
