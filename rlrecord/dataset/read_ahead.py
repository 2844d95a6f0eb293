"""Reads row groups on other threads, a little before they are needed."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from rlrecord.common import threads
from rlrecord.dataset.chunk import Chunk

T = TypeVar("T")

_THREADS = 2


class ReadAhead(Generic[T]):
    """Calls `read` on the next few chunks while the caller works on the current one.

    Each chunk's result can be taken once, in about the order of `chunks`. An error is raised when its turn comes.
    """

    def __init__(self, chunks: Sequence[Chunk], read: Callable[[Chunk], T]) -> None:
        self._chunks = chunks
        self._read = read
        self._position = {chunk: position for position, chunk in enumerate(chunks)}
        self._started: dict[Chunk, Callable[[], T]] = {}
        self._next = 0
        self._pool = ThreadPoolExecutor(_THREADS, "rlrecord-read")

    def take(self, chunk: Chunk) -> T:
        if len(self._chunks) == 1:
            return self._read(chunk)
        for upcoming in self._chunks[self._next : self._position[chunk] + _THREADS + 1]:
            self._started[upcoming] = threads.begin(self._pool, self._read, upcoming)
            self._next += 1
        return self._started.pop(chunk)()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
